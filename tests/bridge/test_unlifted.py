"""``module()`` of a loaded program is built here, and is to be what torch would have built."""

import copy
import pickle

import pytest
import torch

import loader
from loader.module.guarded import Guards
from tests.support.cases import CASES
from tests.support.oracle import Function, assert_same, in_ir, python

X = torch.randn(3, 4)


@pytest.fixture(scope="module")
def bounded():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    return model, torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim("b", max=9)},))


@pytest.mark.parametrize(
    ("name", "ir"),
    [("tied", "training"), ("mutation", "functional"), ("regions", "training"), ("keys", "training")],
)
def test_it_has_the_graph_and_the_weights_that_torch_gives(name, ir):
    def parts(module):
        nodes = [(node.op, node.target, str(node.meta.get("val"))) for node in module.graph.nodes]
        weights = [(key, id(t)) for key, t in (*module.named_parameters(), *module.named_buffers())]
        return [node for node in nodes if node[1] != "_guards_fn"], weights, list(module.state_dict())

    program = loader.move(in_ir(CASES[name]().export(), ir), "cpu")
    module = program.module()
    module.graph.lint()
    assert isinstance(module._guards_fn, Guards)
    assert parts(module) == parts(torch.export.ExportedProgram.module(program))
    with pytest.raises(NotImplementedError):
        module.eval()


def test_the_first_output_needs_neither_sympy_nor_dynamo(saved):
    def function(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            positions = torch.arange(x.shape[0]) / 2
        return x * positions[:, None]

    program = torch.export.export(Function(function), (X,), dynamic_shapes=(({0: torch.export.Dim("b")},),))
    code = """
import sys, torch, loader
module = loader.load(sys.argv[1]).module()
print(module(torch.ones(5, 4))[:, 0].tolist(), {"sympy", "torch._dynamo"} & sys.modules.keys())
"""
    assert python(code, saved(program)) == "[0.0, 0.5, 1.0, 1.5, 2.0] set()"


@pytest.mark.parametrize(
    "derive",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        torch.fx.symbolic_trace,
        lambda module: torch.fx.Transformer(module).transform(),
        lambda module: (module.graph.eliminate_dead_code(), torch.fx.GraphModule(module, module.graph))[1],
    ],
    ids=["deepcopy", "pickle", "trace", "transformer", "dead code"],
)
def test_what_is_made_of_it_still_checks_shapes(derive, bounded):
    model, program = bounded
    derived, x = derive(loader.move(program, "cpu").module()), torch.randn(5, 4)
    assert_same(derived(x), model(x))
    with pytest.raises(loader.InputError, match=r"input.shape\[0\] must be at most 9"):
        derived(torch.randn(10, 4))


@pytest.mark.parametrize("strict", [False, True])
def test_a_new_export_keeps_the_range(strict, bounded):
    module = loader.move(bounded[1], "cpu").module()
    again = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=strict)
    assert [bounds.upper for bounds in again.range_constraints.values()] == [9]


@pytest.mark.parametrize("name", ["regions", "cond"])
def test_subgraphs_survive_a_pickle_and_a_strict_export(name):
    case = CASES[name]()
    program = loader.move(case.export(), "cpu")
    assert "torch.ops.higher_order." in program.module().code and "loader" not in program.module().code
    args, kwargs = case.inputs(8)
    for derived in (
        pickle.loads(pickle.dumps(program.module())),
        torch.export.export(program.module(), args, kwargs, strict=True).module(),
    ):
        assert_same(derived(*args, **kwargs), case.module(*args, **kwargs))


def test_it_reflects_edits_and_makes_none(bounded):
    model, program = bounded[0], loader.move(bounded[1], "cpu")
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    node.target = torch.ops.aten.tanh.default
    program.state_dict["0.bias"] = torch.nn.Parameter(torch.zeros(4))
    before = str(program.graph)
    assert_same(program.module()(X), (X @ model[0].weight.T).tanh())
    assert str(program.graph) == before and "from_node" not in node.meta


def test_an_edited_range_is_checked(bounded):
    program = loader.move(bounded[1], "cpu")
    ((symbol, bounds),) = program.range_constraints.items()
    program.range_constraints[symbol] = type(bounds)(bounds.lower, 4)
    with pytest.raises(AssertionError, match="<= 4"):
        program.module()(torch.randn(5, 4))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torchao quantizes not even torch's own module there")
def test_it_can_be_quantized(bounded):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def quantized(module):
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = pt2e.prepare_pt2e(module, quantizer)
        prepared(X)
        return pt2e.convert_pt2e(prepared)

    ours = quantized(loader.move(bounded[1], "cpu").module())
    assert "dequantize" in ours.code
    assert_same(ours(X), quantized(bounded[1].module())(X), exact=True)
