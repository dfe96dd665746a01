"""Keep a file's text out of the Python source that torch generates from an ExportedProgram.

torch pastes names between quotes unescaped, and walks them as attributes. What could break out is
percent-encoded in the ExportedProgram; ``load_module`` generates its own code, and keeps every name.
"""

import copy
import functools
import itertools
import os
import re
from typing import Any

import msgspec
import torch

from loader.errors import UnsupportedError
from loader.format import sharing, trees
from loader.format.audit import is_name
from loader.records import Arg, Constant, Instance, Items, Member, Program, Text, user_inputs, value_of

_BREAKS_OUT = re.compile(r'["\\\x00-\x1f\x7f]')
_HARMLESS = re.compile(r"[\w .,:/+-]*")


def _encoded(character: str) -> str:
    return f"%{ord(character):02X}"


def text(value: str) -> str:
    return _BREAKS_OUT.sub(lambda match: _encoded(match[0]), value)


def keyword(value: str) -> str:
    return text(value).replace("'", _encoded("'"))


@functools.cache
def _taken(root: bool) -> frozenset[str]:
    module = torch.fx.GraphModule({}, torch.fx.Graph()) if root else torch.nn.Module()
    return frozenset(dir(module)) | ({"_guards_fn", "_in_spec", "_out_spec"} if root else set())


def path(name: str) -> str:
    """A dotted name whose parts reach no attribute that a module has of itself."""
    parts = text(name).split(".")
    if _taken(True).isdisjoint(parts):
        return ".".join(parts)
    return ".".join(_encoded(p[0]) + p[1:] if p in _taken(not i) else p for i, p in enumerate(parts))


def argument_names(names: list[str]) -> list[str]:
    safe = [name if is_name(name) and name != "self" else f"arg_{i}" for i, name in enumerate(names)]
    return safe if len(set(safe)) == len(safe) else [f"arg_{i}" for i in range(len(safe))]


def _texts(arg: Arg) -> list[str]:
    if isinstance(arg, Items):
        return [found for item in arg.items for found in _texts(item)]
    if isinstance(arg, Instance):
        return [found for name, item in arg.fields for found in (name, *_texts(item))]
    if isinstance(arg, Member):
        return [arg.cls, arg.name, *_texts(arg.value)]
    return [arg.value] if isinstance(arg, Text) else []


def guards_are_safe(program: Program) -> bool:
    """Whether torch can paste the inputs' keys and constant strings into its guard function."""
    examples = [program.examples.tree] if program.examples else []
    for tree in (t for root in (program.signature.in_tree, *examples) for t in trees.subtrees(root)):
        # torch replaces the path x.a by text, and so mangles x.ab.
        fields = sorted(map(str, trees.labels(tree))) if tree.kind in ("class", "namedtuple") else []
        if any(b.startswith(a) and not a.isdigit() for a, b in itertools.pairwise(fields)):
            return False
        for key in trees.keys(tree) or ():
            plain = type(key) is Text and (
                _HARMLESS.fullmatch(key.value) if tree.kind in trees.MAPPINGS else is_name(key.value)
            )
            if not plain and type(key) is not int:
                return False
    values = (value_of(program, node) for node in user_inputs(program))
    return all(
        _HARMLESS.fullmatch(t) for value in values if type(value) is Constant for t in _texts(value.value)
    )


class UnpastedInputs(tuple[Any, ...]):
    """Example inputs that torch takes for absent, so that it checks inputs without generating source."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnpastedInputs":
        return UnpastedInputs(copy.deepcopy(tuple(self), memo))


def check_debug_output(program: Program) -> None:
    """With this variable set, fx pastes every node's metadata between triple quotes."""
    if os.environ.get("FX_GRAPH_SHOW_META") != "1":
        return
    packed = sharing.pack({"": program})[0][""]
    shown = packed.values, packed.graph, [origin.custom for origin in packed.origins]
    if b'\\"\\"\\"' in msgspec.json.encode(shown):
        raise UnsupportedError(
            "A string in the program holds triple quotes. Unset FX_GRAPH_SHOW_META to load it."
        )
