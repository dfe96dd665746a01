"""Make a program of some of the nodes of another."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from loader.format import expressions
from loader.passes.calls import packet
from loader.records import (
    Arg,
    Call,
    Constant,
    Expr,
    Graph,
    Group,
    Input,
    Items,
    Node,
    Output,
    Program,
    Signature,
    Slot,
    Symbolic,
    TensorInfo,
    Value,
    fetched,
    graphs,
    operands,
    references,
    tensor_infos,
    user_inputs,
    value_of,
)

_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")
_ARITHMETIC = ("operator.", "math.", "torch.", "builtins.")
_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


class Index:
    """What cutting needs to know of a program's nodes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = {node.name: node for node in program.graph.nodes}
        self.weights = {spec.slot.name: spec for spec in program.inputs if spec.kind != "user_input"}
        self.users: dict[str, list[str]] = {name: [] for name in self.nodes}
        self.loose: set[str] = set()
        """Sizes, arithmetic on them and subgraphs. Each part makes those that it needs, so none crosses a cut."""
        for node in program.graph.nodes:
            for name in operands(node):
                self.users[name].append(node.name)
            is_number = type(self.value(node.name)) in (Symbolic, Constant)
            is_arithmetic = is_number and node.op.startswith(_ARITHMETIC) and node.op != "operator.getitem"
            if is_arithmetic or node.op == "get_attr" or self.is_query(node.name):
                self.loose.add(node.name)

    def value(self, name: str) -> Value | None:
        return value_of(self.program, self.nodes[name])

    def is_tensor(self, name: str) -> bool:
        value = self.value(name)
        return type(value) is not Group and bool(tensor_infos(value))

    def is_query(self, name: str) -> bool:
        return packet(self.nodes[name].op) in _QUERIES

    def is_check(self, name: str) -> bool:
        return packet(self.nodes[name].op) in _CHECKS


class Cutter:
    """Collects nodes in order. What they use and it cannot make, it takes as a further input."""

    def __init__(self, index: Index, like: Program | None = None) -> None:
        """``like`` is the indexed program or a part of it, whose inputs to start with."""
        self._index = index
        self.values = list((like or index.program).values)
        self.inputs = user_inputs(like) if like else []
        self.missing: list[str] = []
        """The further inputs, by the names of the nodes that they stand for."""
        self._lifted: list[str] = []
        self._body: list[Node] = []
        self._have: set[str] = set()
        self._sizes: dict[Expr, tuple[str, int | None]] = {}
        self._solvable: dict[str, Expr] = {}
        for node in self.inputs:
            self._note(node)

    def fresh(self, stem: str) -> str:
        name = f"{stem}_{len(self._have)}"
        while name in self._index.nodes or name in self._have:
            name += "_"
        self._have.add(name)
        return name

    def has(self, name: str) -> bool:
        return name in self._have

    def take(self, name: str) -> None:
        """A node of the original as the next input."""
        node = self._index.nodes[name]
        self.inputs.append(Node(self.fresh(name) if self.has(name) else name, "placeholder", (), node.value))
        self._note(self.inputs[-1])

    def take_value(self, value: Value) -> str:
        self.values.append(value)
        self.inputs.append(Node(self.fresh("given"), "placeholder", (), len(self.values) - 1))
        self._note(self.inputs[-1])
        return self.inputs[-1].name

    def measure_instead(self, size: str, info: TensorInfo) -> None:
        """Take a tensor of that length in place of a missing size."""
        self.inputs = [node for node in self.inputs if node.name != size]
        carrier = self.take_value(info)
        self._body.insert(0, Node(size, "aten.sym_size.int", (carrier, 0), self._index.nodes[size].value))

    def add(self, node: Node) -> None:
        """A check of sizes is left to the parts that know them."""
        if node.name in self._index.nodes and self._index.is_check(node.name):
            if not all(map(self.can_make, operands(node))):
                return
        for name in operands(node):
            self.need(name)
        self._body.append(node)
        self._note(node)

    def _note(self, node: Node) -> None:
        self._have.add(node.name)
        value = self.values[node.value] if node.value is not None and node.value >= 0 else None
        found: Iterable[tuple[int | None, Expr]] = ()
        if type(value) is TensorInfo:
            found = enumerate(value.sizes)
        elif type(value) is Symbolic and value.kind == "int":
            found = [(None, value.expr)]
        for dim, size in found:
            if not isinstance(size, int):
                # The latest tensor of a size, so that no earlier one is kept alive for it.
                self._sizes[size] = node.name, dim
                if solved := expressions.linear(size):
                    self._solvable[solved[0]] = size

    def _known_size(self, name: str) -> Expr | None:
        """A size at hand that is this number, or is linear in it."""
        value = self._index.value(name)
        if type(value) is not Symbolic or value.kind != "int":
            return None
        if value.expr in self._sizes:
            return value.expr
        return self._solvable.get(value.expr) if isinstance(value.expr, str) else None

    def can_make(self, name: str) -> bool:
        pending, seen = [name], {name}
        for current in pending:
            if self.has(current) or current in self._index.weights or self._known_size(current) is not None:
                continue
            if current not in self._index.loose:
                return False
            further = set(operands(self._index.nodes[current])) - seen
            seen |= further
            pending += further
        return True

    def need(self, name: str) -> None:
        """Make a node available: as a weight, by measuring or computing it, or else as a further input."""
        if self.has(name):
            return
        node = self._index.nodes[name]
        if name in self._index.weights:
            self._lifted.append(name)
            self._note(node)
        elif (size := self._known_size(name)) is not None:
            self._measure(node, size)
        elif name in self._index.loose and (not self._index.is_query(name) or self.can_make(name)):
            self.add(node)
        else:
            self.missing.append(name)
            self.take(name)

    def _measure(self, node: Node, size: Expr) -> None:
        """Compute the node's number from a size at hand, which is that number or linear in it."""
        source, dim = self._sizes[size]
        if dim is not None:
            self._body.append(Node(self.fresh("size"), "aten.sym_size.int", (source, dim)))
            source = self._body[-1].name
        factor, offset = 1, 0
        if self._index.value(node.name) != Symbolic("int", size) and (solved := expressions.linear(size)):
            _, factor, offset = solved
        if offset:
            self._body.append(Node(self.fresh("size"), "operator.sub", (source, offset)))
            source = self._body[-1].name
        self._body.append(Node(node.name, "operator.floordiv", (source, factor), node.value))
        self._note(self._body[-1])

    def finish(self, outputs: Sequence[tuple[Output, Arg]], signature: Signature) -> Program:
        """The signature's inputs must be those that were taken, with the missing ones."""
        program, result = self._index.program, Items(tuple(arg for _, arg in outputs), "tuple")
        for name in references([result]):
            self.need(name)
        written = {output.target for output, _ in outputs if output.kind.endswith("_mutation")}
        for name, spec in self._index.weights.items():
            if spec.target and spec.target in written:
                self.need(name)
        wanted = {fetched(node) for node in self._body if node.op == "get_attr"}
        graph = Graph(
            (*(self._index.nodes[name] for name in self._lifted), *self.inputs, *self._body),
            result,
            {name: child for name, child in program.graph.subgraphs.items() if name in wanted},
            {name: state for name, state in program.graph.attributes.items() if name in wanted},
        )
        lifted = [self._index.weights[name] for name in self._lifted]
        used = {spec.target for spec in lifted}.union(*(g.attributes.values() for g in graphs(graph)))
        return replace(
            program,
            graph=graph,
            values=tuple(self.values),
            inputs=(*lifted, *(Input("user_input", Slot("tensor", node.name)) for node in self.inputs)),
            outputs=tuple(output for output, _ in outputs),
            signature=signature,
            state=tuple(state for state in program.state if state.name in used),
            guards=self._guards(),
            examples=None,
        )

    def _guards(self) -> tuple[Expr, ...]:
        """Those of the original that speak only of sizes which the inputs here have too."""
        program, places = self._index.program, dict[Expr, Expr]()
        for position, node in enumerate(self.inputs):
            for info in tensor_infos(None if node.value is None else self.values[node.value]):
                for dim, size in enumerate(info.sizes):
                    places.setdefault(size, Call("size", (position, dim)))
        originals = [value_of(program, node) for node in user_inputs(program)]

        def translated(call: Call, args: list[Expr | None]) -> Expr | None:
            match call:
                case Call("size", (int(position), int(dim))) if (
                    type(info := originals[position]) is TensorInfo
                ):
                    size = info.sizes[dim] if dim < len(info.sizes) else 0
                    return size if isinstance(size, int) else places.get(size)
            if call.function in expressions.INPUT_PROPERTIES or None in args:
                return None
            return Call(call.function, tuple(arg for arg in args if arg is not None))

        translate = expressions.Fold[Expr | None](lambda atom: atom, translated)
        return tuple(guard for guard in map(translate, program.guards) if guard is not None)


def returning(args: Iterable[Arg]) -> list[tuple[Output, Arg]]:
    return [(Output("user_output", Slot("tensor", str(arg))), arg) for arg in args]
