"""Time loader beside its peers: python -m benchmarks.run [SUITE ...]

Contenders are interleaved, each sample is a new process, and each figure is a median.
"""

import argparse
import compileall
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workloads
from tests.support.servers import serve_folder

ROOT = Path(__file__).parents[1]
LOADS = ["load_module", "torch module", "jit load"]
OUTPUTS = ["load", "torch module"]
GRAPHS = [
    "torch module",
    "load",
    "torch load",
    "load again",
    "torch load again",
    "load_module pt2",
    "save",
    "torch save",
]
TOOLS = ["load_module zip", "inspect", "verify", "convert", "move", "torch move", "module.to"]
WEIGHTS = ["safetensors", "safetensors pread", "load_module mmap"]
SCALED = [
    "load_module",
    "load_module pt2",
    "load",
    "save",
    "inspect",
    "verify",
    "convert",
    "move",
    "module.to",
]
HTTP = ["load_module http", "torch module http"]
# A peer that is absent, or cannot use this machine, does not end the run.
OPTIONAL = ["fastsafetensors", "safetensors pread"]
CALLS = ["call", "call relocated", "torch call"]

# Each suite: workloads, and the tasks to time on each. A task that ends in "cold" starts with no page cache.
SUITES = {
    "loads": dict.fromkeys(["gpt2", "smollm2", "whisper"], LOADS),
    "graphs": dict.fromkeys(["gpt2", "smollm2", "whisper"], GRAPHS),
    "outputs": dict.fromkeys(["gpt2", "smollm2", "t5", "distilbert"], OUTPUTS),
    "weights": {
        "2gib": [
            *LOADS,
            *WEIGHTS,
            "load_module pt2",
            "load_module zip",
            "save",
            "torch save",
            "convert",
            "torch convert",
            "verify",
        ]
    },
    "small": {
        "tiny": [*LOADS, *CALLS],
        "10k": [*LOADS, *WEIGHTS[:2]],
    },
    "tools": {"gpt2": [*TOOLS, "torch convert", *HTTP, *CALLS]},
    "cold": {name: [f"{task} cold" for task in LOADS] for name in ("gpt2", "2gib")},
    "untuned": dict.fromkeys(workloads.UNTUNED, LOADS),
    "scaling": {name: SCALED for pair in workloads.SCALING.values() for name in pair},
    "dtypes": {
        "2gib": ["load_module bfloat16", "safetensors bfloat16"],
        "smollm2": ["call float16 auto", "call float32"],
    },
    "command": {},
}


def gpu_suite(large):
    return {
        large: [
            *("load_module", "torch load", *WEIGHTS[:2], "fastsafetensors", "pinned copy", "save"),
            *("load_module bfloat16", "safetensors bfloat16"),
        ],
        "gpt2-random": [*LOADS, "call", "call relocated"],
    }


def set_page_cache(folder, warm):
    os.sync()
    for file in folder.rglob("*.*"):
        with open(file, "rb") as stream:
            if not warm:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and stream.read(1 << 24):
                pass


def sample(task, folder, device, url):
    if task.endswith(" cold"):
        set_page_cache(folder, warm=False)
    command = [sys.executable, "-m", "benchmarks.sample", task.removesuffix(" cold"), folder, device, url]
    result = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT)
    if result.returncode and task in OPTIONAL:
        return {}
    result.check_returncode()
    return json.loads(result.stdout)


def measure(name, tasks, options):
    folder = options.work / name
    command = [sys.executable, "-m", "benchmarks.workloads", name, folder, options.device]
    subprocess.run(command, check=True, cwd=ROOT)
    set_page_cache(folder, warm=True)
    with serve_folder(folder) as server:
        rounds, start = [], time.monotonic()
        while len(rounds) < options.samples and not (rounds and time.monotonic() - start > options.seconds):
            rounds.append({task: sample(task, folder, options.device, server.url) for task in tasks})
    return {
        task: {key: statistics.median(r[task][key] for r in rounds) for key in rounds[0][task]}
        | {"samples": len(rounds)}
        for task in tasks
        if all(r[task] for r in rounds)
    }


def time_commands(options):
    """Whole processes, from start to exit."""
    commands = {
        "loader inspect": ["-m", "loader", "inspect", options.work / "smollm2" / "model"],
        "import torch": ["-c", "import torch"],
    }
    measure("smollm2", [], options)

    def once(command):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL, check=True, cwd=ROOT)
        return time.perf_counter() - start

    rounds = [{name: once(command) for name, command in commands.items()} for _ in range(options.samples)]
    return {
        name: {"seconds": statistics.median(r[name] for r in rounds), "memory": 0, "samples": len(rounds)}
        for name in commands
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", default="cpu", help="with cuda, the GPU suite runs instead")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no further sample of a workload after this"
    )
    parser.add_argument("--large", default="8gib", help="the workload with which the GPU suite times weights")
    parser.add_argument("--only", help="only the tasks whose 'workload task' holds this text")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "loader-benchmarks"), help="about 25 GB"
    )
    parser.add_argument("--output", type=Path, help="a JSON file to add the figures to")
    options = parser.parse_args()
    # As pip does when it installs a package.
    compileall.compile_dir(ROOT / "loader", quiet=1)
    suites = (
        {"gpu": gpu_suite(options.large)}
        if options.device != "cpu"
        else {name: SUITES[name] for name in options.suites or SUITES}
    )
    results = json.loads(options.output.read_text()) if options.output and options.output.exists() else {}
    print(f"{'workload':12}{'task':22}{'seconds':>9}{'first output':>14}{'peak MiB':>10}")
    for suite, plan in suites.items():
        for name, tasks in plan.items() or [("process", None)]:
            if tasks and not (tasks := [task for task in tasks if (options.only or "") in f"{name} {task}"]):
                continue
            figures = measure(name, tasks, options) if tasks else time_commands(options)
            results.setdefault(suite, {}).setdefault(name, {}).update(figures)
            for task, found in figures.items():
                first = f"{found['first output']:.3f}" if "first output" in found else ""
                print(
                    f"{name:12}{task:22}{found['seconds']:9.3f}{first:>14}{found['memory'] / 2**20:10.0f}",
                    flush=True,
                )
            if options.output:
                options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
