"""Six model families: small versions by default, the real checkpoints with --pretrained."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import loader
from tests.support import models
from tests.support.oracle import (
    FIXTURES,
    IRS,
    SECOND,
    SECOND_TYPE,
    T4,
    all_weights,
    assert_same,
    both,
    export_on_fake,
    in_ir,
    needs_simulator,
    python,
    to,
)

CLOSE = {"atol": 2e-3, "rtol": 2e-3}
RECEIVER = """
import sys, torch, loader
torch.set_num_threads(1)
path, (inputs, expected) = sys.argv[1], torch.load(sys.argv[2])
def check(model):
    with torch.no_grad():
        output = model(**inputs)
    assert list(output.keys()) == list(expected)
    for index, (key, tensor) in enumerate(expected.items()):
        assert output[key] is getattr(output, key) is output[index] and torch.equal(output[key], tensor)
    assert output.hidden_states is None if "encoder_last_hidden_state" not in output else True
check(loader.load_module(path, "cpu"))
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
check(loader.load(path, "cpu").module())
assert "transformers" not in sys.modules
"""


@pytest.fixture(scope="module", params=models.FAMILIES)
def family(request):
    name = request.param
    model = models.build(name, request.config.getoption("--pretrained")).float()
    example, other = models.inputs(name, model, 2, 6), models.inputs(name, model, 3, 9)
    with torch.no_grad():
        return model, example, models.export(model, example), other, model(**other)


def check(path, device, inputs, expected):
    for loaded in both(path, device):
        with torch.no_grad():
            output = loaded(**to(inputs, device))
        assert type(output) is type(expected)
        assert_same(output, expected, device=device, **CLOSE)


def test_a_process_without_transformers_gets_the_same_bits(family, saved, tmp_path):
    model, _, program, inputs, expected = family
    with torch.no_grad():
        torch.save((inputs, dict(program.module()(**inputs))), tmp_path / "io.pt")
    path = saved(program)
    python(RECEIVER, path, tmp_path / "io.pt")
    check(path, "cpu", inputs, expected)
    assert list(loader.load_module(path).state_dict()) == list(model.state_dict())


def test_shards_open_with_plain_safetensors(family, saved):
    model, _, program, _, _ = family
    stored = {
        k: v
        for shard in saved(program).glob("*.safetensors")
        for k, v in safetensors.torch.load_file(shard).items()
    }
    for name, parameter in model.named_parameters():
        assert torch.equal(stored[name], parameter)


@pytest.mark.parametrize("ir", IRS)
def test_cpu_to_second_device(family, ir, saved):
    model, example, program, inputs, expected = family
    if ir == "core" and model.config.model_type == "gpt2":
        # torch cannot decompose GPT-2 around the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH):
            program = models.export(model, example)
    check(saved(in_ir(program, ir)), SECOND, inputs, expected)


def test_through_a_pt2(family, tmp_path):
    _, _, program, inputs, expected = family
    torch.export.save(program, tmp_path / "model.pt2")
    check(tmp_path / "model.pt2", "cpu", inputs, expected)


@pytest.mark.gpu  # torch 2.16 asks the driver when it indexes a fake CUDA tensor.
def test_fake_cuda_to_cpu(family, saved):
    model, example, _, inputs, expected = family
    program = export_on_fake(model, (), example, exporter=models.export)
    check(saved(program, weights=all_weights(model)), "cpu", inputs, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("ir", IRS)
def test_cuda_to_cpu(family, ir, saved):
    model, example, _, inputs, expected = family
    program = in_ir(models.export(copy.deepcopy(model).cuda(), to(example, "cuda")), ir)
    check(saved(program), "cpu", inputs, expected)


@needs_simulator
@pytest.mark.parametrize("ir", IRS)
def test_h100_to_t4_in_half_precision(family, ir, saved):
    model, example, _, inputs, _ = family
    model = copy.deepcopy(model).to("cuda", torch.float16)
    path = saved(in_ir(models.export(model, models.halved(example, "cuda")), ir))
    with torch.cuda.device(T4), torch.no_grad():
        inputs = models.halved(inputs, T4)
        expected = model.to(T4)(**inputs)
        # Decompositions round at other places than eager does.
        tolerance = 0.02 * expected[0].abs().max().item()
        for loaded in both(path, T4):
            assert_same(loaded(**inputs), expected, atol=tolerance, rtol=0.02)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("families/*.zip")), ids=lambda path: path.stem)
def test_a_half_precision_core_aten_trace_of_cuda_runs_on_the_cpu(path):
    stored = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    expected = stored.pop("expected")
    assert loader.inspect(path).programs["model"].devices == ["cuda:0"]
    for loaded in both(path, "cpu"):
        with torch.no_grad():
            assert_same(loaded(**stored)[0], expected, atol=0.02 * expected.abs().max().item(), rtol=0.02)


def test_each_family_has_such_a_trace():
    assert {path.stem.partition("-")[0] for path in FIXTURES.glob("families/*.zip")} == set(models.FAMILIES)


def test_prefill_and_decode_share_weights_and_cache(request, saved):

    pretrained = request.config.getoption("--pretrained")
    family = models.FAMILIES["smollm2"]
    config = transformers.LlamaConfig(**{**family.small, "vocab_size": 40_000})
    model = models.build("smollm2", True) if pretrained else transformers.LlamaForCausalLM(config).eval()
    model, prompt = model.float(), torch.tensor([[5, 9, 31, 7, 22]])
    decoder, expected = models.with_static_cache(model, prompt)
    examples = {"prefill": prompt, "decode": prompt[:, :1]}
    with torch.no_grad():
        programs = {
            name: torch.export.export(
                decoder, (), {"input_ids": ids, "cache_position": torch.arange(ids.shape[1])}
            )
            for name, ids in examples.items()
        }
    path = saved(programs)
    assert sum(file.stat().st_size for file in path.iterdir()) < 1.05 * sum(
        p.nbytes for p in model.parameters()
    )
    for device in ("cpu", SECOND_TYPE):
        prefill, decode = (program.module() for program in loader.load_all(path, device).values())
        tokens, step, start = prompt, prefill, 0
        with torch.no_grad():
            for _ in range(8):
                inputs = {
                    "input_ids": tokens[:, start:],
                    "cache_position": torch.arange(start, tokens.shape[1]),
                }
                logits, step, start = step(**to(inputs, device)), decode, tokens.shape[1]
                tokens = torch.cat([tokens, logits[:, -1:].cpu().argmax(-1)], 1)
        assert torch.equal(tokens, expected)
