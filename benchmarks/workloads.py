"""The models to time, each written once in every format."""

import shutil
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import loader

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


class Logits(nn.Module):
    """TorchScript traces only tensors in and out."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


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
    """The exported program, and a module and arguments for TorchScript."""
    if name in SYNTHETIC:
        module, args = SYNTHETIC[name]().eval(), (torch.ones(2, 8),)
        return torch.export.export(module, args), module, args
    from tests.support import models

    model = models.build(name, pretrained=True)
    inputs = models.inputs(name, model, 2, 8)
    module, args = Logits(model, list(inputs)).eval(), tuple(inputs.values())
    return (
        torch.export.export(module, args, dynamic_shapes=(tuple(models.dynamic_shapes(inputs).values()),)),
        module,
        args,
    )


def prepare(name, folder: Path):
    if (folder / "done").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    warnings.simplefilter("ignore")
    program, module, args = build(name)
    loader.save(program, folder / "model")
    loader.save(program, folder / "model.zip")
    torch.export.save(program, folder / "model.pt2")
    torch.save(args, folder / "inputs.pt")
    with torch.no_grad():
        torch.jit.trace(module, args, check_trace=False).save(folder / "trace.pt")
    safetensors.torch.save_file(
        {k: v.detach() for k, v in module.named_parameters()}, folder / "weights.safetensors"
    )
    (folder / "done").touch()
