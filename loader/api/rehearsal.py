"""A relocation's dry run: what it would rewrite, and what would block it. No weights are read."""

from collections import Counter
from dataclasses import dataclass

from loader.artifact.opened import Artifact
from loader.bridge import operators
from loader.bridge.catalog import TorchCatalog
from loader.bridge.devices import MapLocation, parse_map
from loader.format import allowlist
from loader.relocation import rules
from loader.relocation.devices import all_devices


@dataclass(frozen=True)
class Rewrite:
    rule: str
    op: str
    count: int


@dataclass(frozen=True)
class Rehearsal:
    devices: dict[str, str]
    rewrites: list[Rewrite]
    obstacles: list[str]


def rehearse(artifact: Artifact, map_location: MapLocation) -> Rehearsal:
    contents, catalog = artifact.contents, TorchCatalog()
    recorded = sorted(all_devices(contents))
    target = parse_map(map_location, recorded)
    changes, obstacles = Counter[tuple[str, str]](), list[str]()
    for program in contents.programs.values():
        result = rules.attempt(program, rules.storage_numbers(contents, program), target, catalog)
        changes.update(result.changes)
        unknown = sorted(name for name in allowlist.targets(program) if operators.find(name) is None)
        obstacles += result.obstacles + [f"{name} is not registered: import its library" for name in unknown]
    rewrites = [Rewrite(*key, count) for key, count in sorted(changes.items())]
    return Rehearsal(
        {device: target(device) for device in recorded}, rewrites, list(dict.fromkeys(obstacles))
    )
