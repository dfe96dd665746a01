"""``save``."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
from torch.export import ExportedProgram

from loader.api.supplied import Weights, supply
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.reading import paused_gc
from loader.artifact.writing import Draft, write_artifact
from loader.bridge import capture, tensors
from loader.errors import UsageError
from loader.weights import memory, plan
from loader.weights.jobs import Progress
from loader.weights.writing import PieceReader

Programs = ExportedProgram | Mapping[str, ExportedProgram]
DEFAULT_NAME = "model"


def save(
    program: Programs,
    path: Location,
    *,
    weights: Weights = None,
    extra_files: Mapping[str, str | bytes] | None = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
    progress: Progress = None,
    storage_options: Options = None,
) -> None:
    """Write a program, or a dict of programs that share weights, to a folder, a .zip, a URL or a file object."""
    programs = dict(program) if isinstance(program, Mapping) else {DEFAULT_NAME: program}
    for item in programs.values() or [program]:
        capture.require_program(item)
    _require_texts("The names of programs", dict.fromkeys(programs, ""), str)
    _require_texts("metadata", metadata or {}, str)
    _require_texts("extra_files", extra_files or {}, str, bytes)
    extras = {
        name: data.encode() if isinstance(data, str) else data for name, data in (extra_files or {}).items()
    }
    location, limit = addresses.parse(path, "write"), plan.parse_size(max_shard_size)
    targets.check_name(location)

    with ExitStack() as stack, paused_gc(), tensors.plain_torch():
        contents, gatherer = capture.capture(programs)
        views = plan.state_views(contents)
        absent = {named.view.storage for named in views if named.tensor not in gatherer.live}
        supplied = supply(weights, contents, absent, storage_options, stack)
        keys = {m.named.tensor: m.keys[0] for matches in supplied.matches.values() for m in matches}
        replaced = {named.tensor for named in views if named.view.storage in supplied.matches}
        filled: Callable[[int], torch.Tensor] = functools.lru_cache(1)(
            lambda i: supplied.fill(i, torch.device("cpu"))
        )

        def values(planned: plan.Planned) -> torch.Tensor:
            piece, view = planned.piece, contents.tensors[planned.tensor]
            if planned.tensor not in keys:
                return memory.bits(tensors.raw(gatherer.live[planned.tensor])).as_strided(
                    piece.sizes, view.strides
                )  # type: ignore[union-attr]
            if supplied.given and plan.is_plain(view, piece):  # type: ignore[arg-type]
                return memory.bits(supplied.given[keys[planned.tensor]].detach().resolve_conj().resolve_neg())
            return memory.strided(filled(planned.storage), piece, memory.carrier(piece.dtype))

        pieces = plan.plan_pieces(contents, (gatherer.live.keys() - replaced) | keys.keys())
        draft = Draft(contents, pieces, PieceReader(values), str(torch.__version__), extras, metadata or {})
        write_artifact(draft, location, limit, storage_options, progress)


def _require_texts(what: str, entries: object, *kinds: type) -> None:
    if not isinstance(entries, Mapping):
        raise UsageError(f"{what} must be a dict, and is a {type(entries).__name__}.")
    for key, value in entries.items():
        if not isinstance(key, str) or not isinstance(value, kinds):
            allowed = " or ".join(kind.__name__ for kind in kinds)
            raise UsageError(
                f"{what} must map str to {allowed}: {key!r} maps to a {type(value).__name__}. Convert it, for example with json.dumps."
            )
