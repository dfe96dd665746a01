"""What ``inspect`` and ``verify`` tell of an artifact. No torch."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from loader.artifact.opened import Artifact
from loader.format import allowlist, expressions, table, trees
from loader.format.printing import describe_arg
from loader.passes.devices.mapping import devices_of
from loader.records import (
    Constant,
    Contents,
    Expr,
    Generator,
    Program,
    Symbolic,
    Value,
    graphs,
    returned,
    tensor_infos,
    user_inputs,
    value_of,
)
from loader.weights.storing import NamedView, state_views


@dataclass(frozen=True)
class Leaf:
    """An input or output. A dynamic size is a text, whose symbols are in the program's ``ranges``."""

    name: str
    kind: str
    dtype: str | None = None
    shape: list[int | str] | None = None
    device: str | None = None
    value: str | None = None


@dataclass(frozen=True)
class ProgramReport:
    """One program of a ``Report``.

    Attributes:
        ranges: The least and the greatest value of each dynamic size, with None for no bound.
        guards: What else the inputs must satisfy.
        untrusted: The operators that need ``trusted=``.
        variant_of: For a variant after the first, the name of its program.
    """

    inputs: list[Leaf]
    outputs: list[Leaf]
    ranges: dict[str, tuple[float | None, float | None]]
    guards: list[str]
    nodes: int
    parameters: int
    devices: list[str]
    untrusted: list[str]
    variant_of: str | None = None


@dataclass(frozen=True)
class WeightGroup:
    """The weights of one dtype on one recorded device."""

    device: str
    dtype: str
    tensors: int
    bytes: int


@dataclass(frozen=True)
class Report:
    """What ``inspect`` and ``verify`` return.

    Attributes:
        kind: ``"folder"``, ``"zip"`` or ``"pt2"``.
        format: The version of the format, or None for a .pt2.
        producer: The versions of the libraries that wrote it.
        metadata: The JSON values that were saved, by name.
        programs: Each program, and each further variant, by name.
        missing_weights: The names of weights that were saved without values, and need ``weights=``.
    """

    kind: str
    format: int | None
    producer: dict[str, str]
    metadata: dict[str, Any]
    programs: dict[str, ProgramReport]
    weights: list[WeightGroup]
    missing_weights: list[str]
    extra_files: list[str]
    examples: bool
    """Whether the values of any example inputs are stored."""


def report(artifact: Artifact) -> Report:
    contents, manifest = artifact.contents, artifact.manifest
    views = state_views(contents)
    counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for index, view in {named.view.storage: named.view for named in reversed(views)}.items():
        counts[contents.storages[index].device, view.dtype] += 1
        sizes[contents.storages[index].device, view.dtype] += contents.storages[index].nbytes
    return Report(
        kind=artifact.kind,
        format=manifest.format or None,
        producer=manifest.producer,
        metadata=manifest.metadata,
        programs={name: _program_report(program, contents) for name, program in contents.programs.items()},
        weights=[WeightGroup(*key, counts[key], sizes[key]) for key in sorted(counts)],
        missing_weights=_missing_weights(artifact, views),
        extra_files=list(manifest.extra_files),
        examples=_has_examples(artifact),
    )


def _missing_weights(artifact: Artifact, views: list[NamedView]) -> list[str]:
    pickled = {pickle.name for pickle in artifact.pickles if pickle.role != "examples"}
    if None in pickled:
        # A pickle without a name holds a whole state dict.
        return []
    empty = (name for name, view in views if artifact.contents.storages[view.storage].pieces is None)
    return [name for name in dict.fromkeys(empty) if name not in pickled]


def _has_examples(artifact: Artifact) -> bool:
    contents = artifact.contents
    tensors = [index for program in contents.programs.values() for index in table.example_tensors(program)]
    stored = any(contents.storages[index].pieces for index in table.storages_of(contents.tensors, tensors))
    return stored or any(pickle.role == "examples" for pickle in artifact.pickles)


def _size(expr: Expr) -> int | str:
    return expr if isinstance(expr, int) else expressions.describe(expr)


def _leaf(name: str, value: Value | None) -> Leaf:
    if isinstance(value, Constant):
        return Leaf(name, "constant", value=describe_arg(value.value))
    if isinstance(value, Symbolic):
        return Leaf(name, value.kind, value=str(_size(value.expr)))
    for info in tensor_infos(value):
        return Leaf(name, "tensor", info.dtype, list(map(_size, info.sizes)), info.device)
    return Leaf(name, "object")


def signature_of(program: Program) -> tuple[list[Leaf], list[Leaf]]:
    names = trees.input_paths(program.signature)
    inputs = [
        _leaf(name, value_of(program, node)) for name, node in zip(names, user_inputs(program), strict=True)
    ]
    nodes = {node.name: node for node in program.graph.nodes}
    values = (
        value_of(program, nodes[arg]) if isinstance(arg, str) else Constant(arg) for arg in returned(program)
    )
    return inputs, list(map(_leaf, trees.leaf_paths(program.signature.out_tree, "output"), values))


def _program_report(program: Program, contents: Contents) -> ProgramReport:
    parameters = (
        contents.tensors[index] for index in {s.tensor for s in program.state if s.kind == "parameter"}
    )
    inputs, outputs = signature_of(program)
    return ProgramReport(
        inputs=inputs,
        outputs=outputs,
        ranges={str(_size(bounds.expr)): (bounds.lower, bounds.upper) for bounds in program.ranges},
        guards=[expressions.describe(guard, lambda index: inputs[index].name) for guard in program.guards],
        nodes=sum(len(graph.nodes) for graph in graphs(program.graph)),
        parameters=sum(math.prod(entry.sizes) for entry in parameters if not isinstance(entry, Generator)),
        devices=sorted(devices_of(program)),
        untrusted=sorted(name for name in allowlist.targets(program) if not allowlist.is_allowed(name)),
        variant_of=program.variant_of,
    )
