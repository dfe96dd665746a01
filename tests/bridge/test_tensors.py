"""Every dtype, layout, view and kind of sharing comes back exactly."""

import io
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import loader
from loader.format.dtypes import DTYPES
from tests.support.oracle import SECOND, Function, assert_same, both, export, python

CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
BASE = export(lambda s, x: x + 1, torch.ones(1))


def holding(tensors):
    """A program whose state dict holds tensors that its graph does not use."""
    return BASE._update(BASE.graph_module, BASE.graph_signature, state_dict=dict(tensors))


def round_trip(tensors, *args, **options):
    stream = io.BytesIO()
    loader.save(holding(tensors), stream)
    return loader.load(stream, *args, **options).state_dict


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    return (torch.view_as_real(tensor) if tensor.element_size() == 16 else tensor).view(
        CARRIERS[min(tensor.element_size(), 8)]
    )


def assert_identical(loaded, original):
    assert list(loaded) == list(original)
    for name, old in original.items():
        new = loaded[name]
        for trait in ("dtype", "shape", "stride", "storage_offset", "is_conj", "is_neg", "requires_grad"):
            a, b = (value() if callable(value := getattr(t, trait)) else value for t in (new, old))
            assert a == b, (name, trait)
        assert torch.equal(bits(new), bits(old))
        for other in original:
            assert (new is loaded[other]) == (old is original[other])
            if old.numel() and original[other].numel():
                shared = [
                    t.untyped_storage()._cdata == u.untyped_storage()._cdata
                    for t, u in ((new, loaded[other]), (old, original[other]))
                ]
                assert shared[0] == shared[1]


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name)])
def test_every_dtype(name):
    dtype = getattr(torch, name)
    matrix = torch.randint(2 if name == "bool" else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )
    tensors = {"whole": matrix, "columns": matrix.view(torch.uint8).clone().view(dtype)[:, 1:3].t()}
    assert_identical(round_trip(tensors), tensors)


@st.composite
def tables(draw):
    storages = [
        torch.randint(1, 100, (16 * draw(st.integers(1, 40)),), dtype=torch.uint8)
        for _ in range(draw(st.integers(1, 3)))
    ]
    tensors = {}
    for index in range(draw(st.integers(1, 5))):
        flat = draw(st.sampled_from(storages)).view(
            draw(
                st.sampled_from(
                    [torch.uint8, torch.bfloat16, torch.float32, torch.complex64, torch.complex128]
                )
            )
        )
        offset = draw(st.integers(0, len(flat) - 1))
        room, sizes, strides = len(flat) - 1 - offset, [], []
        for _ in range(draw(st.integers(0, 3))):
            sizes.append(draw(st.integers(0, 5)))
            strides.append(draw(st.integers(0, min(room // max(sizes[-1] - 1, 1), 12))))
            room -= max(sizes[-1] - 1, 0) * strides[-1]
        view = flat.as_strided(sizes, strides, offset)
        view = view.conj() if draw(st.booleans()) else view
        view = torch._neg_view(view) if view.is_floating_point() and draw(st.booleans()) else view
        kind = draw(st.sampled_from(["buffer", "parameter", "again"]))
        if kind == "parameter":
            view = torch.nn.Parameter(view, view.dtype != torch.uint8)
        tensors[f"t{index}"] = (
            draw(st.sampled_from(list(tensors.values()))) if kind == "again" and tensors else view
        )
    return tensors


@given(tables())
def test_random_views_dtypes_and_sharing(tensors):
    stream, converted = io.BytesIO(), io.BytesIO()
    loader.save(holding(tensors), stream, max_shard_size=64)
    loader.verify(stream)
    loader.convert(stream, converted)
    for loaded in (
        loader.load(stream),
        loader.load(converted),
        loader.move(holding(tensors), "cpu"),
        loader.load(stream, weights=tensors),
        loader.load(stream, weights=converted),
    ):
        assert_identical(loaded.state_dict, tensors)


@pytest.mark.parametrize("mmap", [False, True])
def test_large_strided_tensors_cross_blocks(mmap, saved):
    big = torch.randn(3, 700, 1500)
    tensors = {
        "turned": big.clone().permute(2, 0, 1),
        "gaps": big.clone()[:, 1::2, 3:],
        "plain": big,
        "inside": big[1],
    }
    path = saved(holding(tensors))
    assert_identical(loader.load(path, mmap=mmap).state_dict, tensors)
    assert_identical(loader.load(saved(loader.load(path, SECOND)), "cpu").state_dict, tensors)
    assert torch.equal(
        safetensors.torch.load_file(next(path.glob("*.safetensors")))["turned"], tensors["turned"]
    )


@pytest.mark.parametrize(
    "convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc", "to_sparse_bsr", "to_sparse_bsc"]
)
def test_sparse_layouts(convert):
    sparse = getattr(torch.randn(4, 4).relu(), convert)(*[(2, 2)] * ("bs" in convert))
    loaded = round_trip({"weight": torch.nn.Parameter(sparse)})["weight"]
    assert loaded.layout == sparse.layout and loaded.requires_grad
    assert torch.equal(loaded.to_dense(), sparse.to_dense())


def test_a_sparse_weight_in_use(saved):
    uncoalesced = torch.sparse_coo_tensor(
        [[0, 0, 2], [1, 1, 0]], [1.0, 2.0, 3.0], (3, 3), check_invariants=True
    )
    module = Function(lambda s, x: torch.sparse.mm(s.buffer, x), buffer=uncoalesced)
    for loaded in both(saved(torch.export.export(module, (torch.ones(3, 2),)))):
        assert_same(loaded(torch.ones(3, 2)), module(torch.ones(3, 2)))


def test_sharing_between_the_state_dict_and_constants(saved):
    module = Function(
        lambda s, x: (s.hidden.add_(1), x * s.weight + s.buffer)[1], weight=torch.nn.Parameter(torch.ones(4))
    )
    module.register_buffer("buffer", module.weight.detach()[:1])
    module.register_buffer("hidden", module.weight.detach()[1:3], persistent=False)
    for loaded in both(saved(torch.export.export(module, (torch.ones(4),)))):
        assert loaded(torch.ones(4)).tolist() == [2, 3, 3, 2]
        assert not loaded.buffer.requires_grad and "hidden" not in loaded.state_dict()


def test_no_byte_that_no_tensor_sees_is_stored():
    secret = torch.tensor(list(b"SECRET!!" * 300_000), dtype=torch.uint8).view(-1, 8)
    secret[:, :2] = 0
    program = export(
        lambda s, x: x.sum() + s.buffer.sum(), secret[250_000:250_002, :2], buffer=secret[5:9, :2]
    )
    stream = io.BytesIO()
    loader.save(program, stream)
    assert b"CRET" not in stream.getvalue() and len(stream.getvalue()) < 5000
    assert loader.load(stream).example_inputs[0][0].untyped_storage().nbytes() < 100


def test_a_subclass_that_the_graph_computes_with(saved):
    module = Function(
        lambda s, x: (x * s.weight).b, weight=torch.nn.Parameter(TwoTensor(torch.ones(3), torch.rand(3)))
    )
    path = saved(torch.export.export(module, (torch.ones(3),)))
    for loaded in (*both(path), loader.load(path).run_decompositions().module()):
        assert_same(loaded(torch.ones(3)), module(torch.ones(3)))
    code = "import sys, loader\ntry: loader.load(sys.argv[1])\nexcept loader.UnsupportedError as e: print(e)"
    assert "two_tensor.TwoTensor" in python(code, path)


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"]
)
def test_torchao_with_and_without_torchao(config, saved, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    module, x = torch.nn.Sequential(torch.nn.Linear(32, 32)).eval(), torch.randn(20, 32)
    quantization.quantize_(module, getattr(quantization, config)())
    program = torch.export.export(module, (x,))
    path = saved(program)
    trusted = loader.inspect(path).programs["model"].untrusted
    for loaded in (
        *both(path, trusted=trusted),
        loader.load(path, trusted=trusted).run_decompositions().module(),
    ):
        assert_same(loaded(x), module(x))
    assert type(loader.load(path, trusted=trusted).state_dict["0.weight"]) is type(module[0].weight)
    if not trusted:
        torch.save((x, module(x).detach()), tmp_path / "io.pt")
        code = "import sys, torch, loader\nx, y = torch.load(sys.argv[2])\n"
        code += "for m in loader.load_module(sys.argv[1]), loader.load(sys.argv[1]).module():\n"
        code += "    torch.testing.assert_close(m(x), y)\n"
        python(code + "assert 'torchao' not in sys.modules", path, tmp_path / "io.pt")


def test_what_cannot_be_stored_is_refused_by_name_before_anything_is_written(tmp_path):
    program = holding({"packed": torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)})
    program.constants["helper"] = object()
    try:
        with pytest.raises(
            loader.UnsupportedError,
            match=r"(?s)'packed': a qint8.*'helper': an object of the class builtins.object",
        ):
            loader.save(program, tmp_path / "model")
    finally:
        del program.constants["helper"]
    assert not list(tmp_path.iterdir())


def test_a_tensor_of_over_four_gib(request, tmp_path):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")
    huge = torch.zeros(2**32 + 4096, dtype=torch.uint8)
    huge[::1_000_003], huge[-1] = 7, 9
    for name in ("model", "model.zip"):
        loader.save(holding({"huge": huge}), tmp_path / name)
        assert torch.equal(
            loader.load(tmp_path / name).state_dict["huge"].view(torch.int64), huge.view(torch.int64)
        )


def test_loaded_tensors_have_storages_of_their_own():
    tensors = {
        f"t{i}": torch.randn(700_001 + i).to(torch.bfloat16 if i % 2 else torch.float32) for i in range(40)
    }
    loaded = round_trip(tensors)
    assert_identical(loaded, tensors)
    assert all(t.untyped_storage().nbytes() == t.nbytes and t.data_ptr() % 64 == 0 for t in loaded.values())


def test_loaded_storages_can_be_resized():
    wide = torch.rand(5_000_000)
    tensors = {"small": torch.rand(8), "middling": torch.rand(65536), "gaps": wide[3::1_000_000]}
    for loaded in (round_trip(tensors), round_trip(tensors, weights=tensors)):
        # The bytes that no tensor sees must not show what the heap held.
        whole = loaded["gaps"].as_strided((4_000_004,), (1,), 0)
        assert whole.count_nonzero() == 5
        for name, tensor in loaded.items():
            storage = tensor.untyped_storage()
            storage.resize_(2 * storage.nbytes())
            assert torch.equal(tensor, tensors[name])
            assert storage.resize_(0).nbytes() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_freed_tensor_by_tensor(saved):
    tensors = {f"t{i}": torch.ones(65536) for i in range(240)} | {"gaps": torch.ones(2**24)[:: 2**23]}
    code = """
import pathlib, sys, torch, loader
resident = lambda: int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20
loader.load_module(sys.argv[1], "meta")
start = resident()
weights = loader.load_module(sys.argv[1]).state_dict()
loaded = resident()
weights = weights["t100"]
others = [torch.ones(65536) for _ in range(240)]
print(loaded - start, resident() - loaded)
"""
    taken, grown = map(int, python(code, saved(holding(tensors))).split())
    # The weights are 60 MiB, and as much again fits in the room that they leave. The gaps take none.
    assert taken < 85 and grown < 20


def test_a_freed_storage_is_named(saved, tmp_path):
    module, x = torch.nn.Linear(4, 4), torch.rand(3, 4)
    state, expected = {name: t.clone() for name, t in module.state_dict().items()}, module(x)
    program = torch.export.export(module, (example := x.clone(),))
    path = saved(program)
    loaded = loader.load_module(path)
    for tensor in (module.weight, loaded.weight, example):
        tensor.untyped_storage().resize_(0)
    for action in (
        lambda: loader.save(program, tmp_path / "model"),
        lambda: loader.move(program, "cpu"),
        lambda: loader.load(path, weights=module.state_dict()),
    ):
        with pytest.raises(loader.WeightsError, match="(?s)was freed.*- weight"):
            action()
    with pytest.raises(loader.WeightsError, match="was freed"):
        loaded.to(SECOND)
    assert not list(tmp_path.iterdir())
    assert_same(loader.load_module(saved(program, weights=state, examples=False))(x), expected)
