"""The table of refused dtypes agrees with the installed torch's kernels."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import loader
from loader.relocation.refusals import REFUSED_DTYPES
from tests.support.oracle import Function, export_on_fake


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_refuses_the_dtypes_that_we_say_it_does(device):
    checked = 0
    for info in op_db:
        names = REFUSED_DTYPES.get((device, info.name.removeprefix("nn.functional.").replace(".", "_")), ())
        for dtype in (getattr(torch, name) for name in names if name != "complex32"):
            # Empty tensors, and some special cases, never reach the kernel.
            sample = max(info.sample_inputs(device, torch.float32), key=lambda s: s.input.numel())
            args = pytree.tree_map_only(
                torch.Tensor,
                lambda t, dtype=dtype: t.to(dtype) if t.is_floating_point() else t,
                ((sample.input, *sample.args), sample.kwargs),
            )
            with pytest.raises(RuntimeError):
                info.op(*args[0], **args[1])
                pytest.fail(f"{info.name} takes {dtype}")
            checked += 1
    assert checked > 40


def test_a_refused_dtype_is_an_obstacle(saved):
    module = Function(lambda s, x: torch.nn.functional.avg_pool3d(x, 2))
    path = saved(export_on_fake(module, (torch.ones(1, 2, 2, 2).half(),)))
    with pytest.raises(loader.RelocationError, match="avg_pool3d.default does not take float16 on cpu"):
        loader.load_module(path, "cpu")
