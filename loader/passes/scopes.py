"""The calls of modules that a graph's nodes came from."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from loader.passes.aliases import subgraphs_of
from loader.passes.names import lineage
from loader.records import Node, Program, Scope, graphs, operands

Stack = tuple[Scope, ...]
"""The calls that enclose a node, outermost first and without the root."""

# Strict export spells out how the code reached a module.
_ACCESS = re.compile(r"^L\['self'\]\.?|\b_export_root\.?|slice\((?:None|0), \w+, None\)\.|_modules\.")
_ADDED = "_empty_nn_module_stack_from_metadata_hook"
_KEY = re.compile(r"(?:\.?_modules)?\['?([^\]']*)'?\]")


class ModuleCall(Struct, frozen=True):
    """One call of a module. ``number`` counts the calls of that module before it."""

    path: str
    cls: str
    number: int
    nodes: list[str]


def is_torchs(cls: str) -> bool:
    return cls.startswith("torch.nn.modules.")


def common(stacks: Sequence[Stack]) -> Stack:
    levels = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*stacks, strict=False))
    return tuple(level[0] for level in levels)


class Scopes:
    """``paths`` are those of the model's modules. Export also makes up scopes, which are left out."""

    def __init__(self, program: Program, paths: Collection[str], root: str = "") -> None:
        self._program, self._nodes = program, {node.name: node for node in program.graph.nodes}
        self._scopes: list[Scope | None] = []
        self.unplaced: set[str] = set()
        """The classes of calls whose module cannot be told."""
        for scope in program.scopes:
            path = scope.path if scope.path in paths else _KEY.sub(r".\1", _ACCESS.sub("", scope.path))
            is_layer = path not in ("", root) and path in paths
            self._scopes.append(Scope(scope.key, path, scope.cls) if is_layer else None)
            if path and path not in paths and _ADDED not in path:
                self.unplaced.add(scope.cls)
        self.classes = {scope.path: scope.cls for scope in self._scopes if scope}
        self.enclosed: set[str] = set()
        """The paths of modules that are called inside a subgraph."""
        self._blind: list[tuple[Node, set[str]]] = []
        """The regions inside which export recorded no scopes, each with the operators that it calls."""
        self.stacks = self._stacks()
        self.calls: dict[str, list[ModuleCall]] = {}
        members: dict[Scope, list[str]] = {}
        for node in program.graph.nodes:
            for scope in self.stacks.get(node.name, ()):
                if scope not in members:
                    members[scope] = []
                    earlier = self.calls.setdefault(scope.path, [])
                    earlier.append(ModuleCall(scope.path, scope.cls, len(earlier), members[scope]))
                members[scope].append(node.name)
        for node, ops in self._blind:
            self.enclosed |= self._suspects(node, ops)

    def recorded(self, node: Node) -> Stack | None:
        """None for a node that a pass has added, which no module called."""
        indices = () if node.origin is None else self._program.origins[node.origin].scopes
        if not indices or self._program.scopes[indices[0]].path.endswith(_ADDED):
            return None
        return tuple(filter(None, (self._scopes[index] for index in indices)))

    def _stacks(self) -> dict[str, Stack]:
        stacks: dict[str, Stack] = {}
        body = [node for node in self._program.graph.nodes if node.op not in ("placeholder", "get_attr")]
        for node in body:
            if node.op == "operator.getitem" and node.args[0] in stacks:
                stack: Stack | None = stacks[str(node.args[0])]
            else:
                stack = self._of_region(node) if self._program.graph.subgraphs else self.recorded(node)
            if stack is not None:
                stacks[node.name] = stack
        added = [node for node in body if node.name not in stacks]
        if not added:
            return stacks
        users: dict[str, list[str]] = {}
        for node in body:
            for name in operands(node):
                users.setdefault(name, []).append(node.name)
        # An added node, such as a transfer, belongs to the innermost call that has all its uses and its operand.
        for node in reversed(added):
            after = [stacks[user] for user in users.get(node.name, ())]
            before = [stacks[name] for name in operands(node) if name in stacks]
            rivals = [stacks[user] for name in operands(node)[:1] for user in users[name] if user in stacks]
            options = [common(after + before), *(common([*after, rival]) for rival in rivals if after)]
            stacks[node.name] = max(options, key=len)
        return stacks

    def _of_region(self, node: Node) -> Stack | None:
        own, children = self.recorded(node), subgraphs_of(node, self._program.graph, self._nodes).values()
        nodes = (inner for child in children for graph in graphs(child) for inner in graph.nodes)
        calls = [inner for inner in nodes if inner.op not in ("placeholder", "get_attr")]
        inside = [stack for stack in map(self.recorded, calls) if stack is not None]
        if not inside:
            if calls:
                self._blind.append((node, {inner.op for inner in calls}))
            return own
        stack = common(inside if own is None else [own, *inside])
        # torch's own layers open no regions, so the caller has opened this one.
        while stack and is_torchs(stack[-1].cls) and own is None:
            stack = stack[:-1]
        self.enclosed.update(scope.path for inner in inside for scope in inner[len(stack) :])
        return stack

    def _suspects(self, region: Node, ops: set[str]) -> set[str]:
        """The modules that may have called these operators, for which non-strict export recorded no scopes."""
        targets = {spec.slot.name: spec.target for spec in self._program.inputs if spec.target}

        def weights(nodes: Iterable[Node]) -> set[str]:
            return {targets[name] for node in nodes for name in operands(node) if name in targets}

        def uses_only_these(call: ModuleCall) -> bool:
            nodes = [self._nodes[name] for name in call.nodes]
            return {node.op for node in nodes} <= ops and not weights(nodes)

        found = {path for name in weights([region]) for path in lineage(name)}
        found.update(path for path, calls in self.calls.items() if any(map(uses_only_these, calls)))
        return found - {scope.path for scope in self.stacks[region.name]}
