"""cuDNN wants the weights of an RNN in one block of memory, as ``flatten_parameters`` lays them out."""

from collections.abc import Mapping
from typing import Any

import torch

from loader.bridge.catalog import TorchCatalog
from loader.passes.calls import BoundCall, packet
from loader.records import Arg, Items, Program

_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def flatten_weights(program: Program, state: Mapping[str, object]) -> None:
    ops = {op for op in {node.op for node in program.graph.nodes} if packet(op) in _MODES}
    if not ops:
        return
    lifted: dict[Arg, object] = {
        s.slot.name: state[str(s.target)] for s in program.inputs if s.target in state
    }
    for node in program.graph.nodes:
        if node.op not in ops:
            continue
        call = BoundCall(node, TorchCatalog())
        if not isinstance(params := call["params"], Items):
            continue
        weights: list[Any] = [lifted.get(name) for name in params.items]
        if not all(w is not None and w.is_cuda and torch.backends.cudnn.is_acceptable(w) for w in weights):
            continue
        # Flattening moves the weights to new memory, which would part them from other views of theirs.
        own = {id(weight) for weight in weights}
        rest = (t for t in state.values() if id(t) not in own and isinstance(t, torch.Tensor))
        others = {t.untyped_storage()._cdata for t in rest if t.is_cuda and t.layout == torch.strided}
        if len(own) < len(weights) or any(w.untyped_storage()._cdata in others for w in weights):
            continue
        _flatten(weights, packet(node.op), call)


def _flatten(weights: list[torch.Tensor], mode: str, call: Any) -> None:
    per_layer = len(weights) // (call["num_layers"] * (2 if call["bidirectional"] else 1))
    hidden = weights[0].shape[0] // {"lstm": 4, "gru": 3}.get(mode, 1)
    projection = weights[1].shape[1] if per_layer % 2 else 0
    layout = hidden, projection, call["num_layers"], bool(call["batch_first"]), call["bidirectional"]
    with torch.cuda.device_of(weights[0]), torch.no_grad():
        if torch._use_cudnn_rnn_flatten_weight():
            torch._cudnn_rnn_flatten_weight(weights, per_layer, weights[0].shape[1], _MODES[mode], *layout)
