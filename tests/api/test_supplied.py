"""The weights= argument."""

import io
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import loader
from tests.support.cases import CASES
from tests.support.oracle import (
    SECOND_TYPE,
    Function,
    all_weights,
    assert_same,
    both,
    export,
    export_on_fake,
)
from tests.support.servers import serve_folder, serve_hub

X = torch.randn(3, 4)


def test_a_fake_program_takes_its_values_from_weights_and_never_invents_them(saved, tmp_path):
    module = CASES["tied"]().module
    program = export_on_fake(module, (X,))
    for loaded in both(saved(program, weights=all_weights(module)), "cpu"):
        assert_same(loaded(X), module(X))
    with pytest.raises(
        loader.WeightsError,
        match=r"(?s)net.0.bias: missing.*net.2.bias: expected float32 \[4\], found int64 \[4\]",
    ):
        saved(program, weights={"net.2.weight": torch.ones(4, 4), "net.2.bias": torch.ones(4).long()})
    torch.export.save(program, tmp_path / "fake.pt2")
    for path in (saved(program), tmp_path / "fake.pt2"):
        assert "net.0.bias" in loader.inspect(path).missing_weights
        with pytest.raises(loader.WeightsError, match="(?s)no values.*net.0.weight.*weights="):
            loader.load(path, "cpu")
        assert loader.load(path, "meta").state_dict["net.0.bias"].is_meta
        assert_same(loader.load_module(path, "cpu", weights=module.state_dict())(X), module(X))


def write_checkpoint(folder, state, sharded):
    folder.mkdir()
    names = {key: f"model-{i}.safetensors" if sharded else "model.safetensors" for i, key in enumerate(state)}
    for file in set(names.values()):
        safetensors.torch.save_file(
            {key: state[key].clone() for key in state if names[key] == file}, folder / file
        )
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}), "utf-8-sig")
    return folder


@pytest.mark.parametrize("form", ["dict", "file", "folder", "sharded", "unprefixed", "artifact"])
@pytest.mark.parametrize("device", ["cpu", SECOND_TYPE])
def test_one_graph_serves_a_fine_tune(form, device, small, saved, tmp_path):
    tuned = CASES["tied"]().module
    for parameter in tuned.parameters():
        parameter.data.normal_()
    state = {
        key: tensor for key, tensor in tuned.state_dict().items() if key != "net.0.weight" or form == "folder"
    }
    state = {key.removeprefix("net."): t for key, t in state.items()} if form == "unprefixed" else state
    folder = write_checkpoint(tmp_path / "checkpoint", state, form == "sharded")
    weights = {
        "dict": state,
        "file": folder / "model.safetensors",
        "artifact": saved(torch.export.export(tuned, (X,))),
    }.get(form, folder)
    next((path := saved(small)).glob("weights-*")).unlink()
    for loaded in both(path, device, weights=weights):
        assert_same(loaded(X.to(device)), tuned(X), device=device)
    assert_same(loader.load_module(saved(small, weights=weights))(X), tuned(X))


def test_an_untied_checkpoint_is_refused_for_a_tied_program(small, saved, tmp_path):
    state = {key: torch.randn_like(tensor) for key, tensor in small.state_dict.items()}
    for weights in (state, write_checkpoint(tmp_path / "checkpoint", state, False)):
        with pytest.raises(loader.WeightsError, match="ties .* different values"):
            loader.load(saved(small), weights=weights)


def test_a_save_takes_a_checkpoint_for_weights_of_any_strides(saved, tmp_path):
    def make():
        return Function(
            lambda s, x: s.net(x) @ s.buffer, net=nn.Linear(4, 1500), buffer=torch.rand(900, 1500).t()
        )

    program, tuned = torch.export.export(make(), (X,)), make()
    tensors = {name: tensor.contiguous() for name, tensor in tuned.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "tuned.safetensors")
    loaded = loader.load_module(saved(program, weights=tmp_path / "tuned.safetensors"))
    assert loaded.buffer.stride() == tuned.buffer.stride()
    assert_same(loaded(X), tuned(X), exact=True)


@pytest.mark.parametrize("view", [torch.t, lambda w: w.view(4, 3), lambda w: w[1]])
@pytest.mark.parametrize("as_file", [False, True])
def test_weights_tied_in_another_shape_must_agree(view, as_file, saved, tmp_path):
    def given(first, second):
        weights = {"buffer": first.clone(), "buffer_tied": view(second).clone().contiguous()}
        safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
        return tmp_path / "weights.safetensors" if as_file else weights

    old, new = torch.rand(2, 3, 4)
    old = old.clone()
    path = saved(export(lambda s, x: s.buffer_tied + 0, X, buffer=old, buffer_tied=view(old)))
    assert_same(loader.load_module(path, weights=given(new, new))(X), view(new), exact=True)
    with pytest.raises(loader.WeightsError, match="ties .*buffer_tied.* different values"):
        loader.load_module(path, weights=given(new, old))


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def exported(module):
    return torch.export.export(module, (X,))


@pytest.fixture
def serves(saved):
    """Asserts that weights turn a program into ``tuned``, through both loaders and through save."""

    def check(program, weights, tuned, **options):
        for loaded in both(saved(program), weights=weights, **options):
            assert_same(loaded(X), tuned(X))
        assert_same(loader.load_module(saved(program, weights=weights, **options))(X), tuned(X))

    return check


@pytest.fixture
def refuses(saved):
    def check(program, weights, error, message, **options):
        path = saved(program)
        for load in (loader.load, loader.load_module):
            with pytest.raises(error, match=message):
                load(path, weights=weights, **options)
        with pytest.raises(error, match=message):
            loader.save(program, path, weights=weights, **options)
        assert_same(loader.load_module(path)(X), program.module()(X))

    return check


@pytest.mark.parametrize("name", ["tuned", "tuned/graph.zip", "tuned.zip", "tuned.pt2"])
def test_an_artifact_is_read_as_one_with_its_checksums(name, serves, refuses, tmp_path):
    program, tuned, path = exported(net()), net(), tmp_path / name
    target = path.parent if path.name == "graph.zip" else path
    (torch.export.save if name.endswith("pt2") else loader.save)(exported(tuned), target)
    stored = next(target.glob("weights-*")) if target.is_dir() else target
    safetensors.torch.save_file(net().state_dict(), stored.with_name("model.safetensors"))
    serves(program, path, tuned)
    stored.write_bytes(stored.read_bytes().replace(tuned[1].bias.detach().numpy().tobytes(), bytes(8)))
    refuses(program, path, loader.FormatError, "fails its checksum")


def test_an_artifact_gives_the_weights_of_the_program_of_the_same_name(saved, serves, refuses):
    actor, critic = net(), net()
    weights = saved({"critic": exported(critic), "actor": exported(actor)})
    blank = {"actor": exported(net()), "critic": exported(net())}
    path = saved(blank)
    for programs in (loader.load_all(path, weights=weights), loader.load_all(saved(blank, weights=weights))):
        assert_same([programs[name].module()(X) for name in blank], [actor(X), critic(X)])
    assert_same(loader.load_module(path, name="actor", weights=weights)(X), actor(X))
    refuses(exported(net()), weights, loader.WeightsError, "no program 'model'.*different weights")
    serves(exported(net()), saved({"prefill": exported(actor), "decode": exported(actor)}), actor)


def test_an_artifact_gives_named_constants_and_not_the_literals_of_its_graph(saved, serves):
    def make(literal, scale):
        return Function(lambda s, x: x * s.scale + torch.tensor([literal] * 4), scale=torch.full((4,), scale))

    serves(exported(make(1.0, 2.0)), saved(exported(make(5.0, 3.0))), make(1.0, 3.0))


def test_weights_that_a_file_stores_once_stay_apart_when_mapped(saved):
    shared = torch.ones(16)
    weights = saved(export(lambda s, x: x, X, buffer=shared, buffer_other=shared))
    path = saved(export(lambda s, x: x, X, buffer=torch.zeros(16), buffer_other=torch.zeros(16)))
    module = loader.load_module(path, weights=weights, mmap=True)
    module.buffer.add_(1)
    assert_same([module.buffer, module.buffer_other], [shared + 1, shared])


@pytest.mark.parametrize("form", ["dict", "safetensors", "pickle", "artifact"])
def test_keys_that_the_program_lacks_need_strict_false(form, saved, serves, refuses, tmp_path):
    program, tuned = exported(net()), net()
    tuned[0].register_buffer("lora_A", torch.ones(2))
    tuned[1].register_buffer("lora_B", torch.ones(2))
    safetensors.torch.save_file(tuned.state_dict(), tmp_path / "safetensors")
    torch.save(tuned.state_dict(), tmp_path / "pickle")
    weights = {"dict": tuned.state_dict(), "artifact": saved(exported(tuned))}.get(form, tmp_path / form)
    refuses(program, weights, loader.WeightsError, "(?s)0.lora_A: unexpected.*1.lora_B.*strict=False")
    serves(program, weights, tuned, strict=False)


def test_strict_false_ignores_an_old_mask_and_excuses_no_missing_weight(serves, refuses):
    module, tuned = net(), net()
    module.register_buffer("mask", torch.ones(2, dtype=torch.bool), persistent=False)
    program, state = exported(module), tuned.state_dict() | {"mask": torch.ones(2)}
    refuses(program, state, loader.WeightsError, "mask: expected bool")
    serves(program, state, tuned, strict=False)
    del state["1.bias"]
    refuses(program, state, loader.WeightsError, "1.bias: missing", strict=False)


def test_extra_state_and_the_keys_of_other_programs_are_expected(saved):
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return {"version": 2}

    def make():
        return nn.ModuleDict({"encoder": Versioned(4, 2), "decoder": nn.Linear(4, 3)})

    parts = {
        name: export(lambda s, x, name=name: getattr(s, name)(x), X, **{name: part})
        for name, part in make().items()
    }
    tuned = make()
    for loaded in both(saved(parts), name="encoder", weights=tuned.state_dict()):
        assert_same(loaded(X), tuned.encoder(X))


@pytest.mark.parametrize(
    "form", ["model.pt", "legacy.pth", "state_dict.ckpt", "nested.bin", "folder", "sharded"]
)
def test_checkpoints_that_torch_saved(form, serves, tmp_path):
    if form == "legacy.pth" and torch.__version__ >= "2.16":
        pytest.skip("torch no longer reads this format with weights_only")
    tuned, path = net(), tmp_path / form
    state = tuned.state_dict()
    if form == "sharded":
        path.mkdir()
        names = {key: f"pytorch_model-{key}.bin" for key in state}
        for key, name in names.items():
            torch.save({key: state[key]}, path / name)
        (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    elif form == "folder":
        path.mkdir()
        torch.save(state, path / "pytorch_model.bin")
        torch.save({"lr": 1}, path / "training_args.bin")
    else:
        nests = {"state_dict.ckpt": {"state_dict": state}, "nested.bin": {"epoch": 3, "model": state}}
        torch.save(nests.get(form, state), path, _use_new_zipfile_serialization=form != "legacy.pth")
    serves(exported(net()), path, tuned)
    if path.is_file():
        serves(exported(net()), io.BytesIO(path.read_bytes()), tuned)


def test_what_is_no_checkpoint_is_named(refuses, tmp_path):
    program = exported(net())
    torch.save(net(), tmp_path / "module.pt")
    torch.save(X, tmp_path / "tensor.pt")
    (tmp_path / "notes.txt").write_text("hello, world")
    refuses(program, tmp_path / "module.pt", loader.UnsupportedError, "weights_only=True")
    refuses(program, tmp_path / "tensor.pt", loader.FormatError, "holds a Tensor")
    refuses(program, tmp_path / "notes.txt", loader.FormatError, "not a safetensors file")
    refuses(program, tmp_path, loader.NotFoundError, r"checkpoints \['module.pt', 'tensor.pt'\]")
    refuses(program, net(), loader.UsageError, "got Sequential")


@pytest.mark.parametrize("side", ["checkpoint", "program"])
@pytest.mark.parametrize("form", ["module.{}", "_orig_mod.{}", "module._orig_mod.{}", "inner"])
def test_the_names_of_wrappers_are_dropped(side, form, serves):
    def wrap(module, name):
        return Function(lambda s, x: getattr(s, name)(x), **{name: module})

    def wrapped(module):
        if form == "inner":
            return nn.Sequential(wrap(module[0], "_orig_mod"), wrap(module[1], "module"))
        for name in reversed(form.split(".")[:-1]):
            module = wrap(module, name)
        return module

    tuned = net()
    if side == "program":
        serves(exported(wrapped(net())), tuned.state_dict(), tuned)
    else:
        serves(exported(net()), wrapped(tuned).state_dict(), tuned)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_submodule_that_is_called_module_keeps_its_own_weights(prefix, serves):
    def make():
        weight = nn.Parameter(torch.rand(4, 4))
        return Function(lambda s, x: s.module(x @ s.weight), module=nn.Linear(4, 4), weight=weight)

    tuned = make()
    serves(exported(make()), {prefix + key: tensor for key, tensor in tuned.state_dict().items()}, tuned)


@pytest.mark.parametrize(
    ("dtype", "code", "columns"),
    [
        ("float8_e8m0fnu", "F8_E8M0", 4),
        ("float8_e4m3fnuz", "F8_E4M3FNUZ", 4),
        ("float8_e5m2fnuz", "F8_E5M2FNUZ", 4),
        ("float4_e2m1fn_x2", "F4", 8),
    ],
)
def test_the_small_floats_of_safetensors(dtype, code, columns, serves, tmp_path):
    def make(values):
        return Function(
            lambda s, x: x + s.buffer.view(torch.uint8), buffer=values.view(getattr(torch, dtype))
        )

    values = torch.arange(12, dtype=torch.uint8).view(3, 4)
    header = json.dumps({"buffer": {"dtype": code, "shape": [3, columns], "data_offsets": [0, 12]}}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(12)))
    serves(exported(make(torch.zeros_like(values))), tmp_path / "file", make(values))


@pytest.fixture
def published(tmp_path):
    """A model, and the paths of its weights in each form inside ``tmp_path / "site"``."""
    tuned, site = net(), tmp_path / "site"
    site.mkdir()
    write_checkpoint(site / "single", tuned.state_dict(), False)
    write_checkpoint(site / "sharded", tuned.state_dict(), True)
    torch.save(tuned.state_dict(), site / "tuned.pt")
    for name in ("artifact", "artifact.zip"):
        loader.save(exported(tuned), site / name)
    safetensors.torch.save_file(net().state_dict(), site / "artifact" / "model.safetensors")
    names = ["single", "single/model.safetensors", "sharded", "tuned.pt", "artifact", "artifact.zip"]
    return tuned, [*names, "artifact/graph.zip"]


@pytest.mark.servers
def test_weights_at_a_url(published, serves, refuses, tmp_path):
    pytest.importorskip("aiohttp")
    (tuned, names), program, site = published, exported(net()), tmp_path / "site"
    shutil.copy(site / "tuned.pt", site / "download")
    shutil.copy(site / "artifact.zip", site / "latest")
    with serve_folder(site) as server:
        for name in (*names, "download", "latest", "sharded/"):
            serves(program, f"{server.url}/{name}", tuned)
        refuses(program, f"{server.url}/absent", loader.NotFoundError, "neither graph.zip nor")


@pytest.mark.servers
def test_weights_on_the_hub_and_then_from_its_cache(published, serves, tmp_path):
    pytest.importorskip("huggingface_hub")
    (tuned, names), program, site = published, exported(net()), tmp_path / "site"
    with serve_hub() as hub:
        files = {p.relative_to(site).as_posix(): p.read_bytes() for p in site.rglob("*") if p.is_file()}
        hub.commits[hub.refs["main"]].update(files)
        options = {"endpoint": hub.url, "cache_dir": tmp_path / "cache", "token": "test"}
        for offline in (False, True):
            for name in names:
                settings = options | {"local_files_only": offline}
                serves(program, f"hf://org/repo/{name}", tuned, storage_options=settings)


def test_a_checkpoint_in_the_wrong_form_gets_its_remedy(saved):
    eager = nn.Linear(4, 2)
    path, state = saved(torch.export.export(eager, (X,))), eager.state_dict()
    for weights, message in (
        (
            {f"net.{key}": value for key, value in state.items()},
            "has 'net.bias' where the program has 'bias'",
        ),
        ({key: value.numpy() for key, value in state.items()}, "found ndarray, not a tensor"),
        (eager, "Pass its state dict"),
        ({"gamma": state["weight"], "bias": state["bias"]}, "its weights under other names"),
        ({"net": state, "epoch": 3, "options": {"rate": 0.1}}, r"dicts of tensors under \['net'\]"),
    ):
        with pytest.raises(loader.LoaderError, match=message):
            loader.load_module(path, weights=weights)


def test_a_file_that_is_no_checkpoint_gets_its_remedy(saved, tmp_path):
    eager = nn.Linear(4, 2)
    path = saved(torch.export.export(eager, (X,)))
    (tmp_path / "run" / "checkpoint-5").mkdir(parents=True)
    torch.save(eager.state_dict(), tmp_path / "run" / "checkpoint-5" / "pytorch_model.bin")
    torch.save({}, tmp_path / "run" / "training_args.bin")
    torch.save(eager, tmp_path / "whole.pt")
    np.savez(tmp_path / "arrays.npz", bias=np.ones(2))
    (tmp_path / "config.json").write_text("{}")
    messages = {
        "run": r"the checkpoints \['checkpoint-5'\]",
        "whole.pt": "it needs torch.nn.modules.linear.Linear",
        "arrays.npz": "Pass its tensors as a state dict",
        "config.json": "not an index of shards",
    }
    if hasattr(torch.jit, "save"):
        torch.jit.save(torch.jit.trace(eager, X), tmp_path / "traced.pt")
        messages["traced.pt"] = "is TorchScript"
    for name, message in messages.items():
        with pytest.raises(loader.LoaderError, match=message):
            loader.load_module(path, weights=tmp_path / name)
