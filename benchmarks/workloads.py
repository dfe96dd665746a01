"""The models to time, each written once in every format."""

import copy
import shutil
import sys
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import loader
from benchmarks import torchscript

UNTUNED = ["t5", "distilbert", "dinov2"]
# Ten times the nodes, tensors or bytes of the one before.
SCALING = {"nodes": ("chain-1000", "chain-10000"), "tensors": ("1k", "10k"), "bytes": ("50mib", "500mib")}


class Many(nn.Module):
    """Reads one row of each of its tensors, so that a first output costs little beside the load."""

    def __init__(self, count, rows, columns):
        super().__init__()
        self.tables = nn.ParameterList(torch.rand(rows, columns) for _ in range(count))

    def forward(self, x):
        return (
            torch.stack(
                [table[0] for table in self.tables] if self.tables[0].shape[0] > 1 else list(self.tables)
            ).sum()
            + x
        )


class Chain(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.length = length

    def forward(self, x):
        for _ in range(self.length // 2):
            x = x.sin() + 1
        return x


SYNTHETIC = {
    "tiny": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)),
    "50mib": lambda: Many(64, 50, 4096),
    "500mib": lambda: Many(64, 500, 4096),
    "2gib": lambda: Many(64, 2048, 4096),
    "8gib": lambda: Many(256, 2048, 4096),
    "1k": lambda: Many(1000, 1, 256),
    "10k": lambda: Many(10_000, 1, 256),
    "chain-1000": lambda: Chain(1000),
    "chain-10000": lambda: Chain(10_000),
}


def build(name):
    """A module, its arguments and their dynamic shapes. A name that ends in -random needs no download."""
    if name in SYNTHETIC:
        return SYNTHETIC[name]().eval(), (torch.ones(2, 8),), None
    from tests.support import models

    family = name.removesuffix("-random")
    model = models.build(family, pretrained=family == name, small=False)
    inputs = models.inputs(family, model, 2, 8)
    shapes = tuple(models.dynamic_shapes(inputs).values())
    return models.FirstOutput(model, list(inputs)).eval(), tuple(inputs.values()), (shapes,)


def prepare(name, folder: Path, device):
    """Everything is exported on the CPU, but for ``native``, which is exported on the device, and the trace."""
    if (folder / "done").exists() and (name != "smollm2" or (folder / "float32").exists()):
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    warnings.simplefilter("ignore")
    module, args, shapes = build(name)
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    loader.save(program, folder / "model")
    torch.export.save(program, folder / "model.pt2")
    torch.save(args, folder / "inputs.pt")
    safetensors.torch.save_file(
        {k: v.detach() for k, v in module.named_parameters()}, folder / "weights.safetensors"
    )
    for dtype in ("float16", "float32") if name == "smollm2" else ():
        twin = copy.deepcopy(module).to(getattr(torch, dtype))
        loader.save(torch.export.export(twin, args, dynamic_shapes=shapes), folder / dtype)
    if name != "8gib":
        loader.save(program, folder / "model.zip")
        module, args = module.to(device), tuple(arg.to(device) for arg in args)
        # A trace keeps the devices that it saw, whatever its map_location.
        torchscript.trace(module, args).save(folder / "trace.pt")
        if device != "cpu":
            loader.save(torch.export.export(module, args, dynamic_shapes=shapes), folder / "native")
    (folder / "done").touch()


if __name__ == "__main__":
    prepare(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
