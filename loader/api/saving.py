"""``save``."""

from collections.abc import Mapping

import torch

from loader import pipeline
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.writing import Draft, write_artifact
from loader.bridge.capture.live import Live
from loader.bridge.capture.program import capture
from loader.bridge.tensors import plain_torch
from loader.collector import paused_gc
from loader.errors import UsageError, checking_torch
from loader.format.metadata import checked
from loader.module.loaded import LoadedModule
from loader.module.storing import metadata_of, plan_for_file
from loader.pipeline import Request, Weights
from loader.plan import Plan, called_by, check_portable, make_plan
from loader.terminal import Progress
from loader.variants import Variants, by_key, linked, require_one_model
from loader.weights.sources import serialize
from loader.weights.storing import parse_size

Programs = Variants | Mapping[str, Variants] | LoadedModule
DEFAULT_NAME = "model"


def save(
    program: Programs,
    path: Location,
    *,
    weights: Weights = None,
    strict: bool = True,
    examples: bool = True,
    extra_files: Mapping[str, str | bytes] | None = None,
    metadata: Mapping[str, object] | None = None,
    max_shard_size: int | str = "5GB",
    progress: Progress = None,
    storage_options: Options = None,
) -> None:
    """Write a program as a graph archive and safetensors weights. An earlier artifact is replaced atomically.

    Args:
        program: An ExportedProgram; a list of its variants for several kinds of device; or a dict of those by name.
            Or a loaded module, which is stored as it is now, with its metadata and extra files.
        path: A folder, a path that ends in ``.zip``, a URL or a binary file object.
        weights: A state dict, or a checkpoint's path or address, to store in place of the program's own weights.
        strict: False lets ``weights`` hold keys that the program lacks.
        examples: False keeps the shapes of the example inputs, and leaves out their values.
        extra_files: Files to store with the program, by name.
        metadata: A dict of JSON values, which ``inspect`` shows and a loaded module has.
        max_shard_size: Bytes, or a text such as ``"500MB"``. A larger tensor gets a shard of its own.
        progress: True for a bar on a terminal, or a function of the bytes done and the bytes in all.
        storage_options: For the client that serves an address, such as credentials.

    Raises:
        UnsupportedError: The program holds something that only a pickle could store, or is past a limit; or
            the structure of a loaded module has been changed.
        StorageError: The path cannot be written, or holds something that ``save`` did not write.
        WeightsError: ``weights`` does not fit.

    Example:
        >>> loader.save(torch.export.export(model, (x,)), "model")
    """
    if isinstance(examples, tuple | list | Mapping | torch.Tensor):
        raise UsageError(
            "examples= takes True or False. To store other inputs, assign program.example_inputs."
        )
    metadata, extra_files = checked(metadata or {}), _checked_files(extra_files or {})
    location, limit = addresses.parse(path, "write"), parse_size(max_shard_size)
    targets.check_name(location)

    with paused_gc(), plain_torch(), checking_torch():
        if isinstance(program, LoadedModule):
            plan, live = plan_for_file(program)
            metadata = {**metadata_of(program), **metadata}
            extra_files = {**program._outline.recipe.extra_files, **extra_files}
        else:
            plan, live = _plan(program, has_own_weights=weights is None)
        request = Request(weights=weights, strict=strict, options=storage_options)
        with pipeline.supplied(request, plan, [live], plan.recorded) as sources:
            draft = Draft(serialize(plan.contents, sources, examples), plan.tracer, extra_files, metadata)
            write_artifact(draft, location, limit, storage_options, progress)


def _plan(program: Variants | Mapping[str, Variants], has_own_weights: bool) -> tuple[Plan, Live]:
    programs = dict(program) if isinstance(program, Mapping) else {DEFAULT_NAME: program}
    if not all(isinstance(name, str) for name in programs):
        raise UsageError(f"The names of programs must be of type str, and are {list(programs)}.")
    keyed, owners = by_key(programs)
    contents, live = capture(keyed, copy=False)
    contents = linked(contents, owners)
    if owners and has_own_weights:
        require_one_model(keyed, owners)
    check_portable(called_by(contents))
    return make_plan(contents, None, str(torch.__version__), "file"), live


def _checked_files(files: Mapping[str, str | bytes]) -> Mapping[str, str | bytes]:
    if not isinstance(files, Mapping):
        raise UsageError(f"extra_files must be a dict, and is a {type(files).__name__}.")
    for key, value in files.items():
        if not isinstance(key, str) or not isinstance(value, str | bytes):
            raise UsageError(
                f"extra_files must map str to str or bytes: {key!r} maps to a {type(value).__name__}. "
                "Use json.dumps on it."
            )
    return files
