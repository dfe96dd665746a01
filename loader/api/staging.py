"""``load_stage``."""

from msgspec.structs import replace

from loader import pipeline
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.bridge.catalog import TorchCatalog
from loader.bridge.devices import MapLocation, parse_map
from loader.bridge.precision import with_all_values
from loader.errors import UsageError
from loader.format.table import weight_storages
from loader.module.loaded import LoadedModule
from loader.passes.stages import Stages
from loader.pipeline import ExtraFiles, Request, Weights
from loader.plan import Dtype, Trusted, check, resolve_dtypes, trusted_names, used_devices
from loader.products import ModuleProduct
from loader.terminal import Progress
from loader.variants import select_variants


def load_stage(
    source: Location,
    index: int,
    count: int,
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
    """Load one stage of a pipeline, and read only its weights. The keywords are those of ``load_module``.

    Args:
        source: As for ``load``.
        index: The stage, from 0.
        count: The number of stages. The graph is cut between modules, into parts of about equal weight.
        map_location: The device for this stage, in any form that ``load`` takes.

    Returns:
        A module. The first stage takes the program's inputs, and each other one the tensors that the stage before
        it returns, by position. The last returns the tensors of the program's output.

    Raises:
        UsageError: There is no such stage, or the graph cannot be cut into so many.
        LoaderError: Any error of ``load_module``.

    Example:
        >>> stage = loader.load_stage("s3://bucket/model", rank, world_size, f"cuda:{local_rank}")
    """
    if type(index) is not int or type(count) is not int or not 0 <= index < count:
        raise UsageError(f"load_stage takes an index from 0 to count - 1, and got {index!r} and {count!r}.")
    request = Request(
        map_location,
        name=name,
        weights=weights,
        strict=strict,
        extra_files=extra_files,
        trusted=trusted_names(trusted),
        mmap=mmap,
        progress=progress,
        options=storage_options,
        dtype=dtype,
    )
    return with_artifact(
        source, storage_options, lambda a: _load(a, request, index, count), progress, partly=True
    )


def _load(artifact: Artifact, request: Request, index: int, count: int) -> LoadedModule:
    name = artifact.choose(request.name)
    whole = select_variants(artifact.contents, pipeline.choose_variants(artifact, [name], request, "module"))
    # The cuts depend on every operator, and finding values calls some, so all must be admitted first.
    check(whole, request.trusted, artifact.torch_version, "module")
    program = with_all_values(whole.programs[name])
    stage = Stages(program, weight_storages(whole.tensors, program), TorchCatalog()).stage(index, count)
    if request.dtype is not None:
        # The main dtype is that of the whole model.
        target = parse_map(request.map_location, used_devices(whole))
        request = replace(request, dtype=resolve_dtypes(whole, request.dtype, [target], "module")[name])
    # With the whole program beside it, weights= may hold those of the other stages.
    contents = replace(whole, programs={name: stage, f"{name} as a whole": program})
    staged, request = replace(artifact, contents=contents), replace(request, name=name)
    return pipeline.load_opened(staged, request, ModuleProduct)
