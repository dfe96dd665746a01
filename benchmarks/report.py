"""Turn the figures of benchmarks.run into the tables and the chart of docs/performance.md, and the README's table.

python -m benchmarks.report FIGURES.json
A table for which the file has no figures is left as it is.
"""

import json
import re
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.workloads import SCALING, UNTUNED

DOCS = Path(__file__).parents[1] / "docs"
HEAVY = ["gpt2", "smollm2", "whisper"]
# Suite, workloads, our task, and the peers of which the fastest counts.
COMPARISONS = [
    ("loads", HEAVY, "load_module", ["torch module"]),
    ("loads", HEAVY, "load_module", ["jit load"]),
    ("graphs", HEAVY, "load", ["torch load"]),
    ("graphs", HEAVY, "load again", ["torch load again"]),
    ("graphs", HEAVY, "load_module pt2", ["torch module"]),
    ("graphs", HEAVY, "save", ["torch save"]),
    ("untuned", UNTUNED, "load_module", ["torch module"]),
    ("untuned", UNTUNED, "load_module", ["jit load"]),
    ("weights", ["2gib"], "load_module", ["torch module"]),
    ("weights", ["2gib"], "load_module", ["jit load"]),
    ("weights", ["2gib"], "load_module", ["safetensors", "safetensors pread"]),
    ("weights", ["2gib"], "load_module pt2", ["torch module"]),
    ("weights", ["2gib"], "save", ["torch save"]),
    ("weights", ["2gib"], "convert", ["torch convert"]),
    ("small", ["tiny", "10k"], "load_module", ["torch module"]),
    ("small", ["tiny", "10k"], "load_module", ["jit load"]),
    ("small", ["10k"], "load_module", ["safetensors", "safetensors pread"]),
    ("small", ["tiny"], "call", ["torch call"]),
    ("tools", ["gpt2"], "call relocated", ["call"]),
    ("tools", ["gpt2"], "move", ["torch move"]),
    ("tools", ["gpt2"], "convert", ["torch convert"]),
    ("tools", ["gpt2"], "load_module http", ["torch module http"]),
    ("cold", ["gpt2", "2gib"], "load_module cold", ["torch module cold"]),
    ("cold", ["gpt2", "2gib"], "load_module cold", ["jit load cold"]),
    ("dtypes", ["2gib"], "load_module bfloat16", ["safetensors bfloat16"]),
    ("dtypes", ["smollm2"], "call float16 auto", ["call float32"]),
    ("command", ["process"], "loader inspect", ["import torch"]),
]
GPU_COMPARISONS = [
    ("gpu", ["8gib"], "load_module", ["torch load"]),
    ("gpu", ["8gib"], "load_module", ["safetensors", "safetensors pread"]),
    ("gpu", ["8gib"], "load_module", ["fastsafetensors"]),
    ("gpu", ["8gib"], "load_module", ["pinned copy"]),
    ("gpu", ["gpt2-random"], "load_module", ["torch module"]),
    ("gpu", ["gpt2-random"], "load_module", ["jit load"]),
    ("gpu", ["gpt2-random"], "call relocated", ["call"]),
]


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def seconds(figures):
    first = f" ({figures['first output']:.2f})" if "first output" in figures else ""
    return f"{figures['seconds']:.3f}{first}"


def comparisons(results, rows):
    for suite, names, ours, peers in rows:
        for name in [name for name in names if name in results.get(suite, ())]:
            figures = results[suite][name]
            if not (peers := [peer for peer in peers if peer in figures]):
                continue
            peer = min(peers, key=lambda task, figures=figures: figures[task]["seconds"])
            ratio = figures[peer]["seconds"] / figures[ours]["seconds"]
            yield [
                name,
                ours,
                seconds(figures[ours]),
                peer,
                seconds(figures[peer]),
                f"{ratio:.1f}x",
                str(figures[ours]["samples"]),
            ]


def means(results):
    """Geometric means of the ratios over the real models."""
    models = [*results.get("loads", {}).values(), *results.get("untuned", {}).values()]
    for peer in ("torch module", "jit load") if len(models) == len(HEAVY + UNTUNED) else ():
        mean = statistics.geometric_mean(m[peer]["seconds"] / m["load_module"]["seconds"] for m in models)
        yield ["mean of the real models", "load_module", "", peer, "", f"{mean:.1f}x", ""]


def first_outputs(results):
    for name, figures in results.get("outputs", {}).items():
        ours, theirs = (figures[task]["first output"] for task in ("load", "torch module"))
        samples = str(figures["load"]["samples"])
        yield [
            name,
            "load, first output",
            f"{ours:.3f}",
            "torch module",
            f"{theirs:.3f}",
            f"{theirs / ours:.1f}x",
            samples,
        ]


def headlines(results):
    titles = {
        ("loads", "gpt2"): "GPT-2",
        ("loads", "smollm2"): "SmolLM2-135M",
        ("weights", "2gib"): "2 GiB of weights",
    }
    if all(name in results.get(suite, ()) for suite, name in titles):
        for (suite, name), title in titles.items():
            tasks = ("load_module", "jit load", "torch module")
            yield [title, *(f"{results[suite][name][task]['seconds']:.2f}" for task in tasks)]


def alone(results, workloads):
    for suite, name in workloads:
        for task, figures in results.get(suite, {}).get(name, {}).items():
            if not task.startswith("call") and not task.endswith("call"):
                yield [name, task, f"{figures['seconds']:.3f}", f"{figures['memory'] / 2**20:.0f}"]


def scaling(results):
    figures = results.get("scaling", {})
    for task in figures.get("500mib", ()):
        yield [
            task,
            *(
                f"{figures[b][task]['seconds'] / figures[a][task]['seconds']:.1f}x"
                for a, b in SCALING.values()
            ),
        ]


def chart(results):
    workloads = {**results["loads"], "2gib": results["weights"]["2gib"]}
    contenders = {
        "torch module": "torch.export.load + pass + .module()",
        "jit load": "torch.jit.load",
        "load_module": "loader.load_module",
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "loader"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for row, (task, color) in enumerate(zip(contenders, ("#9aa0a6", "#e0a030", "#2068c0"), strict=True)):
        times = [figures[task]["seconds"] for figures in workloads.values()]
        bars = axes.barh(
            [i + 0.27 * (row - 1) for i in range(len(times))],
            times,
            0.25,
            color=color,
            label=contenders[task],
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.set_xlabel("seconds to a callable module, first call in a process")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", fontsize=8)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


def main(results):
    beside = ["workload", "task", "seconds", "peer", "seconds", "ratio", "samples"]
    memory = ["workload", "task", "seconds", "peak MiB"]
    loaders = ["`loader.load_module`", "`torch.jit.load`", "`torch.export.load`, pass and `.module()`"]
    tables = {
        "headlines": (["model", *loaders], list(headlines(results))),
        "comparisons": (
            beside,
            [*means(results), *first_outputs(results), *comparisons(results, COMPARISONS)],
        ),
        "alone": (memory, alone(results, [("weights", "2gib"), ("dtypes", "2gib"), ("tools", "gpt2")])),
        "scaling": (["task", *SCALING], scaling(results)),
        "gpu": (beside, comparisons(results, GPU_COMPARISONS)),
        "staging": (memory, alone(results, [("gpu", "8gib")])),
    }

    def rewrite(match):
        header, rows = tables[match[1]]
        rows = list(rows)
        return f"<!-- {match[1]} -->\n{table(header, rows)}\n" if rows else match[0]

    for page in (DOCS / "performance.md", DOCS.parent / "README.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->\n(\|.*\n)*", rewrite, page.read_text()))
    if {"loads", "weights"} <= results.keys():
        chart(results)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
