"""What goes into a call of a module and what comes out, as far as the graph shows it."""

import functools
import re
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from loader.errors import UnsupportedError, printable
from loader.format import trees
from loader.passes.calls import Catalog
from loader.passes.cutting import Cutter, Index, returning
from loader.passes.scopes import ModuleCall, Scopes, is_torchs
from loader.passes.untangling import with_direct_inputs, with_direct_state, without_write_backs
from loader.records import (
    Arg,
    Constant,
    Examples,
    Items,
    Output,
    Program,
    Signature,
    Text,
    Tree,
    operands,
    references,
    results,
)

# These are known to return tuples or classes, of which a graph may use a single item.
_SEVERAL = re.compile(
    r"torch\.nn\.modules\.(rnn\.\w+|activation\.MultiheadAttention)"
    r"|transformers\..*(Model|Encoder|Decoder|Stack|Attention|For[A-Z]\w+)"
)
_BLOCKS = ("torch.nn.modules.container.", "torch.nn.modules.transformer.")


class Boundary(Struct, frozen=True):
    """A call of a module as a program of its own, whose inputs are the ``arguments`` and then the ``sides``."""

    call: ModuleCall
    program: Program
    signature: Signature
    """As hooks see it, without the sides."""
    arguments: list[Arg]
    sides: list[str]
    """What else the call uses, such as a mask, where the graph does not tell how it was passed."""
    results: list[Arg]
    writes: list[Output]
    is_recorded: bool
    """Export preserved the signature. Otherwise the call is taken to turn one tensor into another."""
    made: dict[str, int]
    """The results that the call computes itself, with their positions."""


def unclear(path: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"The graph does not show where {printable(path)} begins and ends: {printable(reason)}. Export the model "
        f"with preserve_module_call_signature=({printable(repr(path))},), or use a layer inside or around it."
    )


class Boundaries:
    def __init__(self, program: Program, paths: set[str], method: str, catalog: Catalog) -> None:
        """A module that has the method's name is called as that method, and not from inside it."""
        program, self._write_backs = without_write_backs(with_direct_state(program, catalog))
        self.scopes = Scopes(program, paths, method)
        self._calls = [call for calls in self.scopes.calls.values() for call in calls]
        self.program = with_direct_inputs(program, self._calls)
        self.index = Index(self.program)
        self._signatures = dict(program.modules)
        self._positions = {name: position for position, name in enumerate(self.index.nodes)}
        self._known: dict[str, list[Boundary]] = {}

    def of(self, path: str) -> list[Boundary]:
        """One for each call of the module. Raises if the graph does not show them all."""
        if path in self.scopes.enclosed:
            raise UnsupportedError(
                f"{printable(path)} is called inside a region of the graph (cond, no_grad, autocast or their like), "
                "where not even preserve_module_call_signature shows it. Use a layer around that region."
            )
        if self.scopes.classes.get(path) in self.scopes.unplaced:
            raise unclear(path, "export could not name the module of some calls of its class")
        if path not in self._known:
            self._known[path] = [self._boundary(call) for call in self.scopes.calls.get(path, ())]
        return self._known[path]

    def _members(self, call: ModuleCall) -> list[str]:
        return [name for name in call.nodes if name not in self.index.loose]

    def _incoming(self, call: ModuleCall) -> list[str]:
        """The tensors from outside, in the order of their first use."""
        inside, found = set(call.nodes), dict[str, None]()
        used = (name for member in self._members(call) for name in operands(self.index.nodes[member]))
        for name in used:
            weight = self.index.weights.get(name)
            is_own = weight and (weight.kind == "token" or str(weight.target).startswith(f"{call.path}."))
            is_outside = name not in inside and name not in self.index.loose and not is_own
            if is_outside and self.index.is_tensor(name):
                found[name] = None
        return list(found)

    def _original(self, name: str) -> str:
        """The tensor of which a placement has made this copy on another device."""
        node = self.index.nodes[name]
        return self._original(operands(node)[0]) if node.origin is None and operands(node) else name

    @functools.cached_property
    def _takers(self) -> Counter[tuple[str, str]]:
        """For a tensor and a class, how many calls of modules of that class take it."""
        return Counter(
            (name, call.cls)
            for call in self._calls
            for name in set(map(self._original, self._incoming(call)))
        )

    @functools.cached_property
    def _stacked(self) -> set[str]:
        """The classes of which one call takes what another has led to."""
        bits = {cls: 1 << number for number, cls in enumerate({scope.cls for scope in self.program.scopes})}
        # For each node, the bits of the classes whose calls have had a part in computing it.
        behind: dict[str, int] = {}
        for node in self.program.graph.nodes:
            behind[node.name] = 0
            for scope in self.scopes.stacks.get(node.name, ()):
                behind[node.name] |= bits[scope.cls]
            for name in operands(node):
                behind[node.name] |= behind[name]
        return {
            call.cls
            for call in self._calls
            if any(behind[name] & bits[call.cls] for name in self._incoming(call))
        }

    def _main_input(self, call: ModuleCall, incoming: list[str]) -> str:
        """A stack of blocks passes its hidden state first, and to each block the same masks, tables and caches."""
        if len(incoming) > 1 and (not is_torchs(call.cls) or call.cls.startswith(_BLOCKS)):
            candidates = [name for name in incoming if self._original(name) not in self.index.weights]
            if len(candidates) > 1 and call.cls in self._stacked:
                candidates = [
                    name for name in candidates if self._takers[self._original(name), call.cls] == 1
                ]
            incoming = candidates or incoming
        if len(incoming) != 1:
            raise unclear(
                call.path, f"it uses {len(incoming)} tensors from outside, and their order is not recorded"
            )
        return incoming[0]

    def _writes(self, call: ModuleCall, inside: set[str]) -> list[tuple[Output, Arg]]:
        """A functional graph's updates of weights that only this call sees."""
        slots = {spec.target: name for name, spec in self.index.weights.items()}
        own = (name for target, name in slots.items() if str(target).startswith(f"{call.path}."))
        at_hand = {*self._incoming(call), *own} if len(self.scopes.calls[call.path]) == 1 else set()
        return [
            (output, arg)
            for output, arg in results(self.program)
            if output.kind == "buffer_mutation"
            and (arg in inside or arg in at_hand)
            and str(output.target).startswith(f"{call.path}.")
            and all(user in inside for user in self.index.users[slots[output.target]])
        ]

    def _outgoing(self, call: ModuleCall, writes: list[tuple[Output, Arg]]) -> list[str]:
        members, index = self._members(call), self.index
        own = set(members)
        returned = set(
            references(arg for output, arg in results(self.program) if (output, arg) not in writes)
        )
        first, last = self._positions[members[0]], self._positions[members[-1]]
        for node in self.program.graph.nodes[first:last]:
            if node.name not in own and node.name not in index.loose:
                is_added = self.scopes.recorded(node) is None or index.is_check(node.name)
                if not is_added or not own.isdisjoint(operands(node)):
                    raise unclear(call.path, "other operators lie between its own")

        def is_used_outside(name: str) -> bool:
            return name in returned or any(u not in own and u not in index.loose for u in index.users[name])

        return list(filter(is_used_outside, members))

    def _recorded_ends(
        self, call: ModuleCall, signature: Signature, outgoing: list[str]
    ) -> tuple[list[Arg], list[Arg]]:
        """The arguments and the results of a call whose signature export preserved."""
        arguments, returned = (
            [slot.name if slot.name in self.index.nodes else slot.constant for slot in slots]
            for slots in (signature.inputs, signature.outputs)
        )
        if not set(outgoing) <= set(references(returned)):
            raise UnsupportedError(
                f"The graph uses a tensor that {printable(call.path)} makes and does not return, so even "
                "preserve_module_call_signature does not show where it ends. Use a layer inside or around it."
            )
        return arguments, returned

    def _assumed_ends(
        self, call: ModuleCall, incoming: list[str], outgoing: list[str]
    ) -> tuple[list[Arg], list[Arg]]:
        """The same for any other call, which is taken to turn one tensor into another."""
        is_tensor = self.index.is_tensor
        # What it returns may go unused.
        outgoing = outgoing or list(filter(is_tensor, self._members(call)))[-1:]
        if len(outgoing) != 1 or not is_tensor(outgoing[0]) or _SEVERAL.fullmatch(call.cls):
            raise unclear(call.path, "it returns several values, and their structure is not recorded")
        return [self._main_input(call, incoming)], [outgoing[0]]

    def _boundary(self, call: ModuleCall) -> Boundary:
        index, members = self.index, self._members(call)
        if not members:
            raise unclear(call.path, "it computes no tensor")
        incoming, writes = self._incoming(call), self._writes(call, set(call.nodes))
        outgoing = self._outgoing(call, writes)
        if not self._write_backs.isdisjoint((*incoming, *outgoing)):
            raise unclear(call.path, "a write to a view, which is no longer one, crosses its boundary")
        recorded = self._signatures.get(f"{call.path}@{call.number}" if call.number else call.path)
        if recorded is not None:
            arguments, returned = self._recorded_ends(call, recorded, outgoing)
        else:
            arguments, returned = self._assumed_ends(call, incoming, outgoing)
        is_recorded = recorded is not None
        signature = recorded or Signature(trees.positional(1), trees.LEAF, ("input",))
        cutter = Cutter(index)
        for arg in arguments:
            if type(arg) is str:
                cutter.take(arg)
            else:
                cutter.take_value(Constant(arg))
        sides = [name for name in incoming if not cutter.has(name)]
        for name in sides:
            cutter.take(name)
        for name in members:
            cutter.add(index.nodes[name])
        for name in references(returned):
            cutter.need(name)
        sides += cutter.missing
        whole = _with_sides(signature, len(sides))
        program = cutter.finish([*writes, *returning(returned)], whole)
        if any(not state.name.startswith(f"{call.path}.") for state in program.state):
            raise unclear(call.path, "it uses constants that lie outside it")
        # Arguments that were one tensor at export are told apart by their examples.
        leaves = [arguments.index(a) if type(a) is str else Constant(a) for a in arguments]
        leaves += range(len(leaves), len(leaves) + len(sides))
        program = replace(program, examples=Examples(whole.in_tree, tuple(leaves)))
        writing = [output for output, _ in writes]
        made = {name: returned.index(name) for name in references(returned) if name in members}
        return Boundary(call, program, signature, arguments, sides, returned, writing, is_recorded, made)


def side_name(position: int) -> str:
    return f"side_input_{position}"


def _with_sides(signature: Signature, count: int) -> Signature:
    args, kwargs = signature.in_tree.children
    keys = (*(trees.keys(kwargs) or ()), *(Text(side_name(position)) for position in range(count)))
    kwargs = Tree("dict", (*kwargs.children, *[trees.LEAF] * count), Items(keys))
    return replace(signature, in_tree=replace(signature.in_tree, children=(args, kwargs)))
