"""What a trace assumes without a guard. Each call gives what eager gives, or raises an InputError."""

import contextlib
import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import loader
from tests.support import models
from tests.support.oracle import IRS, SECOND, Function, assert_same, both, default_dtype, export, in_ir

R = torch.randn


def by_default(self, n):
    def branch(n):
        return n / 7 + torch.ones(3)

    made = (
        torch.zeros(3),
        torch.full((2,), 0.1),
        torch.linspace(0, 1, 7),
        torch.arange(0, 1, 0.3),
        torch.eye(2),
    )
    promoted = (
        n / 3,
        2.5 * n,
        n.sqrt(),
        1.1 ** n.clamp(max=9),
        n * 1j,
        torch.where(n > 5, 0.1, 0.2),
        n > 300.5,
    )
    return made, promoted, torch.where(n > 5, n, 0.1), torch.cond(n.sum() > 0, branch, branch, (n,))


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("at_load", [False, True])
@pytest.mark.parametrize(
    ("traced", "running"), [("float64", "float32"), ("float32", "float64"), ("float32", "float16")]
)
def test_the_recorded_dtypes_hold_under_any_default(traced, running, at_load, ir, saved):
    n = torch.tensor([1, 301, 4099])
    with default_dtype(getattr(torch, traced)):
        program = in_ir(export(by_default, n), ir)
        expected = program.module()(n)
        assert_same(expected, by_default(None, n))
    with default_dtype(getattr(torch, running)) if at_load else contextlib.nullcontext():
        loaded = both(saved(program))
        decomposed = loader.load(saved(program)).run_decompositions({}).module()
    with default_dtype(getattr(torch, running)):
        for module in [*loaded, decomposed] if at_load else loaded:
            assert_same(module(n), expected, exact=True)


def test_the_default_device_changes_nothing(saved):
    module, x = Function(lambda s, x: x.view(-1) + torch.ones(6)), R(3, 2)
    expected, path = module(x), saved(torch.export.export(module, (x,)))
    with torch.device("meta"):
        for loaded in both(path):
            assert_same(loaded(x.t().contiguous().t()), expected)


@pytest.mark.parametrize("given", [torch.uint8, torch.bool, torch.float64, torch.bfloat16, torch.int64])
def test_another_dtype_is_refused(given, saved):
    for loaded in both(saved(export(lambda s, x: x.float() * x, R(3)))):
        with pytest.raises(
            loader.InputError, match=r"args\[0\]|args_0 has the dtype .* exported for float32"
        ):
            loaded(torch.ones(3, dtype=given))


def test_a_narrower_signed_integer_is_widened(saved):
    n = torch.tensor([100_000, 3])
    for loaded in both(saved(export(lambda s, n: n * n, n))):
        assert_same(loaded(n.int()), n * n)
        with pytest.raises(loader.InputError, match="uint8"):
            loaded(n.byte())


def test_the_callers_autocast(saved):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), R(2, 4)
    casting = Function(lambda s, x: s.model(x).float(), model=model)
    plain, refusing = (both(saved(torch.export.export(module, (x,)))) for module in (model, casting))
    with torch.autocast("cpu", torch.bfloat16):
        for loaded in plain:
            assert_same([loaded(x), loaded(x.bfloat16())], [model(x), model(x.bfloat16())], exact=True)
            with pytest.raises(loader.InputError, match="float16"):
                loaded(x.half())
        for loaded in refusing:
            with pytest.raises(loader.InputError, match="outside torch.autocast"):
                loaded(x)


def layouts(x):
    """The same values in other memory."""
    order = list(range(x.dim()))[::-1]
    yield x.permute(order).contiguous().permute(order)
    yield torch.stack([x, x], -1)[..., 0]
    yield torch.stack([x * 0, x])[1]
    yield x.contiguous(memory_format=torch.channels_last)
    yield x.contiguous()


STRIDED = {
    "view": lambda s, x: x.contiguous().view(-1) * 2,
    "derived": lambda s, x: (x + 1).contiguous().view(2, -1),
    "as_strided": lambda s, x: x.contiguous().as_strided((5, 3), (2, 7)) + 0,
    "bits": lambda s, x: x.contiguous().view(torch.int16) + 0,
    "diagonal": lambda s, x: x.diagonal(1, 2, 3) + x.unfold(3, 3, 1).sum(),
    "convolution": lambda s, x: s.conv(x).flatten(1),
    "norm": lambda s, x: F.group_norm(x, 3).flatten(1),
    "attention": lambda s, x: F.scaled_dot_product_attention(x, x, x),
    "region": lambda s, x: torch.cond(
        x.sum() > 0, lambda x: x.contiguous().view(-1) + 1, lambda x: x.flatten() * 2, (x,)
    ),
}


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("example", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", STRIDED)
def test_any_strides_give_eagers_result(name, example, ir, saved):
    module, x = Function(STRIDED[name], conv=nn.Conv2d(3, 2, 2)), R(2, 3, 4, 4)
    for loaded in both(saved(in_ir(torch.export.export(module, (x.contiguous(memory_format=example),)), ir))):
        for given in layouts(x):
            assert_same(loaded(given), module(given), atol=1e-5, rtol=1e-5)


def test_an_input_is_copied_only_where_that_is_needed(saved):
    x = R(3, 2).t()
    program = export(
        lambda s, a, b: (a[0], s.linear(a).view(-1), b.view(-1)), R(2, 3), R(2, 3), linear=nn.Linear(3, 3)
    )
    for loaded in both(saved(program)):
        other = R(2, 3)
        row, _, flat = loaded(x, other)
        assert (row.data_ptr(), flat.data_ptr()) == (x.data_ptr(), other.data_ptr())


@pytest.mark.parametrize("ir", IRS)
def test_a_write_to_an_input_in_another_layout_is_refused(ir, saved):
    """These two models differ on such an input, and export to the same graph."""
    functions = lambda s, x, y: x.add_(y), lambda s, x, y: x.contiguous().add_(y)
    first, second = (in_ir(export(function, R(2, 3), R(2, 3)), ir) for function in functions)
    assert first.graph_module.code == second.graph_module.code
    for loaded in both(saved(first)):
        x, y = torch.zeros(3, 2).t(), torch.ones(3, 2).t()
        with pytest.raises(loader.InputError, match=r"writes to args_0.*Pass args_0.clone"):
            loaded(x, y)
        assert not x.any()
        loaded(x := x.contiguous(), y)
        assert x.all()


def test_a_region_that_writes_to_a_buffer_leaves_the_input_free(saved):
    def function(self, x):
        with torch.no_grad():
            self.buffer.add_(x)
        return self.buffer * 2

    for loaded in both(saved(export(function, R(2, 3), buffer=torch.zeros(2, 3)))):
        x = R(3, 2).t()
        assert_same(loaded(x), x * 2)


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_declared_minimum_holds(strict, ir, saved):
    def program(size):
        module = Function(lambda s, x: x * 2)
        return in_ir(torch.export.export(module, (R(4),), dynamic_shapes=(({0: size},),), strict=strict), ir)

    for size, least in [
        (Dim("q", min=2), 2),
        (Dim("q", min=1), 1),
        (Dim("q"), 0),
        (Dim.AUTO, 0),
        (Dim.DYNAMIC, 0),
    ]:
        for loaded in both(saved(loader.load(saved(program(size))))):
            for length in range(3):
                refusal = pytest.raises(loader.InputError, match=f"(>=|at least) {least}")
                with refusal if length < least else contextlib.nullcontext():
                    assert_same(loaded(torch.ones(length)), torch.ones(length) * 2)


@pytest.mark.parametrize("form", ["artifact", "no examples", "pt2", "copy"])
def test_one_example_for_several_inputs(form, saved, tmp_path):
    module, x = Function(lambda s, q, k, v: q + 2 * k + 3 * v), R(3)
    program = torch.export.export(module, (x, x, x))
    torch.export.save(program, tmp_path / "model.pt2")
    path = tmp_path / "model.pt2" if form == "pt2" else saved(program, examples=form != "no examples")
    for loaded in (
        [copy.deepcopy(loader.load_module(path).to(SECOND)).cpu()] if form == "copy" else both(path)
    ):
        y = R(3)
        assert_same([loaded(y, y, y), loaded(y, y.clone(), y)], [module(y, y, y)] * 2)
        with pytest.raises(loader.InputError, match="args_1 and args_2 were one tensor at export.*clone"):
            loaded(y, x, y)


def test_an_unused_input_is_no_twin(saved):
    for loaded in both(saved(export(lambda s, a, b: b + 1, torch.ones(3), torch.ones(3)))):
        assert_same(loaded(R(3), torch.zeros(3)), torch.ones(3))


def test_inputs_that_overlap_what_a_functional_graph_writes(saved):
    def function(self, a, b):
        a.add_(1)
        self.buffer.add_(1)
        return a + b

    program = export(function, R(3), R(3), buffer=torch.zeros(3))
    for loaded in both(saved(program)):
        x = torch.zeros(3)
        assert_same(loaded(x, x), torch.full((3,), 2.0))
    for loaded in both(saved(program.run_decompositions())):
        x = torch.zeros(9)
        for a, b in [(x[:3], x[:3]), (x[:3], x[2:5]), (x[:3], loaded.buffer)]:
            with pytest.raises(loader.InputError, match="args_1 shares memory with"):
                loaded(a, b)
        assert_same(loaded(x[1:4], x[::4]), torch.ones(3))


@pytest.mark.parametrize("ir", IRS)
def test_a_model_that_moves_its_input_takes_it_from_any_device(ir, saved):
    module = Function(lambda s, x: s.layer(x[None].to(s.layer.weight.device)), layer=nn.Linear(3, 3))
    x = R(3)
    path = saved(in_ir(torch.export.export(module, (x,)), ir))
    for loaded in (*both(path, SECOND), loader.load_module(path).to(SECOND)):
        assert_same(loaded(x), module(x), device=SECOND)
    for loaded in both(saved(in_ir(torch.export.export(module.layer, (x,)), ir)), SECOND):
        with pytest.raises(loader.InputError, match="input is on cpu"):
            loaded(x)


@pytest.mark.parametrize("strict", [False, True])
def test_a_static_cache_runs_with_gradients_on(strict, saved):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**models.FAMILIES["smollm2"].small)).eval()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 16}
    )
    ids = torch.tensor([[5, 9]])
    steps = [{"input_ids": ids[:, [n]], "cache_position": torch.tensor([n])} for n in range(2)]
    program = torch.export.export(TorchExportableModuleWithStaticCache(model), (), steps[0], strict=strict)
    for loaded in (*both(saved(program)), loader.move(program, "cpu").module()):
        assert_same(torch.cat([loaded(**step) for step in steps], 1), model(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_write_that_only_no_grad_allows_says_so(saved):
    with torch.no_grad():
        program = export(lambda s, x: s.weight.add_(x) * 2, R(3), weight=nn.Parameter(R(3)))
    for loaded in both(saved(program)):
        with pytest.raises(loader.InputError, match=r"under torch.no_grad\(\)"):
            loaded(R(3))


def test_vmap_over_dynamic_sizes(saved):
    module = Function(lambda s, x: x.float().view(x.shape[0], -1) * x.numel())
    program = torch.export.export(module, (R(3, 2, 2),), dynamic_shapes=(({0: Dim.AUTO},),))
    for loaded in both(saved(program)):
        x = R(4, 5, 2, 2)
        for dim in (0, 1):
            assert_same(torch.vmap(loaded, dim)(x), torch.vmap(module, dim)(x))


def test_compilers_trace_the_checks_too(saved):
    module, x = Function(lambda s, x, n: x.contiguous().view(-1) * n), R(2, 3)
    loaded = loader.load_module(saved(torch.export.export(module, (x, torch.tensor(3)))))
    args = R(3, 2).t(), torch.tensor(2, dtype=torch.int32)
    assert_same(torch.compile(loaded, fullgraph=True, backend="eager")(*args), module(*args))
    assert_same(torch.export.export(loaded, args).module()(*args), module(*args))


def test_wrong_arguments_are_listed(saved):
    class Model(nn.Module):
        def forward(self, x, *, mask):
            return x * mask

    x = R(2)
    for loaded in both(saved(torch.export.export(Model(), (x,), {"mask": x + 1}))):
        for args, kwargs in [
            ((x,), {}),
            ((x, x), {}),
            ((x,), {"mask": x, "other": 1}),
            ((x,), {"x": x, "mask": x}),
        ]:
            with pytest.raises(loader.InputError, match=r"takes the arguments \(x, \*, mask\)") as error:
                loaded(*args, **kwargs)
            assert isinstance(error.value, TypeError)


def test_a_cache_of_the_same_class_says_what_differs(saved):
    class Cache:
        def __init__(self, *layers):
            self.layers = list(layers)

    torch.utils._pytree.register_pytree_node(
        Cache,
        lambda cache: (cache.layers, None),
        lambda layers, _: Cache(*layers),
        serialized_type_name="tests.Cache",
        flatten_with_keys_fn=lambda c: (
            [(torch.utils._pytree.SequenceKey(i), t) for i, t in enumerate(c.layers)],
            None,
        ),
    )
    for loaded in both(saved(export(lambda s, cache: sum(cache.layers), Cache(R(1), R(1))))):
        with pytest.raises(loader.InputError, match="of length 2, and got a tests.Cache of 1 items"):
            loaded(Cache(R(1)))
        with pytest.raises(loader.InputError, match="has not registered as a pytree"):
            loaded(type("Cache", (), {})())


# Each step takes two earlier float tensors of one shape, and an integer tensor of that shape.
STEPS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a * (n / 7),
    lambda a, b, n: a + torch.linspace(0, 1, 4),
    lambda a, b, n: a.contiguous().view(-1).flip(0).view(a.shape),
    lambda a, b, n: a.contiguous().view(-1, 2, 2).transpose(1, 2).flatten(1),
    lambda a, b, n: a.t().t(),
    lambda a, b, n: a.softmax(1),
    lambda a, b, n: a @ torch.eye(4, dtype=a.dtype),
    lambda a, b, n: a.add_(1),
    lambda a, b, n: (a[:, ::2].mul_(2), a)[1],
    lambda a, b, n: a.masked_fill(n > 2.5, 0.1),
    lambda a, b, n: a + a.unfold(1, 2, 1).sum(),
]
VARIATIONS = [
    *[lambda x, y, n: (x, y, n)] * 2,
    lambda x, y, n: (x.t().contiguous().t(), y, n),
    lambda x, y, n: (x, torch.cat([y, y], 1)[:, 4:], n.t().contiguous().t()),
    lambda x, y, n: (torch.cat([y, x])[len(x) :], y, n.int()),
    lambda x, y, n: (x, y[:1].expand_as(x), n),
    lambda x, y, n: (x, x, n),
    lambda x, y, n: ((both := torch.cat([x, y[:1]]))[: len(x)], both[1 : len(x) + 1], n),
    lambda x, y, n: (x.to(torch.uint8), y, n),
    lambda x, y, n: (x, y.double(), n.short()),
]


@pytest.mark.parametrize("seed", range(45))
def test_random_programs_and_calls(seed, saved):
    rng = random.Random(seed)
    steps = [
        (rng.choice(STEPS), rng.randrange(2 + i), rng.randrange(2 + i)) for i in range(rng.randint(2, 6))
    ]

    def function(self, x, y, n):
        tensors = [x, y]
        for step, a, b in steps:
            tensors.append(step(tensors[a], tensors[b], n))
        return tensors[-1], tensors[-2] + 0

    def inputs(rows):
        torch.manual_seed(seed)
        return R(rows, 4), R(rows, 4), torch.randint(9, (rows, 4))

    traced = rng.choice([torch.float32, torch.float64])
    with default_dtype(traced), torch.set_grad_enabled(rng.random() < 0.5):
        program = in_ir(export(function, *inputs(5), dynamic=({0: Dim.AUTO},) * 3), IRS[seed % 3])
    loaded, answered = both(saved(program)), 0
    for vary in VARIATIONS:
        rows, running = rng.choice([1, 2, 7]), rng.choice([torch.float32, torch.float64, torch.bfloat16])
        mode = rng.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])
        for module in loaded:
            with default_dtype(traced):
                ours, theirs = vary(*inputs(rows)), vary(*inputs(rows))
            try:
                with default_dtype(running), mode():
                    actual = module(*ours)
            except loader.InputError:
                assert_same(ours, theirs, exact=True)
                continue
            with default_dtype(traced):
                assert_same((actual, ours), (function(None, *theirs), theirs), atol=1e-4, rtol=1e-4)
            answered += 1
    assert answered >= 2
