"""The way from an opened artifact to loaded programs. Every check comes before the first weight is read.

What only some loads need is imported when they do, because imports count towards a cold start.
"""

import os
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.api.products import Product, Stage
from loader.artifact.addresses import Options
from loader.artifact.opened import Artifact
from loader.bridge import literals, tensors, wrappers
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.bridge.devices import MapLocation, available_map
from loader.errors import UsageError
from loader.format import limits
from loader.format.table import example_tensors, storages_of
from loader.records import Contents, Storage
from loader.relocation.devices import all_devices
from loader.relocation.rules import relocate
from loader.storage.files import File
from loader.weights.jobs import Progress
from loader.weights.plan import require_values
from loader.weights.reading import read_storages

Weights = Mapping[str, Any] | str | os.PathLike[str] | None
ExtraFiles = MutableMapping[str, Any] | None
Trusted = Iterable[str] | None


def trusted_names(trusted: Trusted) -> list[str]:
    if trusted is not None and not isinstance(trusted, Iterable):
        raise UsageError('trusted= takes the names of operators or namespaces, such as ["torchvision"].')
    return [trusted] if isinstance(trusted, str) else [str(name) for name in trusted or ()]


class _Sources(Struct, frozen=True):
    """Where the storages come from: those in ``ready`` are in memory, and those in ``absent`` have no values."""

    storages: list[Storage]
    to_read: dict[int, torch.device]
    files: dict[int, File]
    ready: dict[int, torch.Tensor]
    absent: set[int]


class Request(Struct, frozen=True):
    """The arguments that the loaders share."""

    map_location: MapLocation = None
    weights: Weights = None
    extra_files: ExtraFiles = None
    trusted: Trusted = None
    mmap: bool = False
    progress: Progress = None
    options: Options = None
    strict: bool = True
    examples: bool = True

    def one(self, artifact: Artifact, name: str | None, product: Product) -> Any:
        name = artifact.choose(name)
        return self.several(artifact, [name], product)[name]

    def several(self, artifact: Artifact, names: Iterable[str], product: Product) -> dict[str, Any]:
        programs = {name: artifact.contents.programs[name] for name in names}
        if not product.wants_examples:
            programs = {name: replace(program, examples=None) for name, program in programs.items()}
        contents, catalog = replace(artifact.contents, programs=programs), TorchCatalog()
        check_calls(programs.values(), trusted_names(self.trusted), artifact.torch_version, catalog)
        for program in programs.values():
            wrappers.require_classes(program)
        recorded = all_devices(contents)
        target = available_map(self.map_location, recorded, artifact.label)
        extras = self._extra_files(artifact)
        with ExitStack() as stack, tensors.plain_torch():
            real = any(target(device) != "meta" for device in recorded)
            unpickled = tensors.Gatherer()
            if wanted := [
                p for p in artifact.pickles if (product.wants_examples if p.role == "examples" else real)
            ]:
                from loader.api import pickles

                contents, unpickled = pickles.absorb(contents, wanted)
            moved = relocate(contents, target, catalog)
            sources = self._sources(artifact, moved, unpickled, stack)
            stages = [Stage(contents, moved, name, target, catalog) for name in programs]
            with read_storages(
                sources.storages, sources.to_read, sources.files, self.mmap, self.progress
            ) as read:
                started = [product.start(stage) for stage in stages]
            made = tensors.Assembler(moved.tensors, sources.ready | read)
            results = {
                s.name: s.complete(finish, made, sources.absent)
                for s, finish in zip(stages, started, strict=True)
            }
        if self.extra_files is not None:
            self.extra_files.update(extras)
        return results

    def _sources(
        self, artifact: Artifact, moved: Contents, unpickled: tensors.Gatherer, stack: ExitStack
    ) -> _Sources:
        used = [
            i for p in moved.programs.values() for i in (*(s.tensor for s in p.state), *example_tensors(p))
        ]
        storages, needed = list(moved.storages), sorted(storages_of(moved.tensors, used))
        devices = {name: literals.device(name) for name in {storages[index].device for index in needed}}
        real = {index for index in needed if storages[index].device != "meta"}
        absent = {
            index for index in real if storages[index].pieces is None and not unpickled.has_values(index)
        }
        if not self.examples:
            inputs = storages_of(
                moved.tensors, (i for p in moved.programs.values() for i in example_tensors(p))
            )
            absent |= real & inputs
            storages = [replace(s, pieces=None) if i in inputs else s for i, s in enumerate(storages)]
        ready, files, supplied = unpickled.moved(storages, copy=False), {}, set()
        if self.weights is not None:
            from loader.api.supplied import Supply

            supply = Supply(self.weights, moved, absent, self.strict, self.options, stack)
            storages, files, supplied = supply.storages, supply.files, set(supply.matches)
            ready = {index: base for index, base in ready.items() if index not in supplied}
            ready |= {
                index: supply.fill(index, devices[storages[index].device]) for index in supplied if not files
            }
        absent -= supplied
        require_values(moved, absent, 'Pass weights=, or map_location="meta".')
        if sum(storages[index].nbytes for index in absent) <= limits.UNSTORED_BYTES:
            # Only example inputs can still lack values. A storage without pieces is read as zeros.
            ready, absent = {index: base for index, base in ready.items() if index not in absent}, set()
        to_read = {i: devices[storages[i].device] for i in needed if i not in ready and i not in absent}
        files |= artifact.files(real.intersection(to_read) - supplied)
        return _Sources(storages, to_read, files, ready, absent)

    def _extra_files(self, artifact: Artifact) -> dict[str, str | bytes]:
        """Every file, as text like torch gives it. One that is not text, or is asked for with bytes, is bytes."""
        if self.extra_files is None:
            return {}
        if not isinstance(self.extra_files, MutableMapping):
            raise UsageError("extra_files= takes a dict, which is filled in.")
        found: dict[str, str | bytes] = {}
        for name, data in artifact.extra_files().items():
            found[name] = data
            if not isinstance(self.extra_files.get(name), bytes):
                with suppress(UnicodeDecodeError):
                    found[name] = data.decode()
        return found
