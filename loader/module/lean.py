"""Watch one call, and make from it a function that gives the same bits in less time, for calls like it."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from loader.bridge import bindings, transforms
from loader.bridge.catalog import TorchCatalog
from loader.bridge.literals import from_arg
from loader.collector import paused_gc
from loader.module import control
from loader.module.body import Body
from loader.module.source import Source
from loader.module.stepping import Steps
from loader.passes.calls import BoundCall, Catalog
from loader.passes.flat import Flat, substitute
from loader.passes.lean import steps
from loader.passes.lean.draft import Draft, Seen
from loader.records import Node, Program, TensorInfo, operands, references
from loader.weights.memory import dtype_of, name_of

Given = Sequence[Any]
"""The inputs' leaves, and then the weights."""
Test = Callable[[Given], bool]

_SKIPS: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "nothing": nullcontext,
    "autograd": bindings.below_autograd,
    "views": bindings.below_views,
}


class Lean:
    def __init__(self, function: control.Function, tests: list[Test], outcome: steps.Outcome) -> None:
        self._function, self._tests, self._skipping = function, tests, _SKIPS[outcome.skips]
        places = {name: index for index, name in enumerate(outcome.flat.given)}
        self._uncounted = [places[name] for name in outcome.written] if outcome.skips == "views" else []

    def accepts(self, given: Given) -> bool:
        for test in self._tests:  # noqa: SIM110 (a generator takes longer than the tests)
            if not test(given):
                return False
        return True

    def run(self, given: Given) -> Sequence[Any]:
        if self._uncounted:
            # Autograd must learn that a tensor which it has saved is no longer the same.
            torch.autograd.graph.increment_version([given[index] for index in self._uncounted])
        with self._skipping():
            return self._function(*given)


def learn(
    program: Program, flat: Flat, given: Given, any_shape: bool
) -> tuple[Sequence[Any] | None, Lean | None]:
    """The outputs of this call, or None if it was not made, and the function, if one can promise the same."""
    catalog, weights = TorchCatalog(), given[len(flat.leaves) :]
    if not (all(map(torch.is_tensor, weights)) and transforms.are_plain(given)):
        return None, None
    if not steps.is_supported(flat.graph):
        return None, None
    tracked = any(getattr(item, "requires_grad", False) for item in given) and (
        torch.is_grad_enabled() or steps.enables_grad(flat.graph)
    )
    modest = tracked or steps.changes_tensors(flat.graph, catalog)
    varying = flat.leaves if any_shape or modest else ()
    flat = steps.without_regions(flat, keep_grad_mode=modest)
    watcher = _Watcher(dict(zip(flat.given, given, strict=True)), catalog)
    outputs = Steps(flat).run(given, watcher.note)
    if not watcher.all_plain:
        return outputs, None
    try:
        with paused_gc():
            draft = Draft(program, flat, watcher.seen, varying, catalog)
            return outputs, _make(draft, given, [name in varying for name in flat.given], modest)
    except Exception as error:
        # The call has had its effects, and its outputs are right.
        warnings.warn(f"Calls of this program stay slower than they could be: {error!r}", RuntimeWarning, 2)
        return outputs, None


def _make(draft: Draft, given: Given, any_shape: Sequence[bool], modest: bool) -> Lean:
    tests = _likeness(given, any_shape)
    if modest:
        outcome = steps.modestly(draft)
    else:
        is_apart = _Apart(draft.flat, given)
        outcome = steps.thoroughly(draft, may_write_early=is_apart(given))
        if outcome.written_early:
            tests.append(is_apart)
    return Lean(_compile(outcome, draft), tests, outcome)


class _Watcher:
    def __init__(self, given: Mapping[str, object], catalog: Catalog) -> None:
        self._catalog = catalog
        self.seen = {name: _describe(value) for name, value in given.items()}
        self.all_plain = True
        # For each list of views: where the tensor that it was cut from starts.
        self._starts: dict[str, int] = {}

    def note(self, node: Node, values: dict[str, Any]) -> None:
        value = values[node.name]
        items = value if isinstance(value, list | tuple) else (value,)
        self.all_plain = self.all_plain and transforms.are_plain(items)
        if not self.all_plain:
            return
        self.seen[node.name] = seen = _describe(value)
        if node.op in ("aten.conv2d.default", "aten.convolution.default"):
            arguments = {p.name: from_arg(arg, values) for p, arg in BoundCall(node, self._catalog)}
            seen.is_native_convolution = bindings.is_native_convolution(arguments)
        tensors = [item for item in items if isinstance(item, torch.Tensor)]
        shared = [
            name
            for name in operands(node)
            if isinstance(values[name], torch.Tensor)
            and any(bindings.share_storage(tensor, values[name]) for tensor in tensors)
        ]
        seen.shares_memory = bool(shared)
        first = node.args[0] if node.args else None
        if type(first) is not str:
            return
        seen.is_operand = first in shared and value is values[first]
        start = values[first].storage_offset() if first in shared else self._starts.get(first)
        if start is not None and seen.info:
            seen.shift = value.storage_offset() - start
        elif start is not None:
            self._starts[node.name] = start


def _describe(value: object) -> Seen:
    if not isinstance(value, torch.Tensor):
        return Seen(number=value if isinstance(value, int | float) else None)
    geometry = tuple(value.shape), value.stride(), int(value.storage_offset())
    return Seen(TensorInfo(name_of(value.dtype), str(value.device), *geometry, value.requires_grad))


def _likeness(given: Given, any_shape: Sequence[bool]) -> list[Test]:
    """One of torch's tests takes no tensor twice, so each repeat goes to a further one."""
    groups: dict[int, list[int]] = {}
    counts = Counter[int]()
    for index, item in enumerate(given):
        if isinstance(item, torch.Tensor):
            groups.setdefault(counts[id(item)], []).append(index)
            counts[id(item)] += 1

    def test_for(places: list[int]) -> Test:
        check = bindings.likeness([given[index] for index in places], [any_shape[index] for index in places])
        if len(places) == len(given):
            return lambda others: check(*others)
        pick = itemgetter(*places)
        return lambda others: check(*pick(others)) if len(places) > 1 else check(pick(others))

    return list(map(test_for, groups.values()))


class _Apart:
    """Tests that the buffers which a functional graph assigns overlap no other buffer or constant.

    The checks of a call do the same for its inputs.
    """

    def __init__(self, flat: Flat, given: Given) -> None:
        assignments = set(flat.assignments)
        assigned = {node.args[0] for node in flat.graph.nodes if node.name in assignments}
        names = [
            name for name, state in flat.weights.items() if state.kind != "parameter" or name in assigned
        ]
        places = {name: index for index, name in enumerate(flat.given)}
        self._places = [places[name] for name in names]
        self._lengths = [transforms.reach(given[index]) for index in self._places]
        self._written = [name in assigned for name in names]

    def __call__(self, given: Given) -> bool:
        starts = [given[index].data_ptr() for index in self._places]
        return not transforms.any_meet(starts, self._lengths, self._written)


def _compile(outcome: steps.Outcome, draft: Draft) -> control.Function:
    names = references([outcome.constants.graph.result])
    constants = dict(zip(names, Steps(outcome.constants).run(()), strict=True))
    infos = filter(None, (draft.info(node.name) for node in outcome.constants.graph.nodes))
    for device in {info.device for info in infos} - {"cpu"}:
        # A later call may run on another stream.
        torch.accelerator.synchronize(device)
    finder = _Bindings(draft)
    nodes = tuple(map(finder.bind, outcome.flat.graph.nodes))
    flat, source = replace(outcome.flat, graph=replace(outcome.flat.graph, nodes=nodes)), Source()
    Body(source, draft.catalog, bindings=finder.functions).write("_graph", flat, constants)
    return source.run()["_graph"]


class _Bindings:
    """Finds the binding for each node. Nodes that differ only in which tensors they take share one search."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._found: dict[bytes, bindings.Binding] = {}
        self.functions: dict[str, control.Function] = {}

    def bind(self, node: Node) -> Node:
        """The node with its arguments as its binding takes them."""
        if not node.op.startswith("aten.") or node.op in control.REPLACEMENTS:
            return node
        names = list(dict.fromkeys(operands(node)))
        seen = [self._draft.seen[name] for name in names]
        if not all(item.info or item.number is not None for item in seen):
            return node
        form = substitute(node, {name: str(index) for index, name in enumerate(names)})
        kinds = [(item.info.dtype, len(item.info.sizes)) if item.info else item.number for item in seen]
        key = msgspec.msgpack.encode((form.op, form.args, form.kwargs, kinds))
        if key not in self._found:
            values = {
                str(index): bindings.stand_in(dtype_of(kind[0]), kind[1]) if isinstance(kind, tuple) else kind
                for index, kind in enumerate(kinds)
            }
            self._found[key] = bindings.find(form, values)
        self.functions[node.name] = self._found[key].function
        return self._found[key].form(node)
