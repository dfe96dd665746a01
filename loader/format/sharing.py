"""Expressions in a file: written out as trees where they are small, and otherwise each call once, in a table."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from loader.format import expressions, limits
from loader.format.audit import inconsistent, require
from loader.format.interning import Table
from loader.records import Call, Expr, Group, Program, Symbolic, TensorInfo, Value, WrapperInfo, value_exprs

Change = Callable[[Expr], Expr]
Programs = Mapping[str, Program]

_REFERENCE = "shared"


def check_trees(programs: Programs) -> None:
    """Refuse expressions that are too large to be written without the table."""
    for extent in _extents(programs):
        extent.check(limits.TREE)


def needs_table(programs: Programs) -> bool:
    extents = list(_extents(programs))
    too_many = sum(extent.terms for extent in extents) > limits.TREE_TERMS_IN_ALL
    return too_many or not all(extent.fits(limits.TREE) for extent in extents)


def _extents(programs: Programs) -> Iterator[limits.Extent]:
    measure = expressions.measurer()
    for program in programs.values():
        sizes = [expr for value in program.values for expr in value_exprs(value)]
        for expr in (*sizes, *(bounds.expr for bounds in program.ranges), *program.guards):
            if isinstance(expr, Call):
                yield measure(expr)


def pack(programs: Programs) -> tuple[dict[str, Program], tuple[Call, ...]]:
    """The programs with a reference in place of each call, and the table that the references count in."""
    table = Table[Call]()

    def refer(call: Call, args: list[Expr]) -> Expr:
        return Call(_REFERENCE, (table.add(Call(call.function, tuple(args))),))

    packed = _map_programs(programs, expressions.Fold[Expr](lambda atom: atom, refer))
    return packed, tuple(table.items)


def unpack(programs: Programs, table: Sequence[Call]) -> dict[str, Program]:
    """The reverse of ``pack``. Equal calls come out as one object, which makes them quick to compare."""
    calls: list[Call] = []

    def resolve(expr: Expr) -> Expr:
        if not isinstance(expr, Call):
            return expr
        match expr.args:
            case (int(index),) if expr.function == _REFERENCE and 0 <= index < len(calls):
                return calls[index]
        raise inconsistent("an expression does not refer to an earlier shared one")

    for row in table:
        calls.append(Call(row.function, tuple(map(resolve, row.args))))
        # Hashes are kept, so taking them in this order spares a deep recursion later.
        hash(calls[-1])
    require(len(set(map(msgspec.json.encode, table))) == len(table), "a shared expression is listed twice")
    return _map_programs(programs, resolve)


def _map_programs(programs: Programs, change: Change) -> dict[str, Program]:
    return {
        name: replace(
            program,
            values=tuple(_map_value(value, change, 0) for value in program.values),
            ranges=tuple(replace(bounds, expr=change(bounds.expr)) for bounds in program.ranges),
            guards=tuple(map(change, program.guards)),
        )
        for name, program in programs.items()
    }


def _map_value(value: Value, change: Change, depth: int) -> Value:
    limits.check(depth, limits.NESTING, "The nesting of a value")
    if isinstance(value, TensorInfo):
        sizes, strides = tuple(map(change, value.sizes)), tuple(map(change, value.strides))
        return replace(value, sizes=sizes, strides=strides, offset=change(value.offset))
    if isinstance(value, Symbolic):
        return replace(value, expr=change(value.expr))
    if isinstance(value, Group):
        return replace(value, items=tuple(_map_value(item, change, depth + 1) for item in value.items))
    if isinstance(value, WrapperInfo):
        inner = tuple((name, _map_value(item, change, depth + 1)) for name, item in value.inner)
        return replace(value, outer=_map_value(value.outer, change, depth + 1), inner=inner)
    return value
