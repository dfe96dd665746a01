"""Turn the figures of benchmarks.run into the tables and the chart of docs/performance.md.

python -m benchmarks.report FIGURES.json
A table for which the file has no figures is left as it is.
"""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.workloads import SCALING, UNTUNED

DOCS = Path(__file__).parents[1] / "docs"
HEAVY = ["gpt2", "smollm2", "whisper"]
# Suite, workloads, our task, the peers of which the fastest counts, and the ratio that we aim for.
COMPARISONS = [
    ("loads", HEAVY, "load_module", ["torch module"], 20),
    ("loads", HEAVY, "load_module", ["jit load"], 2),
    ("graphs", HEAVY, "load", ["torch load"], 4),
    ("graphs", HEAVY, "load again", ["torch load again"], 10),
    ("graphs", HEAVY, "load_module pt2", ["torch module"], 8),
    ("graphs", HEAVY, "save", ["torch save"], 5),
    ("untuned", UNTUNED, "load_module", ["torch module"], 20),
    ("untuned", UNTUNED, "load_module", ["jit load"], 2),
    ("weights", ["2gib"], "load_module", ["torch module"], 2.5),
    ("weights", ["2gib"], "load_module", ["jit load"], 2.5),
    ("weights", ["2gib"], "load_module", ["safetensors", "safetensors pread"], 1.4),
    ("weights", ["2gib"], "load_module pt2", ["torch module"], None),
    ("weights", ["2gib"], "save", ["torch save"], 2),
    ("weights", ["2gib"], "convert", ["torch convert"], None),
    ("small", ["tiny", "10k"], "load_module", ["torch module"], None),
    ("small", ["tiny", "10k"], "load_module", ["jit load"], None),
    ("small", ["10k"], "load_module", ["safetensors", "safetensors pread"], None),
    ("small", ["tiny"], "call", ["torch call"], 2),
    ("tools", ["gpt2"], "call relocated", ["call"], None),
    ("tools", ["gpt2"], "move", ["torch move"], None),
    ("tools", ["gpt2"], "convert", ["torch convert"], None),
    ("tools", ["gpt2"], "load_module http", ["torch module http"], None),
    ("cold", ["gpt2", "2gib"], "load_module cold", ["torch module cold"], None),
    ("cold", ["gpt2", "2gib"], "load_module cold", ["jit load cold"], None),
    ("dtypes", ["2gib"], "load_module bfloat16", ["safetensors bfloat16"], 2),
    ("dtypes", ["smollm2"], "call float16 auto", ["call float32"], 0.9),
    ("command", ["process"], "loader inspect", ["import torch"], 4),
]
GPU_COMPARISONS = [
    ("gpu", ["8gib"], "load_module", ["torch load"], 4),
    ("gpu", ["8gib"], "load_module", ["safetensors", "safetensors pread"], 2),
    ("gpu", ["8gib"], "load_module", ["fastsafetensors"], 2),
    ("gpu", ["8gib"], "load_module", ["pinned copy"], None),
    ("gpu", ["gpt2-random"], "load_module", ["torch module"], 20),
    ("gpu", ["gpt2-random"], "load_module", ["jit load"], 2),
    ("gpu", ["gpt2-random"], "call relocated", ["call"], None),
]


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def seconds(figures):
    first = f" ({figures['first output']:.2f})" if "first output" in figures else ""
    return f"{figures['seconds']:.3f}{first}"


def comparisons(results, rows):
    for suite, names, ours, peers, goal in rows:
        for name in [name for name in names if name in results.get(suite, ())]:
            figures = results[suite][name]
            if not (peers := [peer for peer in peers if peer in figures]):
                continue
            peer = min(peers, key=lambda task, figures=figures: figures[task]["seconds"])
            ratio = figures[peer]["seconds"] / figures[ours]["seconds"]
            aim = "" if goal is None else f"{goal}x" if ratio >= goal else f"**{goal}x, missed**"
            yield [name, ours, seconds(figures[ours]), peer, seconds(figures[peer]), f"{ratio:.1f}x", aim]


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
    beside = ["workload", "task", "seconds", "peer", "seconds", "ratio", "aim"]
    memory = ["workload", "task", "seconds", "peak MiB"]
    tables = {
        "comparisons": (beside, comparisons(results, COMPARISONS)),
        "alone": (memory, alone(results, [("weights", "2gib"), ("dtypes", "2gib"), ("tools", "gpt2")])),
        "scaling": (["task", *SCALING], scaling(results)),
        "gpu": (beside, comparisons(results, GPU_COMPARISONS)),
        "staging": (memory, alone(results, [("gpu", "8gib")])),
    }

    def rewrite(match):
        header, rows = tables[match[1]]
        rows = list(rows)
        return f"<!-- {match[1]} -->\n{table(header, rows)}\n" if rows else match[0]

    page = DOCS / "performance.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n(\|.*\n)*", rewrite, page.read_text()))
    if {"loads", "weights"} <= results.keys():
        chart(results)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
