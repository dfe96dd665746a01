"""The one way through: open, select, check and plan, and then either materialize and build, or write.

What only some loads need is imported when they do, because imports count towards a cold start.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact, Pickle
from loader.artifact.reading import with_artifact
from loader.bridge.devices import MapLocation, MaxMemory, ModuleMap, available_map, parse_map
from loader.bridge.tensors import Assembler, plain_torch
from loader.errors import DeviceUnavailableError, Option, UsageError, checking_torch
from loader.module.assumptions import may_have_twins
from loader.module.loaded import LoadedModule
from loader.passes.devices.mapping import DeviceMap
from loader.passes.editing import Purpose
from loader.plan import Dtype, Plan, Trusted, check, make_plan, select, trusted_names, used_devices
from loader.products import Product
from loader.records import Contents, Program
from loader.terminal import Progress
from loader.variants import candidates, first_that_works, select_variants, variants_of
from loader.weights.sources import Recorded, Source, Stored, lacking, materialize

if TYPE_CHECKING:
    from loader.placing import Spread

Weights = Mapping[str, Any] | str | os.PathLike[str] | IO[bytes] | None
ExtraFiles = MutableMapping[str, Any] | None


class Request(Struct, frozen=True):
    """The arguments that the loaders share."""

    map_location: MapLocation = None
    name: str | None = None
    weights: Weights = None
    strict: bool = True
    extra_files: ExtraFiles = None
    trusted: Trusted = None
    mmap: bool = False
    progress: Progress = None
    options: Options = None
    examples: bool = True
    """False puts zeros in place of the stored example inputs."""
    every: bool = False
    """Without a name, take all programs rather than the only one."""
    dtype: Dtype = None
    device_map: ModuleMap = None
    max_memory: MaxMemory = None

    def takes_a_part(self) -> bool:
        """Whether much of the weights may not be read. A stage has a name."""
        return self.name is not None or str(self.map_location) == "meta"

    def spread(self) -> "Spread | None":
        if self.device_map is None and self.max_memory is None:
            return None
        from loader.placing import Spread

        return Spread.parse(self.device_map, self.max_memory)


def load[T](source: Location, request: Request, product: type[Product[T]]) -> T:
    # trusted= may be an iterator, and is read for each variant.
    request = replace(request, trusted=trusted_names(request.trusted))
    partly = request.takes_a_part() or request.weights is not None
    return with_artifact(
        source, request.options, lambda a: load_opened(a, request, product), request.progress, partly
    )


def load_opened[T](artifact: Artifact, request: Request, product: type[Product[T]]) -> T:
    """A whole load. Every check comes before the first weight is read."""
    names = artifact.names if request.every and request.name is None else [artifact.choose(request.name)]
    keys = choose_variants(artifact, names, request, product.purpose)
    contents = select_variants(artifact.contents, keys)
    check(contents, request.trusted, artifact.torch_version, product.purpose)
    devices = used_devices(contents)
    target = target_of(request, devices, artifact.label)
    if not isinstance(request.extra_files, MutableMapping | None):
        raise UsageError(Option("extra_files"), " takes a dict, which is filled in.")
    # A module keeps them for a later save.
    extras = artifact.extra_files() if request.extra_files is not None or product.purpose == "module" else {}
    with plain_torch(), checking_torch():
        needs_weights = any(target(device) != "meta" for device in devices) or _has_real_part(request)
        pickles = [
            p for p in artifact.pickles if _is_needed(p, contents, needs_weights, product.wants_examples)
        ]
        contents, own = own_sources(artifact, contents, pickles)
        if product.purpose == "module" and len(names) > 1:
            from loader.module.methods import joined

            contents = joined(contents)
        tracer, reads = artifact.torch_version, not request.mmap
        plan = planned(
            request, contents, target, tracer, product.purpose, artifact.contents, reads
        ).approved()
        with supplied(request, plan, plan.converted(own), artifact.contents) as sources:
            made = build(plan, sources, product, request)
        if isinstance(made, LoadedModule):
            _remember(made, artifact, extras, keys, request, own[0] if needs_weights else None)
    if request.extra_files is not None:
        _fill_in(request.extra_files, extras)
    return made


def _remember(
    module: LoadedModule,
    artifact: Artifact,
    extras: dict[str, str | bytes],
    keys: Mapping[str, str],
    request: Request,
    source: Source | None,
) -> None:
    """Give a module what ``save`` and a change of variant will need of its artifact."""
    has_variants = any(len(variants_of(artifact.contents, name)) > 1 for name in keys)
    choices = None
    if has_variants and len(keys) == 1:
        from loader.module.variants import Choices, read_spares

        [(name, key)] = keys.items()
        choices = Choices.among(artifact.contents, name, key, trusted_names(request.trusted))
        module._spares = read_spares(artifact.contents, choices, source) if source else {}
    module._outline.recipe = replace(
        module._outline.recipe,
        choices=choices,
        has_variants=has_variants,
        metadata=artifact.manifest.metadata,
        extra_files=extras,
    )


def target_of(request: Request, devices: Collection[str], label: str | None = None) -> DeviceMap:
    """Where the recorded ``devices`` go. With the ``label`` of their source, this machine must have the new ones."""
    spread = request.spread()
    map_location = spread.rest(request.map_location) if spread else request.map_location
    if label is None:
        return parse_map(map_location, devices)
    if spread:
        spread.require_present(label)
    return available_map(map_location, devices, label)


def _has_real_part(request: Request) -> bool:
    spread = request.spread()
    return spread is not None and any(device != "meta" for device in spread.devices())


def planned(
    request: Request,
    contents: Contents,
    target: DeviceMap | None,
    tracer: str,
    purpose: Purpose,
    whole: Contents | None = None,
    reads: bool = False,
) -> Plan:
    """A ``device_map`` may name only modules of the ``whole``, from which ``contents`` was selected.

    ``reads`` says that the weights will take up this machine's memory.
    """
    spread = request.spread()
    if spread is None:
        return make_plan(contents, target, tracer, purpose, request.dtype)
    if whole is not None:
        spread.require_known(contents, whole)
    return spread.plan(contents, target, tracer, purpose, request.dtype, reads)


def choose_variants(
    artifact: Artifact, names: Iterable[str], request: Request, purpose: Purpose
) -> dict[str, str]:
    """For each program, the key of the variant that suits the request."""

    def attempt(key: str) -> None:
        contents = select(artifact.contents, [key])
        check(contents, request.trusted, artifact.torch_version, purpose)
        target = target_of(request, used_devices(contents))
        planned(request, contents, target, artifact.torch_version, purpose).approved()

    def in_order(variants: Mapping[str, Program]) -> list[str]:
        spread = request.spread()
        return (
            spread.candidates(variants, request.map_location)
            if spread
            else candidates(variants, request.map_location)
        )

    keys = {}
    for name in names:
        variants = variants_of(artifact.contents, name)
        keys[name] = name if len(variants) == 1 else first_that_works(in_order(variants), attempt)
    return keys


def build[T](plan: Plan, sources: Sequence[Source], product: type[Product[T]], request: Request) -> T:
    """The graphs are built while the weights are on their way."""
    wanted = select(plan.contents, plan.contents.programs, product.wants_examples)
    with (
        _advising_on_memory(plan),
        materialize(wanted, sources, request.examples, request.mmap, request.progress) as bases,
    ):
        unfinished = product(plan)
    tensors = Assembler(wanted.tensors, bases)
    if plan.replicas and product.purpose == "module":
        from loader.placing import make_replicas

        with _advising_on_memory(plan):
            make_replicas(plan, tensors)
    return unfinished.finish(tensors)


@contextmanager
def _advising_on_memory(plan: Plan) -> Iterator[None]:
    """Around allocations. The devices have been checked, so one that is unavailable now is full."""
    try:
        yield
    except DeviceUnavailableError as error:
        remedy = ["\nTo spread the model over the GPUs and the CPU, pass ", Option("device_map", "auto"), "."]
        if plan.placement is not None:
            remedy = [
                "\nGive that device less, with ",
                Option("max_memory"),
                " or ",
                Option("device_map"),
                ".",
            ]
        raise DeviceUnavailableError(*error.args, *remedy) from error.__cause__


def own_sources(
    artifact: Artifact, contents: Contents, pickles: Sequence[Pickle]
) -> tuple[Contents, list[Recorded]]:
    """The ``pickles`` of a .pt2 add to its tensor table."""
    if not pickles:
        return contents, [Stored(artifact.contents.storages, artifact.files)]
    from loader.pt2.pickles import open_sources

    return open_sources(artifact, contents, pickles)


def _is_needed(pickle: Pickle, contents: Contents, weights: bool, examples: bool) -> bool:
    if pickle.program not in contents.programs:
        return False
    if pickle.role == "examples":
        return examples or may_have_twins(contents.programs[pickle.program])
    return weights


@contextmanager
def supplied(request: Request, plan: Plan, own: list[Source], whole: Contents) -> Iterator[list[Source]]:
    """The sources, with those of ``weights=`` first. The plan may be for a selection from ``whole``."""
    if request.weights is None:
        yield own
        return
    from loader.checkpoints.matching import supply
    from loader.checkpoints.offers import open_checkpoint

    absent = lacking(plan.contents, own)
    if plan.target:
        # What is loaded on meta needs no values.
        absent = {index for index in absent if plan.contents.storages[index].device != "meta"}
    with open_checkpoint(request.weights, request.options, request.takes_a_part()) as checkpoint:
        yield supply(checkpoint, plan.contents, absent, request.strict, whole) + own


def _fill_in(given: MutableMapping[str, Any], extras: Mapping[str, str | bytes]) -> None:
    """A name that the caller has preset to bytes gets bytes."""
    for name, content in extras.items():
        wants_bytes = isinstance(given.get(name), bytes)
        given[name] = content.encode() if wants_bytes and isinstance(content, str) else content
