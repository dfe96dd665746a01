"""What the commands print. Every text passes through ``printable``, and markup is off."""

import math
from collections.abc import Iterable, Mapping, Sequence
from json import dumps
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from loader.errors import printable

_KINDS = {"folder": "Artifact (folder)", "zip": "Artifact (zip)", "pt2": ".pt2 archive"}


def json(value: object) -> None:
    print(dumps(value, indent=2))


def line(text: str) -> None:
    print(printable(text))


def error(message: str) -> None:
    console = Console(stderr=True)
    lines = "\n".join(map(printable, message.split("\n")))
    console.print(Text.assemble(("Error: ", "bold red"), lines), soft_wrap=True)


def _section(title: str, rows: Iterable[Sequence[object]]) -> None:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
    if table.row_count:
        for column in table.columns:
            column.overflow = "fold"
        console = Console()
        console.print(Text(printable(title), style="bold"))
        console.print(Padding(table, (0, 0, 1, 2), expand=False))


def _shape(leaf: Mapping[str, Any]) -> str:
    return f"{leaf['dtype']}[{', '.join(map(str, leaf['shape']))}]"


def _leaves(leaves: Iterable[Mapping[str, Any]]) -> Iterable[Sequence[object]]:
    for leaf in leaves:
        if leaf["kind"] == "tensor":
            yield leaf["name"], _shape(leaf), leaf["device"]
        else:
            yield leaf["name"], leaf["value"] or "", leaf["kind"]


def _bounds(lower: float | None, upper: float | None) -> str:
    if upper is None or upper > 2**62:
        return "any" if lower is None else f"{lower} or more"
    return f"up to {upper}" if lower is None else f"{lower} to {upper}"


def report(found: Mapping[str, Any]) -> None:
    written = ", ".join(f"{name} {version}" for name, version in found["producer"].items())
    about = [("written by", written)]
    if found["format"]:
        about.append(("format", found["format"]))
    about.append(("examples", "values stored" if found["examples"] else "no values"))
    if found["extra_files"]:
        about.append(("extra files", ", ".join(found["extra_files"])))
    _section(_KINDS[found["kind"]], about)
    texts = {
        k: v if isinstance(v, str) else dumps(v, ensure_ascii=False) for k, v in found["metadata"].items()
    }
    _section("Metadata", texts.items())
    for name, program in found["programs"].items():
        _program(name, program)
    groups = (
        (g["device"], g["dtype"], _count(g["tensors"], "tensor"), decimal(g["bytes"]))
        for g in found["weights"]
    )
    _section("Weights", groups)
    _section("Weights without values (pass weights=)", ([name] for name in found["missing_weights"]))
    if "relocation" in found:
        _relocation(found["relocation"])


def _program(name: str, program: Mapping[str, Any]) -> None:
    counts = [("nodes", f"{program['nodes']:,}"), ("parameters", f"{program['parameters']:,}")]
    variant = f", a variant of {program['variant_of']}" if program["variant_of"] else ""
    _section(f"Program {name}{variant}", [*counts, ("devices", ", ".join(program["devices"]))])
    _section("Inputs", _leaves(program["inputs"]))
    _section("Outputs", _leaves(program["outputs"]))
    _section("Dynamic sizes", ((size, _bounds(*bounds)) for size, bounds in program["ranges"].items()))
    _section("Guards", ([guard] for guard in program["guards"]))
    _section("Operators that need trusted=", ([op] for op in program["untrusted"]))
    if "graph" in program:
        for text in [*program["graph"], ""]:
            line(text)


def _relocation(relocation: Mapping[str, Any]) -> None:
    moves = {} if "" in relocation["placement"] else relocation["devices"]
    _section("Relocation", ((old, "stays" if old == new else f"-> {new}") for old, new in moves.items()))
    _section("Placement", ((path or "(the rest)", d) for path, d in relocation["placement"].items()))
    _section("Variants taken", relocation["variants"].items())
    _section("Dtypes", ((d["program"], d["old"], f"-> {d['new']}") for d in relocation["dtypes"]))
    _section("Memory for weights", ((d, decimal(size)) for d, size in relocation["memory"].items()))
    _section("Rewrites", ((r["rule"], r["op"], r["count"]) for r in relocation["rewrites"]))
    _section("Obstacles", ([obstacle] for obstacle in relocation["obstacles"] or ["none"]))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verified(found: Mapping[str, Any]) -> None:
    size = decimal(sum(group["bytes"] for group in found["weights"]))
    line(f"OK: {_count(len(found['programs']), 'program')}, {size} of weights, every checksum matches.")
    if untrusted := sorted({op for program in found["programs"].values() for op in program["untrusted"]}):
        line(f"Loading needs trusted= for: {', '.join(untrusted)}")
    if found["missing_weights"]:
        line(
            f"Loading needs weights= for {_count(len(found['missing_weights']), 'tensor')} saved without values."
        )


def outputs(summaries: Iterable[Mapping[str, Any]]) -> None:
    for item in summaries:
        values = ", ".join(
            f"{value:.5g}" if isinstance(value, float) else str(value) for value in item["values"]
        )
        if item["shape"] is None:
            line(f"{item['name']}: {item['dtype']} {values}")
        else:
            line(f"{item['name']}: {_shape(item)} on {item['device']}")
            line(f"  [{values}{', ...' * (math.prod(item['shape']) > len(item['values']) > 0)}]")
