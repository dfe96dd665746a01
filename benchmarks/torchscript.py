"""The peer that torch 2.16 has removed."""

import sys

import torch


def trace(module, args):
    if not hasattr(torch.jit, "trace"):
        sys.exit(f"torch {torch.__version__} has no TorchScript to compare with. Install torch==2.15.0.")
    with torch.no_grad():
        return torch.jit.trace(module, args, check_trace=False)
