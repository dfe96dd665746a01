"""The real huggingface_hub client, against a local endpoint."""

import functools
import json

import pytest
import safetensors.torch
import torch

import loader
from loader.cli.commands import app
from loader.storage.hub import Address
from tests.support.oracle import FIXTURES, assert_same, both
from tests.support.servers import serve_hub

pytestmark = pytest.mark.servers
huggingface_hub = pytest.importorskip("huggingface_hub")
X = torch.randn(3, 4)


@pytest.fixture
def hub(tmp_path):
    with serve_hub() as server:
        server.options = {
            "storage_options": {"endpoint": server.url, "cache_dir": tmp_path / "cache", "token": "test"}
        }
        yield server


def files(hub, branch="main"):
    return hub.commits[hub.refs[branch]]


def test_a_new_version_is_one_commit_that_replaces_the_shards(hub, small):
    first, old = loader.push_to_hub(small, "org/repo", max_shard_size=64, **hub.options), small.module()(X)
    assert b'load_module("hf://org/repo"' in files(hub)["README.md"]
    files(hub).update({"README.md": b"mine", "model.safetensors": b"mine"})
    small.state_dict["net.2.bias"].data.add_(1)
    loader.push_to_hub(small, "hf://org/repo", max_shard_size=64, **hub.options)
    assert len(hub.commits) == 3 and len(files(hub)) == 5 and files(hub)["README.md"] == b"mine"
    hub.log.clear()
    assert_same(loader.load_module("hf://org/repo", **hub.options)(X), small.module()(X))
    fetched = [path for _, path in hub.log if "graph.zip" not in path]
    assert fetched and all(f"/{hub.refs['main']}/weights-" in path for path in fetched)
    assert_same(loader.load_module(first, **hub.options)(X), old)


@pytest.mark.parametrize(
    "source", [FIXTURES / "format-1" / "cuda-transformer", FIXTURES / "pt2" / "torch-2.11.pt2"]
)
def test_a_file_goes_to_a_branch_and_subfolder(source, hub):
    loader.push_to_hub(source, "org/repo@v2/exports/a", **hub.options)
    assert "exports/a/graph.zip" in files(hub, "v2") and not files(hub)
    hub.log.clear()
    assert (
        loader.inspect("hf://org/repo@v2/exports/a", **hub.options).programs
        == loader.inspect(source).programs
    )
    assert not any("weights-" in path for _, path in hub.log)
    assert_same(
        loader.load("hf://org/repo@v2/exports/a", "cpu", **hub.options).state_dict,
        loader.load(source, "cpu").state_dict,
    )


def test_offline_mode_uses_the_cache(hub, small, monkeypatch):
    loader.push_to_hub(small, "org/repo", **hub.options)
    loader.load("hf://org/repo", **hub.options)
    hub.log.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(loader.load_module("hf://org/repo", **hub.options)(X), small.module()(X))
    with pytest.raises(loader.StorageError, match="HF_HUB_OFFLINE"):
        loader.load("hf://org/repo/other", **hub.options)
    assert not hub.log


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("org/other", "repository or revision was not found"),
        ("org/repo@v9", "revision"),
        ("org/repo", "graph.zip: it was not found"),
        ("repo", "not a Hub address"),
    ],
)
def test_a_wrong_address(address, message, hub):
    with pytest.raises(loader.LoaderError, match=message):
        loader.load(f"hf://{address}", **hub.options)


def test_a_checkpoint_on_the_hub_as_weights(hub, small, saved):
    path = saved(small)
    small.state_dict["net.2.bias"].data.add_(1)
    files(hub)["model.safetensors"] = safetensors.torch.save(
        {k: v.detach().clone() for k, v in small.state_dict.items()}
    )
    assert_same(loader.load_module(path, weights="hf://org/repo", **hub.options)(X), small.module()(X))


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_real_checkpoint_as_weights(name, request, saved):
    if not request.config.getoption("--pretrained"):
        pytest.skip("needs --pretrained")
    from tests.support import models

    model = models.build(name, pretrained=True)
    inputs, blank = models.inputs(name, model, 2, 6), type(model)(model.config).to(model.dtype).eval()
    blank.load_state_dict({key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()})
    for buffer, real in zip(blank.buffers(), model.buffers(), strict=True):
        buffer.data = real
    loaded = loader.load_module(
        saved(models.export(blank, inputs)), weights=f"hf://{models.FAMILIES[name].checkpoint}"
    )
    assert_same(loaded(**inputs), model(**inputs))


def test_private_never_publishes_to_a_public_repository(hub, small):
    loader.push_to_hub(small, "org/repo", **hub.options)
    hub.log.clear()
    with pytest.raises(loader.UsageError, match="exists and is public"):
        loader.push_to_hub(small, "org/repo@secret", private=True, **hub.options)
    assert [path for method, path in hub.log if method != "GET"] == ["/api/repos/create"]


def test_private_makes_a_private_repository_and_goes_on_using_it(hub, small):
    for _ in range(2):
        loader.push_to_hub(small, "org/repo", private=True, **hub.options)
    assert hub.private and len(hub.commits) == 3


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("kind", ["program", "model", "model.zip", "model.pt2", "command"])
def test_example_values_are_published_only_on_request(kind, examples, hub, small, tmp_path, monkeypatch):
    source, secret = tmp_path / kind, small.example_inputs[0][0].numpy().tobytes()
    (torch.export.save if kind.endswith("pt2") else loader.save)(small, source)
    assert loader.inspect(source).examples
    if kind == "command":
        push = functools.partial(loader.push_to_hub, **hub.options)
        monkeypatch.setattr("loader.api.publishing.push_to_hub", push)
        app(["push", str(source), "org/repo", *["--examples"] * examples], standalone_mode=False)
    else:
        options = {"examples": True} if examples else {}
        loader.push_to_hub(small if kind == "program" else source, "org/repo", **options, **hub.options)
    assert any(secret in data for data in files(hub).values()) == examples
    assert loader.inspect("hf://org/repo", **hub.options).examples == examples
    assert loader.inspect(source).examples
    for loaded in both("hf://org/repo", **hub.options):
        assert_same(loaded(X), small.module()(X))


def test_an_option_that_does_not_fit_the_source_is_named(hub, small, saved):
    with pytest.raises(loader.UsageError, match="does not take weights= for an artifact.*loader.load"):
        loader.push_to_hub(saved(small), "org/repo", weights=small.state_dict, **hub.options)
    with pytest.raises(loader.UsageError, match="does not take path=, privat= for a program.*max_shard_size"):
        loader.push_to_hub(small, "org/repo", path="a", privat=True, **hub.options)
    assert not hub.log


@pytest.mark.parametrize("kind", ["", "models/", "datasets/", "spaces/", "kernels/"])
@pytest.mark.parametrize(
    "rest",
    ["", "/a/b@c", "@v1/a", "@feature%2Fx/a", "@refs/pr/3/a", "@refs/convert/a-b.c/d", "@refs/heads/x"],
)
def test_an_address_means_what_it_means_to_the_client(kind, rest):
    if not hasattr(huggingface_hub.utils, "parse_hf_uri"):
        pytest.skip("this client has no parser of its own")
    url = f"hf://{kind}org/repo{rest}"
    ours, theirs = Address.parse(url, None), huggingface_hub.utils.parse_hf_uri(url)
    assert (ours.type, ours.repo, ours.revision, ours.path) == (
        theirs.type,
        theirs.id,
        theirs.revision,
        theirs.path_in_repo,
    )
    assert Address.parse(str(ours), None) == ours


@pytest.mark.parametrize("kind", ["models", "datasets"])
def test_a_repository_type_and_a_branch_with_a_slash(kind, hub, small):
    hub.kind, url = kind, f"hf://{kind}/org/repo@feature%2Fx/a"
    pinned = loader.push_to_hub(small, url, **hub.options)
    assert "a/graph.zip" in files(hub, "feature/x")
    for address in (url, pinned):
        assert_same(loader.load_module(address, **hub.options)(X), small.module()(X))
    hub.options["storage_options"] |= {"revision": "feature/x", "repo_type": kind[:-1]}
    assert_same(loader.load_module("hf://org/repo/a", **hub.options)(X), small.module()(X))
    with pytest.raises(loader.UsageError, match="revision 'main'"):
        loader.load("hf://org/repo@main/a", **hub.options)


def test_local_dir_gets_the_files_of_one_commit(hub, small, tmp_path):
    loader.push_to_hub(small, "org/repo/a", **hub.options)
    hub.options["storage_options"]["local_dir"] = tmp_path / "here"
    for source in ("hf://org/repo/a", tmp_path / "here" / "a"):
        assert_same(loader.load_module(source, **hub.options)(X), small.module()(X))
    assert all(hub.refs["main"] in path for _, path in hub.log if "weights-" in path)


@pytest.mark.parametrize("filled_by", ["loader", "client", "local_dir"])
def test_a_sharded_checkpoint_offline(filled_by, hub, small, saved, monkeypatch, tmp_path):
    path, options = saved(small), hub.options["storage_options"]
    small.state_dict["net.2.bias"].data.add_(1)
    for key, tensor in small.state_dict.items():
        files(hub)[f"{key}.safetensors"] = safetensors.torch.save({key: tensor.detach()})
    index = {"weight_map": {key: f"{key}.safetensors" for key in small.state_dict}}
    files(hub)["model.safetensors.index.json"] = json.dumps(index).encode()
    if filled_by == "local_dir":
        options["local_dir"] = tmp_path / "here"
    if filled_by == "client":
        for name in files(hub):
            huggingface_hub.hf_hub_download("org/repo", name, **options)
    else:
        loader.load(path, weights="hf://org/repo", **hub.options)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for loaded in both(path, weights="hf://org/repo", **hub.options):
        assert_same(loaded(X), small.module()(X))


def test_only_a_damaged_file_leaves_the_clients_cache(hub, small, tmp_path):
    loader.push_to_hub(small, "org/repo", max_shard_size=64, **hub.options)
    loader.load("hf://org/repo", **hub.options)
    (tmp_path / "wrong.safetensors").write_text("no checkpoint")
    with pytest.raises(loader.FormatError):
        loader.load("hf://org/repo", weights=tmp_path / "wrong.safetensors", **hub.options)
    shard = next(tmp_path.glob("cache/*/snapshots/*/weights-*"))
    shard.resolve().chmod(0o600)
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(loader.FormatError, match="checksum"):
        loader.load("hf://org/repo", **hub.options)
    hub.log.clear()
    assert_same(loader.load_module("hf://org/repo", **hub.options)(X), small.module()(X))
    assert [
        path.rpartition("/")[2] for method, path in hub.log if method == "GET" and "weights-" in path
    ] == [shard.name]
