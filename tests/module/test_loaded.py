"""What users do with the module that load_module returns."""

import copy
import dataclasses
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import loader
from tests.support.cases import CASES, Color, Pair, load
from tests.support.oracle import (
    SECOND,
    SECOND_TYPE,
    Function,
    assert_behaves,
    assert_same,
    both,
    export,
    needs_real_kernels,
    python,
)


class Named(nn.Module):
    def forward(self, input, pair, *, scale):
        return input * scale + pair[0]


def test_the_signature_is_the_originals(saved):
    x = torch.ones(2)
    module = loader.load_module(saved(torch.export.export(Named(), (x, (x + 1, x + 2)), {"scale": x + 3})))
    assert str(inspect.signature(module.forward)) == "(input, pair, *, scale)"
    assert_same(module(scale=x, pair=[x, x], input=x), 2 * x)
    with pytest.raises(TypeError, match="scale"):
        module(x, (x, x))
    with pytest.raises(TypeError, match="positional"):
        module(x, (x, x), x)


R = torch.randn


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        (
            "tied",
            (R(8, 5),),
            r"args_0 must be a tensor of shape \[\*, 4\], and got a tensor of shape \[8, 5\]",
        ),
        ("tied", (R(8),), "args_0 must be a tensor of shape"),
        ("tied", (None,), "args_0 must be a tensor .* got None"),
        ("tied", (R(65, 4),), r"args_0.shape\[0\] must be at most 64, and got 65"),
        ("tied", (R(8, 4).to(SECOND_TYPE),), f"args_0 is on {SECOND}, and the program expects it on cpu"),
        (
            "tied",
            (R(8, 4).double(),),
            "args_0 has the dtype float64, and the program was exported for float32",
        ),
        ("derived", (R(2), R(5)), r"args_0.shape\[0\] must be at least 3"),
        ("derived", (R(4), R(11)), r"args_1.shape\[0\] must equal .*args_0.shape\[0\].*, and got 11 and 9"),
        ("guarded", (R(9, 4),), r"needs .*args_0.size\(\)\[0\].*% 16.*\[9, 4\]"),
        ("dynamic-int", (R(3), "4"), "args_1 must be of type int"),
        ("classes", ({"other": R(8)}, Pair(R(1), R(2))), r"args_0 must be a .*Batch with the keys \['ids'\]"),
        ("classes", ({"ids": R(8)}, Pair(R(1), R(3))), r"args_1.right must be a tensor of shape \[2\]"),
    ],
)
def test_a_wrong_argument_is_named(name, args, message, saved):
    with pytest.raises(loader.InputError, match=message):
        load(name, saved)[1](*args)


@pytest.mark.parametrize("change", [{"scale": 3.0}, {"mode": "slow"}, {"mask": R(2)}])
def test_a_constant_input_must_keep_its_value(change, saved):
    case, module = load("containers", saved)
    args, kwargs = case.call()
    with pytest.raises(loader.InputError, match=f"{next(iter(change))} was fixed at export"):
        module(*args, **kwargs | change)


def test_an_unregistered_dataclass_is_taken_by_its_fields(saved):
    own = dataclasses.make_dataclass("Own", ["ids", "mask"])
    module, pair = load("classes", saved)[1], Pair(torch.ones(1), R(2))
    assert_same(module(own(torch.ones(8), None), pair)[0].ids, torch.full((8,), 2.0))
    with pytest.raises(loader.InputError):
        module(own(torch.ones(8), torch.ones(8)), pair)


def test_guards_hold_without_example_inputs_and_after_decomposition(saved):
    program = CASES["guarded"]().export()
    decomposed = loader.load(saved(program)).run_decompositions()
    program.example_inputs = None
    for loaded in (loader.load(saved(program)), decomposed):
        assert loaded.module()(R(12, 4)).shape == (3, 16)
        with pytest.raises((loader.InputError, AssertionError), match="% 16"):
            loaded.module()(R(9, 4))


@pytest.mark.parametrize(
    "name", ["tied", "mutation", "constant", "cond", "while", "regions", "classes", "containers", "vmap"]
)
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "compile", "export", "strict export"])
def test_copies_and_compilers(name, how, saved):
    case, module = load(name, saved)
    args, kwargs = case.inputs(8)
    if how == "strict export" and (
        name == "regions" or (name == "containers" and torch.__version__ < "2.12")
    ):
        pytest.skip("dynamo cannot export nested autocast, nor in 2.11 a global that is returned")
    derived = {
        "deepcopy": lambda: copy.deepcopy(module),
        "pickle": lambda: pickle.loads(pickle.dumps(module)),
        "compile": lambda: (
            module.compile(backend="aot_eager", fullgraph=name in ("tied", "constant", "cond")) or module
        ),
        # torch's own module() would leave out a tied weight's second name.
        "strict export": lambda: loader.move(
            torch.export.export(module, args, kwargs, strict=True), None
        ).module(),
        "export": lambda: torch.export.export(module, args, kwargs).module(),
    }[how]()
    assert_behaves(derived, case.module, args, kwargs)


@needs_real_kernels
def test_inductor_compiles_it(saved):
    case, module = load("tied", saved)
    x = R(5, 4)
    assert_same(torch.compile(module, fullgraph=True)(x), case.module(x))


def test_a_copy_keeps_views_of_buffers_and_shares_nothing(saved):
    base = torch.zeros(4)
    eager = Function(
        lambda s, x: (s.buffer_view.add_(1), s.buffer + x)[1], buffer=base, buffer_view=base[1:3]
    )
    module = loader.load_module(saved(torch.export.export(eager, (R(4),))))
    torch.save(module, stream := io.BytesIO())
    unsaved = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), unsaved):
        assert_behaves(twin, eager, (R(4),))
    assert not module.buffer.any()


def test_it_runs_in_another_process_with_stand_ins(saved, tmp_path):
    path = saved(CASES["classes"]().export())
    code = """
import pickle, sys, torch, loader
module = pickle.loads(open(sys.argv[1], "rb").read())
program = loader.load(sys.argv[2])
args = program.example_inputs[0]
pickled = pickle.loads(pickle.dumps(program.module()(*args)))
for batch, pair, best in (module(*args), pickled, torch.compile(module, backend="eager")(*args)):
    assert batch.ids is batch["ids"] is batch[0] and batch.mask is None
    assert torch.equal(batch.ids, args[0].ids + args[1].left)
    assert pair.left is pair["left"] is pair[0] and isinstance(best, torch.return_types.max)
assert "tests.support.cases" not in sys.modules
"""
    (tmp_path / "module").write_bytes(pickle.dumps(loader.load_module(path)))
    python(code, tmp_path / "module", path)


def test_control_flow_imports_neither_sympy_nor_dynamo(saved):
    paths = [
        saved(CASES[name]().export())
        for name in ("cond", "while", "map", "scan", "regions", "data-dependent", "arithmetic")
    ]
    code = (
        "import sys, torch, loader\nfor p in sys.argv[1:]: loader.load_module(p, 'cpu')(torch.randn(8, 4))\n"
    )
    assert python(code + "print({'sympy', 'torch._dynamo'} & set(sys.modules))", *paths) == "set()"


@pytest.mark.parametrize("name", ["tied", "attention", "convolution", "map", "cond"])
def test_gradients_are_eagers(name, saved):
    case, module = load(name, saved)
    (x,), _ = case.call()
    gradients = [
        torch.autograd.grad(m(x.requires_grad_()).sum(), [x, *m.parameters()]) for m in (module, case.module)
    ]
    assert_same(*gradients)


def test_replaced_weights_take_effect(saved):
    case, module = load("tied", saved)
    x, zeros = R(3, 4), {name: torch.zeros_like(t) for name, t in module.state_dict().items()}
    assert not torch.func.functional_call(module, zeros, (x,), tie_weights=False).any()
    assert_same(module(x), case.module(x))
    module.load_state_dict(zeros, assign=True)
    assert not module(x).any()


@pytest.mark.parametrize(
    ("layer", "active"),
    [
        (nn.Dropout(0.5), True),
        (nn.Dropout1d(0.5), True),
        (nn.AlphaDropout(0.5), True),
        (Function(lambda s, x: x * torch.rand_like(x)), False),
        (nn.BatchNorm1d(4), True),
        (nn.Dropout(0.0), False),
        (nn.GRU(4, 4), False),
        (nn.LayerNorm(4), False),
    ],
)
@pytest.mark.parametrize("decompose", [False, True])
def test_training_tells_the_truth(layer, active, decompose, saved):
    for mode in (True, False):
        program = torch.export.export(layer.train(mode), (R(3, 4),))
        module = loader.load_module(saved(program.run_decompositions() if decompose else program))
        assert nn.Sequential(module).train()[0].training is (active and mode)
        if active and mode:
            with pytest.raises(loader.RelocationError, match="exported in training mode"):
                module.eval()
        else:
            assert module.eval() is module
        assert module.training is (active and mode)


def test_a_failure_inside_vmap_leaves_the_thread_clean(saved):
    program = export(lambda s, x, i: torch.vmap(lambda row: row[i])(x), R(2, 3), torch.tensor([0, 1]))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        loader.load_module(saved(program))(R(2, 3), torch.tensor([0, 9]))
    assert torch.rand(2).shape == (2,)


def test_intermediate_results_are_released(saved):
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert sum(ref() is not None for ref in seen) <= 2
            result = op(*args, **(kwargs or {}))
            seen.append(weakref.ref(result))
            return result

    module = loader.load_module(
        saved(export(lambda s, x: ((x.sin() + x.cos()).exp() * x.abs()).neg().tanh(), R(3)))
    )
    x = R(3)
    with Watch():
        module(x)
    assert len(seen) == 8


@pytest.mark.parametrize("key", [-1, (1, "a"), Color.RED, "it's", None])
def test_guards_reach_inputs_under_any_key(key, saved):
    program = export(
        lambda s, table: table[key].view(-1, 4), {key: R(8)}, dynamic=({key: {0: torch.export.Dim.AUTO}},)
    )
    for loaded in both(saved(program)):
        assert loaded({key: R(12)}).shape == (3, 4)
        with pytest.raises((loader.InputError, AssertionError), match="% 4"):
            loaded({key: R(9)})
