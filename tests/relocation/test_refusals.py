"""The table of refused dtypes agrees with the installed torch's kernels."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import loader
from loader.passes.devices.refusals import REFUSED_DTYPES
from tests.support.oracle import Function, export_on_fake


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_refuses_the_dtypes_that_we_say_it_does(device):
    checked = 0
    for info in op_db:
        names = REFUSED_DTYPES.get((device, info.name.removeprefix("nn.functional.").replace(".", "_")), ())
        # A row is wider than the refusal where only some variants of an operator refuse.
        names = [name for name in names if getattr(torch, name) not in info.supported_dtypes(device)]
        for dtype in (getattr(torch, name) for name in names if name != "complex32" and info.name != "istft"):
            # Empty tensors, and some special cases, never reach the kernel.
            sample = max(
                info.sample_inputs(device, torch.float32),
                key=lambda s: pytree.tree_leaves(s.input)[0].numel(),
            )
            args = pytree.tree_map_only(
                torch.Tensor,
                lambda t, dtype=dtype: t.to(dtype) if t.is_floating_point() else t,
                ((sample.input, *sample.args), sample.kwargs),
            )
            with pytest.raises(RuntimeError):
                # OpInfo's own rrelu asks the second device for its seed.
                (torch.nn.functional.rrelu if info.name.endswith("rrelu") else info.op)(*args[0], **args[1])
                pytest.fail(f"{info.name} takes {dtype}")
            checked += 1
    assert checked > 40


def test_a_refused_dtype_with_no_wider_one_is_an_obstacle(saved):
    path = saved(export_on_fake(Function(lambda s, x: x.histc(3)), (torch.arange(5),)))
    with pytest.raises(loader.RelocationError, match="histc.default does not take int64 on cpu"):
        loader.load_module(path, "cpu")


@pytest.mark.gpu
def test_the_table_has_what_opinfo_declares():
    """Each dtype that one of the CPU and CUDA takes and the other does not."""
    # These take the dtype after all, are made of other operators, or are refused in other ways.
    known = {"einsum", "histogram", "histogramdd", "__rmatmul__", "round", "interpolate", "upsample_bilinear"}
    known |= {
        "local_response_norm",
        "softsign",
        "batch_norm",
        "polygamma",
        "native_dropout_backward",
        "sparse_sampled_addmm",
    }
    for info in op_db:
        name = info.name.removeprefix("nn.functional.").replace(".", "_")
        for device, other in [("cuda", "cpu"), ("cpu", "cuda")]:
            declared = {
                str(d).removeprefix("torch.")
                for d in info.supported_dtypes(other) - info.supported_dtypes(device)
            }
            if name not in known and not name.startswith("torch_") and info.supported_dtypes(device):
                assert declared - {"complex32"} <= set(REFUSED_DTYPES.get((device, name), ())), (name, device)
