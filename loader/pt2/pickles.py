"""Checkpoints and members of a .pt2 that torch.save wrote. They are read only with ``weights_only=True``."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from loader.artifact.opened import Artifact, Pickle
from loader.bridge.capture import program as capture
from loader.bridge.capture.live import Live
from loader.bridge.tensors import Gatherer, has_values
from loader.errors import FormatError, UnsupportedError, printable
from loader.format.table import audit_contents
from loader.records import Contents, Node, Program, State, tensor_infos, user_inputs, value_of
from loader.storage.files import ZIP_MAGIC, File
from loader.weights.sources import Recorded, Stored


def unpickle(file: File) -> object:
    """What torch.save wrote, on the CPU."""
    # torch maps only a zip that it opens by its path. Mapped, a checkpoint takes no memory beside its copy.
    mmap = file.native and not file.start and os.path.isfile(file.name) and file.read(0, 4) == ZIP_MAGIC
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file.name if mmap else file.stream(), "cpu", weights_only=True, mmap=mmap)
    except Exception as error:
        raise UnsupportedError(
            f"{printable(file.name)} is a pickle that torch.load(weights_only=True) refuses: {_reason(error)}\n"
            "If it holds a tensor subclass, import that library first. Otherwise, if you trust it, open it with "
            "torch and pass the result: a state dict as weights=, or a program to loader.save."
        ) from error


def _reason(error: Exception) -> str:
    """One line of torch's long message."""
    if found := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
        return f"it needs {printable(found[1])[:200]}."
    line = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), str(error))
    return printable(line)[:300]


def open_sources(
    artifact: Artifact, contents: Contents, pickles: Sequence[Pickle]
) -> tuple[Contents, list[Recorded]]:
    """Add the pickled tensors to ``contents``, a selection from the artifact. The sources hold all its values."""
    stored = Stored(artifact.contents.storages, artifact.files)
    if not pickles:
        return contents, [stored]
    gatherer = Gatherer(len(contents.tensors), len(contents.storages))
    programs = dict(contents.programs)
    for pickle in pickles:
        if pickle.program in programs:
            pickle.check()
            absorb = _examples if pickle.role == "examples" else _weights
            programs[pickle.program] = absorb(programs[pickle.program], pickle, gatherer)
    result = Contents(
        programs, contents.tensors + tuple(gatherer.tensors), contents.storages + gatherer.storages
    )
    audit_contents(result, None)
    return result, [stored, Live(result, gatherer, copy=False)]


def _devices(program: Program, nodes: Sequence[Node]) -> list[str | None]:
    return [next((info.device for info in tensor_infos(value_of(program, node))), None) for node in nodes]


def _examples(program: Program, pickle: Pickle, gatherer: Gatherer) -> Program:
    try:
        devices = _devices(program, user_inputs(program))
        return replace(
            program, examples=capture.examples(unpickle(pickle.file), program.signature, devices, gatherer)
        )
    except Exception:
        # The program is whole without them.
        return program


def _weights(program: Program, pickle: Pickle, gatherer: Gatherer) -> Program:
    try:
        loaded = unpickle(pickle.file)
    except UnsupportedError as error:
        if "_reconstruct_fake_tensor" in str(error.__cause__):
            return program
        raise
    items = loaded if pickle.name is None else {pickle.name: loaded}
    if not isinstance(items, dict) or not all(isinstance(name, str) for name in items):
        raise FormatError(f"{printable(pickle.file.name)} holds no state dict.")
    known = {state.name: state for state in program.state}
    devices = dict(
        zip((spec.target for spec in program.inputs), _devices(program, program.graph.nodes), strict=False)
    )
    state = {}
    for name, item in items.items():
        if isinstance(item, torch.Tensor) and has_values(item):
            kind: Any = "buffer" if pickle.role == "weights" else "constant"
            if name in known:
                kind = known[name].kind
            elif isinstance(item, torch.nn.Parameter):
                kind = "parameter"
            state[name] = State(name, kind, gatherer.add(item, devices.get(name)))
    return replace(program, state=tuple({**known, **state}.values()))
