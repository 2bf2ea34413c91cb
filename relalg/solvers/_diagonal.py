"""A matrix's diagonal, whose entries are numbers, vectors or square matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from relalg import (
    DataError,
    Field,
    Linear,
    Mat,
    Real,
    Relation,
    Vec,
    inv,
)
from relalg.solvers._values import (
    as_number,
)

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)


class Diagonal(Protocol[_R]):
    """A field of `_R`, whatever it holds."""

    @property
    def relation(self) -> type[_R]: ...
    def __getitem__(self, row: _R, /) -> object: ...


def divider(
    x: Field[_R, _X], diagonal: Diagonal[_R] | float, is_transposed: bool = False
) -> Callable[[_R, _X], _X]:
    """A function that divides a value like those of `x` by a row's entry."""
    if isinstance(diagonal, Field):
        return lambda r, value: _divided(value, diagonal[r], is_transposed)
    if not 0 < abs(as_number(diagonal)) < math.inf:
        raise DataError(f"diagonal is a field, or a number other than 0, not {diagonal!r}")
    return lambda r, value: _divided(value, diagonal, is_transposed)


def _divided(value: _X, entry: Any, is_transposed: bool) -> _X:
    """Staging checks that the entry's shape and precision suit the value's."""
    entry = entry.T if is_transposed and isinstance(entry, Mat) else entry
    quotient: _X = inv(entry) @ cast(Any, value) if isinstance(entry, Mat) else value / entry
    return quotient


def on_diagonal(entry: object) -> list[Real]:
    if isinstance(entry, Mat):
        return [entry[i, i] for i in range(len(entry.row(0)))]
    return list(entry) if isinstance(entry, Vec) else [cast(Real, entry)]
