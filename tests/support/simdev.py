"""A strict second device, ``sim``, with real values, strides and aliasing, and no GPU.

A tensor on it wraps a CPU tensor. As on CUDA, it mixes only with scalars and indices on the CPU, some
arguments must stay on the host, and the CPU's own kernels are missing. It takes the process's one
PrivateUse1 slot.
"""

import torch
import torch._higher_order_ops
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support import cells

_setup_privateuseone_for_python_backend("sim")
aten, hop = torch.ops.aten, torch.ops.higher_order
DEVICE = torch.device("sim", 0)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
CPU_ONLY = {aten._scaled_dot_product_flash_attention_for_cpu, aten.mkldnn_rnn_layer}


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, raw):
        geometry = {"strides": raw.stride(), "storage_offset": raw.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, raw.shape, dtype=raw.dtype, device=DEVICE, **geometry)
        self.raw = raw
        return self

    def __repr__(self):
        return f"Sim({self.raw})"

    def tolist(self):
        return self.raw.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **(kwargs or {}))


def check(op, args, kwargs):
    if op.overloadpacket in CPU_ONLY:
        raise NotImplementedError(f"{op} has no kernel for sim")
    if op is aten._assert_tensor_metadata.default and torch.device(kwargs.get("device") or DEVICE) != DEVICE:
        raise RuntimeError(f"Tensor device mismatch! Expected: {kwargs['device']}, Got: sim:0")
    if op is aten._pack_padded_sequence.default:
        if isinstance(args[1], Sim):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    elif op not in (aten.copy_.default, aten._to_copy.default):
        indexing = op.overloadpacket in INDEXING
        if indexing and not isinstance(args[0], Sim):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        for leaf in tree_leaves((args[0], args[2:]) if indexing else (args, kwargs)):
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Sim) and leaf.dim() > 0:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device: {op} got sim and {leaf.device}"
                )


KERNELS = {
    aten._thnn_fused_lstm_cell.default: cells.lstm,
    aten._thnn_fused_gru_cell.default: cells.gru,
    # Another device's convolution may well return another layout.
    aten.convolution_overrideable.default: lambda *args: channels_last(aten.convolution(*args)),
    aten.convolution.default: lambda *args: channels_last(aten.convolution(*args)),
}


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def run(op, *args, **kwargs):
    if op is torch.ops.prims.device_put.default:
        return args[0].to(args[1])
    check(op, args, kwargs)
    target = torch.device(kwargs.get("device") or DEVICE)
    raw_args, raw_kwargs = tree_map(lambda v: v.raw if isinstance(v, Sim) else v, (args, kwargs))
    if target.type == "sim" and raw_kwargs.get("device"):
        raw_kwargs["device"] = "cpu"
    out = KERNELS.get(op, op)(*raw_args, **raw_kwargs)
    if target.type != "sim" or (op is aten.copy_.default and not isinstance(args[0], Sim)):
        return out
    if op is aten._pack_padded_sequence.default:
        return Sim(out[0]), out[1]
    out = tree_map(lambda v: Sim(v) if isinstance(v, torch.Tensor) else v, out)
    return return_and_correct_aliasing(op, args, kwargs, out)


# Factories have no Sim argument to dispatch on.
library = torch.library.Library("aten", "IMPL")
for factory in (
    *(
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.linspace.default,
        aten.eye.default,
        aten.eye.m,
    ),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    library.impl(factory, lambda *a, _op=factory, **k: run(_op, *a, **k), "PrivateUse1")


def copy_from(source, target, non_blocking=False):
    """torch.tensor(..., device="sim") copies with Python dispatch switched off."""
    getattr(target, "raw", target).copy_(getattr(source, "raw", source))
    return target


library.impl("_copy_from", copy_from, "PrivateUse1")


# Higher-order operators need a rule for each subclass.
@hop.cond.py_impl(Sim)
def _(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


@hop.while_loop.py_impl(Sim)
def _(condition, body, carried, extra, **_):
    while condition(*carried, *extra):
        carried = body(*carried, *extra)
    return carried


@hop.map_impl.py_impl(Sim)
def _(body, sequences, extra, **_):
    rows = [body(*row, *extra) for row in zip(*sequences, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@hop.scan.py_impl(Sim)
def _(body, carried, sequences, extra, **_):
    rows = []
    for row in zip(*sequences, strict=True):
        results = body(*carried, *row, *extra)
        carried, rows = results[: len(carried)], [*rows, results[len(carried) :]]
    return (*carried, *(torch.stack(column) for column in zip(*rows, strict=True)))
