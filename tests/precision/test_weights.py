"""Weights change their dtype on every route, and keep their sharing and strides."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import loader
from tests.support.oracle import SECOND, Function, assert_same, export, python

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
X = torch.ones(1)


def tangled(dtype=F32):
    """Weights that are tied, transposed, sliced, larger than a block, complex, sparse, whole and empty."""
    torch.manual_seed(0)
    table, large = torch.randn(6, 8, dtype=F32).to(dtype), torch.randn(1100, 1001).to(dtype)
    tied = nn.Parameter(table)
    return Function(
        lambda self, x: x + self.first.sum() + self.large[0, 0] + self.buffer_rows.sum(),
        first=tied,
        second=tied,
        large=nn.Parameter(large.t()),
        buffer_rows=table[2:4],
        buffer_gaps=torch.randn(4, 6).to(dtype)[:, 1::2],
        buffer_complex=torch.randn(3, 2, dtype=torch.complex64)
        .to(torch.complex128 if dtype == F64 else torch.complex64)
        .t(),
        buffer_count=torch.arange(3),
        buffer_empty=torch.ones(0, dtype=dtype),
    )


def check(state, dtype, device="cpu"):
    expected = tangled(dtype).state_dict()
    assert_same({name: state[name] for name in expected}, dict(expected), exact=True, device=device)
    assert [state[name].stride() for name in expected] == [tensor.stride() for tensor in expected.values()]
    assert len({state[name].untyped_storage()._cdata for name in ("first", "second", "buffer_rows")}) == 1
    assert state["large"].untyped_storage().nbytes() == expected["large"].nbytes


def used(model):
    """Export keeps the dtype of every weight, also of those that the graph leaves unused."""
    return torch.export.export(model, (X.to(model.first.dtype),))


@pytest.mark.parametrize("dtype", [BF16, F64], ids=str)
def test_every_route(dtype, saved, tmp_path):
    program = used(tangled())
    path = saved(program)
    torch.export.save(program, tmp_path / "model.pt2")
    for source in (path, tmp_path / "model.pt2"):
        check(loader.load_module(source, dtype=dtype, mmap=True).state_dict(), dtype)
        for target in ("out", "out.zip", "out.pt2"):
            loader.convert(source, tmp_path / target, dtype=dtype)
            check(loader.load_module(tmp_path / target).state_dict(), dtype)
        (tmp_path / "out.pt2").unlink()
    check(loader.load_module(path, SECOND, dtype=dtype).state_dict(), dtype, SECOND)
    check(loader.load_module(path).to(dtype).state_dict(), dtype)
    for made in (
        loader.move(program, dtype=dtype),
        loader.load_all(path, dtype=dtype)["model"],
        loader.load(tmp_path / "out"),
    ):
        check(made.state_dict, dtype)
        assert_same(made.example_inputs[0], (X.to(dtype),))
    check(loader.load_module(saved(loader.move(program, dtype=dtype))).state_dict(), dtype)
    check(program.state_dict, F32)
    assert loader.load_module(path, "meta", dtype=dtype).large.dtype == dtype


@pytest.mark.parametrize("dtype", [F16, F64], ids=str)
def test_a_checkpoint_of_another_dtype_is_converted(dtype, saved, tmp_path):
    state = tangled().state_dict()
    safetensors.torch.save_file(
        {k: v.contiguous().clone() for k, v in state.items()}, tmp_path / "w.safetensors"
    )
    blank = tangled(dtype)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    program, original = used(blank), saved(used(tangled()))
    for weights in (state, tmp_path / "w.safetensors", original):
        check(loader.load_module(saved(program), weights=weights).state_dict(), dtype)
        check(loader.load_module(saved(program, weights=weights)).state_dict(), dtype)
        check(loader.load_module(original, weights=weights, dtype=dtype).state_dict(), dtype)


def test_a_sparse_weight_follows(saved):
    matrix = torch.eye(3).to_sparse()
    path = saved(export(lambda self, x: torch.sparse.mm(self.buffer, x), torch.ones(3, 2), buffer=matrix))
    for dtype in (F16, F64):
        x = torch.rand(3, 2).to(dtype)
        assert_same(loader.load_module(path, dtype=dtype)(x), x)


@pytest.mark.parametrize("values", [[1.0, 7e4], [float("nan"), -7e4], [float("inf"), -1e10]])
def test_a_finite_weight_that_would_overflow_is_an_obstacle(values, saved, tmp_path):
    program = export(lambda self, x: x * self.scale, X, scale=nn.Parameter(torch.tensor(values)))
    path, half = (
        saved(program),
        export(lambda self, x: x * self.scale, X.half(), scale=nn.Parameter(torch.ones(2).half())),
    )
    module = loader.load_module(path)
    for attempt in (
        lambda: loader.load_module(path, dtype=F16),
        lambda: loader.move(program, dtype=F16),
        lambda: loader.convert(path, tmp_path / "out", dtype=F16),
        lambda: loader.load_module(saved(half), weights=path),
        lambda: loader.load_module(saved(half), weights=program.state_dict),
        module.half,
    ):
        with pytest.raises(
            loader.RelocationError, match='scale holds finite values beyond .* dtype="bfloat16"'
        ):
            attempt()
    assert not list(tmp_path.glob("out/*"))
    assert_same(module(X), torch.tensor(values))


def test_limits_and_infinities_in_a_weight_stay_what_they_are(saved):
    def values(dtype):
        return torch.tensor(
            [torch.finfo(dtype).min, torch.finfo(dtype).max, -torch.inf, torch.nan, 1], dtype=dtype
        )

    for old, new in ((F32, BF16), (F32, F16), (F16, F32), (F64, F32)):
        path = saved(export(lambda self, x: x * self.buffer, X.to(old), buffer=values(old)))
        assert_same(loader.load_module(path, dtype=new).buffer, values(new), exact=True)


def test_damage_is_not_taken_for_an_overflow(saved):
    path = saved(export(lambda self, x: x * self.scale, X, scale=nn.Parameter(torch.ones(4))))
    shard = next(file for file in path.glob("*.safetensors") if "examples" not in file.name)
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7e")
    with pytest.raises(loader.FormatError, match="fails its checksum"):
        loader.load_module(path, dtype=F16)


def test_memory_that_two_dtypes_share_is_an_obstacle(saved):
    base = torch.ones(4)
    path = saved(
        export(
            lambda self, x: x * self.buffer + self.buffer_bits,
            X,
            buffer=base,
            buffer_bits=base.view(torch.int32),
        )
    )
    with pytest.raises(
        loader.RelocationError, match="buffer shares its memory with a tensor of another dtype"
    ):
        loader.load_module(path, dtype=F16)


def test_a_load_without_dtype_imports_none_of_this(saved, small):
    code = "import sys, loader; loader.load_module(sys.argv[1]); print(*sys.modules)"
    names = python(code, saved(small)).split()
    assert not [
        name
        for name in names
        if any(part in name for part in ("passes.dtypes", "weights.converting", "bridge.precision"))
    ]


def test_overflows_that_would_cancel_in_a_sum_are_an_obstacle(saved):
    path = saved(
        export(lambda self, x: x * self.scale, X, scale=nn.Parameter(torch.tensor([3.4e38, -3.4e38])))
    )
    with pytest.raises(loader.RelocationError, match="beyond the range of bfloat16"):
        loader.load_module(path, dtype=BF16)


@pytest.mark.parametrize("length", [4, 2**21], ids=["on the caller's thread", "on others"])
def test_a_conversion_leaves_the_number_of_threads(length, saved):
    path = saved(export(lambda self, x: x * self.buffer, X, buffer=torch.ones(length)))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        loader.load_module(path, dtype=BF16)
        with ThreadPoolExecutor(1) as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
