"""Simulated GPUs for a CUDA build of torch on Linux. Call ``enable()`` before torch is imported.

Tensors are real ``cuda:0`` and ``cuda:1`` tensors. torch's own allocators, streams, events, pinned memory, device
guards, autocast and kernel selection run on runtime.cpp. The kernels are the CPU's, and refuse what refusals.py
lists. The simulation says nothing of speed or of CUDA's rounding, and has no CUDA graphs and no Triton.

Settings: SIMCUDA_SM lists each GPU's compute capability ("90,75": an H100 and a T4; empty for no simulation), and
SIMCUDA_MIB is the memory of each (16384). SIMCUDA_LIBRARY=rocm or none takes cuDNN away, and rocm makes torch say
that it was built for ROCm.
"""

import ctypes
import functools
import hashlib
import importlib.machinery
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def _has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def enable():
    """Simulate GPUs in this process and its children, if torch is a CUDA build and the machine has no driver."""
    if is_enabled() or not (_torch_folder() / "lib" / "libtorch_cuda.so").exists() or _has_driver():
        return
    if os.environ.get("SIMCUDA_SM") == "":
        return
    assert "torch" not in sys.modules, "The simulated runtime must be loaded before torch's libraries."
    sys.meta_path.insert(0, _AroundTorch)
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(HERE / "site") not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "site"), *paths]))


def is_enabled():
    return _AroundTorch in sys.meta_path


class _AroundTorch(importlib.machinery.SourceFileLoader):
    """Waits for ``import torch``, so that a process that does without it stays that way."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        runtime()
        super().exec_module(module)
        from tests.support.simcuda import kernels

        kernels.install()


@functools.cache
def runtime():
    """The library that answers in place of CUDA's runtime and driver. It is compiled once per machine."""
    source = HERE / "runtime.cpp"
    headers = [HERE / "include", *_torch_folder().parent.glob("nvidia/cu*/include")]
    digest = hashlib.sha1(source.read_bytes() + str(headers[1:]).encode()).hexdigest()[:12]
    target = Path(tempfile.gettempdir(), f"simcuda-{os.getuid()}-{digest}.so")
    if not target.exists():
        with tempfile.TemporaryDirectory() as folder:
            made = Path(folder, "runtime.so")
            flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            command = [os.environ.get("CXX", "c++"), *flags, *(f"-I{path}" for path in headers)]
            subprocess.run([*command, source, "-o", made], check=True)
            made.replace(target)
    library = ctypes.CDLL(str(target), ctypes.RTLD_GLOBAL)
    address, integers = ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64)
    library.simcuda_host_address.argtypes = [address]
    library.simcuda_host_address.restype = ctypes.c_size_t
    library.simcuda_write.argtypes = [
        address,
        address,
        address,
        ctypes.c_int,
        ctypes.c_int,
        integers,
        integers,
    ]
    return library
