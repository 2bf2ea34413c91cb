"""Interval analysis of the ints of a `range` that runs as a real loop.

Unrolled, they would be Python's ints, which never overflow. Where 64 bits may not hold one, the
range is unrolled after all.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from relalg.staging.ir.types import Scalar
from relalg.staging.tracing.symbols import Weak, node_of
from relalg.staging.tracing.trace import MustUnrollError

Bounds: TypeAlias = tuple[int, int]
_NEVER_GROW = ("mod", "floordiv", "shr", "and", "or", "xor", "min", "max")


def is_exact(value: object) -> bool:
    """Whether a value would be a Python int, if the ranges were unrolled."""
    return isinstance(value, int) or (isinstance(value, Weak) and value.exact)


def of(value: object) -> Bounds | None:
    """The least and the most that an int may be, if they are known."""
    if isinstance(value, int):
        return value, value
    return value.bounds if isinstance(value, Weak) else None


def keep_either(result: Weak, sources: Sequence[object]) -> None:
    """Bound an int that is one of `sources`."""
    if node_of(result).type is Scalar.I64 and all(map(is_exact, sources)):
        known = [bounds for bounds in map(of, sources) if bounds is not None]
        result.exact = True
        if len(known) == len(sources):
            result.bounds = min(low for low, _ in known), max(high for _, high in known)


def keep_exact(result: Weak, name: str, a: object, b: object) -> None:
    """Bound the result of an operation."""
    if not (is_exact(a) and is_exact(b)):
        return
    result.exact = True
    p, q = of(a), of(b)
    if name == "mod" and q is not None:
        result.bounds = min(q[0] + 1, 0), max(q[1] - 1, 0)
        return
    if p is None or q is None:
        step = p or q
        counts = name in ("add", "sub") and step is not None and max(map(abs, step)) < 2**31
        safe = counts or name in _NEVER_GROW
    else:
        result.bounds = _result(name, p, q)
        safe = max(map(abs, result.bounds)) <= Scalar.I64.highest
    if not safe:
        raise MustUnrollError("a Python int may outgrow 64 bits")


def _result(name: str, p: Bounds, q: Bounds) -> Bounds:
    if name in ("add", "sub", "mul"):
        corners = [getattr(operator, name)(x, y) for x in p for y in q]
        return min(corners), max(corners)
    size = max(map(abs, p))
    if name in ("shl", "pow"):
        count = min(max(q[1], 0), 64)
        size = size << count if name == "shl" else max(size, 1) ** count
    elif name not in ("floordiv", "shr"):
        size = 1 << max(size, *map(abs, q)).bit_length()
    return (0 if min(p[0], q[0]) >= 0 else -size), size
