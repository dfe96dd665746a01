"""The numbers in a call: limits that follow the dtype, masks, and those that need more range."""

from collections.abc import Iterator

from loader.passes.calls import BoundCall, Parameter
from loader.passes.dtypes import kinds
from loader.passes.dtypes.precisions import HALVES, LIMITS, DtypeMap
from loader.weights.storing import MASK


def numbers(call: BoundCall) -> Iterator[tuple[Parameter, float]]:
    """Those that take part in the arithmetic, unlike sizes and dimensions."""
    for parameter, arg in call:
        is_element = any(word in parameter.type for word in ("number", "Tensor", "float"))
        if is_element and isinstance(arg, int | float) and not isinstance(arg, bool):
            yield parameter, arg


def fits(number: float, precision: str) -> bool:
    return number == 0 or LIMITS[precision].tiny <= abs(number) <= LIMITS[precision].max


def followed(number: float, name: str, dtypes: DtypeMap, nominal: str) -> float:
    """What the model would have in place of the number, in a call of ``name`` whose dtype is now ``nominal``."""
    sign = -1 if number < 0 else 1
    for old, new in dtypes.items():
        before, after = LIMITS[old], LIMITS[new]
        if type(number) is float and abs(number) == before.max:
            return sign * min(after.max, LIMITS[nominal].max)
        # The other limits of the halves are ordinary fractions too, such as 1/128.
        if old != "float16" and abs(number) == before.tiny:
            return sign * max(after.tiny, LIMITS[nominal].tiny)
        if old not in HALVES and name in kinds.CLAMPS:
            if abs(number) == before.eps:
                return sign * after.eps
            if abs(number) == 1 - before.eps:
                return sign * (1 - after.eps)
    greatest = LIMITS[nominal].max
    if abs(number) >= MASK and abs(number) > greatest:
        is_bound = name in kinds.CLAMPS or name in kinds.COMPARISONS
        if name in kinds.FILLS or (is_bound and (number < 0 or nominal not in HALVES)):
            return sign * greatest
    return number
