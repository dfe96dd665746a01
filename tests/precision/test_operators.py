"""PyTorch's own operator samples, exported in one floating dtype and loaded in another.

--full takes every operator. The counts are the properties of each test in the report of --junitxml.
"""

import io
from collections import Counter

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import loader
from tests.support.oracle import Function
from tests.support.precision import assert_values_are_true, cast

QUICK_STRIDE = 25
CHANGES = {
    torch.float32: (torch.bfloat16, torch.float16, torch.float64),
    torch.float64: (torch.float32,),
    torch.float16: (torch.float32,),
}


def pytest_generate_tests(metafunc):
    infos = [info for info in op_db if "empty" not in info.name and "jiterator" not in info.name]
    # This sample inverts a singular product, so any rounding of that product changes its rank.
    infos = [info for info in infos if info.full_name != "linalg.pinv.singular"]
    infos = [info for info in infos if torch.float32 in info.supported_dtypes("cpu")]
    infos = infos if metafunc.config.getoption("--full") else infos[::QUICK_STRIDE]
    metafunc.parametrize("info", infos, ids=[info.full_name for info in infos])


def sample_of(info, dtype):
    """The last sample, which is seldom a scalar: a function of a dtype that gives the model, and its tensors."""
    sample = list(info.sample_inputs("cpu", dtype))[-1]
    leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def model(new):
        def function(_, *tensors):
            given = iter(tensors)
            filled = [next(given) if torch.is_tensor(x) else new if x is dtype else x for x in leaves]
            args, kwargs = pytree.tree_unflatten(filled, spec)
            return info.op(*args, **kwargs)

        return Function(function)

    return model, tuple(x for x in leaves if torch.is_tensor(x))


def run(function, args):
    torch.manual_seed(42)
    results = pytree.tree_leaves(function(*(arg.clone() for arg in args)))
    return [torch.as_tensor(result).to_dense() for result in results if result is not None]


def is_close(actual, expected, dtype):
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-9)
    for a, b in zip(actual, expected, strict=True):
        a, b = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (a, b))
        scale = max(b[b.isfinite()].abs().flatten().tolist(), default=0)
        if a.shape != b.shape or not torch.allclose(a, b, tolerance, tolerance * scale, equal_nan=True):
            return False
    return True


def outcome(info, model, stream, args, old, new, is_random):
    try:
        program = loader.load(stream, dtype={old: new})
    except loader.RelocationError:
        return "refused"
    moved = tuple(cast(arg, new) if arg.dtype.to_real() == old else arg for arg in args)
    assert_values_are_true(program, tuple(arg.clone() for arg in moved))
    actual = run(loader.load_module(stream, dtype={old: new}), moved)
    assert new not in (torch.float16, torch.bfloat16) or all(t.dtype != old for t in actual)
    try:
        eager = run(model(new), moved)
    except Exception:
        eager = None
    if eager is not None and is_close(actual, eager, new):
        return "as eager"
    if is_random:
        return "other random numbers"
    # Eager lacks the dtype, or rounds more often: the recorded model on the same inputs decides.
    back = tuple(arg.to(original.dtype) for arg, original in zip(moved, args, strict=True))
    exact = [cast(t, new) if t.dtype == old else t for t in run(model(old), back)]
    coarser = max(old, new, key=lambda dtype: torch.finfo(dtype).eps)
    assert is_close(actual, exact, coarser), f"{info.full_name} from {old} to {new}"
    if eager is None:
        return "as the recorded model, where eager fails"
    # Either eager's kernel is far off in the coarser dtype, or export has rounded a constant to it.
    return "closer to the recorded model than eager" if coarser == new else "as precise as the recorded model"


def test_a_sample_matches_eager_in_the_new_dtype_or_is_refused(info, record_property):
    counts = Counter()
    for old in info.supported_dtypes("cpu") & CHANGES.keys():
        try:
            model, args = sample_of(info, old)
            program = torch.export.export(model(old), args)
            assert is_close(run(program.module(), args), run(model(old), args), old)
        except Exception:
            continue
        tags = [tag for node in program.graph.nodes for tag in getattr(node.target, "tags", ())]
        loader.save(program, stream := io.BytesIO())
        for new in CHANGES[old]:
            copy = io.BytesIO(stream.getvalue())
            counts[outcome(info, model, copy, args, old, new, torch.Tag.nondeterministic_seeded in tags)] += 1
    for name, count in counts.items():
        record_property(name, count)
    if not counts:
        pytest.skip("torch exports no sample faithfully")
