"""`x[i] += y` for a symbolic `i` and a small `x`, as a reduction on every part of `x`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from relalg.staging.tracing import indexing
from relalg.staging.tracing.promotion import operand as as_number
from relalg.staging.tracing.promotion import scalar_of
from relalg.staging.tracing.symbols import typed
from relalg.typed.generic import CompositeValue
from relalg.typed.scalars import Integer, Real
from relalg.typed.tensors import Tensor

_V = TypeVar("_V", bound=CompositeValue)

# By the name of Python's operator: its function, and the float and the integer that it ignores.
_OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], float | None, int | None]] = {
    "Add": (operator.add, -0.0, 0),
    "Sub": (operator.sub, 0.0, 0),
    "Mult": (operator.mul, 1.0, 1),
    "Div": (operator.truediv, 1.0, None),
    "BitOr": (operator.or_, None, 0),
    "BitXor": (operator.xor, None, 0),
    "BitAnd": (operator.and_, None, -1),
}


def _neutral(item: Any, name: str, operand: Any) -> Any:
    """The operand for the parts that are not indexed: the operator's identity, if it has one."""
    _, for_floats, for_integers = _OPERATORS[name]
    scalar, number = item.__parts__[0] if isinstance(item, Tensor) else item, as_number(operand)
    if isinstance(scalar, Real) and for_floats is not None:
        neutral: Any = type(scalar)(for_floats)
    elif isinstance(scalar, Integer) and for_integers is not None:
        neutral = type(scalar)(0) - 1 if for_integers < 0 else type(scalar)(for_integers)
    else:
        return None
    if isinstance(item, Tensor) and type(operand) is type(item):
        return item.__assemble__([neutral] * len(item.__parts__))
    if number is None or (isinstance(scalar, Integer) and scalar_of(number).is_float):
        return None
    return neutral


def updated(whole: _V, indices: Sequence[Any], name: str, operand: Any) -> _V | None:
    """The value after the update, or None if it must be done by reading and assigning the part."""
    shape = whole.__shape__()
    if indexing.is_one_access(whole, indices):
        return None
    neutral = _neutral(whole.__parts__[0], name, operand) if name in _OPERATORS else None
    if neutral is None:
        return None
    if isinstance(neutral, Real) and isinstance(operand, Integer):
        operand = type(neutral)(operand)
    positions = [indexing.checked(index, size) for index, size in zip(indices, shape, strict=True)]
    at = [position if isinstance(position, int) else typed(position) for position in positions]
    parts = []
    for part, where in zip(whole.__parts__, itertools.product(*map(range, shape)), strict=True):
        is_here = functools.reduce(operator.and_, map(operator.eq, at, where))
        parts.append(_OPERATORS[name][0](part, indexing.choose(is_here, operand, neutral)))
    return whole.__assemble__(parts)
