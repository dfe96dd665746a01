"""``load``, ``load_module``, ``load_all`` and ``move``."""

from collections.abc import Callable, Collection, Iterable, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec.structs import replace
from torch.export import ExportedProgram

from loader.api import pickles
from loader.api.supplied import Weights, require_values, supply
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import paused_gc, with_artifact
from loader.bridge import capture, literals, rnn, tensors, wrappers
from loader.bridge.build import Builder
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.bridge.devices import MapLocation, parse_map, require_available
from loader.errors import UsageError
from loader.format.table import example_tensors, storages_of
from loader.module import state
from loader.module.guarded import program_class
from loader.module.loaded import LoadedModule, Recipe
from loader.records import Contents, Program
from loader.relocation.devices import DeviceMap, all_devices
from loader.relocation.rules import relocate, storage_numbers
from loader.weights.jobs import Progress
from loader.weights.reading import read_storages

T = TypeVar("T")
ExtraFiles = MutableMapping[str, Any] | None
Trusted = Iterable[str] | None
Tensors = Callable[[int, bool], Any]


def load(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> ExportedProgram:
    """Load an artifact or a .pt2 as an ExportedProgram on the devices that ``map_location`` chooses."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options)
    return with_artifact(source, storage_options, lambda artifact: request.one(artifact, name, PROGRAM))


def load_module(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> LoadedModule:
    """Load an artifact or a .pt2 as a callable nn.Module. This is the fastest way to a first output."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options)
    return with_artifact(source, storage_options, lambda artifact: request.one(artifact, name, MODULE))


def load_all(
    source: Location,
    map_location: MapLocation = None,
    *,
    name: str | None = None,
    weights: Weights = None,
    extra_files: ExtraFiles = None,
    trusted: Trusted = None,
    mmap: bool = False,
    progress: Progress = None,
    storage_options: Options = None,
) -> dict[str, ExportedProgram]:
    """Load every program of an artifact, by name. They share their weights and buffers."""
    request = Request(map_location, weights, extra_files, trusted, mmap, progress, storage_options)

    def every(artifact: Artifact) -> dict[str, ExportedProgram]:
        return request.several(
            artifact, artifact.contents.programs if name is None else [artifact.choose(name)], PROGRAM
        )

    return with_artifact(source, storage_options, every)


def move(program: ExportedProgram, map_location: MapLocation) -> ExportedProgram:
    """A copy of a program on other devices. It shares no memory with the argument, which is untouched."""
    capture.require_program(program)
    catalog = TorchCatalog()
    with paused_gc(), tensors.plain_torch():
        contents, gatherer = capture.capture({"": program})
        target = _target(map_location, all_devices(contents), "The program")
        moved = relocate(contents, target, catalog)
        absent = {
            i
            for i, storage in enumerate(moved.storages)
            if storage.device != "meta" and not gatherer.has_values(i)
        }
        require_values(contents, absent, "Save the program with weights=, and load that.")
        finish = PROGRAM.start(Stage(contents, moved, "", target, catalog))
        get = tensors.assembler(moved.tensors, gatherer.moved(moved.storages, copy=True))
        return _finished(finish, moved, "", get, absent, catalog)


@dataclass(frozen=True)
class Stage:
    """One program, before and after relocation."""

    recorded: Contents
    moved: Contents
    name: str
    target: DeviceMap
    catalog: TorchCatalog


Finish = Callable[[dict[str, Any], Tensors | None], T]
"""Takes the weights by name, and the source of the example inputs if they have values."""


@dataclass(frozen=True)
class Product(Generic[T]):
    """``start`` runs while the weights are being read, and what it returns runs once they have been."""

    start: Callable[[Stage], Finish[T]]
    wants_examples: bool


def _start_program(stage: Stage) -> Finish[ExportedProgram]:
    program = stage.moved.programs[stage.name]
    builder = Builder(program)
    return lambda objects, examples: builder.finish(
        objects, examples, program_class(program, examples is not None)
    )


def start_module(stage: Stage) -> Finish[LoadedModule]:
    program = stage.recorded.programs[stage.name]
    devices = {device: stage.target(device) for device in all_devices(stage.recorded)}
    lean = replace(program, examples=None)
    recipe = Recipe(lean, storage_numbers(stage.recorded, program), devices)
    module = LoadedModule.empty(recipe, stage.moved.programs[stage.name], stage.catalog)

    def finish(objects: dict[str, Any], _: Tensors | None) -> LoadedModule:
        state.install(module, program, objects)
        return module

    return finish


PROGRAM, MODULE = Product(_start_program, True), Product(start_module, False)


def _finished(
    finish: Finish[T],
    moved: Contents,
    name: str,
    get: Tensors,
    absent: Collection[int],
    catalog: TorchCatalog,
) -> T:
    program = moved.programs[name]
    objects = {entry.name: get(entry.tensor, entry.kind == "parameter") for entry in program.state}
    rnn.flatten_weights(program, objects, catalog)
    has_examples = program.examples and storages_of(moved.tensors, example_tensors(program)).isdisjoint(
        absent
    )
    return finish(objects, get if has_examples else None)


def _target(map_location: MapLocation, recorded: Collection[str], label: str) -> DeviceMap:
    target = parse_map(map_location, recorded)
    require_available(label, recorded, target)
    return target


def trusted_names(trusted: Trusted) -> list[str]:
    if trusted is not None and not isinstance(trusted, Iterable):
        raise UsageError('trusted= takes the names of operators or namespaces, such as ["torchvision"].')
    return [trusted] if isinstance(trusted, str) else [str(name) for name in trusted or ()]


def _tensors_of(program: Program) -> list[int]:
    return [entry.tensor for entry in program.state] + example_tensors(program)


@dataclass(frozen=True)
class Request:
    """The arguments that the loaders share."""

    map_location: MapLocation = None
    weights: Weights = None
    extra_files: ExtraFiles = None
    trusted: Trusted = None
    mmap: bool = False
    progress: Progress = None
    options: Options = None

    def one(self, artifact: Artifact, name: str | None, product: Product[T]) -> T:
        name = artifact.choose(name)
        return self.several(artifact, [name], product)[name]

    def several(self, artifact: Artifact, names: Iterable[str], product: Product[T]) -> dict[str, T]:
        programs = {name: artifact.contents.programs[name] for name in names}
        if not product.wants_examples:
            programs = {name: replace(program, examples=None) for name, program in programs.items()}
        contents, catalog = replace(artifact.contents, programs=programs), TorchCatalog()
        check_calls(
            programs.values(),
            trusted_names(self.trusted),
            artifact.manifest.producer.get("torch", "?"),
            catalog,
        )
        for program in programs.values():
            wrappers.require_classes(program)
        target = _target(self.map_location, all_devices(contents), artifact.label)
        extras = self._extra_files(artifact)
        with ExitStack() as stack, tensors.plain_torch():
            on_meta = all(target(device) == "meta" for device in all_devices(contents))
            wanted = [
                p
                for p in artifact.pickles
                if (product.wants_examples if p.role == "examples" else not on_meta)
            ]
            contents, unpickled = pickles.absorb(contents, wanted)
            moved = relocate(contents, target, catalog)
            needed = storages_of(moved.tensors, (i for p in moved.programs.values() for i in _tensors_of(p)))
            devices = {
                name: literals.device(name) for name in {moved.storages[index].device for index in needed}
            }
            real = {index for index in needed if moved.storages[index].device != "meta"}
            absent = {i for i in real if moved.storages[i].pieces is None and not unpickled.has_values(i)}
            supplied = supply(self.weights, moved, absent, self.options, stack)
            absent -= supplied.matches.keys()
            require_values(moved, absent, 'Pass weights=, or map_location="meta".')

            bases = unpickled.moved(moved.storages, copy=False)
            in_memory = supplied.matches.keys() & needed if supplied.given else set()
            bases.update(
                {index: supplied.fill(index, devices[moved.storages[index].device]) for index in in_memory}
            )
            replaced = supplied.matches.keys() - in_memory
            to_read = {
                i: devices[moved.storages[i].device]
                for i in sorted(needed - absent)
                if i not in bases or i in replaced
            }
            files = artifact.files(
                [
                    i
                    for i in to_read
                    if i in real and i not in replaced and i < len(artifact.contents.storages)
                ]
            )
            with read_storages(
                supplied.storages, to_read, files | supplied.files, self.mmap, self.progress
            ) as read:
                started = {
                    name: product.start(Stage(contents, moved, name, target, catalog)) for name in programs
                }
            get = tensors.assembler(moved.tensors, bases | read)
            results = {
                name: _finished(finish, moved, name, get, absent, catalog) for name, finish in started.items()
            }
        if self.extra_files is not None:
            self.extra_files.update(extras)
        return results

    def _extra_files(self, artifact: Artifact) -> dict[str, str | bytes]:
        """As torch does, give every file as text. One that is not text, or is asked for with bytes, is bytes."""
        if self.extra_files is None:
            return {}
        if not isinstance(self.extra_files, MutableMapping):
            raise UsageError("extra_files= takes a dict, which is filled in.")
        found: dict[str, str | bytes] = dict(artifact.extra_files())
        for name, data in found.items():
            with suppress(UnicodeDecodeError):
                found[name] = data if isinstance(self.extra_files.get(name), bytes) else data.decode()  # type: ignore[union-attr]
        return found
