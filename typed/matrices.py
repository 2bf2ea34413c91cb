"""Matrices of a fixed size."""

# The overloads without a body describe methods that are installed at run time.
# mypy: disable-error-code="no-overload-impl, overload-overlap"

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from relalg.staging.errors import StagingError
from relalg.staging.tracing import arrays, indexing
from relalg.staging.tracing.symbols import InArrays, describe, is_symbolic
from relalg.typed import blocks
from relalg.typed.masks import Mask, install_comparisons
from relalg.typed.packed import Packed
from relalg.typed.products import inner_product, is_long_product, looped_product
from relalg.typed.scalars import Bool, Float32, Float64, Int32, Integer, Number
from relalg.typed.swizzles import NoSuchComponent
from relalg.typed.tensors import (
    Tensor,
    array_of,
    became,
    became_rows,
    become,
    build,
    component,
    converted,
    from_array,
    is_scalar,
    shape_of,
)
from relalg.typed.vectors import EmptySum, Vec

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_K = TypeVar("_K", bound=int)
_S = TypeVar("_S", bound=Number)
_S2 = TypeVar("_S2", bound=Number)
_L = TypeVar("_L", bound=int)
_At: TypeAlias = Integer | int
# Indices are bounds, for the reasons that `Vec.__getitem__` gives.
_Unknown = TypeVar("_Unknown", bound=tuple[None, _At] | tuple[_At, None])
_Entry = TypeVar("_Entry", bound=tuple[_At, _At])
_Past2 = TypeVar("_Past2", bound=tuple[Literal[2, 3, 4], _At] | tuple[_At, Literal[2, 3, 4]])
_Past3 = TypeVar("_Past3", bound=tuple[Literal[3, 4], _At] | tuple[_At, Literal[3, 4]])
_Past4 = TypeVar("_Past4", bound=tuple[Literal[4], _At] | tuple[_At, Literal[4]])
_Line = TypeVar("_Line", bound=tuple[_At, slice] | tuple[slice, _At])
_Block = TypeVar("_Block", bound=tuple[slice, slice])


def _is_nested(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 1
    if isinstance(value, Mat):
        return True
    return isinstance(value, list | tuple) and not all(map(is_scalar, value))


class Mat(Tensor, Generic[_N, _M, _S]):
    """Made from its rows, from all its entries row by row, or from one number that fills it."""

    __slots__ = ()

    def __init__(
        self,
        *rows: Vec[_M, _S]
        | Sequence[_S | float | Sequence[_S | float]]
        | NDArray[Any]
        | _S
        | float,
    ) -> None:
        given: Sequence[Any] = rows
        if len(given) == 1 and isinstance(given[0], Packed):
            raise StagingError(f"to convert a {describe(given[0])}, call its matrix()")
        if len(given) == 1 and isinstance(given[0], Mat) and became(self, given[0]):
            return
        if len(given) == 1 and _is_nested(given[0]):
            given = given[0]._rows() if isinstance(given[0], Mat) else given[0]
        shape = shape_of(self)
        if became_rows(self, given):
            return
        if shape and all(map(is_scalar, given)):
            count = shape[0] * shape[1]
            parts = list(given) * (count if len(given) == 1 else 1)
            fits = len(parts) == count
        else:
            lines = [[row] if is_scalar(row) else list(row) for row in given]
            shape = shape or (len(lines), len(lines[0]) if lines else 0)
            parts = [part for line in lines for part in line]
            fits = [len(line) for line in lines] == [shape[1]] * shape[0]
        if not fits:
            raise StagingError(f"{describe(self)} takes {shape[0]} rows of {shape[1]} numbers")
        become(self, shape, parts)

    @classmethod
    def identity(cls) -> Self:
        if not cls.__arguments__:
            raise StagingError("identity() needs a size and a precision, as in Mat3f.identity()")
        n, m, scalar = cls.__arguments__
        zero, one = scalar(0), scalar(1)
        return cls.__assemble__([one if i == j else zero for i in range(n) for j in range(m)])

    @classmethod
    def from_columns(cls, *columns: Vec[_N, _S]) -> Self:
        if any(map(is_scalar, columns)) or len({len(column) for column in columns}) > 1:
            raise StagingError("a matrix's columns must be vectors of one size")
        rows: Any = object.__new__(Mat)
        if became_rows(rows, columns):
            return cls(rows.T)
        return cls(*zip(*columns, strict=True))

    def _rows(self) -> list[Sequence[Any]]:
        n, m = shape_of(self)
        return [self.__parts__[i * m : (i + 1) * m] for i in range(n)]

    def _columns(self) -> list[tuple[Any, ...]]:
        return list(zip(*self._rows(), strict=True))

    @property
    def T(self) -> Mat[_M, _N, _S]:  # noqa: N802
        if isinstance(self.__parts__, InArrays):
            array, shape = array_of(self), shape_of(self)[::-1]
            return from_array(
                Mat, arrays.tabulate(shape, lambda ij: arrays.part_of(array, ij[::-1]))
            )
        return build(Mat, shape_of(self)[::-1], (x for column in self._columns() for x in column))

    def row(self, i: Integer | int) -> Vec[_M, _S]:
        return blocks.line(Vec, self, 0, i)

    def column(self, j: Integer | int) -> Vec[_N, _S]:
        return blocks.line(Vec, self, 1, j)

    def block(
        self, kind: type[Mat[_K, _L, _S]], i: Integer | int, j: Integer | int
    ) -> Mat[_K, _L, _S]:
        """The block from row `i` and column `j` that has the shape of `kind`."""
        return blocks.block(Mat, self, blocks.spans_of_kind(self, kind, [i, j]))

    def astype(self, scalar: type[_S2]) -> Mat[_N, _M, _S2]:
        result: Mat[_N, _M, _S2] = converted(self, scalar)
        return result

    def _indices(self, ij: object) -> tuple[Any, Any]:
        if not isinstance(ij, tuple) or len(ij) != 2:
            raise StagingError(f"index a {describe(self)} as m[i, j], or use row() and column()")
        return ij[0], ij[1]

    @overload
    def __getitem__(self, ij: _Unknown) -> _S: ...
    @overload
    def __getitem__(
        self: Mat[Literal[0], Any, _S] | Mat[Any, Literal[0], _S], ij: _Entry
    ) -> _S: ...
    @overload
    def __getitem__(self: Mat2[_S], ij: _Past2) -> NoSuchComponent: ...
    @overload
    def __getitem__(self: Mat3[_S], ij: _Past3) -> NoSuchComponent: ...
    @overload
    def __getitem__(self: Mat4[_S], ij: _Past4) -> NoSuchComponent: ...
    @overload
    def __getitem__(self, ij: _Entry) -> _S: ...
    @overload
    def __getitem__(self, ij: _Line) -> Vec[Any, _S]: ...
    @overload
    def __getitem__(self, ij: _Block) -> Mat[Any, Any, _S]: ...
    @overload
    def __getitem__(*_: Any, never: Never) -> _S: ...
    def __getitem__(self, ij: Any) -> Any:  # type: ignore[misc]
        indices = self._indices(ij)
        if not blocks.is_block(indices):
            return indexing.part(self, *indices)
        generic = Mat if all(isinstance(index, slice) for index in indices) else Vec
        return blocks.block(generic, self, blocks.spans(self, indices))

    def __with_item__(self, index: Any, value: Any) -> Self:
        indices = self._indices(index)
        if blocks.is_block(indices):
            return blocks.with_block(self, blocks.spans(self, indices), value)
        return indexing.with_part(self, indices, component(self, value))

    def __addressed_block__(self, index: Any) -> blocks.AddressedBlock | None:
        return blocks.AddressedBlock.of(self, self._indices(index))

    def __repr__(self) -> str:
        rows = (f"[{', '.join(map(str, row))}]" for row in self._rows())
        return f"{describe(self)}({', '.join(rows)})"

    def _matrix(self, other: object) -> object:
        """The other term of a sum. It may be the zero from which `sum` starts."""
        is_zero = is_scalar(other) and not is_symbolic(other) and other == 0
        if not isinstance(other, Mat) and not is_zero:
            raise StagingError(f"{describe(other)} cannot be added to a {describe(self)}")
        return other

    def _scalar(self, other: object) -> object:
        if not is_scalar(other):
            raise StagingError(f"* and / scale a {describe(self)} by a number. For a product use @")
        return other

    def __add__(self, other: Self | EmptySum) -> Self:
        return self._map(operator.add, self._matrix(other))

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from zero. To a checker, that needs any int to be taken."""
        self._matrix(other)
        return self

    def __sub__(self, other: Self | EmptySum) -> Self:
        return self._map(operator.sub, self._matrix(other))

    def __rsub__(self, other: EmptySum) -> Self:
        self._matrix(other)
        return -self

    def __mul__(self, other: _S | float) -> Self:
        return self._map(operator.mul, self._scalar(other))

    def __rmul__(self, other: _S | float) -> Self:
        return self * other

    def __truediv__(self, other: _S | float) -> Self:
        return self._map(operator.truediv, self._scalar(other))

    @overload
    def __matmul__(self, other: Vec[_M, _S] | EmptySum) -> Vec[_N, _S]: ...
    @overload
    def __matmul__(self, other: Mat[_M, _K, _S] | EmptySum) -> Mat[_N, _K, _S]: ...
    def __matmul__(self, other: Any) -> Any:
        n, m, scalar = self.__arguments__
        if isinstance(other, Packed) and hasattr(other, "__rmatmul__"):
            return NotImplemented
        if not isinstance(other, Tensor) or other.__arguments__[0] != m:
            raise StagingError(f"the sizes of {describe(self)} @ {describe(other)} do not match")
        if other.__arguments__[-1] is not scalar:
            raise StagingError(f"{describe(self)} and {describe(other)} do not mix. Use astype")
        if is_long_product(self, other):
            return looped_product(self, other)
        columns = other._columns() if isinstance(other, Mat) else [tuple(other.__parts__)]
        parts = (inner_product(row, column) for row in self._rows() for column in columns)
        return build(other.__generic__, (n, *shape_of(other)[1:]), parts)

    def __rmatmul__(self, other: Vec[_N, _S]) -> Vec[_M, _S]:
        if not isinstance(other, Vec) or len(other) != shape_of(self)[0]:
            raise StagingError(f"the sizes of {describe(other)} @ {describe(self)} do not match")
        if other.__arguments__[-1] is not self.__arguments__[-1]:
            raise StagingError(f"{describe(other)} and {describe(self)} do not mix. Use astype")
        return self.T @ other

    if TYPE_CHECKING:

        @overload
        def __setitem__(self, ij: tuple[_At, _At], value: _S | float) -> None: ...
        @overload
        def __setitem__(
            self, ij: tuple[_At, slice] | tuple[slice, _At], value: Vec[Any, _S] | _S | float
        ) -> None: ...
        @overload
        def __setitem__(
            self, ij: tuple[slice, slice], value: Mat[Any, Any, _S] | _S | float
        ) -> None: ...
        def __lt__(self, other: Mat[_N, _M, _S] | _S | float) -> Mask[_N, _M]: ...
        def __le__(self, other: Mat[_N, _M, _S] | _S | float) -> Mask[_N, _M]: ...
        def __gt__(self, other: Mat[_N, _M, _S] | _S | float) -> Mask[_N, _M]: ...
        def __ge__(self, other: Mat[_N, _M, _S] | _S | float) -> Mask[_N, _M]: ...
        def __eq__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...
        @property
        def __item__(self) -> _S: ...

    else:
        __iter__ = None  # or Python would iterate by indexing with 0, 1, ...


install_comparisons(Mat)


def square_size(m: object, user: str) -> int:
    if not isinstance(m, Mat) or len(set(shape_of(m))) != 1:
        raise StagingError(f"{user} needs a square matrix, not {describe(m)}")
    return shape_of(m)[0]


def square(m: Mat[_N, _N, _S] | EmptySum, user: str) -> Mat[_N, _N, _S]:
    """An argument that must be a square matrix."""
    square_size(m, user)
    assert isinstance(m, Mat)
    return m


def rows_of(m: Mat[Any, Any, Any]) -> list[list[Any]]:
    return [list(row) for row in m._rows()]


if (
    TYPE_CHECKING
):  # The default lets `Mat3(a, b, c)` pass mypy. In a field's type it would be wrong.
    _Open = TypeVar("_Open", bound=Number, default=Any)
else:
    _Open = _S

Mat2: TypeAlias = Mat[Literal[2], Literal[2], _Open]
Mat3: TypeAlias = Mat[Literal[3], Literal[3], _Open]
Mat4: TypeAlias = Mat[Literal[4], Literal[4], _Open]
Mat2f: TypeAlias = Mat[Literal[2], Literal[2], Float32]
Mat3f: TypeAlias = Mat[Literal[3], Literal[3], Float32]
Mat4f: TypeAlias = Mat[Literal[4], Literal[4], Float32]
Mat2d: TypeAlias = Mat[Literal[2], Literal[2], Float64]
Mat3d: TypeAlias = Mat[Literal[3], Literal[3], Float64]
Mat4d: TypeAlias = Mat[Literal[4], Literal[4], Float64]
Mat2i: TypeAlias = Mat[Literal[2], Literal[2], Int32]
Mat3i: TypeAlias = Mat[Literal[3], Literal[3], Int32]
Mat4i: TypeAlias = Mat[Literal[4], Literal[4], Int32]
