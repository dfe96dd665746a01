"""``load``, ``load_module`` and ``load_all``."""

from torch.export import ExportedProgram

from loader import pipeline
from loader.artifact.addresses import Location, Options
from loader.bridge.devices import MapLocation, MaxMemory, ModuleMap
from loader.module.loaded import LoadedModule
from loader.pipeline import ExtraFiles, Request, Weights
from loader.plan import Dtype, Trusted
from loader.products import ModuleProduct, ProgramProduct
from loader.terminal import Progress


def load(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
    device_map: ModuleMap = None,
    max_memory: MaxMemory = None,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> ExportedProgram:
    """Load an artifact or a .pt2 as an ExportedProgram, for passes and compilers.

    Args:
        source: An artifact's folder or zip, a ``.pt2``, a URL, an ``hf://`` address or a binary file object.
        map_location: A device for everything, such as ``"cpu"``, ``"cuda:1"``, ``"auto"`` or ``"meta"``; a dict
            from recorded devices to new ones; or None for the recorded devices.
        dtype: The floating dtype to run in, a dict from recorded dtypes to new ones, ``"auto"`` for one that the
            device is good at, or None for the recorded ones.
        device_map: A dict from module paths to devices, in which the longest prefix wins and ``""`` is the rest; or
            ``"auto"``, which fills the accelerators in order and then the CPU. It overrides ``map_location``.
        max_memory: The room for weights on each device, such as ``{0: "10GiB", "cpu": "30GiB"}``.
        name: The program, if the artifact has several.
        weights: A state dict, or a checkpoint's path or address, to use in place of the stored weights.
        strict: False lets ``weights`` hold keys that the program lacks.
        extra_files: A dict that receives the files that were saved with the program.
        trusted: Operators or namespaces to admit beyond torch's own, such as ``["torchvision"]``.
        mmap: Map CPU weights instead of reading them, so that processes share one copy.
        progress: True for a bar on a terminal, or a function of the bytes done and the bytes in all.
        storage_options: For the client that serves an address, such as credentials.

    Returns:
        The program, with its weights on their devices and its graph rewritten for them.

    Raises:
        StorageError, FormatError: The source cannot be read, or is damaged.
        UntrustedError, UnsupportedError: The program needs ``trusted``, or something that is not installed.
        DeviceUnavailableError, RelocationError: A device is absent or full, or the program cannot run on it.
        WeightsError: Weights are missing or do not fit.

    Example:
        >>> program = loader.load("model", "cuda")
        >>> core = program.run_decompositions()
    """
    request = Request(
        map_location,
        name=name,
        weights=weights,
        strict=strict,
        extra_files=extra_files,
        trusted=trusted,
        mmap=mmap,
        progress=progress,
        options=storage_options,
        dtype=dtype,
        device_map=device_map,
        max_memory=max_memory,
    )
    [program] = pipeline.load(source, request, ProgramProduct).values()
    return program


def load_module(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
    device_map: ModuleMap = None,
    max_memory: MaxMemory = None,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> LoadedModule:
    """Load an artifact or a .pt2 as a callable module. This is the fastest way to a first output.

    Args:
        source: An artifact's folder or zip, a ``.pt2``, a URL, an ``hf://`` address or a binary file object.
        map_location: A device for everything, such as ``"cpu"``, ``"cuda:1"``, ``"auto"`` or ``"meta"``; a dict
            from recorded devices to new ones; or None for the recorded devices.
        dtype: The floating dtype to run in, a dict from recorded dtypes to new ones, ``"auto"`` for one that the
            device is good at, or None for the recorded ones.
        device_map: A dict from module paths to devices, in which the longest prefix wins and ``""`` is the rest; or
            ``"auto"``, which fills the accelerators in order and then the CPU. It overrides ``map_location``.
        max_memory: The room for weights on each device, such as ``{0: "10GiB", "cpu": "30GiB"}``.
        name: One program of several. Without it, the module has a method for each.
        weights: A state dict, or a checkpoint's path or address, to use in place of the stored weights.
        strict: False lets ``weights`` hold keys that the program lacks.
        extra_files: A dict that receives the files that were saved with the program.
        trusted: Operators or namespaces to admit beyond torch's own, such as ``["torchvision"]``.
        mmap: Map CPU weights instead of reading them, so that processes share one copy.
        progress: True for a bar on a terminal, or a function of the bytes done and the bytes in all.
        storage_options: For the client that serves an address, such as credentials.

    Returns:
        A module with the original's ``state_dict`` keys, arguments and outputs.

    Raises:
        StorageError, FormatError: The source cannot be read, or is damaged.
        UntrustedError, UnsupportedError: The program needs ``trusted``, or something that is not installed.
        DeviceUnavailableError, RelocationError: A device is absent or full, or the program cannot run on it.
        WeightsError: Weights are missing or do not fit.

    Example:
        >>> model = loader.load_module("model", "auto")
        >>> output = model(x)
    """
    request = Request(
        map_location,
        name=name,
        weights=weights,
        strict=strict,
        extra_files=extra_files,
        trusted=trusted,
        mmap=mmap,
        progress=progress,
        options=storage_options,
        every=True,
        dtype=dtype,
        device_map=device_map,
        max_memory=max_memory,
    )
    return pipeline.load(source, request, ModuleProduct)


def load_all(
    source: Location,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
    device_map: ModuleMap = None,
    max_memory: MaxMemory = None,
    name: str | None = None,
    weights: Weights = None,
    strict: bool = True,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> dict[str, ExportedProgram]:
    """Load every program of an artifact. The arguments and errors are those of ``load``.

    Returns:
        The programs by name, or only the one that ``name`` picks. They share the weights and buffers that
        they shared when they were saved.

    Example:
        >>> programs = loader.load_all("decoder", "cuda")
        >>> prefill, decode = programs["prefill"].module(), programs["decode"].module()
    """
    request = Request(
        map_location,
        name=name,
        weights=weights,
        strict=strict,
        extra_files=extra_files,
        trusted=trusted,
        mmap=mmap,
        progress=progress,
        options=storage_options,
        every=True,
        dtype=dtype,
        device_map=device_map,
        max_memory=max_memory,
    )
    return pipeline.load(source, request, ProgramProduct)
