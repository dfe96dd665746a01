"""What this machine's own devices can run. Two devices of one type differ in that."""

import os
from collections.abc import Mapping

import torch

from loader.records import TensorInfo
from loader.weights.memory import dtype_of

_ATTENTION = {
    "_scaled_dot_product_flash_attention": "can_use_flash_attention",
    "_scaled_dot_product_efficient_attention": "can_use_efficient_attention",
    "_scaled_dot_product_cudnn_attention": "can_use_cudnn_attention",
}
_FROM_AMPERE = (
    "_flash_attention_forward",
    "_cudnn_attention_forward",
    "_weight_int4pack_mm",
    "_cslt_",
    "_sparse_semi_",
)
_PROBE_LENGTH = 8


def can_run(name: str, device: str, tensors: Mapping[str, TensorInfo], dynamic_size: int) -> bool:
    """``name`` is an aten operator, without its overload. A device that is absent gets the benefit of the doubt."""
    dtype = next(iter(tensors.values())).dtype if tensors else ""
    target = torch.device(device) if device.startswith(("cpu", "cuda")) else None
    if target is None:
        return True
    if target.type == "cpu":
        return not name.startswith("mkldnn_") or _has_mkldnn(dtype)
    if target.index >= torch.cuda.device_count():
        return True
    if name in _ATTENTION:
        return _attends(_ATTENTION[name], target, tensors, dynamic_size)
    if torch.version.hip:
        return _runs_on_rocm(name)
    capability = torch.cuda.get_device_capability(target)
    if name.startswith("miopen_") or ("cudnn_" in name and not torch.backends.cudnn.is_available()):
        return False
    if name == "_scaled_mm":
        return capability >= (8, 9)
    # Before Ampere, only torch's own kernels take bfloat16, and cuBLAS takes int8 in one layout only.
    modern = name.startswith(_FROM_AMPERE) or name == "_int_mm" or dtype == "bfloat16"
    return capability >= (8, 0) or not modern


def _runs_on_rocm(name: str) -> bool:
    """Where support differs between AMD's GPUs and there is a portable equivalent, the answer is no."""
    products = ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm")
    return "cudnn_" not in name and name not in products and not name.startswith("_sparse_semi_")


def _has_mkldnn(dtype: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == "bfloat16":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == "float16":
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype != "float64"


def is_native(dtype: str, device: str, for_here: bool) -> bool:
    """False if the device lacks the floating dtype, or only emulates it. Without ``for_here``, its type decides."""
    kind = device.partition(":")[0]
    if (kind, dtype) in (("cpu", "float16"), ("mps", "float64")):
        return False
    if dtype != "bfloat16" or not for_here:
        return True
    if kind == "cpu":
        # oneDNN also takes bfloat16 on any CPU with AVX-512, where it is slower than float32.
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return _has_mkldnn(dtype) and (not is_x86 or torch.cpu._is_avx512_bf16_supported())
    if kind == "cuda" and not torch.version.hip:
        index = torch.device(device).index or 0
        return index >= torch.cuda.device_count() or torch.cuda.get_device_capability(index) >= (8, 0)
    return True


def _attends(
    question: str, device: torch.device, tensors: Mapping[str, TensorInfo], dynamic_size: int
) -> bool:
    """Ask torch, as its own attention does before it picks a kernel, about a few rows of each operand."""

    def probe(info: TensorInfo) -> torch.Tensor:
        *_, heads, length, width = (size if isinstance(size, int) else dynamic_size for size in info.sizes)
        return torch.empty(
            1, heads, min(length, _PROBE_LENGTH), width, dtype=dtype_of(info.dtype), device=device
        )

    operands = [tensors.get(name) for name in ("query", "key", "value")]
    infos = [info for info in operands if info and len(info.sizes) == 4]
    if len(infos) < len(operands):
        return True
    query, key, value = map(probe, infos)
    mask = query.new_empty(1, 1, query.size(2), key.size(2)) if "attn_bias" in tensors else None
    with torch.cuda.device(device):
        call = torch.backends.cuda.SDPAParams(
            query, key, value, mask, 0.0, False, query.size(1) != key.size(1)
        )
        return getattr(torch.backends.cuda, question)(call)


def packing(device: str) -> str:
    """A name for the layout in which this machine packs quantized weights on that type of device."""
    if device == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()} kernels"
    return "rocm" if device.startswith("cuda") and torch.version.hip else device.partition(":")[0]


def mps_falls_back() -> bool:
    """Whether MPS hands the operators that it lacks to the CPU."""
    return os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0").strip() not in ("", "0")
