"""Symmetric matrices, which store each entry once: the diagonal, and then each one above it.

That is VTK's order for a symmetric tensor: xx, yy, zz, xy, yz, xz.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg.staging.errors import DataError, SchemaError, StagingError
from relalg.staging.tracing import arrays, indexing
from relalg.staging.tracing.symbols import describe, is_symbolic, node_of, typed
from relalg.typed.blocks import is_block
from relalg.typed.generic import MAX_SLOTS, size_of, specialised
from relalg.typed.matrices import Mat
from relalg.typed.packed import (
    LETTERS,
    Summable,
    class_for,
    converted,
    factor,
    fill,
    like,
    precision_of,
    spread,
    vector_of,
)
from relalg.typed.scalars import Float32, Float64, Integer, Real
from relalg.typed.tensors import (
    array_of,
    build,
    component,
    from_array,
    is_looped,
    is_scalar,
    need_floats,
    scalar_type,
)
from relalg.typed.vectors import Vec
from relalg.typed.workspace import Index, Workspace

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_F = TypeVar("_F", bound=Real)
_G = TypeVar("_G", bound=Real)

MOST_UNROLLED = 8  # rows, for work on each entry
# How far loaded data may be from symmetric, relative to its largest entry: single precision's
# rounding, since an array of doubles may well have been computed in that.
_MOST_SKEW = 1e-5


def _count(n: int) -> int:
    return n * (n + 1) // 2


def _size(count: int) -> int | None:
    n = math.isqrt(2 * count)
    return n if n and _count(n) == count else None


def _position(n: int, i: Any, j: Any) -> Any:
    """Where an entry is stored. The indices are integers or arrays of them."""
    band = abs(i - j)
    return (band * (2 * n - band) + i + j) >> 1


class SymMat(Summable, Generic[_N, _F]):
    """Made from its entries in the order of storage, or from one number that fills it."""

    __slots__ = ()

    def __init__(self, *given: _F | float | Sequence[float] | NDArray[Any]) -> None:
        entries = spread(given)
        n = self.__arguments__[0] if self.__arguments__ else _size(len(entries))
        if n is None or len(entries) not in (1, _count(n)) or not all(map(is_scalar, entries)):
            raise StagingError(
                f"{describe(self)} takes one number, or {_count(n) if n else 'n (n + 1) / 2'}: the "
                "diagonal, and then each one above it. To convert a Mat, use from_matrix"
            )
        fill(self, entries, n)

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        if len(arguments) != 2 or arguments[1] not in LETTERS:
            raise SchemaError("write SymMat[size, Float32] or SymMat[size, Float64]")
        n, scalar = size_of(arguments[0]), arguments[1]
        if n * n > MAX_SLOTS:
            raise SchemaError(f"a SymMat has at most {math.isqrt(MAX_SLOTS)} rows, as a Mat has")
        suffix = f"{n}{LETTERS[scalar]}" if 2 <= n <= 4 else f"[{n}, {scalar.__name__}]"
        return cls.__name__ + suffix, (n, scalar)

    @classmethod
    def __completed__(cls, arguments: tuple[Any, ...], given: Any) -> Any:
        # The vector with the same arguments knows how to find a precision among numbers.
        vector = Vec.__completed__(arguments, given)
        return specialised(cls, *vector.__arguments__) if vector.__arguments__ else cls

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        return (_count(cls.__arguments__[0]),)

    @classmethod
    def __packed__(cls, array: NDArray[Any], axes: int, place: str) -> NDArray[Any]:
        n = cls.__arguments__[0]
        if array.shape[-2:] != (n, n) or (n == 1 and array.ndim <= axes + 1):
            return array
        try:
            full = array.astype(np.float64)
        except (TypeError, ValueError):
            raise DataError(f"the data for {place} is no array of numbers") from None
        i, j = np.triu_indices(n)
        order = np.argsort(_position(n, i, j))
        upper, lower = full[..., i[order], j[order]], full[..., j[order], i[order]]
        with np.errstate(all="ignore"):
            size = np.abs(np.where(np.isfinite(upper), upper, 0)).max(-1, keepdims=True)
            if (np.abs(upper - lower) > _MOST_SKEW * size).any():
                raise DataError(
                    f"{place} holds symmetric matrices, and the data has one that is not. For the "
                    "symmetric part, load (a + a.swapaxes(-1, -2)) / 2"
                )
            return np.where(upper == lower, upper, upper / 2 + lower / 2)

    @staticmethod
    def unpack(array: ArrayLike) -> NDArray[Any]:
        """The full matrices of an array in the order of storage, such as `store[field]`."""
        packed = np.asarray(array)
        if not packed.ndim or (n := _size(packed.shape[-1])) is None:
            raise DataError(f"unpack needs a last axis of n (n + 1) / 2, not shape {packed.shape}")
        full: NDArray[Any] = packed[..., _position(n, *np.indices((n, n)))]
        return full

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.unpack(super().__array__(dtype))

    def __advice__(self) -> str:
        return "Its matrix() is a Mat, and SymMat.from_matrix goes back. For a product use @"

    def astype(self, scalar: type[_G]) -> SymMat[_N, _G]:
        result: SymMat[_N, _G] = converted(self, scalar)
        return result

    @classmethod
    def identity(cls) -> Self:
        precision_of(cls, "identity()", "SymMat3f.identity()")
        n = cls.__arguments__[0]
        return cls(*[1] * n, *[0] * (_count(n) - n))

    @classmethod
    def from_matrix(cls, m: Mat[_M, _M, _G]) -> SymMat[_M, _G]:
        """The symmetric part, `(m + m.T) / 2`."""
        space = Workspace(m, "from_matrix", MOST_UNROLLED)
        made, entry = _class_for(cls, "from_matrix", m, space.n, space.n), space.reader(m)

        def mean(i: Index, j: Index) -> Any:
            return indexing.choose(i == j, entry(i, j), (entry(i, j) + entry(j, i)) * 0.5)

        result: SymMat[_M, _G] = like(made, _packed(space, mean))
        return result

    @classmethod
    def outer(cls, v: Vec[_M, _G]) -> SymMat[_M, _G]:
        """The outer product of a vector with itself."""
        if not isinstance(v, Vec):
            raise StagingError(f"outer needs a vector, not {describe(v)}")
        made = _class_for(cls, "outer", v, len(v))
        column = build(Mat, (len(v), 1), v)
        result: SymMat[_M, _G] = made.__assemble__(upper_triangle(column @ column.T).__parts__)
        return result

    def matrix(self) -> Mat[_N, _N, _F]:
        n, numbers = self.__arguments__[0], vector_of(self)
        if not is_looped(n * n, numbers):
            return build(Mat, (n, n), (self[i, j] for i in range(n) for j in range(n)))
        array = array_of(numbers)

        def entry(ij: arrays.Indices) -> Any:
            return arrays.part_of(array, [node_of(_position(n, *map(typed, ij)))])

        return from_array(Mat, arrays.tabulate((n, n), entry))

    @property
    def T(self) -> Self:  # noqa: N802
        return self

    def congruence(self, m: Mat[_M, _N, _F]) -> SymMat[_M, _F]:
        """`m @ self @ m.T`, as for a change of basis."""
        if not isinstance(m, Mat):
            raise StagingError(f"congruence needs a Mat, not {describe(m)}")
        return upper_triangle(m @ self.matrix() @ m.T)

    def _index(self, ij: object) -> Any:
        if not isinstance(ij, tuple) or len(ij) != 2 or is_block(ij):
            raise StagingError(f"index a {describe(self)} as m[i, j], or slice its matrix()")
        n = self.__arguments__[0]
        ij = indexing.once(ij, (n, n))
        at = (indexing.checked(index, n) for index in ij)
        position = _position(n, *(k if isinstance(k, int) else typed(k) for k in at))
        if not is_symbolic(position):
            return position
        is_exact = all(index.exact for index in ij if isinstance(index, indexing.Checked))
        return indexing.Checked(node_of(position), exact=is_exact)

    def __getitem__(self, ij: tuple[Integer | int, Integer | int]) -> _F:
        entry: _F = indexing.part(self, self._index(ij))
        return entry

    def __with_item__(self, index: Any, value: Any) -> Self:
        return indexing.with_part(self, (self._index(index),), component(vector_of(self), value))

    def __mul__(self, other: _F | Integer | float) -> Self:
        return like(self, vector_of(self) * factor(self, other))

    def __rmul__(self, other: _F | Integer | float) -> Self:
        return self * other

    def __truediv__(self, other: _F | Integer | float) -> Self:
        return like(self, vector_of(self) / factor(self, other))

    @overload
    def __matmul__(self, other: Vec[_N, _F]) -> Vec[_N, _F]: ...
    @overload
    def __matmul__(self, other: Mat[_N, _M, _F]) -> Mat[_N, _M, _F]: ...
    @overload
    def __matmul__(self, other: SymMat[_N, _F]) -> Mat[_N, _N, _F]: ...
    def __matmul__(self, other: Any) -> Any:
        return self.matrix() @ in_full(other)

    @overload
    def __rmatmul__(self, other: Vec[_N, _F]) -> Vec[_N, _F]: ...
    @overload
    def __rmatmul__(self, other: Mat[_M, _N, _F]) -> Mat[_M, _N, _F]: ...
    def __rmatmul__(self, other: Any) -> Any:
        return other @ self.matrix()

    if TYPE_CHECKING:

        @property
        def __item__(self) -> _F: ...

        def __setitem__(
            self, ij: tuple[Integer | int, Integer | int], value: _F | float
        ) -> None: ...


def _class_for(cls: Any, user: str, given: Any, *shape: int) -> Any:
    need_floats(given, user)
    if not cls.__arguments__:
        return specialised(cls, shape[0], scalar_type(given))
    return class_for(cls, user, given, *[cls.__arguments__[0]] * len(shape))


def _packed(space: Workspace, entry: Callable[[Index, Index], Any]) -> Vec[Any, Any]:
    """`entry(i, j)` for each `i <= j`, in the order of storage."""
    count = _count(space.n)
    numbers = space.matrix(lambda _: space.scalar(0), [count])
    for i in space.every():
        for j in space.range(i, space.n):
            numbers[_position(space.n, i, j)] = entry(i, j)
    if isinstance(numbers.held, dict):
        return build(Vec, (count,), numbers.held.values())
    return from_array(Vec, numbers.held.get())


def upper_triangle(m: Mat[_N, _N, _F]) -> SymMat[_N, _F]:
    """A matrix that is symmetric but for rounding. The other triangle is never computed."""
    space = Workspace(m, "SymMat", MOST_UNROLLED)
    made = specialised(SymMat, space.n, space.scalar)
    result: SymMat[_N, _F] = like(made, _packed(space, space.reader(m)))
    return result


def in_full(m: Any) -> Any:
    """The `Mat` of a symmetric matrix. Anything else is left as it is."""
    return m.matrix() if isinstance(m, SymMat) else m


SymMat2: TypeAlias = SymMat[Literal[2], _F]
SymMat3: TypeAlias = SymMat[Literal[3], _F]
SymMat2f: TypeAlias = SymMat[Literal[2], Float32]
SymMat3f: TypeAlias = SymMat[Literal[3], Float32]
SymMat2d: TypeAlias = SymMat[Literal[2], Float64]
SymMat3d: TypeAlias = SymMat[Literal[3], Float64]
