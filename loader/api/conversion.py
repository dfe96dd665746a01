"""``convert``: between .pt2 and artifacts, folders and zips, devices, dtypes and shard sizes."""

from pathlib import Path

from loader import pipeline
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.artifact.writing import Draft, write_artifact
from loader.bridge.devices import MapLocation, MaxMemory, ModuleMap, require_match
from loader.bridge.tensors import plain_torch
from loader.plan import Dtype, Trusted, check, trusted_names, used_devices
from loader.products import ProgramProduct
from loader.pt2.writing import write_pt2
from loader.terminal import Progress
from loader.variants import select_variants
from loader.weights.sources import serialize
from loader.weights.storing import parse_size


def convert(
    source: Location,
    target: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
    device_map: ModuleMap = None,
    max_memory: MaxMemory = None,
    examples: bool = True,
    max_shard_size: int | str = "5GB",
    trusted: Trusted = None,
    progress: Progress = None,
    storage_options: Options = None,
) -> None:
    """Write an artifact or a .pt2 in another form, for other devices or in another dtype.

    Args:
        source: As for ``load``.
        target: A folder, a ``.zip``, a ``.pt2``, a URL or a binary file object. Only a ``.pt2`` needs the devices.
        map_location: A device for everything, such as ``"cpu"``, ``"cuda:1"``, ``"auto"`` or ``"meta"``; a dict
            from recorded devices to new ones; or None for the recorded devices.
        dtype: The floating dtype to run in, a dict from recorded dtypes to new ones, ``"auto"`` for one that the
            device is good at, or None for the recorded ones.
        device_map, max_memory: As for ``load``. What is written takes its inputs on one device.
        examples: False leaves out the values of the example inputs.
        max_shard_size: As for ``save``.
        trusted: As for ``load``.
        progress: True for a bar on a terminal, or a function of the bytes done and the bytes in all.
        storage_options: For the client that serves an address, such as credentials.

    Raises:
        LoaderError: Any error of ``load`` or ``save``. The target is then as it was.

    Example:
        >>> loader.convert("model.pt2", "model", "cpu")
    """
    location, limit = addresses.parse(target, "write"), parse_size(max_shard_size)
    is_pt2 = isinstance(location, Path) and location.suffix.lower() == ".pt2"
    trusted = trusted_names(trusted)
    if not is_pt2:
        targets.check_name(location)

    def rewrite(artifact: Artifact) -> None:
        devices, tracer = used_devices(artifact.contents), artifact.torch_version
        require_match(map_location, devices, artifact.label)
        request = pipeline.Request(
            map_location,
            trusted=trusted,
            mmap=True,
            progress=progress,
            examples=examples,
            every=True,
            dtype=dtype,
            device_map=device_map,
            max_memory=max_memory,
        )
        if is_pt2:
            return write_pt2(
                artifact, location, lambda: pipeline.load_opened(artifact, request, ProgramProduct)
            )
        contents, moves = artifact.contents, map_location is not None or request.spread() is not None
        if moves:
            contents = select_variants(
                contents, pipeline.choose_variants(artifact, artifact.names, request, "file")
            )
        if moves or dtype is not None:
            check(contents, trusted, tracer, "file")
        contents, sources = pipeline.own_sources(artifact, contents, artifact.pickles)
        destinations = pipeline.target_of(request, devices) if moves else None
        plan = pipeline.planned(request, contents, destinations, tracer, "file", artifact.contents).approved()
        payload = serialize(plan.contents, plan.converted(sources), examples, progress is True)
        draft = Draft(payload, tracer, artifact.extra_files(), artifact.manifest.metadata, artifact.close)
        write_artifact(draft, location, limit, storage_options, progress)

    with plain_torch():
        with_artifact(source, storage_options, rewrite, progress)
