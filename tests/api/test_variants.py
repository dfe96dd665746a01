"""A graph for each kind of device, and equal weights that are stored once."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import loader
from loader.cli.commands import app
from tests.support.editing import edit, members
from tests.support.oracle import (
    FIXTURES,
    Function,
    all_weights,
    assert_behaves,
    assert_same,
    both,
    export,
    export_on_fake,
    on_cuda,
)

X = torch.randn(2, 256)


@torch.library.custom_op("variants::double", mutates_args=(), device_types="cuda")
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def branching(self, x):
    self.buffer.add_(1)
    y = self.layer(x) + self.buffer
    return y * 3 if x.is_cuda else y + torch.tensor([1.0, 2.0], dtype=x.dtype)[:, None]


def model():
    return Function(branching, layer=nn.Linear(256, 512), buffer=torch.zeros(512))


def pair(module, dtype=torch.float32):
    twin = on_cuda(module).to(dtype)
    return [torch.export.export(module, (X,)), torch.export.export(twin, (X.to("cuda", dtype),))], twin


def size(path):
    return sum(file.stat().st_size for file in path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, -1])
def test_each_device_gets_its_own_result(step, saved, tmp_path):
    module = model()
    programs, twin = pair(module)
    path = saved(programs[::step])
    assert size(path) < 1.05 * size(saved(programs[0]))
    loader.verify(path)
    loader.convert(path, tmp_path / "copy.zip")
    for source in (path, tmp_path / "copy.zip"):
        for loaded in (
            *both(source, "cpu"),
            loader.load_module(source, "cuda").cpu(),
            *both(source, {"cuda": "cpu"}),
        ):
            assert_behaves(loaded, module, (X,))
        for loaded in (*both(source, "auto"), loader.load_module(source, "cpu").cuda()):
            assert_behaves(loaded, twin, (X.cuda(),), device="cuda")
    loader.convert(path, tmp_path / "one", "cuda")
    assert list(loader.inspect(tmp_path / "one").programs) == ["model"]
    assert_behaves(loader.load_module(tmp_path / "one"), twin, (X.cuda(),), device="cuda")


@pytest.mark.gpu
def test_a_module_takes_its_present_weights_to_the_other_variant(saved):
    module = model()
    loaded = loader.load_module(saved(pair(module)[0]), "cpu")
    weight = loaded.layer.weight
    with torch.no_grad():
        for each in (loaded, module):
            each.layer.weight.mul_(2)
            each(X)
    for each in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), loaded):
        eager = copy.deepcopy(module)
        for device in ("cuda", "cpu", "cuda"):
            assert_same(each.to(device)(X.to(device)), eager.to(device)(X.to(device)), atol=1e-4, rtol=1e-4)
    assert loaded.layer.weight is weight and list(loaded.state_dict()) == list(module.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", [False, True])
def test_variants_in_two_dtypes(checkpoint, saved):
    module = model()
    programs, twin = pair(module, torch.float16)
    if checkpoint:
        module = model()
        twin = on_cuda(module).half()
    path = saved(programs, weights=module.state_dict() if checkpoint else None)
    for loaded in (*both(path, "cuda"), loader.load_module(path, "cpu").cuda()):
        assert_behaves(loaded, twin, (X.cuda().half(),), device="cuda", atol=1e-2, rtol=1e-2)
    assert_behaves(loader.load_module(path, "cpu"), module, (X,))
    assert_behaves(loader.load_module(path, "cuda").cpu(), module, (X,), atol=1e-2, rtol=1e-2)
    wide = loader.load_module(path, "cpu", dtype="float64").cuda()
    assert_behaves(wide, on_cuda(module).double(), (X.cuda().double(),), device="cuda", atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
def test_other_weights_under_one_name_are_never_mixed(saved):
    first, (_, second) = pair(model())[0][0], pair(other := model())[0]
    path = saved([first, second])
    assert_behaves(loader.load_module(path, "cuda"), on_cuda(other), (X.cuda(),), device="cuda")
    with pytest.raises(loader.RelocationError, match=r"weights of its own:\s+- layer.weight"):
        loader.load_module(path, "cpu").cuda()
    with pytest.raises(loader.UsageError, match=r"beyond their dtypes:\s+- layer.weight"):
        saved([first, pair(other, torch.float16)[0][1]])


def with_a_custom_kernel(saved):
    module = Function(
        lambda s, x: double(s.layer(x)) if x.is_cuda else s.layer(x) + 1, layer=nn.Linear(256, 4)
    )
    programs = [export_on_fake(module, (X,)), torch.export.export(module, (X,))]
    return module, saved({"main": programs, "other": export(lambda s, x: -x, X)}, weights=all_weights(module))


def test_an_untrusted_variant_does_not_stop_the_cpu(saved):
    module, path = with_a_custom_kernel(saved)
    for loaded in both(path, "cpu", name="main"):
        assert_behaves(loaded, module, (X,))
    assert list(loader.load_all(path, "cpu")) == ["main", "other"]
    # No variant was recorded on meta, and the first needs trust.
    assert loader.load_module(path, "meta", name="main")(X.to("meta")).shape == (2, 4)
    with pytest.raises(loader.UsageError, match=r"\['main', 'other'\]"):
        loader.load(path, "cpu", name="main#1")


@pytest.mark.gpu
def test_trust_holds_for_module_to(saved):
    module, path = with_a_custom_kernel(saved)
    loaded = loader.load_module(path, "cpu", name="main")
    with pytest.raises(loader.UntrustedError, match="variants.double"):
        loaded.cuda()
    assert_behaves(loaded, module, (X,))
    trusting = loader.load_module(path, "cpu", name="main", trusted=iter(["variants"])).cuda()
    assert_behaves(trusting, on_cuda(module), (X.cuda(),), device="cuda")


def test_variants_have_one_signature(saved):
    with pytest.raises(loader.UsageError, match="take or return different arguments"):
        saved([export(lambda s, x: x + 1, X), export(lambda s, x, y: x + y, X, X + 1)])
    with pytest.raises(loader.UsageError, match="is empty"):
        saved([])


@pytest.mark.parametrize("mmap", [False, True])
def test_equal_bytes_are_stored_once_and_stay_two_tensors(mmap, saved):
    module = model()
    path = saved({name: torch.export.export(copy.deepcopy(module), (X,)) for name in "ab"})
    assert size(path) < 1.05 * size(saved(torch.export.export(module, (X,))))
    assert json.loads(members(path / "graph.zip")["manifest.json"])["requires"] == {"shared-bytes": "0.2.0"}
    for program in loader.load_all(path, mmap=mmap).values():
        assert_behaves(program.module(), module, (X,))


def test_a_file_cannot_claim_any_number_of_copies(saved):
    path = saved(
        {name: torch.export.export(copy.deepcopy(module), (X,)) for module in [model()] for name in "ab"}
    )

    def multiply(contents):
        copy_, original = contents["copies"][0]
        contents["storages"].append(contents["storages"][copy_])
        contents["copies"].append([len(contents["storages"]) - 1, original])

    edit(path, multiply)
    with pytest.raises(loader.FormatError, match="cannot be a copy"):
        loader.verify(path)


def test_inspect_says_which_variant_is_taken():
    path = FIXTURES / "format-1-variants" / "branching.zip"
    for device, key in [("cuda", "model"), ("cpu", "model#1")]:
        printed = CliRunner().invoke(app, ["inspect", str(path), "--device", device, "--json"]).stdout
        assert json.loads(printed)["relocation"]["variants"] == {"model": key}
