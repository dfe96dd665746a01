"""``save``."""

from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram

from loader.api.offers import with_checkpoint
from loader.api.request import Weights
from loader.api.supplied import supply
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.writing import Draft, write_artifact
from loader.bridge import capture, tensors
from loader.bridge.live import Live
from loader.collector import paused_gc
from loader.errors import UsageError
from loader.weights import plan
from loader.weights.jobs import Progress
from loader.weights.sources import Source, lacking, serialize

Programs = ExportedProgram | Mapping[str, ExportedProgram]
DEFAULT_NAME = "model"


def save(
    program: Programs,
    path: Location,
    *,
    weights: Weights = None,
    strict: bool = True,
    examples: bool = True,
    extra_files: Mapping[str, str | bytes] | None = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
    progress: Progress = None,
    storage_options: Options = None,
) -> None:
    """Write a program, or a dict of programs that share weights, to a folder, a .zip, a URL or a file object.

    ``weights`` are stored in place of the program's own; with ``strict=False`` they may hold keys that it lacks.
    ``examples=False`` keeps the shapes of the example inputs, and leaves their values out.
    """
    programs = dict(program) if isinstance(program, Mapping) else {DEFAULT_NAME: program}
    for item in programs.values() or [program]:
        capture.require_program(item)
    _require_texts("The names of programs", dict.fromkeys(programs, ""), str)
    _require_texts("metadata", metadata or {}, str)
    _require_texts("extra_files", extra_files or {}, str, bytes)
    location, limit = addresses.parse(path, "write"), plan.parse_size(max_shard_size)
    targets.check_name(location)

    with paused_gc(), tensors.plain_torch():
        contents, gatherer = capture.capture(programs)
        own = Live(contents, gatherer, copy=False)

        def write(sources: Sequence[Source]) -> None:
            payload = serialize(contents, sources, examples)
            draft = Draft(payload, str(torch.__version__), extra_files or {}, metadata or {})
            write_artifact(draft, location, limit, storage_options, progress)

        if weights is None:
            return write([own])
        absent = lacking(contents, [own])
        return with_checkpoint(
            weights,
            storage_options,
            lambda checkpoint: write([*supply(checkpoint, contents, absent, strict, contents), own]),
        )


def _require_texts(what: str, entries: object, *kinds: type) -> None:
    if not isinstance(entries, Mapping):
        raise UsageError(f"{what} must be a dict, and is a {type(entries).__name__}.")
    for key, value in entries.items():
        if not isinstance(key, str) or not isinstance(value, kinds):
            allowed, found = " or ".join(kind.__name__ for kind in kinds), type(value).__name__
            raise UsageError(
                f"{what} must map str to {allowed}: {key!r} maps to a {found}. Use json.dumps on it."
            )
