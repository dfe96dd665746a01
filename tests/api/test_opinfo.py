"""PyTorch's own operator samples. A sample counts if torch exports it faithfully; --full takes every operator."""

import io

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import loader
from tests.support.calls import WARM, assert_identical, watched
from tests.support.oracle import Function, assert_same, default_dtype, export_on_fake, needs_cuda_build, to

SAMPLES = 2
QUICK_STRIDE = 20


def pytest_generate_tests(metafunc):
    # The results of these are uninitialised memory, or come from a kernel that is compiled at the call.
    infos = [info for info in op_db if "empty" not in info.name and "jiterator" not in info.name]
    infos = infos if metafunc.config.getoption("--full") else infos[::QUICK_STRIDE]
    metafunc.parametrize("info", infos, ids=[info.full_name for info in infos])


def samples(info, dtype=None, prepare=lambda tensor: tensor):
    """Modules that take a sample's tensors, and give them to the operator through ``prepare``."""
    supported = info.supported_dtypes("cpu") & info.supported_dtypes(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    dtype = dtype or next(
        (d for d in (torch.float32, torch.int64, torch.complex64, torch.bool) if d in supported), None
    )
    found = list(info.sample_inputs("cpu", dtype)) if dtype else []
    for sample in found[:: max(len(found) - 1, 1)][:SAMPLES]:
        leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

        def function(self, *tensors, leaves=leaves, spec=spec):
            given = map(prepare, tensors)
            args, kwargs = pytree.tree_unflatten(
                [next(given) if torch.is_tensor(x) else x for x in leaves], spec
            )
            return info.op(*args, **kwargs)

        yield Function(function), tuple(x for x in leaves if torch.is_tensor(x))


def seeded(function, args):
    torch.manual_seed(42)
    result = function(*(arg.clone() for arg in args))
    return pytree.tree_map_only(torch.Tensor, lambda t: t.to_dense(), result)


def faithful(module, args, decompose):
    """The export and eager's result, or None if torch itself fails or differs."""
    try:
        program = torch.export.export(module, args)
        program = program.run_decompositions() if decompose else program
        expected = seeded(module, args)
        assert_same(seeded(program.module(), args), expected)
    except Exception:
        return None
    return program, expected


def stored(save, program):
    stream = io.BytesIO()
    save(program, stream)
    return io.BytesIO(stream.getvalue())


def callables(stream, device="cpu"):
    program = loader.load(stream, device)
    program.validate()
    return program.module(), loader.load_module(stream, device)


def require_any(count):
    if not count:
        pytest.skip("torch exports no sample faithfully")


def test_cpu_round_trip_is_bit_exact(info):
    found = [(args, *result) for module, args in samples(info) if (result := faithful(module, args, False))]
    for args, program, _ in found:
        for loaded in callables(stored(loader.save, program)):
            assert_same(seeded(loaded, args), seeded(program.module(), args), exact=True)
    require_any(len(found))


@pytest.mark.filterwarnings("error:Calls of this program")
@pytest.mark.parametrize("decompose", [False, True], ids=["exported", "decomposed"])
def test_later_calls_give_the_bits_of_the_first(info, decompose, request):
    """They go through torch's Python bindings, and may write over the copies."""
    if decompose and not request.config.getoption("--full"):
        pytest.skip("decomposing is slow")
    modules = samples(info, prepare=torch.clone)
    found = [(args, result[0]) for module, args in modules if (result := faithful(module, args, decompose))]
    for args, program in found:
        loaded = loader.load_module(stored(loader.save, program))
        with watched():
            expected = seeded(loaded, args), torch.get_rng_state()
        for _ in range(WARM):
            actual = seeded(loaded, args), torch.get_rng_state()
        assert_identical(actual, expected)
    require_any(len(found))


def test_the_default_dtype_of_the_caller_changes_nothing(info):
    """Whole numbers and factories take their floating dtype from the process."""
    found = []
    for dtype in {torch.int64, torch.float32} & info.supported_dtypes("cpu"):
        for module, args in samples(info, dtype):
            if not any(arg.is_floating_point() for arg in args) and (result := faithful(module, args, False)):
                found.append((args, *result))
    for args, program, expected in found:
        for loaded in callables(stored(loader.save, program)):
            with default_dtype(torch.float64):
                actual = seeded(loaded, args)
            assert_same(actual, expected)
    if not found:
        pytest.skip("no sample is without floating operands")


def test_pt2_loads_wherever_torch_loads_it(info):
    count = 0
    for module, args in samples(info):
        try:
            program, expected = faithful(module, args, False)
            stream = stored(torch.export.save, program)
            assert_same(seeded(torch.export.load(stream).module(), args), expected)
        except Exception:
            continue
        count += 1
        for loaded in callables(io.BytesIO(stream.getvalue())):
            assert_same(seeded(loaded, args), expected)
    require_any(count)


@needs_cuda_build
@pytest.mark.parametrize("decompose", [False, True], ids=["exported", "decomposed"])
def test_fake_cuda_to_cpu(info, decompose):
    count = 0
    for module, args in samples(info):
        try:
            _, expected = faithful(module, args, decompose)
            assert all(arg.layout == torch.strided for arg in args)
            program = export_on_fake(module, args, device="cuda:1")
            program = program.run_decompositions() if decompose else program
            # A tensor made inside a fake export has no values for anyone to load.
            assert not program.constants
        except Exception:
            continue
        count += 1
        for loaded in callables(stored(loader.save, program)):
            assert_same(seeded(loaded, args), expected, atol=1e-4, rtol=1e-4)
    require_any(count)


@pytest.mark.gpu
@pytest.mark.parametrize("decompose", [False, True], ids=["exported", "decomposed"])
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_between_the_cpu_and_a_gpu(info, source, target, decompose):
    count = 0
    for module, args in samples(info) if info.supported_dtypes("cuda") else ():
        try:
            args = to(args, source)
            program, expected = faithful(module, args, decompose)
            # Random numbers, ties and the signs of eigenvectors differ between devices in eager too.
            assert_same(seeded(module, to(args, target)), expected, device=target, atol=1e-4, rtol=1e-4)
            assert not any(
                torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())
                for n in program.graph.nodes
            )
        except Exception:
            continue
        count += 1
        for loaded in callables(stored(loader.save, program), target):
            assert_same(seeded(loaded, to(args, target)), expected, device=target, atol=1e-3, rtol=1e-3)
    require_any(count)
