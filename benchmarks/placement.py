"""Time a placed load beside transformers', and the planning of a large model: python -m benchmarks.placement

Loads: both libraries get ``device_map="auto"`` and the same ``max_memory``, which gives each GPU a third of the
weights. Without a GPU both put everything on the CPU, so the figures show no transfer. On the CPU, transformers
maps its file and reads it during the first call, where load_module reads and checks every byte at once.
``--simulate`` splits over two of the tests' simulated GPUs instead: the bytes are copied, but not at a GPU's speed.
Each sample is a new process with the files in the page cache, and each figure is a median. ``import torch`` and
starting the GPUs are left out. "load" is the call alone, and "to first output" adds the library's imports and one call.

Planning: Llama 3's 70B layout, exported on "meta" with 20, 40 and 80 layers, over four GPUs and the CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import wake_memory

ROOT = Path(__file__).parents[1]
MODELS = ["gpt2", "smollm2"]
LAYERS = [20, 40, 80]
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "use_cache": False,
}


def prepare_model(name, folder):
    import torch

    import loader
    from tests.support import models

    model = models.build(name, pretrained=True)
    inputs = models.inputs(name, model, 2, 8)
    model.save_pretrained(folder / "checkpoint")
    loader.save(models.export(model, inputs), folder / "model")
    with torch.no_grad():
        torch.save(
            (inputs, model(**inputs)[0], sum(p.nbytes for p in model.parameters())), folder / "call.pt"
        )


def prepare_llama(layers, folder):
    import torch
    import transformers

    import loader
    from tests.support import models

    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=int(layers), **LLAMA_70B)
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
        inputs = {"input_ids": torch.zeros(2, 8, dtype=torch.int64)}
    loader.save(models.export(model, inputs), folder / "model")


def ours(folder, mmap=False):
    from loader import load_module

    return lambda **options: load_module(folder / "model", mmap=mmap, **options)


def theirs(folder):
    # On a GPU it would otherwise fetch kernels from the Hub, which is no part of a load.
    os.environ |= {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}
    import transformers

    transformers.logging.disable_progress_bar()
    [name] = json.loads((folder / "checkpoint" / "config.json").read_text())["architectures"]
    cls = getattr(transformers, name)
    return lambda **options: cls.from_pretrained(folder / "checkpoint", **options)


CLIENTS = {
    "load_module": ours,
    "load_module mmap": lambda folder: ours(folder, mmap=True),
    "from_pretrained": theirs,
}


def time_load(client, folder):
    import torch

    inputs, expected, size = torch.load(folder / "call.pt")
    gpus = range(torch.cuda.device_count())
    for gpu in gpus:
        torch.zeros(1, device=gpu)
    max_memory = {**dict.fromkeys(gpus, size // 3), "cpu": 4 * size}
    wake_memory(2 * size)
    start = time.perf_counter()
    load = CLIENTS[client](folder)
    imported = time.perf_counter()
    model = load(device_map="auto", max_memory=max_memory)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    loaded = time.perf_counter()
    with torch.no_grad():
        output = model(**inputs)[0].cpu()
    done = time.perf_counter()
    error = (output.float() - expected.float()).abs().max() / expected.abs().max()
    assert error < 0.05, f"{client} is off by {error:.1%}"
    return {"load": loaded - imported, "load and call": done - imported, "to first output": done - start}


def time_plan(_, folder):
    from loader import pipeline, placing  # noqa: F401 (Imports are left out.)
    from loader.artifact.reading import with_artifact
    from loader.plan import used_devices

    def plan(artifact):
        opened, contents = time.perf_counter(), artifact.contents
        share = sum(storage.nbytes for storage in contents.storages) // 5
        request = pipeline.Request(device_map="auto", max_memory={f"cuda:{i}": share for i in range(4)})
        target = pipeline.target_of(request, used_devices(contents))
        made = pipeline.planned(
            request, contents, target, artifact.torch_version, "module", contents
        ).approved()
        done = time.perf_counter()
        assert len(made.memory()) == 5
        [program] = contents.programs.values()
        figures = {"nodes": len(program.graph.nodes), "GB": sum(made.memory().values()) / 1e9}
        return figures | {"open": opened - start, "plan": done - opened}

    start = time.perf_counter()
    return with_artifact(folder / "model", None, plan)


TASKS = {task.__name__: task for task in (prepare_model, prepare_llama, time_load, time_plan)}


def in_new_process(task, subject, folder, simulate=False):
    command = [sys.executable, "-m", "benchmarks.placement", "--task", task.__name__, str(subject), folder]
    output = subprocess.run(command + ["--simulate"] * simulate, stdout=subprocess.PIPE, cwd=ROOT, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def prepared(task, subject, work):
    folder = work / f"placement-{subject}"
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        in_new_process(task, subject, folder)
        (folder / "done").touch()
    return folder


def medians(samples):
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def print_loads(options):
    print("| model | client | load | load and call | to first output |\n|---|---|---|---|---|")
    for name in MODELS:
        folder = prepared(prepare_model, name, options.work)
        # The first round fills the page cache.
        rounds = [
            {client: in_new_process(time_load, client, folder, options.simulate) for client in CLIENTS}
            for _ in range(options.samples + 1)
        ][1:]
        for client in CLIENTS:
            seconds = medians([found[client] for found in rounds]).values()
            print(f"| {name} | {client} | {' | '.join(f'{s:.3f}' for s in seconds)} |", flush=True)


def print_plans(options):
    print("| layers | GB | nodes | seconds to open | seconds to plan |\n|---|---|---|---|---|")
    for layers in LAYERS:
        folder = prepared(prepare_llama, layers, options.work)
        found = medians([in_new_process(time_plan, layers, folder) for _ in range(options.samples)])
        sizes = f"{found['GB']:.0f} | {found['nodes']:,.0f}"
        print(f"| {layers} | {sizes} | {found['open']:.3f} | {found['plan']:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["loads", "plans"])
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--simulate", action="store_true", help="needs a CUDA build of torch")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "loader-benchmarks"))
    parser.add_argument("--task", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        if options.simulate:
            # Two of one kind, since transformers picks its attention kernel for the first.
            os.environ["SIMCUDA_SM"] = "90,90"
            import tests  # noqa: F401 (It turns the simulation on.)
        name, subject, folder = options.task
        return print(json.dumps(TASKS[name](subject, Path(folder))))
    if options.only != "plans":
        print_loads(options)
    if options.only != "loads":
        print_plans(options)


if __name__ == "__main__":
    main()
