"""`x[i] += y` for a computed `i` that is reached by selects, as a reduction on every part of `x`.

The parts that are not indexed get the operator's identity.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from relalg.staging.capture.calls import special
from relalg.staging.tracing.promotion import operand as as_number
from relalg.staging.tracing.promotion import scalar_of
from relalg.staging.tracing.symbols import CLASSES, Composite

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


def _neutral(old: Any, name: str, operand: Any) -> Any:
    """The operator's identity, if it has one and works on each number of `old` by itself."""
    if name not in _OPERATORS:
        return None
    function, for_floats, for_integers = _OPERATORS[name]
    first, number = old, as_number(operand)
    if isinstance(old, Composite):
        if special(old, f"__{function.__name__.rstrip('_')}__") or not old.__shape__():
            return None
        first = old.__parts__[0]
    # Of the values that can be multiplied by their like, only vectors do so by component.
    is_by_part = name in ("Add", "Sub") or hasattr(old, "__len__")
    if number is None and not (is_by_part and type(operand) is type(old)):
        return None
    if type(first) not in CLASSES.values():
        return None
    scalar = scalar_of(first)
    if scalar.is_float:
        return None if for_floats is None else type(first)(for_floats)
    if for_integers is None or (number is not None and scalar_of(number).is_float):
        return None
    return type(first)(0) - 1 if for_integers < 0 else type(first)(for_integers)


def _by_number(function: Callable[..., Any], scalar: type[Any], first: Any, *others: Any) -> Any:
    """Apply a function to the numbers of one type in some values. The rest is that of the first."""
    if not isinstance(first, Composite | tuple):
        return function(first, *others) if type(first) is scalar else first
    lists = (getattr(value, "__parts__", value) for value in (first, *others))
    parts = tuple(_by_number(function, scalar, *each) for each in zip(*lists, strict=True))
    return first.__assemble__(parts) if isinstance(first, Composite) else parts


def updated(
    whole: Composite, assigned: Callable[[Any, Any], Any], old: Any, name: str, operand: Any
) -> Any:
    """`whole` after an update of its part `old`, or None if that must be read and assigned.

    `assigned(value, part)` gives a value like `whole` with that part replaced.
    """
    if (neutral := _neutral(old, name, operand)) is None:
        return None
    scalar = type(neutral)
    if not isinstance(operand, Composite):
        number = scalar(operand)
        operand = _by_number(lambda _: number, scalar, old)
    operands = assigned(_by_number(lambda _: neutral, scalar, whole), operand)
    return _by_number(_OPERATORS[name][0], scalar, whole, operands)
