"""HTTP and S3, against real servers on loopback."""

import functools
import gc
import os
import subprocess
import sys
import traceback
from concurrent import futures
from pathlib import Path

import pytest
import torch

import loader
from loader.storage import faults, lease
from loader.storage.remote import Remote
from tests.storage.test_faults import X as FAULTS_X
from tests.storage.test_faults import save, version
from tests.support.oracle import ROOT, assert_same, both, export
from tests.support.servers import Files, process, serve, serve_folder, serve_ftp, serve_sftp

pytestmark = pytest.mark.servers
pytest.importorskip("aiohttp")
X = torch.randn(3, 4)


@pytest.fixture
def web(small, tmp_path):
    loader.save(small, tmp_path / "model", max_shard_size=64)
    loader.save(small, tmp_path / "model.zip")
    torch.export.save(small, tmp_path / "model.pt2")
    (tmp_path / "download").write_bytes((tmp_path / "model.zip").read_bytes())
    for file in tmp_path.iterdir():
        os.utime(file, (1e9, 1e9))
    with serve_folder(tmp_path) as server:
        yield server


def downloads(server, part):
    return [path for method, path in server.log if method == "GET" and part in path]


def cached():
    return list(Path(os.environ["LOADER_CACHE"]).glob("files/*"))


@pytest.mark.parametrize(
    "name", ["model", "model/", "model/graph.zip", "model?sig=1", "model.zip", "model.pt2", "download"]
)
def test_http(name, web, small):
    for _ in range(2):
        assert_same(loader.load_module(f"{web.url}/{name}")(X), small.module()(X))
    weights = downloads(web, "weights-") or [path for path in downloads(web, name) if "graph" not in path]
    assert len(weights) == len(set(weights)) > 0


def test_inspect_and_meta_fetch_no_weights(web):
    assert loader.inspect(f"{web.url}/model").programs["model"].parameters == 24
    assert loader.load(f"{web.url}/model", "meta").state_dict["net.0.bias"].is_meta
    assert not downloads(web, "weights-")


@pytest.mark.parametrize("name", ["model", "model.zip"])
def test_a_new_version_is_not_served_from_the_cache(name, web, small, tmp_path):
    for _ in range(3):
        small.state_dict["net.2.bias"].data.add_(1)
        loader.save(small, tmp_path / name)
        assert_same(loader.load_module(f"{web.url}/{name}")(X), small.module()(X))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "Cannot download"),
        ("zeros", "checksum"),
        (403, "access is denied"),
        (404, "not found"),
        (500, "500"),
    ],
)
def test_a_failed_download_is_clear_secret_and_does_not_last(fault, message, web, small, monkeypatch):
    monkeypatch.setattr(faults, "_BACKOFF", lambda _: 0)
    url = f"{web.url}/model?signature=SECRET".replace("://", "://user:SECRET@")
    web.fault = fault
    with pytest.raises(loader.LoaderError, match=message) as error:
        loader.load(url)
    assert "weights-" in str(error.value)
    assert "SECRET" not in "".join(traceback.format_exception(error.value))
    assert not cached() or fault in ("cut", "zeros"), "the bytes that arrived are kept for the next load"
    web.fault = None
    assert_same(loader.load_module(url)(X), small.module()(X))


def test_an_absent_artifact_and_an_absent_server(web):
    with pytest.raises(loader.NotFoundError, match="absent.* not found"):
        loader.load(f"{web.url}/absent")
    with serve_folder(".") as gone:
        pass
    with pytest.raises(loader.StorageError, match="Check the connection"):
        loader.load(f"{gone.url}/model.zip")


class Latest(Files):
    """latest.zip leads to what ``server.latest`` has for the method: by a redirect, or in place."""

    def send_head(self):
        if self.path == "/latest.zip":
            self.path = self.server.latest[self.command]
            if self.server.redirects:
                self.send_response(302)
                self.send_header("Location", f"{self.path}&X-Amz-Signature={len(self.server.log)}")
                self.end_headers()
                return None
        self.path = "/" + self.path.partition("file=")[2].partition("&")[0]
        return super().send_head()


@pytest.mark.parametrize("redirects", [True, False])
def test_a_deploy_at_any_moment_never_leaves_the_wrong_version_in_the_cache(redirects, small, tmp_path):
    expected = {}
    for number in (1, 2):
        small.state_dict["net.2.bias"].data.add_(1)
        loader.save(small, tmp_path / f"{number}.zip")
        # Behind a redirect, not even the date tells them apart.
        date = 1e9 if redirects else 1e9 + number
        os.utime(tmp_path / f"{number}.zip", (date, date))
        expected[number] = small.module()(X)
    with serve(functools.partial(Latest, directory=tmp_path)) as server:
        server.redirects = redirects
        for head, get in [(1, 2), (1, 1), (2, 2), (1, 2), (1, 1)]:
            server.latest = {"HEAD": f"/get?file={head}.zip", "GET": f"/get?file={get}.zip"}
            for loaded in both(f"{server.url}/latest.zip"):
                assert_same(loaded(X), expected[get])
        server.log.clear()
        loader.load(f"{server.url}/latest.zip")
    assert not downloads(server, "") and len(cached()) == 1


def test_the_collector_runs_during_downloads(web, monkeypatch):
    seen, log = set(), Files.log_request
    monkeypatch.setattr(
        Files, "log_request", lambda *args: (seen.add((gc.isenabled(), gc.get_threshold())), log(*args))
    )
    for name in ("model", "model.zip", "model.pt2"):
        both(f"{web.url}/{name}")
    assert seen == {(True, gc.get_threshold())}


@pytest.mark.parametrize("variable", ["LOADER_CACHE", "XDG_CACHE_HOME"])
def test_a_cache_under_the_home_folder(variable, web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOADER_CACHE")
    for name, value in {"HOME": tmp_path / "home", "USERPROFILE": tmp_path / "home", variable: "~/x"}.items():
        monkeypatch.setenv(name, str(value))
    loader.load(f"{web.url}/model")
    assert list(tmp_path.glob("home/x/**/weights-*")) and not (tmp_path / "~").exists()


RANK = """
import os, sys, torch, loader
rank = int(os.environ["LOCAL_RANK"])
module = loader.load_module(sys.argv[1], ["cpu", {"cpu": "cpu"}][rank], mmap=True)
assert "weights-" in open("/proc/self/maps").read()
assert module(torch.ones(3, 4)).shape == (3, 4)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_torchrun_ranks_download_once_and_share_the_pages(web, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [*launcher, tmp_path / "rank.py", f"{web.url}/model"],
        check=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert len(downloads(web, "weights-")) == len(list(tmp_path.glob("model/weights-*")))


@pytest.fixture(scope="module")
def s3():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    s3fs, _ = pytest.importorskip("s3fs"), pytest.importorskip("moto")
    with process(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"], "/moto-api/"
    ) as url:
        options = {
            "endpoint_url": url,
            "key": "test",
            "secret": "test",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        files = s3fs.S3FileSystem(use_listings_cache=False, **options)
        files.mkdir("bucket")
        yield files, options


@pytest.mark.parametrize("name", ["model", "model.zip"])
def test_s3_save_overwrite_and_load(name, s3, small):
    files, options = s3
    for _ in range(2):
        small.state_dict["net.2.bias"].data.add_(1)
        loader.save(small, f"s3://bucket/{name}", max_shard_size=64, storage_options=options)
        assert_same(loader.load_module(f"s3://bucket/{name}", storage_options=options)(X), small.module()(X))
    assert cached()
    assert len(files.find(f"bucket/{name}")) == (3 if name == "model" else 1)


def test_saving_again_replaces_a_damaged_shard_of_the_right_size(s3, small):
    (files, options), url = s3, "s3://bucket/damaged"
    loader.save(small, url, storage_options=options)
    (shard,) = files.glob("bucket/damaged/weights-*")
    whole = files.cat(shard)
    files.pipe(shard, whole[:-1] + b"?")
    with pytest.raises(loader.FormatError, match="checksum"):
        loader.load(url, storage_options=options)
    loader.save(small, url, storage_options=options)
    assert files.cat(shard) == whole
    assert_same(loader.load_module(url, storage_options=options)(X), small.module()(X))


def test_s3_leaves_other_files_alone(s3, small):
    files, options = s3
    files.pipe({"bucket/theirs.zip": b"precious", "bucket/notes": b"precious"})
    for name in ("theirs.zip", "notes"):
        with pytest.raises(loader.StorageError, match="did not write it"):
            loader.save(small, f"s3://bucket/{name}", storage_options=options)


@pytest.mark.parametrize("failing", ["weights-", "graph.zip"])
def test_an_interrupted_upload_leaves_the_old_artifact(failing, s3, small, monkeypatch):
    (files, options), url, uploads = s3, f"s3://bucket/interrupted-{failing[0]}", []
    loader.save(small, url, max_shard_size=64, storage_options=options)
    expected, upload = small.module()(X), type(files)._put_file

    async def refusing(self, local, remote, **settings):
        uploads.append(remote)
        if failing in remote:
            raise OSError("the quota is used up")
        await upload(self, local, remote, **settings)

    small.state_dict["net.2.bias"].data.add_(1)
    monkeypatch.setattr(type(files), "_put_file", refusing)
    with pytest.raises(loader.StorageError, match="Cannot upload.*quota"):
        loader.save(small, url, max_shard_size=64, storage_options=options | {"skip_instance_cache": True})
    assert sum("weights-" in name for name in uploads) == 1
    assert_same(loader.load_module(url, storage_options=options)(X), expected)


def test_a_large_shard_goes_up_in_parts_and_comes_down_in_ranges(s3):
    (files, options), weight = s3, torch.randn(5 << 20)
    loader.save(
        export(lambda s, x: x + s.buffer[:4], X, buffer=weight), "s3://bucket/large", storage_options=options
    )
    assert files.info(files.glob("bucket/large/weights-*")[0])["ETag"].endswith('-3"')
    assert torch.equal(loader.load("s3://bucket/large", storage_options=options).state_dict["buffer"], weight)


@pytest.mark.parametrize("moment", ["upload", "remove"])
def test_a_second_writer_at_the_worst_moment_leaves_a_whole_artifact(moment, s3, monkeypatch):
    """One writer replaces version 1, while the other saves version 1 again and so counts on its shards."""
    (files, options), url = s3, f"s3://bucket/raced-{moment}"
    programs, real = {number: version(number) for number in (1, 2)}, getattr(Remote, moment)
    save(programs[1], url, storage_options=options)
    # The first is interrupted before it commits, or before it removes the shards that it has replaced.
    first, second = (1, 2) if moment == "upload" else (2, 1)
    others = []

    def interrupted(remote, *args):
        if not others and remote.name != lease.NAME:
            others.append(pool.submit(save, programs[second], url, storage_options=options))
            futures.wait(others, 1.5)
        real(remote, *args)

    monkeypatch.setattr(Remote, moment, interrupted)
    with futures.ThreadPoolExecutor() as pool:
        save(programs[first], url, storage_options=options)
        others[0].result()
    loader.verify(url, storage_options=options)
    assert loader.load_module(url, storage_options=options)(FAULTS_X)[0] == second
    assert not files.exists(f"{url}/{lease.NAME}")


def test_the_lease_of_a_dead_writer_runs_out(s3, small, monkeypatch):
    (files, options), url = s3, "s3://bucket/abandoned"
    files.pipe(f"{url}/{lease.NAME}", b"another")
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    loader.save(small, url, storage_options=options)
    assert_same(loader.load_module(url, storage_options=options)(X), small.module()(X))
    assert not files.exists(f"{url}/{lease.NAME}")


@pytest.mark.parametrize("name", ["new/model", "model.zip"])
@pytest.mark.parametrize(("server", "package"), [(serve_ftp, "pyftpdlib"), (serve_sftp, "paramiko")])
def test_ftp_and_sftp(server, package, name, tmp_path):
    pytest.importorskip(package)
    model = torch.nn.Sequential(*[torch.nn.Linear(200, 200) for _ in range(5)])
    x = torch.randn(1, 200)
    program = torch.export.export(model, (x,))
    options = {"look_for_keys": False, "allow_agent": False} if server is serve_sftp else {}
    with server(tmp_path) as url:
        for _ in range(2):
            model[0].bias.data.add_(1)
            loader.save(program, f"{url}/{name}", max_shard_size=200_000, storage_options=options)
        assert_same(loader.load_module(f"{url}/{name}", storage_options=options)(x), model(x))
        with pytest.raises(loader.NotFoundError) as error:
            loader.load(f"{url}/absent", storage_options=options)
    assert "SECRET" not in str(error.value)
    assert len(list(tmp_path.rglob("weights-*"))) == (0 if name.endswith("zip") else 5)


def test_any_other_file_system(small):
    loader.save(small, "memory://registry/model")
    assert_same(loader.load_module("memory://registry/model")(X), small.module()(X))


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(loader.UnsupportedError, match=r'pip install "s3fs>='):
        loader.load("s3://bucket/model")
