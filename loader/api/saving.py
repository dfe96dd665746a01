"""``save``."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch.export import ExportedProgram

from loader.api.request import Weights
from loader.api.supplied import Supply
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.writing import Draft, write_artifact
from loader.bridge import capture, tensors
from loader.collector import paused_gc
from loader.errors import UsageError
from loader.records import Contents
from loader.weights import memory, plan
from loader.weights.jobs import Progress
from loader.weights.writing import PieceReader, copying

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
        supply = None
        if weights is not None:
            absent = {n.view.storage for n in plan.state_views(contents) if n.tensor not in gatherer.live}
            supply = Supply(weights, contents, absent, strict, storage_options, stack)
        values = _Values(contents, gatherer, supply)
        pieces, version = plan.plan_pieces(contents, values.available(), examples), str(torch.__version__)
        read: plan.Reader = PieceReader(values.of)
        if supply and supply.files:
            read = copying(supply.storages, supply.files, read)
        draft = Draft(contents, pieces, read, version, extras, metadata or {})
        write_artifact(draft, location, limit, storage_options, progress)


class _Values:
    """The elements of each piece: supplied ones where there are any, and otherwise the program's own."""

    def __init__(self, contents: Contents, gatherer: tensors.Gatherer, supply: Supply | None) -> None:
        self._contents, self._live, self._supply = contents, gatherer.live, supply
        self._supplied = supply.matches if supply else {}
        self._matches = {
            match.named.tensor: match for matches in self._supplied.values() for match in matches
        }
        self._filled: dict[int, torch.Tensor] = {}

    def available(self) -> set[int]:
        views = plan.state_views(self._contents) if self._supplied else ()
        replaced = {named.tensor for named in views if named.view.storage in self._supplied}
        return (self._live.keys() - replaced) | self._matches.keys()

    def of(self, planned: plan.Planned) -> torch.Tensor:
        piece, storage = planned.piece, planned.storage
        if self._supply is None or planned.tensor not in self._matches:
            live = self._live[planned.tensor]
            return memory.bits(tensors.raw(live)).as_strided(piece.sizes, live.stride())
        given = self._supply.as_given(self._matches[planned.tensor])
        if given is not None:
            return given
        if storage not in self._filled:
            self._filled = {storage: self._supply.fill(storage, torch.device("cpu"))}
        return memory.strided(self._filled[storage], piece, memory.carrier(piece.dtype))


def _require_texts(what: str, entries: object, *kinds: type) -> None:
    if not isinstance(entries, Mapping):
        raise UsageError(f"{what} must be a dict, and is a {type(entries).__name__}.")
    for key, value in entries.items():
        if not isinstance(key, str) or not isinstance(value, kinds):
            allowed, found = " or ".join(kind.__name__ for kind in kinds), type(value).__name__
            raise UsageError(
                f"{what} must map str to {allowed}: {key!r} maps to a {found}. Use json.dumps on it."
            )
