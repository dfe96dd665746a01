"""The weights= argument."""

import json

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

X = torch.randn(3, 4)


def test_a_fake_program_takes_its_values_from_weights_and_never_invents_them(saved, tmp_path):
    module = CASES["tied"]().module
    program = export_on_fake(module, (X,))
    for loaded in both(saved(program, weights=all_weights(module)), "cpu"):
        assert_same(loaded(X), module(X))
    with pytest.raises(
        loader.WeightsError,
        match=r"(?s)net.0.bias: missing.*net.2.bias: expected float32 \[4\], found float64 \[4\]",
    ):
        saved(program, weights={"net.2.weight": torch.ones(4, 4), "net.2.bias": torch.ones(4).double()})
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
        assert_same(loaded(X.to(device)), tuned(X))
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
