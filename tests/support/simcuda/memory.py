"""How a simulated kernel reads and writes device memory."""

import ctypes

import torch

from tests.support.simcuda import runtime


def read(tensor):
    """A CPU tensor on the memory of a CUDA tensor, once the work on the current stream is done."""
    torch.cuda.current_stream(tensor.device).synchronize()
    storage = tensor.untyped_storage()
    address = runtime().simcuda_host_address(storage.data_ptr())
    alias = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), storage.nbytes())
    found = torch.empty(0, dtype=tensor.dtype, device="cpu")
    found.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(found, tensor.is_conj())
    torch._C._set_neg(found, tensor.is_neg())
    return found


def write(tensor, values):
    """Queue the write on the current stream: it happens when something waits for that stream."""
    if not tensor.numel():
        return tensor
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    torch._C._set_conj(staged, tensor.is_conj())
    torch._C._set_neg(staged, tensor.is_neg())
    staged.copy_(values)
    geometry = ([tensor.numel()], [1]) if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    sizes, strides = ((ctypes.c_int64 * len(numbers))(*numbers) for numbers in geometry)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    runtime().simcuda_write(
        stream, tensor.data_ptr(), staged.data_ptr(), tensor.element_size(), len(sizes), sizes, strides
    )
    return tensor


def upload(values, device):
    return write(torch.empty_like(values, device=device), values)
