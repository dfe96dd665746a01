"""The order of the passes, and what the function that comes of them may skip."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from loader.passes.calls import Catalog, packet
from loader.passes.flat import Flat
from loader.passes.lean import batches, constants, fusions, idle, regions, reuse, updates, views
from loader.passes.lean.draft import Draft, Sharing, numbers
from loader.passes.views import VIEWS
from loader.records import Arg, Device, Graph, Items, Node, arguments, graphs, operands

# Only tensors this small outlive their place in the graph, so that the peak of memory stays where it was.
_SMALL, _ALL_CONSTANTS = 64 << 10, 1 << 20
# Composite operators whose choice of kernels does not depend on requires_grad while grad mode is off.
_INDIFFERENT = frozenset(
    "conv1d conv2d conv3d batch_norm layer_norm group_norm embedding to type_as reshape".split()
)


class Outcome(Struct):
    flat: Flat
    constants: Flat
    """A graph without inputs. Its results are placeholders of ``flat``."""
    skips: Literal["nothing", "autograd", "views"] = "nothing"
    """With ``views``, autograd is skipped too."""
    written: list[str] = []
    """The inputs and weights that it writes to."""
    written_early: list[str] = []


def is_supported(graph: Graph) -> bool:
    """Values must be plain tensors, and a device's name must mean the same device at each call."""
    nodes = [node for inner in graphs(graph) for node in inner.nodes]
    if any(op.startswith(("functorch.", "export.")) for op in {node.op for node in nodes}):
        return False
    devices = {arg.name for node in nodes for arg in arguments(node) if type(arg) is Device}
    return all(":" in name for name in devices - {"cpu"})


def changes_tensors(graph: Graph, catalog: Catalog) -> bool:
    """Whether a tensor may get other sizes, strides or ``requires_grad`` than it was made with."""
    for op in {node.op for inner in graphs(graph) for node in inner.nodes}:
        schema = catalog.schema(op)
        if schema is None or not op.startswith("aten.") or packet(op) == "detach_":
            continue
        has_out = any(parameter.written and parameter.keyword_only for parameter in schema.parameters)
        if has_out or "inplace_view" in schema.tags or packet(op) in ("requires_grad_", "set_data"):
            return True
    return False


def enables_grad(graph: Graph) -> bool:
    nodes = (node for inner in graphs(graph) for node in inner.nodes)
    return any(node.op == regions.GRAD_MODE and node.args[0] is not False for node in nodes)


def without_regions(flat: Flat, keep_grad_mode: bool) -> Flat:
    ops = (regions.AUTOCAST,) if keep_grad_mode else (regions.AUTOCAST, regions.GRAD_MODE)
    return replace(flat, graph=regions.inline(flat.graph, ops))


def modestly(draft: Draft) -> Outcome:
    """Drops only what autograd never sees, so that a backward adds up the same terms in the same order."""
    idle.drop_identities(draft)
    return Outcome(replace(draft.flat, graph=draft.graph), Flat(Graph((), Items(()))))


def thoroughly(draft: Draft, may_write_early: bool) -> Outcome:
    """For calls that record no gradients."""
    minds_views = any(_minds_views(draft, node) for node in draft.graph.nodes)
    idle.drop_identities(draft)
    idle.state_numbers(draft)
    written_early = []
    if may_write_early and draft.flat.assignments:
        # A functional graph takes a view once to change it, and again to put it back.
        idle.merge_repeats(draft, Sharing(draft), largest=-1)
        written_early = updates.write_through(draft)
        draft.prune()
    # The analysis is half of all the work. It serves until a pass asks about a node that another has made.
    sharing = Sharing(draft)
    idle.drop_copies(draft, sharing)
    fusions.recompose(draft, sharing)
    if batches.keep_merged(draft, sharing):
        draft.prune()
        sharing = Sharing(draft)
    fusions.fuse(draft, sharing)
    views.collapse(draft, sharing)
    constants.hoist_scalars(draft)
    draft.prune()
    sharing = Sharing(draft)
    idle.merge_repeats(draft, sharing, _SMALL)
    folded = constants.split_off(draft, sharing, _SMALL, _ALL_CONSTANTS)
    sharing = Sharing(draft)
    reuse.write_in_place(draft, sharing)
    updates.put_slices(draft)

    outcome = Outcome(replace(draft.flat, graph=draft.graph), folded, written_early=written_early)
    outcome.written = [name for name in draft.flat.given if sharing.aliases[name].last_write >= 0]
    if not _needs_autograd(draft):
        is_exposed = any(sharing.is_exposed(node.name) for node in draft.graph.nodes)
        outcome.skips = "autograd" if minds_views or is_exposed else "views"
    return outcome


def _needs_autograd(draft: Draft) -> bool:
    """Whether a kernel might run in autograd's place, or use it, even when no gradients are recorded."""
    if any(draft.kind(node) == "opaque" for node in draft.graph.nodes):
        return True
    device_types = {seen.info.device.partition(":")[0] for seen in draft.seen.values() if seen.info}
    ops = {node.op for node in draft.graph.nodes if node.op.startswith("aten.")}
    return any(draft.catalog.has_autograd_kernel(op, kind) for op in ops for kind in device_types)


def _minds_views(draft: Draft, node: Node) -> bool:
    """Whether the node depends on torch's record of views and writes.

    A view of a parameter requires grad even under ``no_grad``, and ``matmul`` chooses its kernel by that.
    """
    schema = draft.catalog.schema(node.op)
    if schema is None:
        return False
    # The norms do not count their writes, so neither may we.
    if "running_mean" in schema.positions and draft.kind(node) == "effect":
        return True
    name = packet(node.op)
    if not schema.composite or name in _INDIFFERENT or name in VIEWS:
        return False
    if not any(info and info.requires_grad for info in map(draft.info, operands(node))):
        return False
    return name != "linear" or not _has_even_rows(draft, node.args[0])


def _has_even_rows(draft: Draft, arg: Arg) -> bool:
    """Whether ``matmul`` takes the tensor for one matrix in any case."""
    info = draft.info(arg)
    if info is None or len(info.sizes) <= 2:
        return info is not None
    sizes, strides = numbers(info.sizes), numbers(info.strides)
    is_even = all(strides[dim] == strides[dim + 1] * sizes[dim + 1] for dim in range(len(sizes) - 2))
    return is_even and arg in draft.fixed
