"""``load``, ``load_module`` and ``load_all``."""

from torch.export import ExportedProgram

from loader.api.products import MODULE, PROGRAM
from loader.api.request import ExtraFiles, Request, Trusted, Weights
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.bridge.devices import MapLocation
from loader.module.loaded import LoadedModule
from loader.weights.jobs import Progress


def load(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> ExportedProgram:
    """Load an artifact or a .pt2 as an ExportedProgram on the devices that ``map_location`` chooses."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options, strict)
    return with_artifact(
        source, storage_options, lambda artifact: request.one(artifact, name, PROGRAM), progress
    )


def load_module(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> LoadedModule:
    """Load an artifact or a .pt2 as a callable nn.Module. This is the fastest way to a first output."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options, strict)
    return with_artifact(
        source, storage_options, lambda artifact: request.one(artifact, name, MODULE), progress
    )


def load_all(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> dict[str, ExportedProgram]:
    """Load every program of an artifact, by name. They share their weights and buffers."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options, strict)

    def every(artifact: Artifact) -> dict[str, ExportedProgram]:
        return request.several(
            artifact, artifact.contents.programs if name is None else [artifact.choose(name)], PROGRAM
        )

    return with_artifact(source, storage_options, every, progress)
