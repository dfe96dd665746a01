"""The way from an opened artifact to loaded programs. Every check comes before the first weight is read.

What only some loads need is imported when they do, because imports count towards a cold start.
"""

import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import IO, Any

from msgspec import Struct

from loader.api.products import Product, Stage
from loader.api.selection import select, used_devices
from loader.artifact.addresses import Options
from loader.artifact.opened import Artifact
from loader.bridge import tensors, wrappers
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.bridge.devices import MapLocation, available_map
from loader.errors import UsageError
from loader.records import Contents
from loader.relocation.rules import relocate
from loader.weights.jobs import Progress
from loader.weights.sources import Source, Stored, lacking, materialize

Weights = Mapping[str, Any] | str | os.PathLike[str] | IO[bytes] | None
ExtraFiles = MutableMapping[str, Any] | None
Trusted = Iterable[str] | None


def trusted_names(trusted: Trusted) -> list[str]:
    if trusted is not None and not isinstance(trusted, Iterable):
        raise UsageError('trusted= takes the names of operators or namespaces, such as ["torchvision"].')
    return [trusted] if isinstance(trusted, str) else [str(name) for name in trusted or ()]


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
    """False puts zeros in place of the stored example inputs."""

    def one(self, artifact: Artifact, name: str | None, product: Product) -> Any:
        name = artifact.choose(name)
        return self.several(artifact, [name], product)[name]

    def several(self, artifact: Artifact, names: Iterable[str], product: Product) -> dict[str, Any]:
        contents, catalog = (
            select(artifact.contents, names, product.wants_examples),
            TorchCatalog(artifact.torch_version),
        )
        check_calls(contents.programs.values(), trusted_names(self.trusted), artifact.torch_version, catalog)
        for program in contents.programs.values():
            wrappers.require_classes(program)
        recorded = used_devices(contents)
        target = available_map(self.map_location, recorded, artifact.label)
        extras = self._extra_files(artifact)
        with tensors.plain_torch():
            needs_weights = any(target(device) != "meta" for device in recorded)
            contents, sources = _own_sources(artifact, contents, needs_weights, product.wants_examples)
            moved = relocate(contents, target, catalog)
            stages = [Stage(contents, moved, name, target, catalog) for name in contents.programs]

            def build(sources: Sequence[Source]) -> dict[str, Any]:
                remedy = 'Pass weights=, or map_location="meta".'
                with materialize(moved, sources, remedy, self.examples, self.mmap, self.progress) as bases:
                    started = [(stage, product.start(stage)) for stage in stages]
                made = tensors.Assembler(moved.tensors, bases)
                return {stage.name: stage.complete(finish, made) for stage, finish in started}

            if self.weights is None:
                results = build(sources)
            else:
                from loader.api.offers import with_checkpoint
                from loader.api.supplied import supply

                absent = {i for i in lacking(moved, sources) if moved.storages[i].device != "meta"}
                results = with_checkpoint(
                    self.weights,
                    self.options,
                    lambda checkpoint: build(
                        supply(checkpoint, moved, absent, self.strict, artifact.contents) + sources
                    ),
                )
        if self.extra_files is not None:
            self.extra_files.update(extras)
        return results

    def _extra_files(self, artifact: Artifact) -> dict[str, str | bytes]:
        if self.extra_files is None:
            return {}
        if not isinstance(self.extra_files, MutableMapping):
            raise UsageError("extra_files= takes a dict, which is filled in.")
        return artifact.extra_files(
            {name for name, old in self.extra_files.items() if isinstance(old, bytes)}
        )


def _own_sources(
    artifact: Artifact, contents: Contents, weights: bool, examples: bool
) -> tuple[Contents, list[Source]]:
    """A .pt2 keeps some tensors in pickles, which are read only if their ``weights`` or ``examples`` are needed."""
    wanted = [pickle for pickle in artifact.pickles if (examples if pickle.role == "examples" else weights)]
    if not wanted:
        return contents, [Stored(contents.storages, artifact.files)]
    from loader.api import pickles

    return pickles.open_sources(artifact, contents, wanted)
