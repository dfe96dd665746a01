"""What a graph says about dtypes follows the change, at every depth."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import loader
from tests.support.cases import CASES
from tests.support.oracle import IRS, Function, assert_behaves, assert_same, both, export, in_ir, ops
from tests.support.precision import assert_values_are_true, cast

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
CLOSE = {F16: 1e-2, BF16: 6e-2, F32: 1e-5, F64: 1e-12}
X = torch.linspace(-2, 2, 16).reshape(4, 4).roll(1, 0)


def limits(_, x):
    info = torch.finfo(x.dtype)
    return x.masked_fill(x < 0, info.min), torch.full_like(x, info.max), torch.where(x > 0, x, info.min)


def literals(_, x):
    made = torch.ones(4, dtype=x.dtype) + torch.arange(4).to(x) + x.new_full((4,), 0.5)
    return (x + made).type_as(x) @ torch.eye(4, dtype=x.dtype), x.sum(0, dtype=x.dtype), x.long()


def branches(self, x):
    def scaled(x):
        return self.linear(x).exp() + torch.ones(4, dtype=x.dtype)

    return torch.cond(x.sum() > -1, scaled, lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min), (x,))


def loop(self, x):
    def body(count, value):
        return count + 1, self.linear(value).pow(2).tanh()

    return torch.while_loop(lambda count, _: count < 3, body, (torch.tensor(0), x))


def writes(self, x):
    self.buffer[1:3].copy_(x[:2].exp())
    self.buffer.cumsum_(0).mul_(0.25)
    x.sigmoid_()
    return self.buffer + x.sqrt()


def without_gradients(self, x):
    with torch.no_grad():
        y = self.linear(x).softmax(-1).log()
    return y * 2


def spectrum(_, x):
    wide = x.to(torch.promote_types(x.dtype, F32))
    return torch.view_as_real(torch.fft.rfft(wide) * 1j).to(x.dtype)


def expanded(_, x):
    return (x[:1].expand(4, 4).exp() + x.t()).reshape(-1), x[:, ::2].t().sqrt().nan_to_num().reshape(-1)


@pytest.mark.parametrize(
    ("old", "new", "ir"),
    [(F32, F16, "training"), (F32, BF16, "core"), (F64, F32, "functional"), (F16, F32, "training")],
    ids=str,
)
@pytest.mark.parametrize(
    "function", [limits, literals, branches, loop, writes, without_gradients, spectrum, expanded]
)
def test_it_behaves_as_the_model_built_in_that_dtype(function, old, new, ir, saved):
    model = Function(function, linear=nn.Linear(4, 4), buffer=torch.ones(4, 4)).to(old)
    path = saved(in_ir(torch.export.export(copy.deepcopy(model), (X.to(old, copy=True),)), ir))
    assert_values_are_true(loader.load(path, dtype=new), (X.to(new, copy=True),))
    for loaded in both(path, dtype=new):
        assert_behaves(loaded, model.to(new), (X.to(new),), atol=CLOSE[new], rtol=CLOSE[new])


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_program_stays_valid(name, saved):
    case = CASES[name]()
    path, (args, kwargs) = saved(case.export()), case.call()
    try:
        program = loader.load(path, dtype={F32: F16})
    except loader.RelocationError as error:
        assert "bits" in str(error) or "shares its memory" in str(error)
        return
    half = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.half() if t.dtype == F32 else t, (args, kwargs)
    )
    assert_values_are_true(program, *half)


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize(
    "masked",
    [
        lambda self, x, keep: x.masked_fill(keep == 0, -1e9).softmax(-1),
        lambda self, x, keep: (x + (1.0 - keep) * -1e9).softmax(-1),
        lambda self, x, keep: (x + self.buffer).softmax(-1),
        lambda self, x, keep: torch.where(keep > 0, x, self.lowest).softmax(-1),
        lambda self, x, keep: torch.baddbmm(((1.0 - keep) * -1e9)[None], 0 * x[None], x[None]).softmax(-1),
    ],
)
def test_a_row_that_is_all_masked_stays_finite_in_float16(masked, ir, saved):
    keep = torch.ones(4, 4).tril(-1)
    model = Function(masked, buffer=(1 - keep) * -1e9, lowest=torch.tensor(torch.finfo(F32).min))
    module = loader.load_module(saved(in_ir(torch.export.export(model, (X, keep.long())), ir)), dtype=F16)
    assert_same(module(X.half(), keep.long()), model(X, keep).half(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("ir", IRS)
def test_positions_and_statistics_stay_wide(ir, saved):
    def function(self, x):
        with torch.no_grad():
            angles = torch.arange(x.shape[0]).float()[:, None] @ self.buffer[None]
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-12) * angles.cos()

    model = Function(function, buffer=torch.tensor([1.0, 0.31, 0.017, 0.0013]))
    path = saved(in_ir(torch.export.export(model, (X,), dynamic_shapes=(({0: Dim.AUTO},),)), ir))
    x = 3000 * torch.randn(5000, 4)
    for dtype in (F16, BF16):
        assert_same(loader.load_module(path, dtype=dtype)(x.to(dtype)), model(x).to(dtype), atol=0.03, rtol=0)


def test_products_are_narrow_after_what_is_wide(saved):
    program = export(lambda self, x: self.linear(x.exp()) @ x.log1p(), X, linear=nn.Linear(4, 4))
    nodes = loader.load(saved(program), dtype=BF16).graph.nodes
    dtypes = {
        str(node.target).split(".")[1]: node.meta["val"].dtype for node in nodes if "." in str(node.target)
    }
    assert (dtypes["exp"], dtypes["linear"], dtypes["matmul"]) == (F32, BF16, BF16)


def test_a_cast_that_was_a_copy_stays_one(saved):
    path = saved(export(lambda _, x: (x.float().add_(1).half(), x * 1), X.half()))
    for loaded in both(path, dtype=F32):
        x = X.clone()
        assert_same((*loaded(x), x), (X + 1, X, X))


@pytest.mark.parametrize(
    ("dtype", "result"), [(F16, BF16), (F64, F64), ({BF16: F32}, F32), ({BF16: F16}, F16)], ids=str
)
def test_an_autocast_region_follows(dtype, result, saved):
    def function(self, x):
        with torch.autocast("cpu", BF16):
            return self.linear(x).relu() @ x

    model = Function(function, linear=nn.Linear(4, 4))
    path, x = saved(torch.export.export(model, (X,))), X if isinstance(dtype, dict) else X.to(dtype)
    assert_values_are_true(loader.load(path, dtype=dtype), (x,))
    for loaded in both(path, dtype=dtype):
        assert_same(
            loaded(x), (model.linear(X).relu() @ X).to(result), atol=CLOSE[result] + 1e-5, rtol=CLOSE[result]
        )


def test_the_default_dtype_follows(saved):
    path = saved(export(lambda _, x: x + torch.arange(4) / 3 + torch.linspace(0, 0.1, 4), X))
    expected = X.double() + torch.arange(4).double() / 3 + torch.linspace(0, 0.1, 4, dtype=F64)
    for loaded in both(path, dtype="double"):
        assert_same(loaded(X.double()), expected, exact=True)


def test_a_choice_between_two_numbers_follows(saved):
    path = saved(export(lambda _, x: x + torch.where(x > 0, 0.1, 0.3), X))
    expected = X.double() + torch.where(X > 0, *torch.tensor([0.1, 0.3], dtype=F64))
    for loaded in both(path, dtype=F64):
        assert_same(loaded(X.double()), expected, exact=True)


def test_what_reads_bits_is_an_obstacle(saved):
    path = saved(export(lambda _, x: (x.view(torch.int32) >> 23).float(), X))
    with pytest.raises(loader.RelocationError, match=r"(?s)reads the bits of a float32.*Leave dtype= out"):
        loader.load_module(path, dtype=BF16)
    bits = X.view(torch.int32)
    unpacked = loader.load_module(saved(export(lambda _, x: x.view(F32) * 2, bits)), dtype=F64)
    assert_same(unpacked(bits), X.double() * 2, exact=True)


def test_a_custom_operator_gets_the_dtypes_that_it_was_traced_with(saved):
    @torch.library.custom_op("precision::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        assert x.dtype == F32
        x.add_(1)

    def function(_, x):
        bump(x)
        return x * 2

    for ir in IRS[:2]:
        for loaded in both(saved(in_ir(export(function, X.clone()), ir)), dtype=F16, trusted=["precision"]):
            x = X.half()
            assert_same((loaded(x), x), ((X.half() + 1) * 2, X.half() + 1))


def test_auto_widens_only_what_the_target_lacks(saved, tmp_path):
    def loaded(dtype, device):
        loader.convert(saved(export(lambda _, x: x * 2, X.to(dtype))), tmp_path / "out", device, dtype="auto")
        return loader.inspect(tmp_path / "out").programs["model"].inputs[0].dtype

    assert [loaded(F16, "cpu"), loaded(F64, "cpu"), loaded(F16, "cuda")] == ["float32", "float64", "float16"]
    assert [loaded(F64, "mps"), loaded(F16, "mps")] == ["float32", "float16"]


@pytest.mark.parametrize(
    ("function", "x", "dtype", "working"),
    [
        (lambda _, x: x * 2, X.double(), None, "float32"),
        (lambda _, x: x * 2, X, F64, "float32"),
        (lambda _, x: x.double().sum().float(), X, None, "float64=float32"),
    ],
)
def test_an_obstacle_names_the_dtype_that_works(function, x, dtype, working, saved, tmp_path):
    path = saved(export(function, x))
    with pytest.raises(loader.RelocationError, match=f'(?s)mps has no float64.*dtype="{working}"'):
        loader.convert(path, tmp_path / "out", "mps", dtype=dtype)
    loader.convert(path, tmp_path / "out", "mps", dtype=working)


def test_a_file_that_was_converted_for_another_device_converts_again(saved, tmp_path):
    def function(_, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = X[None, None]
    program = in_ir(export(function, x), "functional")
    flash = export(
        lambda _, x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0.0, True)[0], x
    )
    loader.convert(saved(flash), tmp_path / "cuda", "cuda")
    assert ops(loader.load(tmp_path / "cuda", "cpu")) != ops(flash)
    assert_values_are_true(loader.load(tmp_path / "cuda", "cpu", dtype=BF16), (x.bfloat16(),))
    module = loader.load_module(tmp_path / "cuda", "cpu", dtype=BF16)
    assert_same(module(x.bfloat16()), cast(program.module()(x), BF16), atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int8, "float8_e5m2", "fast", {F32: torch.int32}, 16, "float32="])
def test_other_values_are_refused(dtype, saved, small):
    with pytest.raises(loader.UsageError, match="dtype= takes"):
        loader.load_module(saved(small), dtype=dtype)
