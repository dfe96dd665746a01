"""Compare a loaded program with eager PyTorch."""

import contextlib
import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import loader
from tests.support import simcuda

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
IRS = ("training", "functional", "core")
CUDA_BUILD = torch.version.cuda is not None
needs_cuda_build = pytest.mark.skipif(
    not CUDA_BUILD, reason="exporting on fake CUDA needs a CUDA build of torch"
)
# Not both: torch would take sim for the accelerator, and pin memory for it.
SECOND_TYPE = "cuda" if torch.cuda.is_available() else "sim"
SECOND = f"{SECOND_TYPE}:0"
SIMULATED = simcuda.is_enabled()
GPU = "a simulated GPU" if SIMULATED else "a GPU"
T4 = "cuda:1"
"""The second simulated GPU. The first is an H100."""
needs_real_kernels = pytest.mark.skipif(SIMULATED, reason="the simulated GPUs run no compiled kernels")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="needs a simulated GPU of a particular kind")


class Function(torch.nn.Module):
    """A module made of ``function(module, *args)`` and attributes. A tensor named ``buffer...`` is one."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            self.register_buffer(name, value) if name.startswith("buffer") else setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def export(function, *args, dynamic=None, **attributes):
    return torch.export.export(Function(function, **attributes), args, dynamic_shapes=dynamic and (dynamic,))


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def on_cuda(module):
    twin = copy.deepcopy(module).cuda()
    vars(twin).update({name: value.cuda() for name, value in vars(twin).items() if torch.is_tensor(value)})
    return twin


def in_ir(program, ir):
    return program if ir == "training" else program.run_decompositions({} if ir == "functional" else None)


def both(source, map_location=None, **options):
    """The program as a callable, through each loader."""
    program = loader.load(source, map_location, **options)
    program.validate()
    return [program.module(), loader.load_module(source, map_location, **options)]


def to(value, device):
    """A copy of the tensors in a structure. ``device`` may be a dict by device type."""
    return pytree.tree_map_only(torch.Tensor, lambda t: t.detach().to(place(t, device), copy=True), value)


def place(tensor, device):
    """Where a tensor belongs under ``device``: None for where it is, one device, or a dict by device type."""
    target = device.get(tensor.device.type) if isinstance(device, dict) else device
    target = torch.device(target or tensor.device)
    return target if target.type in ("cpu", "meta") else torch.device(target.type, target.index or 0)


def assert_same(actual, expected, exact=False, device=None, **tolerances):
    """The same containers, dtypes, values and devices. ``device`` says where the expected tensors have moved."""
    (actual, structure), (expected, wanted) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == wanted, f"the structure is {structure}, and should be {wanted}"
    for a, b in zip(actual, expected, strict=True):
        if not isinstance(b, torch.Tensor):
            assert type(a) is type(b) and (a == b or (a != a and b != b)), f"{a!r} should be {b!r}"
            continue
        assert a.device == place(b, device), f"a tensor is on {a.device}, and should be on {place(b, device)}"
        limits = {"rtol": 0, "atol": 0} if exact else tolerances
        torch.testing.assert_close(a.detach().cpu(), b.detach().cpu(), equal_nan=True, **limits)


def assert_behaves(loaded, eager, args, kwargs=None, device="cpu", scribble=False, **tolerances):
    """Three calls give eager's outputs, input mutations and state. ``scribble`` writes to the outputs between."""
    # A copy of an fx module takes its constants for buffers.
    names, eager = list(eager.state_dict()), copy.deepcopy(eager)
    expected_inputs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
    actual_inputs = to(expected_inputs, device)
    with torch.no_grad():
        for _ in range(3):
            expected = eager(*expected_inputs[0], **expected_inputs[1])
            actual = loaded(*actual_inputs[0], **actual_inputs[1])
            assert_same(actual, expected, device=device, **tolerances)
            assert_same(actual_inputs, expected_inputs, device=device, **tolerances)
            state = {name: eager.state_dict()[name] for name in sorted(names)}
            assert_same(dict(sorted(loaded.state_dict().items())), state, device=device, **tolerances)
            for tensor in pytree.tree_leaves((actual, expected)) if scribble else ():
                tensor.add_(1)


def python(code, *args, **options):
    """Run code in a new process, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def export_on_fake(module, args, kwargs=None, device="cuda:0", exporter=None):
    """Export as on a machine with that device. Save the result with ``weights=all_weights(module)``."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode, made = FakeTensorMode(allow_non_fake_inputs=True), {}

    def fake(tensor):
        if id(tensor) not in made:
            with mode:
                new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            # Autograd aborts on a fake CUDA tensor in a CPU build, and wherever sim is the accelerator.
            parameter = isinstance(tensor, torch.nn.Parameter)
            made[id(tensor)] = torch.nn.Parameter(new, requires_grad=False) if parameter else new
        return made[id(tensor)]

    tensors = [*module.parameters(), *module.buffers()]
    twin = copy.deepcopy(module, {id(tensor): fake(tensor) for tensor in tensors})
    args, kwargs = pytree.tree_map_only(torch.Tensor, fake, (args, kwargs or {}))
    with mode:
        return exporter(twin, kwargs) if exporter else torch.export.export(twin, args, kwargs)


def all_weights(module):
    return dict(module.named_buffers()) | module.state_dict()


def ops(program):
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    return [str(node.target) for m in modules for node in m.graph.nodes if node.op == "call_function"]
