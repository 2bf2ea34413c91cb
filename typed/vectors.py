"""Vectors of a fixed size."""

# The overloads without a body describe methods that are installed at run time.
# mypy: disable-error-code="no-overload-impl, overload-overlap"

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from relalg.staging.errors import StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import Composite, InArrays, describe
from relalg.typed import blocks
from relalg.typed.generic import specialised
from relalg.typed.masks import Mask, install_comparisons
from relalg.typed.scalars import Bool, Float32, Float64, Int32, Integer, Number, Real
from relalg.typed.swizzles import POSITIONS, NoSuchComponent, Swizzles, with_swizzle
from relalg.typed.tensors import (
    Tensor,
    became,
    become,
    component,
    converted,
    each,
    folded,
    is_looped,
    is_scalar,
    scalar_type,
)

_N = TypeVar("_N", bound=int)
_K = TypeVar("_K", bound=int)
_S = TypeVar("_S", bound=Number)
_S2 = TypeVar("_S2", bound=Number)
_F = TypeVar("_F", bound=Real)
_I = TypeVar("_I", bound=Integer)
# Indices are bounds and not plain types, since mypy would find an index of Any ambiguous.
_Index = TypeVar("_Index", bound=Integer | int)
_Slice = TypeVar("_Slice", bound=slice)
_Past2 = TypeVar("_Past2", bound=Literal[2, 3, 4, -3])
_Past3 = TypeVar("_Past3", bound=Literal[3, 4, -4])
_Past4 = TypeVar("_Past4", bound=Literal[4, -5])
_Unsized = TypeVar("_Unsized", bound="Vec[Literal[0], Any]")
_Part: TypeAlias = Number | float
_BITWISE = ("and", "or", "xor", "lshift", "rshift")

EmptySum: TypeAlias = Literal[0]  # to a checker, `sum` of vectors or matrices may also give this


class WrongNumberOfParts:
    """To a checker, what `Vec3f(1, 2)` gives. It fits no use of a vector."""


class Vec(
    Tensor,
    Swizzles[_N, _S, "Vec[Literal[2], _S]", "Vec[Literal[3], _S]", "Vec[Literal[4], _S]"],
    Generic[_N, _S],
):
    """`Vec3f(1, 2, 3)` or `Vec4f(v, 1)`; one number fills it. Arithmetic is by component."""

    __slots__ = ()

    # mypy does not choose an overload by the class's size, so these say what the parts make.
    @overload
    def __init__(self: Vec[Literal[2], _S], x: float, y: float, /) -> None: ...
    @overload
    def __init__(self: Vec[Literal[3], _S], x: float, y: float, z: float, /) -> None: ...
    @overload
    def __init__(self: Vec[Literal[4], _S], x: float, y: float, z: float, w: float, /) -> None: ...
    @overload
    def __init__(self, *parts: _S | Integer | float) -> None: ...
    @overload
    def __init__(
        self, parts: Sequence[_S | Integer | float] | NDArray[Any] | Vec[_N, _S] | Vec[_N, _I], /
    ) -> None: ...
    @overload
    def __init__(
        self,
        first: _S | Integer | float | Vec[Any, _S] | Vec[Any, _I],
        second: _S | Integer | float | Vec[Any, _S] | Vec[Any, _I],
        /,
        *others: _S | Integer | float | Vec[Any, _S] | Vec[Any, _I],
    ) -> None: ...
    def __init__(self, *parts: Any) -> None:
        given: Sequence[Any] = parts
        if len(given) == 1 and isinstance(given[0], Vec) and became(self, given[0]):
            return
        if len(given) == 1 and isinstance(given[0], Vec | list | tuple | np.ndarray):
            given = given if is_scalar(given[0]) else list(given[0])
        elif len(given) == 1 and self.__arguments__:
            given = parts * self.__arguments__[0]
        elif any(isinstance(part, Vec) for part in parts):
            self._concatenate(parts)
            return
        self._need_size(len(given))
        become(self, (len(given),), given)

    def _need_size(self, count: int) -> None:
        if self.__arguments__ and count != (size := self.__arguments__[0]):
            raise StagingError(f"{describe(self)} takes {size} parts or one, not {count}")

    def _concatenate(self, pieces: Sequence[Any]) -> None:
        runs = [piece.__parts__ if isinstance(piece, Vec) else [piece] for piece in pieces]
        *starts, size = itertools.accumulate(map(len, runs), initial=0)
        self._need_size(size)
        if not is_looped(size, *pieces) or not any(isinstance(run, InArrays) for run in runs):
            become(self, (size,), list(itertools.chain(*runs)))
            return
        # The first part of each piece settles the precision, and is checked against it.
        firsts = specialised(Vec, len(runs), scalar_type(self)) if self.__arguments__ else Vec
        scalar = scalar_type(firsts(*(run[0] for run in runs)))
        whole = specialised(Vec, size, scalar)(0)
        for start, run, piece in zip(starts, runs, pieces, strict=True):
            part = piece.astype(scalar) if isinstance(piece, Vec) else scalar(piece)
            whole = blocks.with_block(whole, [blocks.Span(start, len(run))], part)
        if not became(self, whole):
            become(self, (size,), list(whole))

    def __len__(self) -> int:
        return len(self.__parts__)

    def __iter__(self) -> Iterator[_S]:
        return iter(self.__parts__)

    # Generic code may use any index, so these single out the constants that are out of range. The
    # first two take an index or a size of Any, and the last keeps mypy from calling that ambiguous.
    @overload
    def __getitem__(self, i: _I) -> _S: ...
    @overload
    def __getitem__(self: Vec[Literal[0], _S], i: _Index) -> _S: ...
    @overload
    def __getitem__(self: Vec[Literal[2], _S], i: _Past2) -> NoSuchComponent: ...
    @overload
    def __getitem__(self: Vec[Literal[3], _S], i: _Past3) -> NoSuchComponent: ...
    @overload
    def __getitem__(self: Vec[Literal[4], _S], i: _Past4) -> NoSuchComponent: ...
    @overload
    def __getitem__(self, i: _Index) -> _S: ...
    @overload
    def __getitem__(self, i: _Slice) -> Vec[Any, _S]: ...
    @overload
    def __getitem__(*_: Any, never: Never) -> _S: ...
    def __getitem__(self, i: Any) -> Any:  # type: ignore[misc]
        if isinstance(i, slice):
            return blocks.block(Vec, self, blocks.spans(self, [i]))
        return indexing.part(self, i)

    def segment(self, kind: type[Vec[_K, _S]], start: Integer | int) -> Vec[_K, _S]:
        """The slice from `start` that has the size of `kind`."""
        return blocks.block(Vec, self, blocks.spans_of_kind(self, kind, [start]))

    def __matmul__(self, other: Vec[_N, _S] | EmptySum) -> _S:
        """The inner product."""
        if isinstance(other, Composite) and hasattr(other, "__rmatmul__"):
            return NotImplemented
        if not isinstance(other, Vec):
            raise StagingError(f"there is no {describe(self)} @ {describe(other)}. To scale, use *")
        result: _S = folded(operator.add, lambda x: x, each(operator.mul, self, other))
        return result

    def __repr__(self) -> str:
        return f"{describe(self)}({', '.join(map(str, self.__parts__))})"

    def astype(self, scalar: type[_S2]) -> Vec[_N, _S2]:
        result: Vec[_N, _S2] = converted(self, scalar)
        return result

    def __with_item__(self, index: Any, value: Any) -> Self:
        if isinstance(index, slice):
            return blocks.with_block(self, blocks.spans(self, [index]), value)
        return indexing.with_part(self, (index,), component(self, value))

    def __with_attribute__(self, name: str, value: Any) -> Self:
        if name not in POSITIONS:
            return super().__with_attribute__(name, value)
        result: Self = with_swizzle(self, name, value)
        return result

    def __addressed_block__(self, index: Any) -> blocks.AddressedBlock | None:
        return blocks.AddressedBlock.of(self, [index])

    if TYPE_CHECKING:
        # pyright reads these, which single out the wrong counts. No vector has size 0: that
        # overload takes a size that is not known.
        @overload
        def __new__(cls: type[_Unsized], *parts: Any) -> _Unsized: ...
        @overload
        def __new__(  # type: ignore[misc]
            cls: type[Vec3[Any] | Vec4[Any]], x: _Part, y: _Part, /
        ) -> WrongNumberOfParts: ...
        @overload
        def __new__(  # type: ignore[misc]
            cls: type[Vec2[Any] | Vec4[Any]], x: _Part, y: _Part, z: _Part, /
        ) -> WrongNumberOfParts: ...
        @overload
        def __new__(  # type: ignore[misc]
            cls: type[Vec2[Any] | Vec3[Any]], x: _Part, y: _Part, z: _Part, w: _Part, /
        ) -> WrongNumberOfParts: ...
        @overload
        def __new__(cls, *parts: Any, **named: Any) -> Self: ...
        @overload
        def __setitem__(self, i: Integer | int, value: _S | float) -> None: ...
        @overload
        def __setitem__(self, i: slice, value: Vec[Any, _S] | _S | float) -> None: ...
        def __lt__(self, other: Vec[_N, _S] | _S | float) -> Mask[_N]: ...
        def __le__(self, other: Vec[_N, _S] | _S | float) -> Mask[_N]: ...
        def __gt__(self, other: Vec[_N, _S] | _S | float) -> Mask[_N]: ...
        def __ge__(self, other: Vec[_N, _S] | _S | float) -> Mask[_N]: ...
        def __eq__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...
        @property
        def __item__(self) -> _S: ...
        @overload
        def __size__(self) -> _N: ...
        @overload
        def __size__(self) -> Literal[2, 3]: ...  # type: ignore[overload-cannot-match]
        @overload
        def __add__(
            self: Vec[_N, _F], other: Vec[_N, _F] | _F | Integer | float
        ) -> Vec[_N, _F]: ...
        @overload
        def __add__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        @overload
        def __sub__(
            self: Vec[_N, _F], other: Vec[_N, _F] | _F | Integer | float
        ) -> Vec[_N, _F]: ...
        @overload
        def __sub__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        @overload
        def __mul__(
            self: Vec[_N, _F], other: Vec[_N, _F] | _F | Integer | float
        ) -> Vec[_N, _F]: ...
        @overload
        def __mul__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        @overload
        def __radd__(self: Vec[_N, _F], other: _F | Integer | float) -> Vec[_N, _F]: ...
        @overload
        def __radd__(self: Vec[_N, _I], other: _I | int) -> Vec[_N, _I]: ...
        @overload
        def __rsub__(self: Vec[_N, _F], other: _F | Integer | float) -> Vec[_N, _F]: ...
        @overload
        def __rsub__(self: Vec[_N, _I], other: _I | int) -> Vec[_N, _I]: ...
        @overload
        def __rmul__(self: Vec[_N, _F], other: _F | Integer | float) -> Vec[_N, _F]: ...
        @overload
        def __rmul__(self: Vec[_N, _I], other: _I | int) -> Vec[_N, _I]: ...
        @overload
        def __truediv__(self: Vec[_N, _F], other: Vec[_N, _F]) -> Vec[_N, _F]: ...
        @overload
        def __truediv__(self: Vec[_N, _F], other: _F | Integer | float) -> Vec[_N, _F]: ...
        def __rtruediv__(self: Vec[_N, _F], other: _F | Integer | float) -> Vec[_N, _F]: ...
        @overload
        def __mod__(
            self: Vec[_N, _F], other: Vec[_N, _F] | _F | Integer | float
        ) -> Vec[_N, _F]: ...
        @overload
        def __mod__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __pow__(self: Vec[_N, _F], other: Vec[_N, _F] | _F | float) -> Vec[_N, _F]: ...
        @overload
        def __floordiv__(
            self: Vec[_N, _F], other: Vec[_N, _F] | _F | Integer | float
        ) -> Vec[_N, _F]: ...
        @overload
        def __floordiv__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __and__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __or__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __xor__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __lshift__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __rshift__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...


def _install() -> None:
    def by_component(name: str) -> None:
        function = getattr(operator, f"__{name}__")
        setattr(Vec, f"__{name}__", lambda self, other: each(function, self, other))
        setattr(Vec, f"__r{name}__", lambda self, other: each(function, other, self))

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_BITWISE):
        by_component(name)
    install_comparisons(Vec)


_install()

if (
    TYPE_CHECKING
):  # The default lets `Vec3(x, y, z)` pass mypy. In a field's type it would be wrong.
    _Open = TypeVar("_Open", bound=Number, default=Any)
else:
    _Open = _S

Vec2: TypeAlias = Vec[Literal[2], _Open]
Vec3: TypeAlias = Vec[Literal[3], _Open]
Vec4: TypeAlias = Vec[Literal[4], _Open]
Vec2f: TypeAlias = Vec[Literal[2], Float32]
Vec3f: TypeAlias = Vec[Literal[3], Float32]
Vec4f: TypeAlias = Vec[Literal[4], Float32]
Vec2d: TypeAlias = Vec[Literal[2], Float64]
Vec3d: TypeAlias = Vec[Literal[3], Float64]
Vec4d: TypeAlias = Vec[Literal[4], Float64]
Vec2i: TypeAlias = Vec[Literal[2], Int32]
Vec3i: TypeAlias = Vec[Literal[3], Int32]
Vec4i: TypeAlias = Vec[Literal[4], Int32]
