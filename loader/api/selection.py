"""Cut the contents of an artifact down to the programs that are wanted."""

from collections.abc import Iterable

from msgspec.structs import replace

from loader.format.table import storages_of
from loader.records import Contents, Generator
from loader.relocation.devices import devices_of
from loader.weights.plan import used_tensors


def select(contents: Contents, names: Iterable[str], examples: bool = True) -> Contents:
    """The tensor table keeps its numbers, and so also the entries that only other programs use."""
    programs = {name: contents.programs[name] for name in names}
    if not examples:
        programs = {name: replace(program, examples=None) for name, program in programs.items()}
    return replace(contents, programs=programs)


def used_devices(contents: Contents) -> set[str]:
    """The devices of the programs and of their own tensors."""
    used = used_tensors(contents)
    found = {contents.storages[index].device for index in storages_of(contents.tensors, used)}
    found.update(entry.device for index in used if type(entry := contents.tensors[index]) is Generator)
    return found.union(*map(devices_of, contents.programs.values()))
