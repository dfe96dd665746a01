"""Large files on the Hub: the real client, against a local endpoint that redirects to a local store."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import loader
from loader.storage.cache import Cache
from loader.storage.hub import Address
from tests.support.oracle import assert_same
from tests.support.servers import serve_hub, serve_store

pytestmark = pytest.mark.servers
huggingface_hub = pytest.importorskip("huggingface_hub")
X, BYTES = torch.randn(2, 1024), 4 * 1024 * 1024 * 4
KINDS = ["model", "model.zip", "model.pt2"]


@pytest.fixture(scope="module")
def model():
    return torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)]).requires_grad_(False)


@pytest.fixture(scope="module")
def repository(model, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("repository"), torch.export.export(model, (X,))
    for kind in KINDS:
        (torch.export.save if kind.endswith("pt2") else loader.save)(program, folder / kind)
    loader.save(program, folder / "blank", weights={k: v * 0 for k, v in model.state_dict().items()})
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("LOADER_CACHE", str(tmp_path / "ours"))
    (tmp_path / "cdn").mkdir()
    with serve_hub() as server, serve_store(tmp_path / "cdn") as server.cdn:
        paths = filter(lambda path: path.is_file(), repository.rglob("*"))
        server.commits["0" * 40] = {
            path.relative_to(repository).as_posix(): path.read_bytes() for path in paths
        }
        server.cache = tmp_path / "theirs"
        server.options = {
            "storage_options": {"endpoint": server.url, "cache_dir": server.cache, "token": "SECRET"}
        }
        yield server


def fetched(hub):
    return sum(hub.cdn.sent.values())


def go_offline(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.log.clear()
    hub.cdn.log.clear()


@pytest.mark.parametrize("kind", KINDS)
def test_inspect_and_meta_fetch_no_weights(kind, hub):
    assert list(loader.inspect(f"hf://org/repo/{kind}", **hub.options).programs) == ["model"]
    assert loader.load_module(f"hf://org/repo/{kind}", "meta", **hub.options).device.type == "meta"
    assert fetched(hub) < BYTES / 50


@pytest.mark.parametrize("kind", [*KINDS, "model.safetensors"])
def test_a_stage_fetches_its_own_weights_and_then_loads_offline(kind, hub, model, repository, monkeypatch):
    def stage(index):
        if kind in KINDS:
            return loader.load_stage(f"hf://org/repo/{kind}", index, 2, **hub.options)
        return loader.load_stage(repository / "blank", index, 2, weights="hf://org/repo", **hub.options)

    assert_same(stage(0)(X), model[:2](X))
    assert fetched(hub) < 0.52 * BYTES
    go_offline(hub, monkeypatch)
    assert_same(stage(0)(X), model[:2](X))
    with pytest.raises(loader.StorageError, match="Only a part of hf://org/repo.*hf download"):
        stage(1)
    assert not hub.log and not hub.cdn.log


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "model.safetensors"])
def test_a_whole_load_comes_in_ranges_and_joins_the_clients_cache(
    kind, mmap, hub, model, repository, monkeypatch
):
    def load():
        if kind in KINDS:
            return loader.load_module(f"hf://org/repo/{kind}", mmap=mmap, **hub.options)
        return loader.load_module(repository / "blank", weights="hf://org/repo", mmap=mmap, **hub.options)

    assert_same(load()(X), model(X))
    assert len(hub.cdn.log) > 4 and fetched(hub) < 1.01 * BYTES and not Cache().entries()
    scanned = huggingface_hub.scan_cache_dir(hub.cache)
    [revision] = next(iter(scanned.repos)).revisions
    assert not scanned.warnings and revision.refs == {"main"} and revision.size_on_disk > BYTES
    for file in revision.files:
        name = file.file_path.relative_to(revision.snapshot_path).as_posix()
        assert file.file_path.read_bytes() == hub.commits["0" * 40][name]
    before = fetched(hub)
    assert_same(load()(X), model(X))
    go_offline(hub, monkeypatch)
    assert_same(load()(X), model(X))
    assert fetched(hub) == before


def test_the_hub_is_asked_once_for_many_ranges_and_the_store_never_sees_the_token(hub, model):
    seen = []
    hub.cdn.fault = lambda request: seen.append(str(request.headers))
    assert_same(loader.load_module("hf://org/repo/model", **hub.options)(X), model(X))
    assert sum(method == "GET" and "weights-" in path for method, path in hub.log) == 1
    assert len(seen) > 4 and not any("SECRET" in headers for headers in seen)


def test_an_address_that_has_expired_is_asked_for_again(hub, model):
    def expire(request):
        return 403 if hub.cdn.log and request.path == hub.cdn.log[0][1] else None

    hub.cdn.fault = expire
    assert_same(loader.load_module("hf://org/repo/model", **hub.options)(X), model(X))
    assert sum(method == "GET" and "weights-" in path for method, path in hub.log) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_failing_requests_are_made_again(kind, hub, model, monkeypatch):
    monkeypatch.setenv("LOADER_TIMEOUT", "5")
    faults = random.Random(0).sample([503, 429, "drop", "cut", "stall", None, None, None], 8)
    hub.cdn.fault = lambda _: faults.pop() if faults else None
    assert_same(loader.load_module(f"hf://org/repo/{kind}", **hub.options)(X), model(X))
    assert not faults


def test_a_store_without_ranges(hub, model):
    hub.cdn.ranges = False
    assert_same(loader.load_module("hf://org/repo/model.zip", **hub.options)(X), model(X))
    assert not Cache().entries()


def test_without_a_cache_no_weights_reach_the_disk(hub, model, monkeypatch, tmp_path):
    monkeypatch.setenv("LOADER_CACHE_SIZE", "0")
    assert_same(loader.load_module("hf://org/repo/model", **hub.options)(X), model(X))
    assert sum(path.stat().st_size for path in hub.cache.rglob("*")) < BYTES / 50
    assert not (tmp_path / "ours").exists()


def test_what_our_cache_cannot_hold_is_left_to_the_client(hub, model, monkeypatch):
    monkeypatch.setenv("LOADER_CACHE_SIZE", "1MB")
    assert_same(loader.load_module("hf://org/repo/model", **hub.options)(X), model(X))
    go_offline(hub, monkeypatch)
    assert_same(loader.load_module("hf://org/repo/model", **hub.options)(X), model(X))


def test_a_whole_file_on_xet_is_left_to_the_client(hub, model, repository, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(Address, "download", lambda self: repository / self.path)
    hub.linked = {"X_Xet_Hash": "0" * 64, "X_Xet_Refresh_Route": f"{hub.url}/token"}
    assert_same(loader.load_module("hf://org/repo/model.zip", **hub.options)(X), model(X))
    assert not fetched(hub)
    loader.inspect("hf://org/repo/model.zip", **hub.options)
    assert 0 < fetched(hub) < BYTES / 50


def test_damaged_bytes_never_reach_the_clients_cache(hub, model):
    files = hub.commits["0" * 40]
    [name] = [name for name in files if name.startswith("model/weights-")]
    files[name] = files[name][:-4] + b"oops"
    with pytest.raises(loader.FormatError, match="checksum"):
        loader.load_module("hf://org/repo/model", **hub.options)
    assert not list(hub.cache.rglob("weights-*")) and not Cache().entries()


def test_a_branch_that_moves_gives_its_new_file(hub, model, repository, tmp_path):
    first = loader.load_module("hf://org/repo/model.zip", name="model", **hub.options)
    loader.convert(repository / "blank", tmp_path / "blank.zip")
    hub.commits["1" * 40], hub.refs["main"] = {"model.zip": (tmp_path / "blank.zip").read_bytes()}, "1" * 40
    assert not loader.load_module("hf://org/repo/model.zip", name="model", **hub.options)(X).any()
    assert_same(first(X), model(X))


def test_loads_at_the_same_time_share_one_download(hub, model):
    with ThreadPoolExecutor(4) as pool:
        modules = list(pool.map(lambda _: loader.load_module("hf://org/repo/model", **hub.options), range(4)))
    for module in modules:
        assert_same(module(X), model(X))
    assert fetched(hub) < 1.01 * BYTES and not Cache().entries()
