"""A loaded ExportedProgram works with the rest of PyTorch as a fresh one does."""

import collections
import copy
import shutil

import pytest
import torch
from torch.utils import _pytree as pytree

import loader
from tests.support.cases import CASES
from tests.support.oracle import Function, assert_behaves, assert_same, both, export, python

NAMES = ["tied", "derived", "data-dependent", "cond", "attention"]


@pytest.fixture(params=NAMES)
def pair(request, saved):
    case = CASES[request.param]()
    return case, loader.load(saved(case.export()))


def test_torch_saves_and_loads_it(pair, tmp_path):
    case, program = pair
    torch.export.save(program, tmp_path / "model.pt2")
    assert_behaves(torch.export.load(tmp_path / "model.pt2").module(), case.module, *case.call())


def test_it_exports_again_and_deep_copies(pair):
    case, program = pair
    assert_behaves(copy.deepcopy(program).module(), case.module, *case.call())
    again = torch.export.export(program.module(), *case.inputs(8), dynamic_shapes=case.dynamic)
    assert_behaves(again.module(), case.module, *case.call())


def test_onnx(pair, tmp_path):
    pytest.importorskip("onnxruntime")
    case, program = pair
    args, _ = case.call()
    assert_same(
        torch.onnx.export(program, verbose=False)(*args), tuple(pytree.tree_leaves(case.module(*args)))
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
def test_aot_inductor(saved, tmp_path):
    # In a process without sim, which Inductor would take for a real accelerator.
    code = """
import sys, torch, loader
program, x = loader.load(sys.argv[1]), torch.randn(12, 4)
package = torch._inductor.aoti_compile_and_package(program, package_path=sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), program.module()(x))
"""
    python(code, saved(CASES["attention"]().export()), package := tmp_path / "compiled.pt2")
    with pytest.raises(loader.UnsupportedError, match="AOTInductor package"):
        loader.load(package)


def test_unflatten_restores_the_modules_and_their_signatures(saved):
    case = CASES["convolution"]()
    program = torch.export.export(case.module, *case.inputs(8), preserve_module_call_signature=("net",))
    unflattened = torch.export.unflatten(loader.load(saved(program)))
    (x,), _ = case.inputs(8)
    assert_same(unflattened(x), case.module(x))
    assert_same(unflattened.net(x), case.module.net(x))


def test_source_locations_survive_without_paths_or_text(small, saved):
    node = next(node for node in loader.load(saved(small)).graph.nodes if "linear" in node.name)
    assert 'File "torch/nn/modules/linear.py", line ' in node.meta["stack_trace"]
    assert "F.linear" not in node.meta["stack_trace"]
    assert list(node.meta["nn_module_stack"].values())[-1] == ("net.0", "torch.nn.modules.linear.Linear")


def test_metadata_reads_like_any_dict(small, saved):
    for read in (dict, copy.copy, lambda m: {**m}, lambda m: {} | m, lambda m: m.copy()):
        node = next(iter(loader.load(saved(small)).graph.nodes))
        assert read(node.meta)["val"] is node.meta["val"]


def test_a_negative_base_keeps_its_sign(saved):
    program = export(
        lambda s, x: x + (-2) ** x.shape[0], torch.zeros(4), dynamic=({0: torch.export.Dim.AUTO},)
    )
    for loaded in both(saved(loader.load(saved(program)))):
        assert_same(loaded(torch.zeros(6)), torch.full((6,), 64.0))


def test_flex_attention(saved):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def function(self, q):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device=q.device)
        return flex_attention(
            q, q, q, lambda score, b, h, i, j: score + torch.ones((), device=q.device) * (j - i), mask
        )

    module, q = Function(function), torch.randn(1, 2, 128, 16)
    path = saved(torch.export.export(module, (q,)))
    loader.convert(path, path.with_name("cuda"), "cuda")
    for loaded in (*both(path), *both(path.with_name("cuda"), "cpu")):
        assert_behaves(loaded, module, (q,))


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, parts: list[torch.Tensor], label: str) -> torch.Tensor:
    total.add_(sum(parts))
    return total * len(label)


accumulate.register_fake(lambda total, parts, label: torch.empty_like(total))


@pytest.mark.parametrize("decompose", [False, True])
def test_custom_ops_need_trust_except_in_move(decompose, saved):
    module = Function(lambda s, x: accumulate(s.buffer, [x, x + 1], 'a"b'), buffer=torch.zeros(3))
    program = torch.export.export(module, (torch.ones(3),))
    program = program.run_decompositions() if decompose else program
    with pytest.raises(loader.UntrustedError, match=r"trusted=\['tests.accumulate.default'\]"):
        loader.load_module(saved(program))
    for loaded in (*both(saved(program), trusted=["tests"]), loader.move(program, "cpu").module()):
        assert_behaves(loaded, module, (torch.ones(3),))


def test_effects(saved, capfd):
    program = export(
        lambda s, x: (torch.ops.aten._print("hello"), x + 1)[1], torch.ones(2)
    ).run_decompositions()
    for loaded in both(saved(program), trusted=["aten._print"]):
        assert_same(loaded(torch.ones(2)), torch.full((2,), 2.0))
        assert "hello" in capfd.readouterr().out


@pytest.mark.parametrize("name", ["in", "class", "None", "lambda"])
def test_a_python_keyword_can_name_a_submodule_or_weight(name, saved, tmp_path):
    def function(self, x):
        getattr(self.counts, name).add_(1)
        return getattr(self, name)(x) * getattr(self.scales, name) + getattr(self.counts, name)

    module = Function(function, scales=torch.nn.Module(), counts=torch.nn.Module())
    module.add_module(name, torch.nn.Sequential(collections.OrderedDict({name: torch.nn.Linear(2, 2)})))
    module.scales.register_parameter(name, torch.nn.Parameter(torch.rand(2)))
    module.counts.register_buffer(name, torch.zeros(2))
    x = torch.randn(3, 2)
    program = torch.export.export(copy.deepcopy(module), (x,))
    torch.export.save(program, tmp_path / "model.pt2")
    path = saved(program)
    for loaded in (
        *both(path),
        loader.load(tmp_path / "model.pt2").module(),
        loader.load(path).run_decompositions().module(),
        torch.export.unflatten(loader.load(path)),
        copy.deepcopy(loader.move(program, "cpu").module()),
    ):
        assert loaded.state_dict().keys() == module.state_dict().keys()
        assert_behaves(loaded, module, (x,))


def test_the_parts_of_a_split_by_data_keep_their_offsets(saved):
    module = Function(lambda s, x, counts: [part * 2 for part in x.split(counts.tolist())])
    program = torch.export.export(module, (torch.rand(6), torch.tensor([1, 2, 3])))
    loaded = loader.load(saved(program))

    def offsets(program):
        values = [node.meta["val"] for node in program.graph.nodes if node.name.startswith("getitem")]
        return [str(value.storage_offset()) for value in values]

    assert offsets(loaded) == offsets(program) and "u0 + u1" in offsets(loaded)
    assert_behaves(loaded.run_decompositions().module(), module, (torch.rand(6), torch.tensor([4, 0, 2])))
