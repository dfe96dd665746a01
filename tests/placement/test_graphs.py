"""What crosses between devices, and how often."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan, while_loop
from torch.utils._python_dispatch import TorchDispatchMode

import loader
from tests.support.calls import warmed
from tests.support.cases import CASES, LOOSE
from tests.support.oracle import (
    SECOND,
    T4,
    Function,
    assert_same,
    both,
    export,
    in_ir,
    needs_simulator,
    on_cuda,
    to,
)

X = torch.randn(4, 4)
SPLIT = {"a": "cpu", "b": SECOND}


class Crossings(TorchDispatchMode):
    """Notes the shape of each tensor that is copied to another device."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_transfer = op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
        if is_transfer and result.device != args[0].device:
            self.shapes.append(tuple(result.shape))
        return result


def crossings(module, *args):
    with Crossings() as seen, torch.no_grad():
        module(*args)
    return seen.shapes


def pair(function, **attributes):
    return Function(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes)


def tied_pair():
    module = pair(lambda s, x: s.b(s.a(x).tanh()))
    module.b.weight = module.a.weight
    return module


def check(module, saved, placement=SPLIT, args=(X,), **options):
    path = saved(torch.export.export(copy.deepcopy(module), to(args, "cpu")))
    for loaded in both(path, device_map=placement, **options):
        with torch.no_grad():
            assert_same(loaded(*to(args, "cpu")), copy.deepcopy(module)(*to(args, "cpu")))
    return loaded


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_program_takes_inputs_from_another_device(name, saved):
    case = CASES[name]()
    children = {child: "cpu" for child, _ in case.module.named_children()}
    args, kwargs = case.call()
    for loaded in both(saved(CASES[name]().export()), device_map={"": SECOND, **children}):
        with torch.no_grad():
            given, wanted = to((args, kwargs), "cpu"), to((args, kwargs), "cpu")
            expected = copy.deepcopy(case.module)(*wanted[0], **wanted[1])
            device = SECOND if name == "no-inputs" else "cpu"
            assert_same(loaded(*given[0], **given[1]), expected, device=device, **LOOSE.get(name, {}))
            assert_same(given, wanted)


def test_outputs_return_to_the_first_input_and_writes_to_each(saved):
    module = pair(lambda s, x, y: (s.b(s.a(x) + y.mul_(2)), s.a(y)))
    for ir in ("training", "functional"):
        path = saved(in_ir(torch.export.export(module, (X, X + 1)), ir))
        for loaded in both(path, device_map=SPLIT):
            for first, second in (("cpu", SECOND), (SECOND, "cpu")):
                y = to(X, second)
                with torch.no_grad():
                    assert_same(loaded(to(X, first), y), module(X, X.clone()), device=first)
                assert_same(y, X * 2, device=second)


def test_inputs_that_overlap_see_each_others_writes(saved):
    module = pair(lambda s, x, y: s.b(y) + s.b(x.add_(1)) + s.b(y))
    for loaded in both(saved(torch.export.export(module, (X.clone(), X + 1))), device_map={"": SECOND}):
        x, y = X.clone(), X.clone()
        with torch.no_grad():
            assert_same(loaded(x, x[:]), module(y, y[:]))
        assert_same(x, y)


def test_inputs_that_were_one_example_must_still_be_equal(saved):
    loaded = loader.load_module(saved(export(lambda s, x, y: x + y, X, X)), device_map={"": SECOND})
    with pytest.raises(loader.InputError, match="one tensor at export"):
        loaded(X, X + 1)


def test_a_value_that_many_layers_use_crosses_once_and_unexpanded(saved):
    def function(s, x):
        mask = s.a(x)[0].cos().expand(4, 4)
        for layer in s.b:
            x = layer(x, mask)
        return x

    layer = lambda: Function(lambda s, x, mask: s.linear(x) * mask.unsqueeze(0)[0], linear=nn.Linear(4, 4))
    module = Function(function, a=nn.Linear(4, 4), b=nn.ModuleList(layer() for _ in range(3)))
    # The input, the mask's one row, and the output.
    assert sorted(crossings(check(module, saved), X)) == [(4,), (4, 4), (4, 4)]


def test_a_residual_sum_between_two_layers_stays_on_their_device(saved):
    def function(s, x):
        x = s.a(x)
        return s.b(x + s.b(x).relu())

    assert len(crossings(check(pair(function), saved, {"a": SECOND, "b": SECOND, "": "cpu"}), X)) == 2


def test_a_parent_that_reaches_for_a_weight_computes_where_it_is(saved):
    module = Function(lambda s, x: x @ s.b.weight.t(), b=nn.Linear(4, 6))
    assert crossings(check(module, saved, {"b": SECOND}), X) == [(4, 4), (4, 6)]


def test_a_cache_lives_with_the_layer_that_fills_it(saved):
    layer = Function(lambda s, x, cache: cache.add_(x).sum(0))
    module = Function(lambda s, x: s.b(x, s.buffer), b=layer, buffer=torch.zeros(4, 4))
    assert str(check(module, saved, {"b": SECOND}).buffer.device) == SECOND
    assert check(module, saved, {"b": SECOND, "buffer": "cpu"}).buffer.is_cpu


def under_autocast(s, x):
    with torch.autocast("cpu", torch.bfloat16):
        return s.b(s.a(x))


def counted(s, x):
    step = lambda i, y: (i + 1, s.b(s.a(y)))
    return while_loop(lambda i, y: i < 3, step, (torch.zeros((), dtype=torch.int64), x))


REGIONS = {
    "no-grad": lambda s, x: torch.no_grad()(lambda: s.b(s.a(x)))() + 1,
    "autocast": under_autocast,
    "cond": lambda s, x: torch.cond(x.sum() > -99, lambda x: s.b(s.a(x)), lambda x: s.a(x), (x,)),
    "while": counted,
    "map": lambda s, x: map_op(lambda row: s.b(s.a(row)), x),
    "scan": lambda s, x: scan(lambda carried, row: (s.b(carried + row), s.a(row)), torch.zeros(4), x),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_is_split_inside_and_no_weight_crosses(name, saved):
    module = Function(REGIONS[name], a=nn.Linear(4, 5), b=nn.Linear(5, 4))
    if name == "scan":
        module.b = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4))
    elif name == "cond":
        module.a, module.b = (
            nn.Sequential(module.a, module.b),
            copy.deepcopy(nn.Sequential(module.a, module.b)),
        )
    module.requires_grad_(name == "no-grad")
    path = saved(torch.export.export(module, (X,)))
    for loaded in both(path, device_map=SPLIT):
        with torch.no_grad():
            assert_same(loaded(X), module(X), **({"atol": 2e-2, "rtol": 2e-2} if name == "autocast" else {}))
    program = loader.load(path, device_map=SPLIT)
    modules = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    linears = [n for m in modules for n in m.graph.nodes if "linear" in str(n.target)]
    assert {str(node.meta["val"].device) for node in linears} == {"cpu", SECOND}
    weights = [
        n for m in modules for n in m.graph.find_nodes(op="placeholder") if n.meta["val"].shape == (5, 4)
    ]
    assert weights and not any("device" in user.kwargs for node in weights for user in node.users)


def test_strict_export_names_the_modules_within_a_branch_in_its_own_way(saved):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 5), nn.Linear(5, 4)

        def forward(self, x):
            return torch.cond(x.sum() > -99, lambda x: self.b(self.a(x)), lambda x: x + 1, (x,))

    module = Model()
    loaded = loader.load_module(saved(torch.export.export(module, (X,), strict=True)), device_map=SPLIT)
    assert_same(loaded(X), module(X))
    assert crossings(loaded, X) == [(4, 5), (4, 4)]


def test_strides_are_read_where_the_tensor_lies(saved):
    window = Function(lambda s, x: x.as_strided((2, 2), (4, 1), 5) + 1)
    check(Function(lambda s, x: s.b(s.a(x)[1:, 1:]), a=nn.Linear(4, 4), b=window), saved)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot export a generator")
def test_a_generator_goes_with_its_module(saved):
    noise = Function(lambda s, x: x + torch.rand(4, generator=s.generator), generator=torch.Generator())
    module = Function(lambda s, x: s.a(s.b(x)), a=noise, b=nn.Linear(4, 4))
    path = saved(torch.export.export(module, (X,)))
    assert_same(loader.load_module(path, device_map=SPLIT)(X), loader.load_module(path)(X))


def test_packed_lengths_stay_on_the_host(saved):
    def function(s, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(s.b(x), lengths)
        return packed.data + 1, packed.batch_sizes + 1

    check(pair(function), saved, {"": SECOND, "b": "cpu"}, (torch.randn(3, 2, 4), torch.tensor([3, 2])))


def test_a_tied_weight_is_copied_at_load_and_never_goes_stale(saved):
    module = tied_pair()
    loaded = check(module, saved)
    fresh = loader.load_module(saved(torch.export.export(module, (X[:3],))), device_map=SPLIT)
    assert crossings(fresh, X[:3]) == [(3, 4), (3, 4)]
    assert loaded.a.weight is loaded.b.weight

    def replace_data(model):
        model.a.weight.data = torch.eye(4)

    def replace_parameter(model):
        model.a.weight = model.b.weight = nn.Parameter(X.clone())

    def step(model):
        model(X).square().sum().backward()
        torch.optim.SGD([model.a.weight], 0.1).step()

    def step_through_data(model):
        model(X).square().sum().backward()
        model.a.weight.data.sub_(0.1 * model.a.weight.grad)

    state = tied_pair().state_dict()
    for change in (
        lambda m: m.load_state_dict(state),
        replace_data,
        replace_parameter,
        step,
        step_through_data,
    ):
        change(loaded), change(module)
        with torch.inference_mode():
            assert_same(loaded(X), module(X))
        assert_same(loaded.a.weight.grad, module.a.weight.grad)


def test_a_layer_can_be_given_its_own_parameter_in_place_of_a_tied_one(saved):
    for name in ("a", "b"):
        module = tied_pair()
        loaded = check(module, saved)
        for model in (loaded, module):
            model.get_submodule(name).weight = nn.Parameter(X.clone())
        assert_same(loaded(X), module(X))


@pytest.mark.gpu
def test_recurring_calls_keep_the_copy_and_take_inputs_from_anywhere(saved):
    module = tied_pair()
    loaded, rows = loader.load_module(saved(torch.export.export(module, (X[:3],))), device_map=SPLIT), X[:3]
    with torch.no_grad():
        for device in ("cpu", SECOND):
            warmed(loaded, rows.to(device))
        for _ in range(2):
            with torch.autograd.profiler.profile(record_shapes=True) as profile:
                assert_same(loaded(rows.to(SECOND)), module(rows), device=SECOND)
            copied = [e.input_shapes[0] for e in profile.function_events if e.name == "aten::_to_copy"]
            assert [3, 4] in copied and [4, 4] not in copied
            for model in (loaded, module):
                model.a.weight.mul_(2)
            assert_same(loaded(rows), module(rows))


def test_a_layer_with_a_copied_weight_can_be_hooked(saved):
    module, seen = tied_pair(), []
    loaded = check(module, saved)
    loaded.b.register_forward_hook(lambda layer, args, output: seen.append(output))
    loaded(X)
    assert_same(seen, [module(X)], device=SECOND)


@needs_simulator
def test_attention_takes_a_kernel_that_its_own_gpu_runs(saved):
    layer = lambda: Function(lambda s, x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    module, x = Function(lambda s, x: s.b(s.a(x)), a=layer(), b=layer()), torch.randn(1, 2, 8, 64).bfloat16()
    loaded = loader.load_module(saved(torch.export.export(module, (x,))), device_map={"a": SECOND, "b": T4})
    assert_same(loaded(x), module(x), atol=0.05, rtol=0.05)


def test_transforms_see_through_the_crossings(saved):
    module = tied_pair()
    loaded = check(module, saved, {"a": "cpu", "b": SECOND if torch.cuda.is_available() else "cpu"})
    batch = torch.randn(2, 4, 4)
    assert_same(torch.vmap(loaded)(batch), torch.vmap(module)(batch))
    assert_same(torch.func.grad(lambda x: loaded(x).sum())(X), torch.func.grad(lambda x: module(x).sum())(X))
    assert_same(torch.compile(loaded, backend="aot_eager", fullgraph=True)(X), module(X))


@needs_simulator
def test_a_trace_of_cuda_is_relocated_only_where_it_leaves_it(saved):
    layer = lambda: Function(lambda s, x: nn.functional.scaled_dot_product_attention(x, x, x))
    module = Function(lambda s, x: s.b(s.a(x)), a=layer(), b=layer())
    x = torch.randn(1, 2, 8, 64).half()
    program = torch.export.export(on_cuda(module), (x.cuda(),)).run_decompositions()
    placed = loader.move(program, device_map=SPLIT)
    fused = [n for n in placed.graph.nodes if "._scaled_dot_product" in str(n.target)]
    assert [str(node.args[0].meta["val"].device) for node in fused] == [SECOND]
    assert_same(placed.module()(x), module(x), atol=1e-2, rtol=1e-2)
