"""Matrix products: unrolled where they are small, and otherwise as loops.

Both forms add the same terms in the same order.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from relalg.staging import ir
from relalg.staging.ir.array_values import index
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing import arrays
from relalg.staging.tracing.symbols import is_symbolic
from relalg.staging.tracing.trace import op, uses_arrays
from relalg.typed.tensors import Tensor, array_of, from_array, shape_of

_MOST_UNROLLED = 256  # multiplications
# The rows and columns of the result whose sums are in registers at once. Each operand that is
# loaded then serves several of them, and no sum waits for the one before it.
_TILES = {Scalar.F64: (2, 3), Scalar.I64: (2, 3), Scalar.U64: (2, 3)}
_TILE, _COLUMN = (3, 4), (4, 1)


def inner_product(a: Iterable[Any], b: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, map(operator.mul, a, b))


def is_long_product(a: Tensor, b: Tensor) -> bool:
    count = shape_of(a)[0] * len(b.__parts__)
    return count > _MOST_UNROLLED and uses_arrays() and is_symbolic((a, b))


def looped_product(a: Tensor, b: Tensor) -> Any:
    """`a @ b`, for a matrix and a matrix or a vector."""
    left, right = array_of(a), array_of(b)
    (n, inner), trailing = shape_of(a), shape_of(b)[1:]
    assert isinstance(left.type, Scalar)
    height, width = _TILES.get(left.type, _TILE) if trailing else _COLUMN
    result = arrays.Variable(arrays.undefined(left.type, (n, *trailing)))

    def terms(rows: Sequence[ir.Value], columns: Sequence[Any], k: ir.Value) -> list[ir.Value]:
        xs = [arrays.part_of(left, [i, k]) for i in rows]
        ys = [arrays.part_of(right, [k, *j]) for j in columns]
        return [op("mul", x, y) for x in xs for y in ys]

    for rows in _tiles(n, height):
        for numbers in _tiles(trailing[0], width) if trailing else [[]]:
            columns = [[j] for j in numbers] or [[]]
            sums = [arrays.Variable(term) for term in terms(rows, columns, index(0))]
            with arrays.counting(1, inner) as k:
                for total, term in zip(sums, terms(rows, columns, k), strict=True):
                    total.set(op("add", total.get(), term))
            places = ([i, *j] for i, j in itertools.product(rows, columns))
            changes = zip(places, [total.get() for total in sums], strict=True)
            result.set(arrays.updated(result.get(), *changes))
    return from_array(b.__generic__, result.get())


def _tiles(length: int, size: int) -> Iterator[list[ir.Value]]:
    """The indices of a tile inside a loop over the whole tiles, and then those that are left."""
    whole = length - length % size
    if whole:
        with arrays.counting(0, whole, size) as first:
            yield [op("add", first, index(k)) if k else first for k in range(size)]
    if whole < length:
        yield [index(k) for k in range(whole, length)]
