"""Calls that recur run a lean function. Nothing but the time may tell it from the graph as recorded."""

import contextlib
import copy
import gc
import io
import random
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils import _pytree as pytree

import loader
from loader.module import runner
from tests.support import models
from tests.support.calls import WARM, assert_identical, operators_called, warmed, watched
from tests.support.cases import CASES
from tests.support.oracle import IRS, SECOND, Function, assert_same, export, in_ir, python

pytestmark = pytest.mark.filterwarnings("error:Calls of this program")
R, AUTO = torch.randn, torch.export.Dim.AUTO


def loaded(program, device=None):
    loader.save(program, stream := io.BytesIO())
    return loader.load_module(io.BytesIO(stream.getvalue()), device)


def outcome(module, args, kwargs):
    """All that a call leaves behind. The caller then writes to the outputs, which must not reach the next call."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    state = list(module.buffers())
    versions = [tensor._version for tensor in state]
    torch.manual_seed(1)
    outputs = module(*args, **kwargs)
    counted = [tensor._version > before for tensor, before in zip(state, versions, strict=True)]
    return outputs, args, kwargs, state, counted, torch.get_rng_state()


def assert_calls_agree(program, calls, mode=torch.no_grad):
    """Returns the module whose calls were free to become lean."""
    module, plain = loaded(program), loaded(program)
    with mode():
        for args, kwargs in calls:
            actual = outcome(module, args, kwargs)
            with watched():
                expected = outcome(plain, args, kwargs)
            assert_identical(actual, expected)
            for tensor in pytree.tree_leaves((actual[0], expected[0])):
                if torch.is_tensor(tensor) and tensor.is_contiguous() and not tensor.requires_grad:
                    tensor.fill_(1)
    return module


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_program(name):
    case = CASES[name]()
    program = case.export()
    sizes = [8] * WARM + ([12, 16, 20, 24] * 3 if case.dynamic else [8])
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
        assert_calls_agree(program, map(case.inputs, sizes), mode)


@pytest.mark.parametrize(("name", "ir"), [("smollm2", "training"), ("bert", "core"), ("resnet", "training")])
def test_models(name, ir):
    model = models.build(name)
    program = in_ir(models.export(model, models.inputs(name, model, 2, 8)), ir)
    shapes = [(1, 1)] * WARM + [(batch, 3 + batch) for batch in range(1, 11)] + [(2, 5)] * 2 * WARM
    assert_calls_agree(program, (((), models.inputs(name, model, *shape)) for shape in shapes))


@pytest.mark.parametrize("ir", ["training", "core"])
def test_attention_with_rows_that_are_masked_or_not_a_number(ir):
    function = lambda s, x, mask: nn.functional.scaled_dot_product_attention(s.net(x).relu(), x, x, mask)
    x, mask = R(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril()
    program = in_ir(export(function, x, mask, net=nn.Linear(8, 8)), ir)
    odd = [(x, mask.tril(-1)), (x.index_fill(2, torch.tensor([2]), torch.nan), mask.tril(-1))]
    assert_calls_agree(program, [(args, {}) for args in [(x, mask)] * WARM + odd])


@pytest.mark.parametrize("ir", ["training", "functional"])
@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (2, 3, 1, 1), (2, 3, 9, 9)])
def test_batch_norm_over_an_operand_that_is_dead_or_not(shape, ir):
    def function(self, x):
        kept = self.net(x)
        return self.norm(kept) + kept, self.norm(self.net(x) + 1).relu()

    norm = nn.BatchNorm2d(3)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.detach().uniform_(0.5, 2)
    program = in_ir(export(function, R(shape), net=nn.Conv2d(3, 3, 3, padding=1), norm=norm.eval()), ir)
    for mode in (torch.inference_mode, torch.no_grad):
        assert_calls_agree(program, (((R(shape),), {}) for _ in range(WARM + 1)), mode)


STEPS = [
    lambda a, b: a.t(),
    lambda a, b: a[:, :].view_as(a),
    lambda a, b: a.reshape(2, 8).reshape(4, 4),
    lambda a, b: a.contiguous(),
    lambda a, b: a.clone(),
    lambda a, b: a.to(torch.float32),
    lambda a, b: a.detach(),
    lambda a, b: a[1:2].expand(4, 4) * 1,
    lambda a, b: torch.cat([a, b])[2:6],
    lambda a, b: torch.cat(a.split(2, 1)[::-1], 1),
    lambda a, b: nn.functional.dropout(a, 0.5, training=False),
    lambda a, b: a + torch.rand(4, 4),
    lambda a, b: a + b,
    lambda a, b: a * b.t(),
    lambda a, b: a[0] * b,
    lambda a, b: a / 3 - 0.1,
    lambda a, b: a.sigmoid(),
    lambda a, b: nn.functional.linear(a.reshape(2, 2, 4), b).sin().view(4, 4),
    lambda a, b: (a @ b.t()).tanh(),
    lambda a, b: a - a.mean(-1, keepdim=True),
    lambda a, b: a.cumsum(0).t().flatten().view(4, 4),
    lambda a, b: torch.ones(4, 4),
    lambda a, b: torch.arange(16.0).view(4, 4).t(),
    lambda a, b: a.select_scatter(b[0], 0, 1),
    lambda a, b: a.add_(1),
    lambda a, b: (a[1].copy_(b[2] + 1), a)[1],
    lambda a, b: (a[1:, 2][:2].mul_(2), b)[1],
    lambda a, b: a.index_copy_(0, torch.arange(2), b[2:].sin()),
]


def random_program(seed):
    def function(self, x, y):
        chance, values = random.Random(seed), [x, y, self.buffer, self.buffer_cache[1]]
        for _ in range(14):
            values.append(chance.choice(STEPS)(chance.choice(values[-5:]), chance.choice(values)))
        return values[-1], *chance.sample(values, 2)

    return export(function, R(4, 4), R(4, 4).t(), buffer=R(4, 4), buffer_cache=R(2, 4, 4))


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(300 if metafunc.config.getoption("--full") else 9))


def test_random_programs_of_views_and_writes(seed):
    program = random_program(seed)
    # torch fails to functionalize a few of them.
    with contextlib.suppress(ValueError):
        program = in_ir(program, IRS[seed % 3])
    assert_calls_agree(program, (((R(4, 4), R(4, 4).t()), {}) for _ in range(WARM + 2)))


ROW_STEPS = [
    lambda s, a, b: s.net(a),
    lambda s, a, b: s.net(a) * s.net(b).sigmoid(),
    lambda s, a, b: (a @ b.mT * 0.5).softmax(-1) @ b,
    lambda s, a, b: (a.mT * 0.3).mT @ s.net.weight,
    lambda s, a, b: nn.functional.scaled_dot_product_attention(a, b, b, s.buffer_mask),
    lambda s, a, b: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-6),
    lambda s, a, b: nn.functional.gelu(a) + b,
    lambda s, a, b: a.double().tanh().to(a.dtype),
    lambda s, a, b: a + b[0],
    lambda s, a, b: a - b[:1],
    lambda s, a, b: a * b[:, :1].sin(),
    lambda s, a, b: a * b[:1, :1].cos() + s.net.bias,
    lambda s, a, b: a + a.sum(1, keepdim=True),
    lambda s, a, b: a.softmax(1),
    lambda s, a, b: torch.where(a > 0, a, b),
    lambda s, a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda s, a, b: a.add_(1),
    lambda s, a, b: s.buffer.add_(a.tanh()) + b,
]


def test_random_programs_of_products_and_rows(seed):
    def function(self, x):
        chance, values = random.Random(seed), [x, self.net(x)]
        for _ in range(12):
            values.append(chance.choice(ROW_STEPS)(self, chance.choice(values[-2:]), chance.choice(values)))
        return self.net(values[-1]), chance.choice(values)

    shape = [(1, 1, 19), (1, 3, 19), (3, 1, 19), (3, 3, 19), (1, 2, 3, 19), (2, 2, 1, 19), (2, 3, 3, 19)][
        seed % 7
    ]
    dtype = torch.bfloat16 if seed % 4 == 3 else torch.float32
    mask = torch.ones(shape[-2], shape[-2], dtype=torch.bool).tril()
    eager = Function(function, net=nn.Linear(19, 19), buffer=R(shape), buffer_mask=mask).to(dtype)
    program = in_ir(torch.export.export(eager, (R(shape, dtype=dtype),)), "core")
    assert_calls_agree(program, (((R(shape, dtype=dtype),), {}) for _ in range(WARM + 1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("overload", ["Scalar", "Tensor"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_arithmetic_with_a_number_rounds_the_same_in_place(name, overload, dtype):
    op, x = getattr(getattr(torch.ops.aten, name), overload), R(9, 33, dtype=dtype)

    def function(self, x):
        self.buffer = op(self.buffer, 0.4204482)
        return op(x.sin(), 0.4204482)

    program = in_ir(export(function, x, buffer=x.clone()), "functional")
    assert_calls_agree(program, [((x,), {})] * (WARM + 1))


@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 3, 4)])
@torch.no_grad()
def test_batches_stay_merged_between_products(shape):
    def function(self, x):
        for _ in range(3):
            x = x + self.net(self.net(x).sigmoid() * x.sum(-1, keepdim=True))
        return self.net(x)

    module = warmed(loaded(in_ir(export(function, R(shape), net=nn.Linear(4, 4)), "core")), R(shape))
    called = operators_called(module, R(shape))
    assert called["linear"] == 7 and called["as_strided"] <= 2


@pytest.mark.parametrize("ir", IRS)
@torch.no_grad()
def test_one_step_of_a_cache_takes_any_index_that_indexing_does(ir):
    def function(self, x, at):
        self.buffer[:, at] = x
        return self.buffer.sum(1)

    program = in_ir(export(function, R(2, 1, 4), torch.tensor([0]), buffer=torch.zeros(2, 8, 4)), ir)
    module = assert_calls_agree(
        program, (((R(2, 1, 4), torch.tensor([at])), {}) for at in [*range(WARM), -2])
    )
    assert "index_copy_" in operators_called(module, R(2, 1, 4), torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        module(R(2, 1, 4), torch.tensor([8]))


@torch.no_grad()
def test_what_does_nothing_is_left_out():
    def function(self, x):
        y = nn.functional.dropout(x.to(torch.float32), training=False)[:, :].view(2, 2, 3).transpose(0, 1)
        return y.sin() * torch.arange(3).cos() + y.sin()

    module = warmed(loaded(export(function, R(4, 3))), R(4, 3))
    assert operators_called(module, R(4, 3)) == {"as_strided": 1, "sin": 1, "mul": 1, "add_": 1}


@torch.no_grad()
def test_sizes_that_never_recur_get_a_lean_function_too():
    module = loaded(export(lambda s, x: x.float().sin(), R(4), dynamic=({0: AUTO},)))
    for size in range(2, 2 + 2 * runner.PATIENCE):
        module(R(size))
    assert operators_called(module, R(100)) == {"sin": 1}


def by_index(self, x, at):
    return self.buffer.index_copy_(1, at, x).sum(1)


def by_layer(self, x, at):
    for layer in range(2):
        self.buffer[layer, at] = x[layer] + self.buffer[1 - layer].sum(0)
    return self.buffer.sum(1)


def by_slice(self, x, at):
    self.buffer[:, 3:4][1] = x[0]
    self.buffer[0, 5] += at
    return self.buffer.sum(1)


def by_view(self, x, at):
    self.buffer.transpose(0, 1)[at] = x.transpose(0, 1)
    self.buffer.view(-1, 4)[at + 1] = x[0]
    return self.buffer[:, :9].sum(1)


@pytest.mark.parametrize("ir", ["functional", "core"])
@pytest.mark.parametrize("update", [by_index, by_layer, by_slice, by_view])
def test_a_functional_cache_is_not_copied(update, ir):
    program = in_ir(export(update, R(2, 1, 4), torch.tensor([0]), buffer=torch.zeros(2, 1024, 4)), ir)
    module = assert_calls_agree(program, (((R(2, 1, 4), torch.tensor([at])), {}) for at in range(WARM + 2)))
    with torch.no_grad(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        module(R(2, 1, 4), torch.tensor([9]))
    assert 0 < max(event.cpu_memory_usage for event in profile.function_events) < module.buffer[0].nbytes


def test_an_old_value_that_is_read_late_is_still_there():
    def function(self, x):
        new = self.buffer.index_copy(0, torch.arange(1), x)
        change = new - self.buffer
        self.buffer.copy_(new)
        return change

    program = in_ir(export(function, R(1, 4), buffer=R(3, 4)), "functional")
    assert_calls_agree(program, (((R(1, 4),), {}) for _ in range(WARM + 1)))


@torch.no_grad()
def test_buffers_that_come_to_overlap_are_written_as_before():
    function = lambda s, x: s.buffer.add_(x) + s.buffer_other
    program = in_ir(export(function, R(3), buffer=R(3), buffer_other=R(3)), "functional")
    modules, x = [warmed(loaded(program), R(3)), loaded(program)], R(3)
    for module in modules:
        module.buffer = torch.ones(3)
        module.buffer_other = module.buffer[:]
    assert_identical(modules[0](x), modules[1](x))


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: x.diff(n=0).sigmoid(),
        lambda s, x: (x * 2).t_().unsqueeze_(0)[:, 1:].reshape(-1) + 1,
        lambda s, x: torch.add(x, 1, out=x.new_empty(3, 4)).t().relu(),
        lambda s, x: torch.tensor([1.0, 2, 3, 4]).mul_(x[0]),
    ],
    ids=["returns its operand", "changes strides", "out", "writes to a literal"],
)
def test_operators_that_do_more_than_they_seem_to(function):
    assert_calls_agree(export(function, R(3, 4)), (((R(3, 4),), {}) for _ in range(WARM + 1)))


def test_autograd_learns_of_a_write():
    module = loaded(export(lambda s, x: s.buffer.add_(x) * 2, R(3), buffer=R(3)))
    warmed(module, R(3))
    loss = (module.buffer * R(3, requires_grad=True)).sum()
    module(R(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@torch.no_grad()
def test_a_returned_view_is_known_as_one():
    x = R(4, 3)
    assert warmed(loaded(export(lambda s, x: x.t()[1:], x)), x)(x)._base is x


@torch.no_grad()
def test_a_view_of_a_parameter_still_steers_matmul():
    """It folds the batch into one product for an operand that requires grad, and that rounds differently."""
    program = export(lambda s, x: x.transpose(0, 1) @ s.net.weight.t(), R(3, 5, 64), net=nn.Linear(64, 64))
    module = warmed(loaded(program), R(3, 5, 64))
    with torch.autograd.profiler.profile() as profile:
        module(R(3, 5, 64))
    assert {"aten::mm", "aten::bmm"} & {event.name for event in profile.function_events} == {"aten::mm"}


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "values": lambda m: m.net.weight.add_(1),
    "parameter": lambda m: setattr(m.net, "weight", nn.Parameter(R(4, 4))),
    "strides": lambda m: setattr(m.net, "weight", nn.Parameter(R(4, 4).t())),
    "offset": lambda m: setattr(m.net, "weight", nn.Parameter(R(5, 4)[1:])),
    "sizes": lambda m: setattr(m.net.weight, "data", R(7, 4)),
    "constant": lambda m: setattr(m, "table", R(4)),
    "tie": lambda m: setattr(m, "table", m.buffer),
    "pruning": lambda m: prune.l1_unstructured(m.net, "weight", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(m.net, "weight", Doubled()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_of_the_weights_takes_effect(change):
    function = lambda s, x: (x * s.table + s.buffer) @ s.net.weight[1:].t()
    eager, x = Function(function, net=nn.Linear(4, 4), table=R(4), buffer=R(4)), R(2, 4)
    module = warmed(loaded(torch.export.export(eager, (x,))), x)
    for changed in (module, eager):
        torch.manual_seed(1)
        CHANGES[change](changed)
    for _ in range(2 * WARM):
        assert_same(module(x), eager(x), exact=True)


@torch.no_grad()
def test_a_layer_that_is_replaced_after_many_calls_runs():
    eager, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), R(2, 4)
    module = warmed(loaded(torch.export.export(eager, (x,))), x)
    module[1] = eager[1] = nn.Tanh()
    assert_same(module(x), eager(x), exact=True)


class Marked(torch.Tensor):
    pass


def with_autocast(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        return module(x)


def with_tangent(module, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(
            module(torch.autograd.forward_ad.make_dual(x, x))
        ).tangent


def with_gradients(module, x):
    with torch.enable_grad():
        return torch.autograd.grad(module(x).sum(), list(module.parameters()))


def with_flop_count(module, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops()


USES = {
    "autocast": with_autocast,
    "forward gradients": with_tangent,
    "backward": with_gradients,
    "dispatch mode": with_flop_count,
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, -x])),
    "subclass": lambda module, x: type(module(x.as_subclass(Marked))).__name__,
    "strides": lambda module, x: module(x.t().contiguous().t()),
    "offset": lambda module, x: module(torch.cat([x, -x])[3:]),
    "compile": lambda module, x: torch.compile(module, backend="eager", fullgraph=True)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module()(-x),
}


@pytest.mark.parametrize("use", USES)
@torch.no_grad()
def test_other_uses_after_a_lean_function_is_made(use):
    eager, x = Function(lambda s, x: (s.net(x[1:] * 2).t() + 1).relu(), net=nn.Linear(4, 4)), R(3, 4)
    module = warmed(loaded(torch.export.export(eager, (x,))), x)
    for _ in range(1 if use in ("compile", "export") else 2 * WARM):
        assert_same(USES[use](module, x), USES[use](eager, x), exact=True)


@torch.no_grad()
def test_a_mode_sees_the_recorded_operators():
    module = warmed(loaded(export(lambda s, x: x.float().t().t() + 1, R(2, 2))), R(2, 2))
    with watched() as mode:
        module(R(2, 2))
    recorded = ["_assert_tensor_metadata.default", "to.dtype", "t.default", "t.default", "add.Tensor"]
    assert [op.removeprefix("aten.") for op in mode.ops if op.startswith("aten.")] == recorded


@torch.library.custom_op("lean_tests::fickle", mutates_args=())
def fickle(x: torch.Tensor) -> torch.Tensor:
    """Keeps its operand, and lays its result out by the values."""
    KEPT.append((x, x.clone()))
    return x.clone() if x[0, 0] > 0 else x.t().contiguous().t()


KEPT = []
fickle.register_fake(torch.empty_like)


@torch.no_grad()
def test_nothing_is_assumed_of_a_custom_operator():
    def function(self, x):
        y = x * 2
        return (fickle(y) * 3).t()[1:] * 1, y + 1

    loader.save(export(function, R(3, 3)), stream := io.BytesIO())
    module = loader.load_module(io.BytesIO(stream.getvalue()), trusted=["lean_tests"])
    KEPT.clear()
    for sign in [1] * WARM + [-1]:
        x = sign * torch.rand(3, 3)
        assert_same(module(x), function(None, x), exact=True)
    assert all(torch.equal(*pair) for pair in KEPT)


def test_a_lean_function_keeps_no_tensor_of_a_call():
    module, x = loaded(export(lambda s, x: s.net(x) + 1, R(2, 4), net=nn.Linear(4, 4))), R(2, 4)
    with torch.no_grad():
        references = [weakref.ref(item) for item in (x, module.net.weight, warmed(module, x)(x))]
    module.net.weight = x = None
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_threads_share_a_function_and_not_their_state():
    function = lambda s, x: s.buffer.add_(x) * torch.arange(3)
    first = loaded(in_ir(export(function, R(3), buffer=torch.zeros(3)), "functional"))
    modules, results = [copy.deepcopy(first) for _ in range(4)], {}

    def count(step):
        for _ in range(50):
            results[step] = type(first).forward(modules[step], torch.full((3,), float(step))).tolist()

    threads = [threading.Thread(target=count, args=(step,)) for step in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {step: [0, 50 * step, 100 * step] for step in range(4)}


@torch.no_grad()
def test_a_failure_leaves_autograd_on():
    module = warmed(loaded(export(lambda s, x, i: x[i], R(3), torch.tensor([0]))), R(3), torch.tensor([0]))
    with pytest.raises(IndexError):
        module(R(3), torch.tensor([7]))
    with torch.enable_grad():
        assert (R(1, requires_grad=True) * 2).grad_fn is not None


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_gpu():
    case = CASES["attention"]()
    function = lambda s, x: s.net(x) * 2 + torch.arange(4) + torch.ones(4, device=x.device).cpu()
    module, x = loaded(export(function, R(8, 4), net=case.module), SECOND), R(8, 4).to(SECOND)
    first = module(x)
    assert_identical(warmed(module, x)(x), first)
    assert "arange" not in operators_called(module, x)


@pytest.mark.gpu
@torch.no_grad()
def test_a_recurrent_layer_on_a_gpu():
    """The simulator's kernel for it stands in autograd's place."""
    x = R(3, 2, 4)
    module, x = loaded(torch.export.export(nn.GRU(4, 4), (x,)), SECOND), x.to(SECOND)
    first = module(x)
    assert_identical(warmed(module, x)(x), first)


@torch.no_grad()
def test_a_fault_in_a_pass_costs_only_time(monkeypatch):
    monkeypatch.setattr("loader.passes.lean.views.collapse", None)
    module = loaded(export(lambda s, x: s.buffer.add_(x) * 1, R(1), buffer=torch.zeros(1)))
    with pytest.warns(RuntimeWarning, match="stay slower"):
        assert [module(torch.ones(1)).item() for _ in range(WARM)] == list(range(1, WARM + 1))


def test_lean_functions_import_neither_sympy_nor_dynamo(saved):
    code = """
import sys, torch, loader
module = loader.load_module(sys.argv[1])
module(torch.randn(8, 4))
print("loader.module.lean" in sys.modules)
with torch.no_grad():
    for _ in range(9):
        module(torch.randn(8, 4))
print(sorted({"sympy", "torch._dynamo", "loader.module.lean"} & set(sys.modules)))
"""
    assert python(code, saved(CASES["attention"]().export())).split("\n") == [
        "False",
        "['loader.module.lean']",
    ]
