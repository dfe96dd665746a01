"""Time the command line and MLflow beside what torch's users run instead, and print a table.

    python -m benchmarks.interfaces [--only command|mlflow] [--samples N]

A command is timed as a whole process, and its peer is a script that does the same with torch.
MLflow's peer is its own PyTorch flavor, in the "pt2" format. Each figure is a median.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.memory import wake_memory
from benchmarks.remote import link
from tests.support.servers import process

ROOT = Path(__file__).parents[1]
# Each has its default configuration, and random weights.
MODELS = {"ELECTRA-small": "Electra", "RoBERTa-base": "Roberta"}
REQUESTS = 30

PRELUDE = "import numpy, safetensors.torch, torch, urllib.request\ntorch.set_grad_enabled(False)\n"
LOAD = "program = torch.export.load('model.pt2')\n"
MODULE = "module = program.module()\n"
CALL = (
    "safetensors.torch.save_file({'y': module(torch.from_numpy(numpy.load('ids.npy')))}, 'out/y.safetensors')"
)
PASS = "from torch.export.passes import move_to_device_pass\nprogram = move_to_device_pass(program, 'meta')\n"
SAVE = "torch.export.save(program, 'out/model.pt2')"
WEIGHTS = "module.load_state_dict(safetensors.torch.load_file('weights.safetensors'))\n"
DOWNLOAD = "program = torch.export.load(urllib.request.urlretrieve('URL/model.pt2', 'out/model.pt2')[0])\n"
FILES = "--inputs ids.npy --output out/y.safetensors"
# Our arguments, and the peer's name and script.
COMMANDS = [
    ("run model", "torch", LOAD + MODULE + CALL),
    ("run model", "TorchScript", "module = torch.jit.load('trace.pt')\n" + CALL),
    ("run model.pt2", "torch", LOAD + MODULE + CALL),
    (
        "run model --dtype bfloat16",
        "TorchScript",
        "module = torch.jit.load('trace.pt').to(torch.bfloat16)\n" + CALL,
    ),
    ("run model --device-map auto", "torch", LOAD + MODULE + CALL),
    ("run model --weights weights.safetensors", "torch", LOAD + MODULE + WEIGHTS + CALL),
    ("run URL/model", "torch", DOWNLOAD + MODULE + CALL),
    ("convert model.pt2 out/model", "torch", LOAD + SAVE),
    ("convert model out/model --dtype bfloat16", "torch", LOAD + SAVE),
    ("inspect model", "torch", LOAD),
    ("inspect model --device cuda --dtype float16", "torch", LOAD + PASS),
    ("verify model", "torch", LOAD),
]

PYFUNC = """
import json, sys, time, mlflow.pyfunc, numpy, torch
ids, began = numpy.load("ids.npy"), time.perf_counter()
model = mlflow.pyfunc.load_model(sys.argv[1], model_config=json.loads(sys.argv[2]) or None)
model.predict(ids)
print(time.perf_counter() - began)
"""
SAVE_MODEL = """
import sys, time, mlflow.pytorch, loader.mlflow, numpy, torch
from benchmarks.interfaces import build, log
module = build(sys.argv[1])
began = time.perf_counter()
log(sys.argv[2], module, numpy.load("ids.npy"), "out/logged")
print(time.perf_counter() - began)
"""


def build(family):
    import torch
    import transformers

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")())

        def forward(self, ids):
            return self.model(ids)[0].mean(1)

    return Pooled().eval()


def log(flavor, module, ids, path):
    """Both export the module. MLflow's search for requirements, which loads the model, is spared."""
    import mlflow.pytorch
    import torch

    import loader.mlflow

    if flavor == "loader":
        loader.mlflow.save_model(torch.export.export(module, (torch.from_numpy(ids),)), path)
    else:
        signature = mlflow.models.infer_signature(ids)
        options = {"input_example": ids, "signature": signature, "pip_requirements": ["torch"]}
        mlflow.pytorch.save_model(module, path, serialization_format="pt2", **options)


def prepare(family, folder):
    import numpy
    import safetensors.torch
    import torch

    import loader
    from benchmarks import torchscript

    module, ids = build(family), torch.randint(5, 100, (2, 16))
    program = torch.export.export(module, (ids,))
    loader.save(program, folder / "model")
    torch.export.save(program, folder / "model.pt2")
    torchscript.trace(module, (ids,)).save(folder / "trace.pt")
    safetensors.torch.save_file(module.state_dict(), folder / "weights.safetensors")
    numpy.save(folder / "ids.npy", ids.numpy())
    for flavor in ("loader", "pytorch"):
        log(flavor, module, ids.numpy(), folder / f"mlflow-{flavor}")
    os.sync()


def begin(folder):
    """Leave nothing of the last sample. A model that was just fetched from a registry has no bytecode either."""
    for path in [folder / "out", *folder.rglob("__pycache__")]:
        shutil.rmtree(path, ignore_errors=True)
    (folder / "out").mkdir()
    wake_memory(3 * (folder / "model.pt2").stat().st_size)
    return time.perf_counter()


def python(folder, *arguments):
    """The seconds that the process takes, and what it prints."""
    began = begin(folder)
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return time.perf_counter() - began, done.stdout


def serve(folder, flavor):
    """Seconds from the start of a model server to its first answer, and for each later request."""
    import numpy

    def ask():
        began = time.perf_counter()
        request = urllib.request.Request(f"{url}/invocations", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as answer:
            answer.read()
        return time.perf_counter() - began

    body = json.dumps({"inputs": numpy.load(folder / "ids.npy").tolist()}).encode()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", f"mlflow-{flavor}"]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", "{port}", "--workers", "1"]
    began = begin(folder)
    with process(command, "/ping", cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as url:
        ask()
        return time.perf_counter() - began, statistics.median(ask() for _ in range(REQUESTS))


def time_commands(folder):
    """Yields a task, our seconds, the peer and its seconds."""
    with link(folder, 0, 0) as url:
        peers = {}
        for arguments, peer, script in COMMANDS:
            ours = f"{arguments.replace('URL', url)} {FILES * arguments.startswith('run')}".split()
            if script not in peers:
                peers[script] = python(folder, "-c", PRELUDE + script.replace("URL", url))[0]
            yield f"`loader {arguments}`", python(folder, "-m", "loader", *ours)[0], peer, peers[script]


def time_mlflow(folder, family):
    def printed(*arguments):
        return float(python(folder, "-c", *arguments)[1])

    peer = "its PyTorch flavor"
    yield (
        "export and `save_model`",
        printed(SAVE_MODEL, family, "loader"),
        peer,
        printed(SAVE_MODEL, family, "pytorch"),
    )
    theirs = printed(PYFUNC, "mlflow-pytorch", "{}")
    for config in ({}, {"dtype": "bfloat16"}, {"device_map": "auto"}):
        task = "`pyfunc.load_model` and `predict`" + "".join(f", with `{key}`" for key in config)
        yield task, printed(PYFUNC, "mlflow-loader", json.dumps(config)), peer, theirs
    tasks = ["`models serve`, to the first answer", "a later request"]
    for task, ours, theirs in zip(tasks, serve(folder, "loader"), serve(folder, "pytorch"), strict=True):
        yield task, ours, peer, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["command", "mlflow"])
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "loader", quiet=1)
    os.environ.update(PYTHONPATH=str(ROOT), MLFLOW_DISABLE_TELEMETRY="true", LOADER_CACHE="out/cache")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    print("| model | task | seconds | peer | seconds | ratio |\n|---|---|--:|---|--:|--:|")
    for name, family in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, rounds = Path(scratch), []
            prepare(family, folder)
            for _ in range(options.samples):
                rounds.append([] if options.only == "mlflow" else list(time_commands(folder)))
                rounds[-1] += [] if options.only == "command" else time_mlflow(folder, family)
        for samples in zip(*rounds, strict=True):
            tasks, ours, peers, theirs = zip(*samples, strict=True)
            ours, theirs = statistics.median(ours), statistics.median(theirs)
            print(
                f"| {name} | {tasks[0]} | {ours:.3g} | {peers[0]} | {theirs:.3g} | {theirs / ours:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
