"""Every CUDA kernel of ATen, played by the CPU's."""

import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.simcuda import memory, vendor
from tests.support.simcuda.refusals import refusal

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
# These launch no kernel, so torch's own code runs.
NATIVE = """empty empty_strided resize_ set_ is_set_to record_stream _local_scalar_dense view as_strided unfold
    _reshape_alias view_as_real view_as_complex is_pinned _pin_memory _fused_sdp_choice _efficientzerotensor""".split()
INDEXING = ("index", "_index_put_impl_", "_unsafe_index")
# The schemas of the norms do not own up to their updates.
STATISTICS = ("running_mean", "running_var")


def device_of(op, arguments):
    """The one GPU of a call. Only scalars, and the indices of some operators, may be on the CPU."""
    if op.overloadpacket.__name__ in INDEXING:
        if not arguments["self"].is_cuda:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        arguments = {**arguments, "indices": None}
    devices = {t.device for t in tree_leaves(arguments) if torch.is_tensor(t) and (t.is_cuda or t.dim())}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    return torch.device(devices.pop() if devices else arguments["device"])


def play(op, function):
    parameters = op._schema.arguments
    written = {p.name for p in parameters if p.name in STATISTICS or (p.alias_info and p.alias_info.is_write)}
    tensors = [p.name for p in parameters if isinstance(p.type, torch.TensorType)]

    def kernel(*args, **kwargs):
        given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        device = device_of(op, given)
        if reason := refusal(op, {p.name: p.default_value for p in parameters} | given, device):
            raise RuntimeError(f"{op}: {reason}")
        twins = {}

        def lower(value, is_written):
            if isinstance(value, torch.Generator):
                value.set_offset(value.get_offset() + 4)
                return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not torch.is_tensor(value) or not value.is_cuda:
                return value
            twin = memory.read(value).clone() if is_written else memory.read(value)
            twins[id(twin)] = value, twin, is_written
            return twin

        def lift(value):
            if not torch.is_tensor(value):
                return value
            return twins[id(value)][0] if id(value) in twins else memory.upload(value, device)

        lowered = {key: tree_map(lambda v, key=key: lower(v, key in written), given[key]) for key in given}
        # A Python kernel gets a number where torch had wrapped one in a tensor.
        has_number = any(isinstance(given.get(name), int | float | complex) for name in tensors)
        callee = op.overloadpacket if has_number and function is op else function
        with torch.autocast("cpu", enabled=False):
            result = callee(*[lowered.pop(p.name) for p in parameters[: len(args)]], **lowered)
        for original, twin, is_written in twins.values():
            if is_written:
                memory.write(original if original.shape == twin.shape else original.resize_(twin.shape), twin)
        return tree_map(lift, result)

    return kernel


def is_memcpy(target, source):
    dense = source.stride() == target.stride() == torch.empty_like(target, device="meta").stride()
    alike = [(t.shape, t.dtype, t.is_conj(), t.is_neg()) for t in (target, source)]
    return alike[0] == alike[1] and (dense or (source.is_contiguous() and target.is_contiguous()))


def copying(native):
    """A plain copy is torch's own. Any other needs a kernel."""

    def kernel(keys, target, source, non_blocking=False):
        if source.is_meta or source.layout != torch.strided or is_memcpy(target, source):
            return native.call_boxed(keys, target, source, non_blocking)
        values = memory.read(source) if source.is_cuda else source
        if not target.is_cuda:
            return target.copy_(values)
        memory.write(target, values)
        if not non_blocking and not source.is_cuda:
            torch.cuda.current_stream(target.device).synchronize()
        return target

    return kernel


def install():
    library_name = os.environ.get("SIMCUDA_LIBRARY", "cudnn")
    if library_name != "cudnn":
        torch.backends.cudnn.enabled = False
        torch.backends.cudnn.is_available = lambda: False
        torch.backends.cuda.enable_cudnn_sdp(False)
    if library_name == "rocm":
        # torch would otherwise go on to look for AMD's tools.
        torch.cuda.init()
        torch.version.hip = "7.0"
    # Whatever is queued stays queued anyway.
    torch.cuda._sleep = lambda cycles: None
    native_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            name, _, overload = full.removeprefix("aten::").partition(".")
            if not full.startswith("aten::") or name in NATIVE:
                continue
            op = getattr(getattr(aten, name), overload or "default")
            if op in vendor.KERNELS or torch._C._dispatch_has_computed_kernel_for_dispatch_key(full, "CPU"):
                library.impl(op, play(op, vendor.KERNELS.get(op, op)), "CUDA")
        library.impl(aten.copy_.default, copying(native_copy), "CUDA", with_keyset=True)
        library.impl(aten._cudnn_rnn_flatten_weight.default, vendor.flatten_weights, "CUDA")
        for packet in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            for op in (packet.input, packet.data):
                library.impl(op, vendor.recurrent(op), "AutogradCUDA")
