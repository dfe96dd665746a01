"""``save``."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram

from loader import pipeline
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.writing import Draft, write_artifact
from loader.bridge.capture.program import capture
from loader.bridge.tensors import plain_torch
from loader.collector import paused_gc
from loader.errors import UsageError, checking_torch
from loader.pipeline import Request, Weights
from loader.plan import called_by, check_portable, make_plan
from loader.weights.jobs import Progress
from loader.weights.sources import serialize
from loader.weights.storing import parse_size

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
    _require_texts("The names of programs", dict.fromkeys(programs, ""), str)
    _require_texts("metadata", metadata or {}, str)
    _require_texts("extra_files", extra_files or {}, str, bytes)
    location, limit = addresses.parse(path, "write"), parse_size(max_shard_size)
    targets.check_name(location)

    with paused_gc(), plain_torch(), checking_torch():
        contents, live = capture(programs, copy=False)
        check_portable(called_by(contents))
        plan = make_plan(contents, None, str(torch.__version__), "file")
        request = Request(weights=weights, strict=strict, options=storage_options)
        with pipeline.supplied(request, plan, [live], contents) as sources:
            payload = serialize(plan.contents, sources, examples)
            draft = Draft(payload, plan.tracer, extra_files or {}, metadata or {})
            write_artifact(draft, location, limit, storage_options, progress)


def _require_texts(what: str, entries: object, *kinds: type) -> None:
    if not isinstance(entries, Mapping):
        raise UsageError(f"{what} must be a dict, and is a {type(entries).__name__}.")
    for key, value in entries.items():
        if not isinstance(key, str) or not isinstance(value, kinds):
            allowed, found = " or ".join(kind.__name__ for kind in kinds), type(value).__name__
            raise UsageError(
                f"{what} must map str to {allowed}: {key!r} maps to a {found}. Use json.dumps on it."
            )
