"""What a trace assumed of its tensor inputs and did not guard: their dtypes, strides, devices and memory.

Generated code compares each input with the example, which is quick. Only a call that differs comes here, and the
graph is analysed at the first such call.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from loader.bridge import transforms
from loader.bridge.catalog import TorchCatalog
from loader.errors import InputError, printable
from loader.format import trees
from loader.format.dtypes import is_dense
from loader.module import routes
from loader.passes.calls import packet
from loader.passes.devices import layout
from loader.passes.usage import ABSOLUTE_VIEWS, input_usage, is_arrival, used_inputs
from loader.records import Program, TensorInfo, tensor_infos, user_inputs, value_of
from loader.weights.memory import dtype_of, name_of

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)


class Expected:
    """One tensor input, as the trace saw it."""

    def __init__(self, index: int, path: str, info: TensorInfo, program: Program) -> None:
        self.index, self.path, self.device = index, printable(path), info.device
        self.dtype, self.layout = dtype_of(info.dtype), vars(torch)[info.layout]
        self.offset = info.offset if isinstance(info.offset, int) else 0
        strided = info.layout == "strided"
        self.order = layout.dimension_order(info, program.symbols) if strided else []
        sizes, strides = (
            [int(layout.magnitude(e, program.symbols)) for e in es] for es in (info.sizes, info.strides)
        )
        self.is_dense = not strided or 0 in sizes or is_dense(sizes, strides)
        spread = [dim for dim in self.order if sizes[dim] != 1]
        self.is_contiguous = strided and self.is_dense and spread == sorted(spread)
        self.strides = [stride if isinstance(stride, int) else None for stride in info.strides]

    def has_strides(self, tensor: torch.Tensor) -> bool:
        if self.layout != torch.strided:
            return True
        if self.is_dense:
            return tensor.permute(self.order).is_contiguous()
        pairs = zip(tensor.shape, tensor.stride(), self.strides, strict=True)
        return all(size == 1 or recorded in (None, stride) for size, stride, recorded in pairs)

    def laid_out(self, tensor: torch.Tensor, keep_offset: bool) -> torch.Tensor:
        """A copy with the example's strides, or at least its order of dimensions."""
        dense = tensor.permute(self.order).clone(memory_format=torch.contiguous_format)
        dense = dense.permute([self.order.index(dim) for dim in range(len(self.order))])
        strides = [stride for stride in self.strides if stride]
        if self.is_dense or len(strides) < len(self.strides):
            strides = list(dense.stride())
        offset = self.offset if keep_offset else 0
        if not offset and tuple(strides) == dense.stride():
            return dense
        last = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        length = offset + last + 1
        return tensor.new_zeros(length).as_strided(tensor.shape, strides, offset).copy_(tensor)


def require_faithful(program: Program) -> None:
    """Refuse a graph that shows that it computes something else than its model."""
    if program.dialect == "TRAINING":
        return
    # Few models call any of the functions that cause it, and the others need not pay for a closer look.
    functions = {origin.torch_fn[1] for origin in program.origins if origin.torch_fn}
    if any("dropout" in name or name.endswith(("type_as", "einsum")) for name in functions):
        from loader.passes.lost_writes import require_all_writes

        require_all_writes(program)


def _unused_inputs(program: Program) -> set[int]:
    used = {node.name for node in used_inputs(program)}
    return {index for index, node in enumerate(user_inputs(program)) if node.name not in used}


def may_have_twins(program: Program) -> bool:
    """Whether it takes the example inputs to rule them out."""
    values = [node.value for node in user_inputs(program) if tensor_infos(value_of(program, node))]
    return len(set(values)) < len(values) and bool(_unused_inputs(program))


def _twins(program: Program) -> list[tuple[int, int]]:
    """Inputs for which one tensor was the example, so that the graph uses one of them in place of the others."""
    if not program.examples or program.examples.tree != program.signature.in_tree:
        return []
    groups: dict[int, list[int]] = {}
    for index, leaf in enumerate(program.examples.leaves):
        if isinstance(leaf, int):
            groups.setdefault(leaf, []).append(index)
    repeated = [group for group in groups.values() if len(group) > 1]
    if not repeated:
        return []
    unused = _unused_inputs(program)
    return [(index, group[-1]) for group in repeated if not unused.isdisjoint(group) for index in group[:-1]]


class Assumptions:
    """``rename`` gives the name under which the called module holds a weight."""

    def __init__(self, program: Program, rename: Callable[[str], str] = str) -> None:
        paths, nodes = trees.input_paths(program.signature), user_inputs(program)
        self.tensors = {
            index: Expected(index, path, infos[0], program)
            for index, (path, node) in enumerate(zip(paths, nodes, strict=True))
            if (infos := tensor_infos(value_of(program, node)))
        }
        self._twins = [pair for pair in _twins(program) if set(pair) <= self.tensors.keys()]
        # A functional graph writes only at its end, so an operand that overlaps what it writes would be stale.
        assigned = {output.target for output in program.outputs if output.kind.endswith("_mutation")}
        self._is_placed = any(map(is_arrival, program.graph.nodes))
        self._writes_late = bool(assigned)
        self._assigned_state = [entry for entry in program.state if entry.name in assigned]
        self._route = routes.route(self._assigned_state, rename)
        self.at_every_call = bool(self._twins)
        self.minds_overlap = self._writes_late and len(self.tensors) + len(self._assigned_state) > 1
        self.minds_offsets = any(
            packet(op) in ABSOLUTE_VIEWS for op in {node.op for node in program.graph.nodes}
        )

        @functools.cache
        def analysis() -> tuple[tuple[bool, ...], ...]:
            found = input_usage(program, TorchCatalog())
            return tuple((u.written, u.needs_strides, u.needs_offset, u.is_moved) for u in found)

        self._usage = transforms.constant_for_compilers(analysis)

    def adapt(self, module: torch.nn.Module, *given: torch.Tensor) -> Sequence[torch.Tensor]:
        """The leaves as the graph needs them. Raises if there are none that give what the model would."""
        leaves, usage = list(given), self._usage()
        for first, second in self._twins:
            self._require_equal(given, first, second, usage[second][0])
        for index, expected in self.tensors.items():
            leaves[index] = _adapted(given[index], expected, *usage[index])
        copied = any(new is not old for new, old in zip(leaves, given, strict=True))
        if (copied or self._writes_late) and not torch.compiler.is_compiling():
            self._require_apart(module, given, [index for index in self.tensors if usage[index][0]])
        return leaves

    def may_overlap(self, module: torch.nn.Module, *tensors: torch.Tensor) -> bool:
        """A quick test of the tensor inputs, which spares most calls of a functional graph ``adapt``."""
        if torch.compiler.is_compiling():
            return False
        return transforms.may_overlap([*tensors, *routes.fetch(module, self._route)], len(tensors))

    def _require_equal(self, given: Sequence[torch.Tensor], first: int, second: int, written: bool) -> None:
        a, b = given[first], given[second]
        if a is b or not (transforms.has_memory(a) or torch.compiler.is_dynamo_compiling()):
            return
        alike = not written and (a.device, a.dtype) == (b.device, b.dtype)
        if not alike or not torch.equal(a, b):
            names = self.tensors[first].path, self.tensors[second].path
            raise InputError(
                f"{names[0]} and {names[1]} were one tensor at export, so the graph uses only one of them. "
                "Pass one tensor for both, or export again with a separate example for each, such as x.clone()."
            )

    def _require_apart(
        self, module: torch.nn.Module, given: Sequence[torch.Tensor], written: list[int]
    ) -> None:
        targets = [(index, self.tensors[index].path, given[index]) for index in written]
        held = zip(self._assigned_state, routes.fetch(module, self._route), strict=True)
        targets += [(-1, printable(entry.name), tensor) for entry, tensor in held]
        for index, name, target in targets:
            for other, expected in self.tensors.items():
                is_twin = (other, index) in self._twins
                if other != index and not is_twin and _overlap(target, given[other]):
                    raise InputError(
                        f"{expected.path} shares memory with {name}, which the program writes to, "
                        f"and it was exported for separate tensors. Pass {expected.path}.clone()."
                    )

    def explain(self, error: Exception, leaves: Sequence[torch.Tensor]) -> None:
        """After a call has failed, name the cause if it lies with the caller."""
        for index, expected in self.tensors.items():
            if not self._is_placed and str(leaves[index].device) != expected.device:
                raise InputError(
                    f"{expected.path} is on {leaves[index].device}, and the program expects it on {expected.device}. "
                    f'Pass {expected.path}.to("{expected.device}"), or move the module.'
                ) from error
        if any(_autocast_dtype(leaves[index]) for index in self.tensors) and "type" in str(error):
            raise InputError(
                "The program was exported for other dtypes than your autocast gives it. "
                "Call it outside torch.autocast, or export a model that enters autocast itself."
            ) from error
        if "leaf Variable that requires grad" in str(error):
            raise InputError(
                "The program writes to a tensor that requires gradients. Call it under torch.no_grad()."
            ) from error


def _autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _adapted(
    tensor: torch.Tensor,
    expected: Expected,
    written: bool,
    needs_strides: bool,
    needs_offset: bool,
    is_moved: bool,
) -> torch.Tensor:
    path = expected.path
    if tensor.layout != expected.layout:
        raise InputError(
            f"{path} has the layout {name_of(tensor.layout)}, and the program was exported for "
            f"{name_of(expected.layout)}. Convert it, or export the model for that layout."
        )
    if tensor.dtype != expected.dtype:
        tensor = _with_dtype(tensor, expected, written)
    if is_moved and not written and not tensor.is_meta and str(tensor.device) != expected.device:
        tensor = tensor.to(expected.device)
    misplaced = needs_offset and tensor.storage_offset() != expected.offset
    if not misplaced and (not (written or needs_strides) or expected.has_strides(tensor)):
        return tensor
    if written:
        # x.add_(1) and x.contiguous().add_(1) export to one graph, and only the first writes to such a tensor.
        remedy = (
            f"{path}.clone(memory_format=torch.contiguous_format)"
            if expected.is_contiguous
            else "a copy in that layout"
        )
        raise InputError(
            f"The program writes to {path}, which is laid out in memory unlike the example, and the graph cannot "
            f"tell whether the model would write to it or to a copy. Pass {remedy}, and copy the result back."
        )
    return expected.laid_out(tensor, needs_offset)


def _with_dtype(tensor: torch.Tensor, expected: Expected, written: bool) -> torch.Tensor:
    given, wanted = tensor.dtype, expected.dtype
    if wanted.is_floating_point and wanted != torch.float64 and given == _autocast_dtype(tensor):
        return tensor
    if given in _SIGNED and wanted in _SIGNED and given.itemsize < wanted.itemsize and not written:
        return tensor.to(wanted)
    raise InputError(
        f"{expected.path} has the dtype {name_of(given)}, and the program was exported for {name_of(wanted)}. "
        f"Convert it as the model expects, or export the model for {name_of(given)}."
    )


def _extent(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + transforms.reach(tensor))


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (transforms.has_memory(a) and transforms.has_memory(b) and a.numel() and b.numel()):
        return False
    first, second = _extent(a), _extent(b)
    if a.device != b.device or first.stop <= second.start or second.stop <= first.start:
        return False
    # Views may interleave without meeting, as the keys and values of one cache do.
    start = min(first.start, second.start)
    marks = torch.zeros(max(first.stop, second.stop) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided([*tensor.shape, size], [*strides, 1], tensor.data_ptr() - start)

    bytes_of(a).fill_(True)
    return bool(bytes_of(b).any())
