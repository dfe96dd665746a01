"""Generate a graph's function with real calls of the layers that have been hooked or replaced."""

from collections.abc import Iterator

from loader.errors import UnsupportedError, printable
from loader.module.forward import Function, compile_body
from loader.module.parts import Parts
from loader.module.sites import Site
from loader.module.state import relative
from loader.module.watch import Change, Changes
from loader.passes.boundaries import Boundary, unclear
from loader.passes.cutting import Cutter
from loader.passes.names import is_within
from loader.passes.scopes import ModuleCall
from loader.records import Node, Program, results


def compile_detour(
    parts: Parts, program: Program, base: str, method: str, changes: Changes
) -> Function | None:
    """``program`` is the method's, or the part of it that belongs to the layer at ``base``."""
    whole = parts.methods[method]
    program = program if base else whole.program
    chosen = _Choice(parts, method, base, {node.name for node in program.graph.nodes}, changes).boundaries
    if not chosen:
        return None
    index, cutter, sites = whole.index, Cutter(whole.index, like=program), dict[str, Site]()
    covered = {name for boundary in chosen for name in boundary.call.nodes}
    # A layer is called in the place of its last node, when all of its arguments are there.
    last: dict[str, Boundary] = {}
    for chosen_call in chosen:
        bound = [name for name in chosen_call.call.nodes if name not in index.loose]
        last[bound[-1]] = chosen_call
    for name in (node.name for node in program.graph.nodes if node.op != "placeholder"):
        if boundary := last.get(name):
            op, made = f"layer.call_{len(sites)}", cutter.fresh("layer")
            sites[op] = Site(parts, method, boundary, base)
            cutter.add(Node(made, op, (*boundary.arguments, *boundary.sides)))
            for result, position in boundary.made.items():
                cutter.add(Node(result, "operator.getitem", (made, position), index.nodes[result].value))
        elif name in index.nodes and name not in covered and name not in index.loose:
            cutter.add(index.nodes[name])
    written = [output for boundary in chosen for output in boundary.writes]
    kept = [(output, arg) for output, arg in results(program) if output not in written]
    outer = cutter.finish(kept, program.signature)
    for name in cutter.missing:
        stack = whole.scopes.stacks.get(name)
        raise unclear(
            stack[-1].path if stack else chosen[0].call.path, "the graph uses a size from inside it"
        )
    for site in sites.values():
        site.outer = outer
    return compile_body(relative(outer, base), sites)


class _Choice:
    """The outermost calls among the nodes that the changes bear on. A layer sees to those inside it."""

    def __init__(self, parts: Parts, method: str, base: str, nodes: set[str], changes: Changes) -> None:
        self._parts, self._whole, self._nodes = parts, parts.methods[method], nodes
        self.boundaries: list[Boundary] = []
        self._covered: dict[str, str] = {}
        self._gone = [path for path, change in changes if change in ("replaced", "removed")]
        for path, change in sorted(changes, key=self._outermost_first):
            if change == "resized" and not any(is_within(path, gone) for gone in self._gone):
                self._require_resizable(path)
            if change in ("hooked", "observed", "replaced", "resized") and path != base:
                self._choose(path, change)
        for path, change in sorted(changes):
            if change in ("removed", "extended") and self._is_used(path):
                deed = "was removed" if change == "removed" else "has new layers"
                raise UnsupportedError(
                    f"{printable(path) or 'The module'} {deed}, and the graph calls the layers that it had at export. "
                    "Put an nn.Identity in a layer's place to skip it, or an nn.Sequential to add to it."
                )

    def _outermost_first(self, entry: tuple[str, Change]) -> tuple[int, int, str, Change]:
        path, change = entry
        most_nodes = max((len(call.nodes) for call in self._calls(path)), default=0)
        return -most_nodes, path.count("."), path, change

    def _require_resizable(self, path: str) -> None:
        """torch's layers take their sizes from their weights, and a call checks what comes of it."""
        if not self._parts.torch_class(path):
            raise UnsupportedError(
                f"A parameter of {printable(path) or 'the module'} has another shape, and the graph may have the old "
                "sizes among its numbers. Replace the layer, or export the model again with the new shape."
            )

    def _calls(self, path: str) -> Iterator[ModuleCall]:
        loose = self._whole.index.loose
        for call in self._whole.scopes.calls.get(path, ()):
            if all(
                name in self._nodes or name in loose or self._whole.index.is_check(name)
                for name in call.nodes
            ):
                yield call

    def _is_used(self, path: str) -> bool:
        index, stacks = self._whole.index, self._whole.scopes.stacks
        for name in self._nodes & stacks.keys() - self._covered.keys() - index.loose:
            if any(is_within(scope.path, path) for scope in stacks[name]):
                return True
        weights = (name for name, spec in index.weights.items() if is_within(str(spec.target), path))
        users = (user for name in weights for user in index.users[name])
        return any(user in self._nodes and user not in self._covered for user in users)

    def _choose(self, path: str, change: Change) -> None:
        is_below_another = any(is_within(path, other) and other != path for other in self._gone)
        numbers = set()
        for call in self._calls(path):
            outer = next(filter(None, map(self._covered.get, call.nodes)), None)
            if outer is None:
                numbers.add(call.number)
            elif not is_within(path, outer) and change != "observed":
                raise unclear(outer, f"it calls {path}, which is not one of its own layers")
        if is_below_another and not numbers:
            return
        try:
            if change == "hooked":
                self._parts.require_boundary(path)
            else:
                self._parts.require_calls(path)
        except UnsupportedError:
            if change == "observed":
                return
            raise
        for boundary in self._whole.of(path):
            if boundary.call.number in numbers:
                self.boundaries.append(boundary)
                self._covered.update(dict.fromkeys(boundary.call.nodes, path))
