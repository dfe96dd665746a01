"""Checks that the tests of ``dtype=`` share."""

import torch
from torch.utils import _pytree as pytree


def cast(value, dtype):
    """The floating tensors of a structure in that dtype, as copies. Complex ones follow."""

    def convert(tensor):
        if tensor.is_complex():
            return tensor.to(torch.complex128 if dtype == torch.float64 else torch.complex64, copy=True)
        return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    return pytree.tree_map_only(torch.Tensor, convert, value)


class _Checker(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if node.op == "get_attr" and isinstance(result, torch.fx.GraphModule):
            return lambda *args: _Checker(result).run(*args)
        if node.op != "output" and "val" in node.meta:
            pairs = zip(pytree.tree_leaves(result), pytree.tree_leaves(node.meta["val"]), strict=False)
            for real, recorded in pairs:
                if torch.is_tensor(real) and torch.is_tensor(recorded) and real.numel():
                    assert real.dtype == recorded.dtype, (
                        f"{node.format_node()} is {real.dtype}, not {recorded.dtype}"
                    )
        return result

    def call_function(self, target, args, kwargs):
        from loader.module.control import REPLACEMENTS

        name = f"higher_order.{getattr(target, '__name__', '')}"
        return REPLACEMENTS.get(name, target)(*args, **kwargs)


def assert_values_are_true(program, args, kwargs=None):
    """Run the graph, and compare the dtype of every node at every depth with the recorded one."""
    program.validate()
    with torch.no_grad():
        given, weights = (
            iter(pytree.tree_leaves((args, kwargs or {}))),
            program.state_dict | program.constants,
        )
        specs = program.graph_signature.input_specs
        inputs = [
            next(given) if spec.kind.name == "USER_INPUT" else weights.get(spec.target) for spec in specs
        ]
        _Checker(program.graph_module).run(*inputs, enable_io_processing=False)
