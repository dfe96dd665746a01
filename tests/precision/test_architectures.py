"""Whole models in other dtypes: at most twice the error of the eager model built in the coarser one.

By default each small model takes one IR. --full takes all three, and --pretrained the real checkpoints.
"""

import copy
import math

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import loader
from tests.support import models
from tests.support.oracle import IRS, in_ir
from tests.support.precision import assert_values_are_true, cast

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
DECODER = {**models.SMALL_ENCODER, "num_hidden_layers": 1, "vocab_size": 100}
OTHERS = {
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 100},
    ),
    "bloom": ("BloomForCausalLM", {"hidden_size": 32, "n_layer": 1, "n_head": 4, "vocab_size": 100}),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "num_key_value_heads": 2, "head_dim": 8}),
    "convnext": ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
NAMES = [*models.FAMILIES, *OTHERS, "diffusion"]


class Diffusion(nn.Module):
    """A U-Net of one level, with sinusoidal time steps and attention."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(32, 16), nn.SiLU(), nn.Linear(16, 16))
        self.down, self.norm = nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.up = nn.Conv2d(19, 3, 3, padding=1)

    def forward(self, sample, step):
        angles = step[:, None].float() * torch.exp(-math.log(10000) * torch.arange(16) / 16)
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1).to(sample.dtype))
        x = nn.functional.silu(self.norm(self.down(sample) + time[:, :, None, None]))
        tokens = x.flatten(2).transpose(1, 2)
        x = x + self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)
        return (self.up(torch.cat([nn.functional.interpolate(x, scale_factor=2), sample], 1)),)


class Potential(nn.Module):
    """Pair energies over a radial basis, and forces as their gradient."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.arange(1, 9) * math.pi / 5)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.LayerNorm(16), nn.Linear(16, 1))

    def forward(self, positions, pairs):
        positions = positions.detach().requires_grad_()
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1, keepdim=True)
        edges = self.net((distances * self.frequencies).sin() / distances) * torch.exp(-distances)
        energy = (
            torch.zeros(len(positions), 1, dtype=torch.float64).to(edges).index_add(0, pairs[0], edges).sum()
        )
        return energy, -torch.autograd.grad(energy, positions)[0]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = list(models.FAMILIES) if metafunc.config.getoption("--pretrained") else NAMES
        cases = [(name, IRS[index % 3], F32) for index, name in enumerate(names)]
        cases += [("smollm2", "core", F16), ("bert", "training", BF16)]
        if metafunc.config.getoption("--full"):
            cases = [(name, ir, old) for name in names for ir in IRS for old in (F32, F16, BF16)]
        metafunc.parametrize(
            ("name", "ir", "old"), cases, ids=lambda value: str(value).removeprefix("torch.")
        )


def build(name, pretrained):
    """The model in float32, and long inputs with padding."""
    torch.manual_seed(0)
    if name == "diffusion":
        return Diffusion().eval(), {"sample": torch.randn(2, 3, 16, 16), "step": torch.tensor([999, 513])}
    if name in OTHERS:
        cls = getattr(transformers, OTHERS[name][0])
        model = cls(cls.config_class(**OTHERS[name][1])).eval()
        model.config.use_cache = False
    else:
        model = models.build(name, pretrained).float()
    length = 300
    inputs = models.inputs(
        {"bloom": "gpt2", "gemma2": "gpt2", "convnext": "resnet"}.get(name, name), model, 2, length
    )
    if name == "t5":
        inputs["use_cache"] = False
    if "input_ids" in inputs:
        inputs["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length - 40]])).long()
    return model, inputs


def built_in(model, dtype):
    """As from_pretrained(dtype=) gives it: buffers outside the state dict keep their dtype."""
    twin, saved = copy.deepcopy(model), model.state_dict()
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        if name in saved and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return twin


def error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


def first(model, inputs, dtype):
    with torch.no_grad():
        return pytree.tree_leaves(model(**cast(inputs, dtype)))[0]


def parameter_bytes(module):
    return sum(parameter.untyped_storage().nbytes() for parameter in module.parameters())


def test_the_error_is_at_most_twice_eagers(name, ir, old, saved, request, record_property):
    model, inputs = build(name, request.config.getoption("--pretrained"))
    recorded, exact = built_in(model, old), first(model, inputs, F32)
    # torch cannot decompose GPT-2 around the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH) if (name, ir) == ("gpt2", "core") else torch.no_grad():
        path = saved(in_ir(torch.export.export(recorded, (), cast(inputs, old)), ir))
    for new in (BF16, F16) if old == F32 else (F32,):
        coarser = new if old == F32 else old
        module = loader.load_module(path, dtype=new)
        actual = first(module, inputs, new)
        assert actual.dtype == new and {parameter.dtype for parameter in module.parameters()} == {new}
        assert parameter_bytes(module) * old.itemsize == parameter_bytes(recorded) * new.itemsize
        ratio = error(actual, exact) / error(first(built_in(model, coarser), inputs, coarser), exact)
        record_property(f"to {new}", ratio)
        assert ratio <= 2
    assert_values_are_true(loader.load(path, dtype=new), (), cast(inputs, new))


@pytest.mark.parametrize("ir", IRS)
def test_a_float64_potential_gives_its_forces_in_float32(ir, saved, record_property):
    model, positions = Potential().double(), 4 * torch.rand(40, 3, dtype=F64)
    pairs = (~torch.eye(40, dtype=torch.bool)).nonzero().T.contiguous()
    traced = make_fx(model)(positions, pairs)
    path = saved(in_ir(torch.export.export(traced, (positions, pairs)), ir))
    exact, eager = model(positions, pairs)[1], copy.deepcopy(model).float()(positions.float(), pairs)[1]
    energy, forces = loader.load_module(path, dtype=F32)(positions.float(), pairs)
    record_property("to float32", error(forces, exact) / error(eager, exact))
    assert energy.dtype == forces.dtype == F32 and error(forces, exact) <= 2 * error(eager, exact)
    program = loader.load(path, dtype=F32)
    assert_values_are_true(program, (positions.float(), pairs))
    assert "float64" not in program.graph_module.code
