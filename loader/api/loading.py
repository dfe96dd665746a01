"""``load``, ``load_module`` and ``load_all``."""

from torch.export import ExportedProgram

from loader import pipeline
from loader.artifact.addresses import Location, Options
from loader.bridge.devices import MapLocation
from loader.module.loaded import LoadedModule
from loader.pipeline import ExtraFiles, Request, Weights
from loader.plan import Dtype, Trusted
from loader.products import ModuleProduct, ProgramProduct
from loader.weights.jobs import Progress


def load(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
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
    request = Request(
        map_location,
        name,
        weights,
        strict,
        extra_files,
        trusted,
        mmap,
        progress,
        storage_options,
        dtype=dtype,
    )
    [program] = pipeline.load(source, request, ProgramProduct).values()
    return program


def load_module(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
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
    request = Request(
        map_location,
        name,
        weights,
        strict,
        extra_files,
        trusted,
        mmap,
        progress,
        storage_options,
        dtype=dtype,
    )
    [module] = pipeline.load(source, request, ModuleProduct).values()
    return module


def load_all(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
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
    request = Request(
        map_location,
        name,
        weights,
        strict,
        extra_files,
        trusted,
        mmap,
        progress,
        storage_options,
        every=True,
        dtype=dtype,
    )
    return pipeline.load(source, request, ProgramProduct)
