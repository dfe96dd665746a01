"""What the installed torch knows about operators, as relocation and the audit ask for it."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch._library import triton

from loader.bridge import hardware, operators
from loader.bridge.literals import to_arg
from loader.errors import UnsupportedError, bullets, printable
from loader.format import allowlist
from loader.passes.calls import Parameter, Schema, packet
from loader.records import Named, Node, Program, TensorInfo, graphs

_IMPLICIT, _NON_FUNCTIONAL = "CompositeImplicitAutograd", "CompositeExplicitAutogradNonFunctional"
_COMPOSITES = (_IMPLICIT, "CompositeExplicitAutograd", _NON_FUNCTIONAL)
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_ATEN_SCHEMAS: dict[str, Schema | None] = {}
# Arguments that take the place of a schema, for targets that have none: the least and the most.
_ARITY = {
    "operator.getitem": (2, 2),
    "higher_order.cond": (4, 4),
    "higher_order.while_loop": (4, 5),
    "higher_order.map_impl": (3, 3),
    "higher_order.scan": (4, 5),
    "higher_order.wrap_with_set_grad_enabled": (2, None),
    "higher_order.wrap_with_autocast": (5, None),
    "higher_order.with_effects": (2, None),
}


def _parameter(argument: torch.Argument) -> Parameter:
    default, kind = to_arg(argument.default_value), str(argument.real_type)
    if "MemoryFormat" in kind and default == 0:
        default = Named("contiguous_format")
    required, alias = not argument.has_default_value(), argument.alias_info
    written = bool(alias and alias.is_write)
    return Parameter(argument.name, kind, default, required, argument.kwarg_only, bool(alias), written)


class TorchCatalog:
    """Answers are kept for the life of one catalog, because libraries register operators at any time.

    ``tracer`` is the version of torch that traced the program. ``for_here`` says that it will run on this machine.
    """

    def __init__(self, tracer: str = "", for_here: bool = True) -> None:
        self._tracer, self._for_here = tracer, for_here
        self._runs: dict[object, bool] = {}
        self._schemas: dict[str, Schema | None] = {}

    def schema(self, op: str) -> Schema | None:
        known = _ATEN_SCHEMAS if op.startswith("aten.") else self._schemas
        if op not in known:
            target = operators.find(op) if op.count(".") == 2 else None
            known[op] = target and self._describe(op, target)
        return known[op]

    def _describe(self, op: str, target: torch._ops.OpOverload) -> Schema:
        parameters = tuple(map(_parameter, target._schema.arguments))
        positions = {parameter.name: index for index, parameter in enumerate(parameters)}
        aliases = any(result.alias_info for result in target._schema.returns)
        tags = frozenset(tag.name for tag in target.tags)
        return Schema(parameters, positions, aliases, "pointwise" in tags, self._has(op, [_IMPLICIT]), tags)

    def _has(self, op: str, keys: Iterable[str]) -> bool:
        name = op.replace(".", "::", 1).removesuffix(".default")
        return (
            op.count(".") == 2 and operators.is_dispatched(op) and any(_has_kernel(name, key) for key in keys)
        )

    def has_kernel(self, op: str, device_type: str, layout: str) -> bool:
        if op.count(".") != 2 or not operators.is_dispatched(op) or op.startswith("export."):
            return True
        backend = _BACKENDS.get(device_type, "PrivateUse1")
        if _is_triton(op):
            return device_type in ("cuda", "xpu") or self._has(op, (backend,))
        # The composite kernel of a structured operator only calls its out= form, which is the backend's.
        structured = self._has(op, [_NON_FUNCTIONAL]) and self._has(op, ("CPU",))
        if self._has(op, _COMPOSITES) and not (structured and device_type in _BACKENDS):
            return True
        if not _has_kernel("aten::add.Tensor", backend):
            if device_type in _BACKENDS:
                return True  # This build of torch lacks the backend: the machine that loads will check.
            # A backend that intercepts every call is taken to do what the CPU does.
            return self._has(op, (backend,)) or self.has_kernel(op, "cpu", layout)
        if device_type == "mps" and layout == "strided" and hardware.mps_falls_back():
            return self._has(op, (backend, "CPU"))
        prefixes = {"strided": ("", "Quantized"), "sparse_coo": ("Sparse",)}.get(layout, ("SparseCsr",))
        keys = [prefix + backend for prefix in prefixes if prefix in ("", "Sparse") or backend != "MPS"]
        return self._has(op, keys)

    def can_run(self, op: str, device: str, tensors: Mapping[str, TensorInfo], dynamic_size: int) -> bool:
        key = op, device, tuple(tensors.items()), dynamic_size
        if key not in self._runs:
            self._runs[key] = not self._for_here or hardware.can_run(
                packet(op), device, tensors, dynamic_size
            )
        return self._runs[key]

    def may_differ(self, device: str) -> bool:
        # Nothing records which accelerator a trace ran on.
        return self._for_here and (device != "cpu" or self._tracer != str(torch.__version__))

    def packing(self, device: str) -> str | None:
        return hardware.packing(device) if self._for_here else None

    def is_autocast(self, op: str, device_type: str) -> bool:
        return self._has(op, (f"Autocast{_BACKENDS.get(device_type, 'PrivateUse1')}",))

    def has_autograd_kernel(self, op: str, device_type: str) -> bool:
        return self._has(op, (f"Autograd{_BACKENDS.get(device_type, 'PrivateUse1')}",))

    def autocast_dtypes(self, device_type: str) -> Collection[str]:
        if device_type in _BACKENDS:
            return ("float16", "bfloat16", "float32") if device_type == "cuda" else ("float16", "bfloat16")
        custom = device_type == torch._C._get_privateuse1_backend_name()
        supported = getattr(vars(torch).get(device_type), "get_amp_supported_dtype", None) if custom else None
        return [str(dtype).removeprefix("torch.") for dtype in supported()] if supported else ()

    def can_pin(self) -> bool:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator is not None and accelerator.type in _BACKENDS


def _is_triton(op: str) -> bool:
    """A ``triton_op`` is registered for every device, though Triton runs on few."""
    return op.rpartition(".")[0].replace(".", "::") in triton.triton_ops_to_kernels


def check_calls(
    programs: Collection[Program], names: set[str], trusted: Collection[str], tracer: str
) -> None:
    """Refuse calls that need trust, then those that this torch cannot make. ``tracer`` is a torch version."""
    catalog = TorchCatalog()
    refused = [
        name for name in names if not allowlist.is_trusted(name, trusted) and not _is_safe(name, catalog)
    ]
    if refused:
        raise allowlist.untrusted(refused)
    absent = {name for name in names if operators.find(name) is None}
    problems = {f"the operator {name}" for name in absent}
    nodes = (node for program in programs for graph in graphs(program.graph) for node in graph.nodes)
    forms = {(n.op, len(n.args), tuple(dict(n.kwargs)) if n.kwargs else ()): n for n in nodes}
    problems.update(filter(None, (_mismatch(node, catalog.schema(node.op)) for node in forms.values())))
    if not problems:
        return
    if tracer == str(torch.__version__) or not all(map(allowlist.is_allowed, absent)):
        raise UnsupportedError(
            f"No library in this process has registered:{bullets(sorted(problems))}\nImport the library "
            "first, in the version that the export used. On the command line, --import MODULE does that."
        )
    raise UnsupportedError(
        f"It was written with torch {printable(tracer)}, and torch {torch.__version__} here lacks:"
        f"{bullets(sorted(problems))}\nUse the version of torch that wrote it."
    )


def _is_safe(name: str, catalog: TorchCatalog) -> bool:
    if not allowlist.is_allowed(name):
        return False
    schema = catalog.schema(name)
    if schema is None:
        return True
    is_raw = any("Storage" in p.type or "Stream" in p.type for p in schema.parameters)
    return operators.is_dispatched(name) and not is_raw


def _mismatch(node: Node, schema: Schema | None) -> str | None:
    count = len(node.args)
    if schema is None:
        least, most = _ARITY.get(node.op, (0, None))
        return None if least <= count <= (most or count) else f"a form of {node.op} with {count} arguments"
    if count > sum(not parameter.keyword_only for parameter in schema.parameters):
        return f"a form of {node.op} with {count} positional arguments"
    given = dict(node.kwargs)
    unknown = [name for name in given if schema.positions.get(name, -1) < count]
    if unknown:
        return f"the argument {unknown[0]} of {node.op}"
    absent = [p.name for p in schema.parameters[count:] if p.required and p.name not in given]
    return f"a form of {node.op} without the argument {absent[0]}" if absent else None
