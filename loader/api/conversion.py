"""``convert``: between .pt2 and artifacts, folders and zips, devices and shard sizes."""

from pathlib import Path

from loader.api import pickles
from loader.api.products import PROGRAM
from loader.api.request import Request, Trusted, trusted_names
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.artifact.writing import Draft, write_artifact
from loader.bridge import packaging, tensors
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.bridge.devices import MapLocation, parse_map, require_match
from loader.errors import DeviceUnavailableError, StorageError, UnsupportedError, bullets, printable
from loader.format import table
from loader.records import Contents
from loader.relocation.devices import all_devices
from loader.relocation.rules import relocate
from loader.storage.commit import replacing_file
from loader.storage.files import os_errors
from loader.weights import plan
from loader.weights.jobs import Progress
from loader.weights.sources import serialize


def convert(
    source: Location,
    target: Location,
    map_location: MapLocation = None,
    *,
    examples: bool = True,
    max_shard_size: int | str = "5GB",
    trusted: Trusted = None,
    progress: Progress = None,
    storage_options: Options = None,
) -> None:
    """Write an artifact or a .pt2 in another form. The devices need not exist, unless the target is a .pt2."""
    location, limit = addresses.parse(target, "write"), plan.parse_size(max_shard_size)
    to_pt2 = isinstance(location, Path) and location.suffix.lower() == ".pt2"
    if not to_pt2:
        targets.check_name(location)

    def rewrite(artifact: Artifact) -> None:
        require_match(map_location, all_devices(artifact.contents), artifact.label)
        if to_pt2:
            request = Request(map_location, trusted=trusted, mmap=True, progress=progress, examples=examples)
            return _to_pt2(artifact, location, request)
        with tensors.plain_torch():
            draft = _draft(artifact, map_location, trusted, examples, progress is True)
            write_artifact(draft, location, limit, storage_options, progress)

    return with_artifact(source, storage_options, rewrite, progress)


def _draft(
    artifact: Artifact, map_location: MapLocation, trusted: Trusted, examples: bool, show_progress: bool
) -> Draft:
    version = artifact.torch_version
    contents, sources = pickles.open_sources(artifact, artifact.contents, artifact.pickles)
    if map_location is not None:
        catalog = TorchCatalog(for_here=False)
        check_calls(contents.programs.values(), trusted_names(trusted), version, catalog)
        contents = relocate(contents, parse_map(map_location, all_devices(contents)), catalog)
    payload = serialize(contents, sources, examples, show_progress)
    return Draft(payload, version, artifact.extra_files(), artifact.manifest.metadata, artifact.close)


def _lost_in_pt2(contents: Contents) -> list[str]:
    """What torch's format would silently change."""
    problems = []
    for program in contents.programs.values():
        uses: dict[int, tuple[bool, str]] = {}
        for state in program.state:
            for name, _, view in table.views(contents.tensors, state.name, state.tensor):
                if view.conj or view.neg:
                    problems.append(f"{name} is a conjugated or negated view")
                if uses.setdefault(view.storage, (state.persistent, view.dtype)) != (
                    state.persistent,
                    view.dtype,
                ):
                    problems.append(
                        f"{name} shares memory with a tensor of another dtype, or outside the state dict"
                    )
    return problems


def _to_pt2(artifact: Artifact, path: Path, request: Request) -> None:
    def require_free() -> None:
        if path.exists():
            raise StorageError(f"{printable(path)} exists. Remove it, or choose another path.")

    require_free()
    if problems := _lost_in_pt2(artifact.contents):
        raise UnsupportedError(
            f"A .pt2 cannot hold this program:{bullets(problems)}\nConvert to a folder or a .zip."
        )
    try:
        programs = request.several(artifact, artifact.contents.programs, PROGRAM)
    except DeviceUnavailableError as error:
        raise DeviceUnavailableError(
            f"torch writes a .pt2 from tensors on their devices. {str(error).splitlines()[0]}\n"
            'Pass map_location="cpu", or convert to a folder or a .zip, which needs no device.'
        ) from None
    extras = {name: artifact.read_extra(name) for name in artifact.manifest.extra_files}
    with os_errors("write", path), replacing_file(path, require_free) as stream:
        packaging.write_pt2(programs, extras, stream)
