"""Vectors of a fixed size."""

# The overloads without a body describe methods that are installed at run time.
# mypy: disable-error-code="no-overload-impl"

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import describe
from relalg.typed.scalars import (
    Bool,
    Float32,
    Float64,
    Int32,
    Integer,
    Number,
    NumberAttribute,
    Real,
)
from relalg.typed.tensors import Tensor, became, become, component, converted, each, is_scalar
from relalg.typed.updates import updated

_N = TypeVar("_N", bound=int)
_S = TypeVar("_S", bound=Number)
_S2 = TypeVar("_S2", bound=Number)
_F = TypeVar("_F", bound=Real)
_I = TypeVar("_I", bound=Integer)
_AXES = ("x", "y", "z", "w")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")


class Vec(Tensor, Generic[_N, _S]):
    """`Vec3f(1, 2, 3)`; one part fills them all. Arithmetic is by component."""

    __slots__ = ()

    @overload
    def __init__(self, *parts: _S | Integer | float) -> None: ...
    @overload
    def __init__(
        self, parts: Sequence[_S | Integer | float] | NDArray[Any] | Vec[_N, _S] | Vec[_N, _I], /
    ) -> None: ...
    def __init__(self, *parts: Any) -> None:
        given: Sequence[Any] = parts
        if len(given) == 1 and isinstance(given[0], Vec) and became(self, given[0]):
            return
        if len(given) == 1 and isinstance(given[0], Vec | list | tuple | np.ndarray):
            given = given if is_scalar(given[0]) else list(given[0])
        elif len(given) == 1 and self.__arguments__:
            given = parts * self.__arguments__[0]
        if self.__arguments__ and len(given) != self.__arguments__[0]:
            size = self.__arguments__[0]
            raise StagingError(f"{describe(self)} takes {size} parts or one, not {len(given)}")
        become(self, (len(given),), given)

    def __len__(self) -> int:
        return len(self.__parts__)

    def __iter__(self) -> Iterator[_S]:
        return iter(self.__parts__)

    def __getitem__(self, i: Integer | int) -> _S:
        part: _S = indexing.part(self, i)
        return part

    def __repr__(self) -> str:
        return f"{describe(self)}({', '.join(map(str, self.__parts__))})"

    def astype(self, scalar: type[_S2]) -> Vec[_N, _S2]:
        result: Vec[_N, _S2] = converted(self, scalar)
        return result

    def __with_item__(self, index: Any, value: Any) -> Self:
        return indexing.with_part(self, (index,), component(self, value))

    def __with_attribute__(self, name: str, value: Any) -> Self:
        if name not in _AXES[: len(self)]:
            return super().__with_attribute__(name, value)
        return self.__with_item__(_AXES.index(name), value)

    def __update_item__(self, index: Any, name: str, operand: Any) -> Self | None:
        return updated(self, (index,), name, operand)

    if TYPE_CHECKING:
        x: NumberAttribute[_S]
        y: NumberAttribute[_S]
        z: NumberAttribute[_S]
        w: NumberAttribute[_S]

        def __setitem__(self, i: Integer | int, value: _S | float) -> None: ...
        def __eq__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...
        @property
        def __item__(self) -> _S: ...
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
        def __pow__(self: Vec[_N, _F], other: _F | float) -> Vec[_N, _F]: ...
        def __floordiv__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __and__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __or__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __xor__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __lshift__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...
        def __rshift__(self: Vec[_N, _I], other: Vec[_N, _I] | _I | int) -> Vec[_N, _I]: ...


def _install() -> None:
    def axis(i: int) -> property:
        def get(vector: Vec[Any, Any]) -> Any:
            if i >= len(vector):
                raise AttributeError(f"{describe(vector)} has no component {_AXES[i]}")
            return vector.__parts__[i]

        return property(get)

    def by_component(name: str) -> None:
        function = getattr(operator, f"__{name}__")
        setattr(Vec, f"__{name}__", lambda self, other: each(function, self, other))
        setattr(Vec, f"__r{name}__", lambda self, other: each(function, other, self))

    for i, name in enumerate(_AXES):
        setattr(Vec, name, axis(i))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_BITWISE):
        by_component(name)


_install()

Vec2: TypeAlias = Vec[Literal[2], _S]
Vec3: TypeAlias = Vec[Literal[3], _S]
Vec4: TypeAlias = Vec[Literal[4], _S]
Vec2f: TypeAlias = Vec[Literal[2], Float32]
Vec3f: TypeAlias = Vec[Literal[3], Float32]
Vec4f: TypeAlias = Vec[Literal[4], Float32]
Vec2d: TypeAlias = Vec[Literal[2], Float64]
Vec3d: TypeAlias = Vec[Literal[3], Float64]
Vec4d: TypeAlias = Vec[Literal[4], Float64]
Vec2i: TypeAlias = Vec[Literal[2], Int32]
Vec3i: TypeAlias = Vec[Literal[3], Int32]
Vec4i: TypeAlias = Vec[Literal[4], Int32]
