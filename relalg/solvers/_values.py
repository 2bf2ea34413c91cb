"""Work fields, and arithmetic on fields of floats or vectors."""

from __future__ import annotations

import math
import numbers
from typing import TypeVar, cast

from relalg import (
    Bool,
    Field,
    Float32,
    Float64,
    Global,
    Linear,
    Real,
    Relation,
    Row,
    SchemaError,
    Vec,
    dot,
    isfinite,
    kernel,
)

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)
_T = TypeVar("_T")

TOLERANCES: dict[type[Real], float] = {Float32: 1e-5, Float64: 1e-10}
EPSILONS: dict[type[Real], float] = {Float32: 2.0**-23, Float64: 2.0**-52}


def like(x: Field[_R, _X]) -> Field[_R, _X]:
    scratch: Field[_R, _X] = Field(x.relation, x.kind)  # checkpoints leave out what has this name
    return scratch


def new_global(kind: type[_T]) -> Global[_T]:
    scratch: Global[_T] = Global(kind)
    return scratch


def real_type(values: Field[_R, _X]) -> type[Real]:
    kind: object = values.kind
    if isinstance(kind, type) and issubclass(kind, Vec):
        kind = type(kind(0)[0])
    if not (isinstance(kind, type) and issubclass(kind, Real)):
        raise SchemaError(f"a solver needs Float32, Float64 or vectors of them in {values!r}")
    return kind


def as_number(value: object, kind: type = numbers.Real) -> float:
    """NaN, which is in no range, for anything but such a number."""
    return cast(float, value) if isinstance(value, kind) else math.nan


def inner(a: _X, b: _X) -> Float64:
    """In double precision, where the square of no Float32 overflows or underflows."""
    if isinstance(a, Vec) and isinstance(b, Vec):
        return dot(a.astype(Float64), b.astype(Float64))
    return Float64(cast(Real, a)) * Float64(cast(Real, b))


def is_finite(value: object) -> Bool:
    return isfinite(cast(Real, value))  # it takes vectors and matrices too


@kernel
def add_inner(r: Row[_R], a: Field[_R, _X], b: Field[_R, _X], total: Global[Float64]) -> None:
    total.value += inner(a[r], b[r])


@kernel
def subtract(
    r: Row[_R], a: Field[_R, _X], b: Field[_R, _X], out: Field[_R, _X], squares: Global[Float64]
) -> None:
    out[r] = a[r] - b[r]
    squares.value += inner(out[r], out[r])


@kernel
def clear(r: Row[_R], values: Field[_R, _X]) -> None:
    values[r] = 0
