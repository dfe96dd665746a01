"""Loads in ranges, their faults and their cache, against an object store on loopback."""

import errno
import functools
import itertools
import json
import math
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import loader
from loader.cli.commands import app
from loader.storage import copies, faults
from tests.support.editing import members, write_zip
from tests.support.oracle import ROOT, SECOND, assert_same, both, export, python
from tests.support.servers import serve_store

pytestmark = pytest.mark.servers
pytest.importorskip("aiohttp")
MIB = 1 << 20
X = torch.ones(4)
ARTIFACTS = ["model", "model.zip", "model.pt2"]
FORMS = [*ARTIFACTS, "model.safetensors"]
SIZE = 13 * MIB


@functools.cache
def weight(version):
    return torch.randn(SIZE // 4, generator=torch.Generator().manual_seed(version))


def program(values):
    return export(lambda s, x: x + s.buffer[-4:], X, buffer=values)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Folders 1 and 2 with each form, of the same sizes and different weights."""
    root = tmp_path_factory.mktemp("versions")
    for number in (1, 2):
        folder, exported = root / str(number), program(weight(number))
        loader.save(exported, folder / "model")
        loader.save(exported, folder / "model.zip")
        torch.export.save(exported, folder / "model.pt2")
        safetensors.torch.save_file({"buffer": weight(number)}, folder / "model.safetensors")
    return root


@pytest.fixture
def store(versions, monkeypatch):
    monkeypatch.setattr(faults, "_BACKOFF", lambda _: 0)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serve_store(versions / "1") as server:
        server.local = versions / "1" / "model"
        yield server


def load(store, form, query="", **options):
    """The weight, on the CPU."""
    url = f"{store.url}/{form}{query}"
    if form.endswith((".safetensors", ".pt")):
        return loader.load_module(store.local, weights=url, **options).buffer.cpu()
    return loader.load_module(url, **options).buffer.cpu()


def fetched(store):
    """The share of the weights that the server has sent since the last call."""
    total = store.sent.total()
    store.sent.clear()
    return pytest.approx(total / SIZE, abs=0.01)


def cached():
    return sorted(Path(os.environ["LOADER_CACHE"]).glob("files/*"))


def s3_options(store):
    return {"endpoint_url": store.url, "key": "test", "secret": "test"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"map_location": SECOND}], ids=str)
def test_each_byte_comes_once(form, ranges, options, store):
    store.ranges = ranges
    for share in (1, 0):
        assert torch.equal(load(store, form, **options), weight(1))
        assert fetched(store) == share


@pytest.mark.parametrize("form", FORMS)
def test_the_ranges_of_one_tensor_are_in_flight_together(form, store):
    together = threading.Barrier(3, timeout=3)

    def meet(request):
        if MIB < request.start < SIZE - MIB // 2:
            together.wait()

    store.fault = meet
    assert torch.equal(load(store, form), weight(1)) and not together.broken


@pytest.mark.parametrize("form", ARTIFACTS)
def test_inspect_and_meta_fetch_no_weights(form, store):
    loader.inspect(f"{store.url}/{form}")
    loader.load(f"{store.url}/{form}", "meta")
    assert fetched(store) == 0


@pytest.mark.parametrize("name", ["pair", "pair.zip"])
def test_one_program_of_several_fetches_its_own_weights(name, store, tmp_path):
    store.folder = tmp_path
    loader.save({"a": program(weight(1)), "b": program(weight(2))}, tmp_path / name)
    assert torch.equal(load(store, name, name="b"), weight(2)) and fetched(store) == 1


def test_large_examples_are_fetched_only_for_a_program(store, tmp_path):
    store.folder = tmp_path
    loader.save(export(lambda s, x: x + 1, weight(1)), tmp_path / "model")
    loader.load_module(f"{store.url}/model")
    assert store.sent.total() < MIB
    assert torch.equal(loader.load(f"{store.url}/model").example_inputs[0][0], weight(1))


@pytest.mark.parametrize("name", ["model", "model.zip", "model.pt2", "packed.zip"])
def test_many_small_tensors_and_shards(name, store, tmp_path):
    store.folder, model = tmp_path, torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(60)])
    exported = torch.export.export(model, (X,))
    if name.endswith("pt2"):
        torch.export.save(exported, tmp_path / name)
    else:
        loader.save(exported, tmp_path / name, max_shard_size=80)
    if name == "packed.zip":
        write_zip(tmp_path / name, members(tmp_path / name), zipfile.ZIP_DEFLATED)
    for loaded in both(f"{store.url}/{name}", mmap=True):
        assert_same(loaded(X), model(X))


def test_a_sharded_checkpoint_and_a_pickle(store, tmp_path):
    store.folder = tmp_path
    safetensors.torch.save_file({"buffer": weight(2)}, tmp_path / "a b#.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"buffer": "a b#.safetensors"}}')
    torch.save({"buffer": weight(2)}, tmp_path / "model.pt")
    for url in (store.url, f"{store.url}/model.pt"):
        assert torch.equal(loader.load_module(store.local, weights=url).buffer, weight(2))
        assert fetched(store) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranges", [True, False])
def test_a_load_can_leave_the_disk_alone(form, ranges, store, monkeypatch):
    monkeypatch.setenv("LOADER_CACHE_SIZE", "0")
    monkeypatch.setattr("tempfile.tempdir", "/absent")
    store.ranges = ranges
    assert torch.equal(load(store, form, mmap=True), weight(1)) and fetched(store) == 1
    assert not os.listdir(os.environ["LOADER_CACHE"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "headers",
    [
        {"ETag": None, "Last-Modified": "yesterday"},
        {"Accept-Ranges": None},
        {"Content-Length": None},
        "no HEAD",
    ],
    ids=str,
)
def test_odd_servers(form, headers, store):
    if headers == "no HEAD":
        store.fault = lambda request: 403 if request.command == "HEAD" else None
    else:
        store.headers, store.ranges = headers, "Content-Length" not in headers
    assert torch.equal(load(store, form), weight(1))


def test_headers_and_a_signed_query_are_sent_as_given(store):
    query, seen = "?X-Amz-Credential=a%2Fb%2fc%3D&sig=x%2By+z%7E", set()

    def redirect(request):
        seen.add((request.path.partition("?")[2], request.headers["X-Key"]))
        return (302, {"Location": request.path.removeprefix("/old")}) if "old" in request.name else None

    store.fault = redirect
    load(store, "old/model", query, storage_options={"headers": {"X-Key": "k"}})
    assert seen == {(query[1:], "k")}


def test_proxy_variables(store, versions, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serve_store(versions / "2") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert torch.equal(load(store, "model"), weight(2)) and not store.log
        assert all(path.startswith(store.url) for _, path in proxy.log)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert torch.equal(load(store, "model"), weight(1))


@pytest.mark.parametrize("protocol", ["http", "s3", "http without ranges"])
def test_random_faults_never_change_the_bytes(protocol, store, versions, request, monkeypatch):
    monkeypatch.setenv("LOADER_TIMEOUT", "4")
    full, expected = request.config.getoption("--full"), weight(1)
    kinds = [500, 502, 503, 429, "drop", "cut", "stall", "silent"]
    store.ranges, options = protocol != "http without ranges", {}
    if protocol == "s3":
        store.folder, options = versions, s3_options(store)
        store.url = "s3://1"
    for seed in range(200 if full else 4):
        dice = random.Random(seed)
        store.fault = lambda _, dice=dice: (
            dice.choice(kinds) if dice.random() < (0.1 if full else 0.25) else None
        )
        shutil.rmtree(os.environ["LOADER_CACHE"])
        assert torch.equal(load(store, FORMS[seed % 4], storage_options=options), expected), seed


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_retry_after_is_obeyed(protocol, store):
    times, url = [], f"{store.url}/model" if protocol == "http" else "s3://model"
    options = s3_options(store) if protocol == "s3" else {}
    store.fault = lambda _: (
        times.append(time.monotonic()) or ((len(times) == 1 and (429, {"Retry-After": 1})) or None)
    )
    loader.inspect(url, storage_options=options)
    assert times[1] - times[0] >= 1
    store.fault = lambda _: (503, {"Retry-After": 3600})
    with pytest.raises(loader.StorageError, match="503.*3600 seconds"):
        loader.inspect(url, storage_options=options)


def test_s3_signs_once_for_all_ranges_and_again_when_refused(store, monkeypatch):
    from botocore.auth import SigV4Auth

    signed, add_auth, refusals = [], SigV4Auth.add_auth, []
    monkeypatch.setattr(SigV4Auth, "add_auth", lambda *args: (signed.append(args[1].url), add_auth(*args))[1])
    monkeypatch.setenv("LOADER_CACHE_SIZE", "0")

    def answer(request):
        if "range" in request.headers["Authorization"]:
            return 403
        return refusals.pop() if refusals and request.start > MIB else None

    store.fault, store.url, options = answer, "s3:/", s3_options(store)
    for count in (0, 1):
        signed.clear()
        refusals += [403] * count
        assert torch.equal(load(store, "model", storage_options=options), weight(1))
        assert sum("weights-" in url for url in signed) == 1 + count and fetched(store) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_dropped_connection_is_named_as_such(form, store):
    store.fault = lambda _: "drop"
    with pytest.raises(loader.StorageError, match="[Dd]isconnected|reset") as error:
        load(store, form)
    assert not isinstance(error.value, loader.NotFoundError) and len(store.log) < 50


def test_broken_answers_are_resumed_however_many_there_are(store):
    store.fault = lambda request: "cut" if request.start and next(count) < 40 and request.length > 1 else None
    count = itertools.count()
    assert torch.equal(load(store, "model"), weight(1)) and fetched(store) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_only_silence_times_out(ranges, store, monkeypatch):
    monkeypatch.setenv("LOADER_TIMEOUT", "0.8")
    store.ranges, store.fault = (
        ranges,
        lambda request: "slow" if request.start or ("weights-" in request.name and not ranges) else None,
    )
    assert torch.equal(load(store, "model"), weight(1))


@pytest.mark.parametrize("url", ["{}/model", "{}/model.zip", "s3://model"])
def test_a_silent_server_is_waited_for_once(url, store, monkeypatch):
    monkeypatch.setenv("LOADER_TIMEOUT", "0.5")
    store.fault = lambda _: "silent"
    with pytest.raises(loader.StorageError, match="timed out.*LOADER_TIMEOUT"):
        loader.load(url.format(store.url), storage_options=s3_options(store) if "s3" in url else {})
    assert len(store.log) <= 4


def start_verifying(url):
    """A process that reads every byte as a load does, and starts sooner because it does without torch."""
    command = [sys.executable, "-c", "import loader, sys; loader.verify(sys.argv[1])", url]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE)


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(
    ("form", "how"), [("model", "SIGINT"), ("model", "SIGKILL"), ("model.zip", "SIGKILL")]
)
def test_a_stopped_load_ends_at_once_and_the_next_resumes(form, how, store):
    store.budget = 0.8 * SIZE
    with start_verifying(f"{store.url}/{form}") as child:
        for _ in range(600):
            time.sleep(0.05)
            if store.budget <= 0:
                break
        time.sleep(0.4)
        child.send_signal(getattr(signal, how))
        assert child.wait(2) == -getattr(signal, how)
    store.budget = math.inf
    store.sent.clear()
    assert torch.equal(load(store, form), weight(1))
    print(f"fetched again: {store.sent.total() / SIZE:.1%}")
    assert store.sent.total() < 0.3 * SIZE


@pytest.mark.parametrize(("form", "ranges"), [("model", True), ("model.zip", True), ("model", False)])
def test_eight_loads_at_once_fetch_each_byte_once(form, ranges, store):
    store.ranges, begun = ranges, threading.Barrier(8, timeout=30)
    # None gets an answer until all have asked.
    count = itertools.count()
    store.fault = lambda _: (next(count) < 8 and begun.wait() and None) or None
    if (form, ranges) == ("model", True):
        for child in [start_verifying(f"{store.url}/{form}") for _ in range(8)]:
            assert not child.communicate(timeout=60)[1]
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(loader.verify, [f"{store.url}/{form}"] * 8))
    print(f"fetched: {store.sent.total() / SIZE:.2%}")
    assert fetched(store) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("etag", [True, False])
def test_a_change_at_any_request_gives_the_old_or_the_new(form, etag, store, versions, request):
    store.headers, expected = {} if etag else {"ETag": None}, [weight(1), weight(2)]
    for moment in range(0, 60, 1 if request.config.getoption("--full") else 3):
        shutil.rmtree(os.environ["LOADER_CACHE"], ignore_errors=True)
        store.folder, count = versions / "1", itertools.count()
        store.fault = lambda _, n=count, m=moment: (
            setattr(store, "folder", versions / "2") if next(n) == m else None
        )
        found = load(store, form)
        assert any(torch.equal(found, values) for values in expected)
        if store.folder.name == "1":
            break
        store.folder = versions / "1"
        assert torch.equal(load(store, form), expected[0]), "after a rollback"
    assert store.folder.name == "1" and moment > 1


@pytest.mark.parametrize("form", FORMS)
def test_a_new_signature_or_address_finds_the_same_bytes(form, store, versions):
    load(store, form, "?X-Amz-Date=1&X-Amz-Signature=a")
    assert fetched(store) == 1
    load(store, form, "?X-Amz-Date=2&X-Amz-Signature=b")
    if form in ARTIFACTS:
        store.folder = versions
        load(store, f"1/{form}", "?unheard-of=c")
    assert fetched(store) == 0


@pytest.mark.parametrize("form", FORMS)
def test_damage_in_the_cache_costs_that_part_alone(form, store, tmp_path):
    load(store, form)
    (tmp_path / "wrong.safetensors").write_text("no checkpoint")
    with pytest.raises(loader.FormatError):
        loader.load(f"{store.url}/model", weights=tmp_path / "wrong.safetensors")
    with cached()[0].open("r+b") as file:
        file.seek(SIZE // 2)
        file.write(bytes(100))
    store.sent.clear()
    assert torch.equal(load(store, form, mmap=True), weight(1))
    assert 0 < store.sent.total() < 0.02 * SIZE


@pytest.mark.parametrize("form", ARTIFACTS)
def test_a_damaged_download_leaves_the_cache_and_the_rest_stays(form, store, versions, tmp_path):
    load(store, "model.safetensors")
    before, store.folder = cached(), shutil.copytree(versions / "1", tmp_path / "copy")
    with next(store.folder.glob("model/weights-*" if form == "model" else form)).open("r+b") as file:
        file.seek(SIZE // 2)
        file.write(bytes(100))
    with pytest.raises(loader.FormatError, match="checksum"):
        load(store, form)
    assert cached() == before


def test_the_least_recently_used_files_make_room(store, monkeypatch):
    monkeypatch.setenv("LOADER_CACHE_SIZE", "30MiB")
    for form, share in [
        ("model", 1),
        ("model.zip", 1),
        ("model", 0),
        ("model.pt2", 1),
        ("model", 0),
        ("model.zip", 1),
    ]:
        load(store, form)
        assert fetched(store) == share and sum(path.stat().st_size for path in cached()) <= 30 * MIB
    monkeypatch.setenv("LOADER_CACHE_SIZE", "1MB")
    assert torch.equal(load(store, "model.pt2"), weight(1)) and not cached()
    monkeypatch.setenv("LOADER_CACHE_SIZE", "lots")
    with pytest.raises(loader.UsageError, match="LOADER_CACHE_SIZE"):
        load(store, "model")


def test_a_read_only_cache_is_read_and_done_without(store, monkeypatch):
    load(store, "model")
    store.sent.clear()
    real = os.open

    def read_only(path, flags, *args, **options):
        if os.environ["LOADER_CACHE"] in str(path) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", read_only)
    for form, share in [("model", 0), ("model.zip", 1)]:
        assert torch.equal(load(store, form, mmap=True), weight(1)) and fetched(store) == share
    assert len(cached()) == 1


def test_a_full_disk_fails_only_a_mapped_load(store, monkeypatch):
    keep = copies.DiskCopy.keep

    def filling(copy, start, data):
        if start > MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        keep(copy, start, data)

    monkeypatch.setattr(copies.DiskCopy, "keep", filling)
    assert torch.equal(load(store, "model"), weight(1))
    with pytest.raises(loader.StorageError, match="without mmap=True"):
        load(store, "model", mmap=True)


@pytest.mark.skipif(os.name != "posix", reason="reads modes")
@pytest.mark.parametrize(("folder", "files"), [(0o755, 0o600), (0o2775, 0o660), (0o1777, 0o666)])
def test_files_are_open_to_whoever_may_write_to_the_cache(folder, files, store):
    root = Path(os.environ["LOADER_CACHE"])
    root.chmod(folder)
    load(store, "model")
    assert stat.S_IMODE(cached()[0].stat().st_mode) == files
    assert all((root / name).stat().st_mode & 0o666 == files for name in ("files", "claims"))


def test_the_cache_command(store):
    load(store, "model.zip", "?sig=SECRET")
    [listed] = json.loads(CliRunner().invoke(app, ["cache", "--json"]).stdout)["files"]
    assert listed["address"] == f"{store.url}/model.zip" and 0.99 * SIZE < listed["bytes"] <= listed["size"]
    assert listed["address"] in CliRunner().invoke(app, ["cache", "list"]).stdout
    (cached()[0].parent / "mine").touch()
    assert json.loads(CliRunner().invoke(app, ["cache", "clear", "--json"]).stdout) == {"removed": 1}
    assert [path.name for path in cached()] == ["mine"]


def test_a_local_load_imports_nothing_for_the_network(store):
    code = "import loader, sys; loader.load_module(sys.argv[1]); print(*sys.modules)"
    remote = {"fsspec", "tenacity", "loader.weights.crc", "loader.storage.waiting", "loader.storage.cache"}
    assert not {*remote, "zlib_ng"}.intersection(python(code, store.local).split())
