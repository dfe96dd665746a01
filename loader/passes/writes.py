"""The writes with which a graph ends. They are meant to happen at once, and yet run one after another.

They are the assignments of a functional graph, and the calls that export appends for ``self.buffer = value``.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from loader.passes.aliases import UNDECLARED
from loader.passes.calls import packet
from loader.passes.views import LISTS_OF_VIEWS, MAYBE_VIEWS
from loader.records import Node, operands, references

_MAY_SHARE = MAYBE_VIEWS.union(
    LISTS_OF_VIEWS, UNDECLARED, "operator.getitem to view_as_real view_as_complex real imag _conj".split()
)
_NORMS = ("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")
_STATISTICS = slice(3, 5)


class Copy(Struct, frozen=True):
    """The node ``user`` must get a copy of its ``operand``, made just ``before`` that node."""

    user: str
    operand: str
    before: str


def needed_copies(
    nodes: Sequence[Node], rebindings: Collection[str], assignments: Collection[str]
) -> list[Copy]:
    """The last of the nodes stands for the graph's result. Each write takes its target, and then the new value."""
    writes = {*rebindings, *assignments}
    targets = {node.name: str(node.args[0]) for node in nodes if node.name in writes}
    first = next(index for index, node in enumerate(nodes) if node.name in targets)
    before, (*after, result) = nodes[:first], nodes[first:]
    owners = _owners(before, set(targets.values()))
    copies = list(_for_backward(before, set(targets.values())))
    for node in after:
        for name in dict.fromkeys(operands(node)):
            if name in owners and name != targets.get(node.name):
                copies.append(Copy(node.name, name, after[0].name))
    # A tensor that the model has unbound keeps its value. A functional graph returns new values by their own names.
    unbound = {targets[name] for name in rebindings}
    for name in dict.fromkeys(operands(result)):
        if owners.get(name) in unbound:
            copies.append(Copy(result.name, name, after[0].name))
    return copies


def _owners(nodes: Sequence[Node], targets: set[str]) -> dict[str, str]:
    """For each node that may lie in a target's memory, that target."""
    owners = {name: name for name in targets}
    for node in nodes:
        for base in references(node.args[:1]):
            if base in owners and _may_share(node.op):
                owners[node.name] = owners[base]
    return owners


def _may_share(op: str) -> bool:
    name = packet(op)
    return name in _MAY_SHARE or name.endswith("_")


def _for_backward(nodes: Sequence[Node], targets: set[str]) -> Iterator[Copy]:
    """Autograd keeps a norm's running statistics, and refuses a backward once new ones have been written there."""
    for node in nodes:
        if packet(node.op) in _NORMS:
            for name in references(node.args[_STATISTICS]):
                if name in targets:
                    yield Copy(node.name, name, node.name)
