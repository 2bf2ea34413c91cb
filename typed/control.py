"""The builders that Python's own `if`, `while` and `for` become. They need no source text."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from relalg.staging.capture import builders
from relalg.staging.errors import StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import describe, key_of
from relalg.typed.masks import Mask
from relalg.typed.matrices import Mat
from relalg.typed.relations import Relation
from relalg.typed.rows import Rows
from relalg.typed.scalars import Bool, Number, Real
from relalg.typed.tensors import Tensor, build, component, mapped, need_alike, shape_of
from relalg.typed.vectors import Vec

_T = TypeVar("_T")
_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_R = TypeVar("_R", bound=Relation)
# As bounds, so that mypy takes a test of Any for a Bool, and does not find it ambiguous.
_Test = TypeVar("_Test", bound=Bool)
_OfVec = TypeVar("_OfVec", bound="Mask[Any]")
_OfMat = TypeVar("_OfMat", bound="Mask[Any, Any]")


class Var(Generic[_T]):
    """A variable of one row's run, which keeps its `value` across the builders' blocks."""

    __slots__ = ("_variable",)

    def __init__(self, initial: _T) -> None:
        self._variable = builders.BuilderVariable(initial)

    @property
    def value(self) -> _T:
        return cast(_T, self._variable.get())

    @value.setter
    def value(self, value: _T) -> None:
        self._variable.set(value)

    def __advice__(self) -> str:
        return "Use its `value`"

    if not TYPE_CHECKING:

        def __bool__(self):
            raise StagingError("a Var is neither true nor false. Use its `value`")


@overload
def select(test: _Test, a: _F, b: float) -> _F: ...
@overload
def select(test: _Test, a: float, b: _F) -> _F: ...
@overload
def select(test: _Test, a: _T, b: _T) -> _T: ...
@overload
def select(test: Mask[_N], a: Vec[_N, _S], b: Vec[_N, _S] | _S | float) -> Vec[_N, _S]: ...
@overload
def select(test: Mask[_N], a: _S | float, b: Vec[_N, _S]) -> Vec[_N, _S]: ...
@overload
def select(test: _OfVec, a: _S | float, b: _S | float) -> Vec[Any, _S]: ...
@overload
def select(
    test: Mask[_N, _M], a: Mat[_N, _M, _S], b: Mat[_N, _M, _S] | _S | float
) -> Mat[_N, _M, _S]: ...
@overload
def select(test: Mask[_N, _M], a: _S | float, b: Mat[_N, _M, _S]) -> Mat[_N, _M, _S]: ...
@overload
def select(test: _OfMat, a: _S | float, b: _S | float) -> Mat[Any, Any, _S]: ...
def select(test: Any, a: Any, b: Any) -> Any:
    """`a` where `test` holds, and `b` elsewhere. Both have been computed.

    A mask chooses each component by itself.
    """
    return _by_component(test, a, b) if isinstance(test, Mask) else indexing.choose(test, a, b)


def _by_component(mask: Mask[*tuple[Any, ...]], *sides: Any) -> Tensor:
    shape, numbers = shape_of(mask), [side for side in sides if isinstance(side, Number)]
    if any(isinstance(side, Tensor) for side in sides):
        like = need_alike(*sides)
    elif numbers:
        like = build(Mat if shape[1:] else Vec, shape, numbers[:1] * len(mask.__parts__))
    else:
        raise StagingError(
            f"select by a mask needs a vector, a matrix or a number with a precision, not "
            f"{' and '.join(map(describe, sides))}. Write one as Vec3f(1) or Float32(1)"
        )
    if shape_of(like) != shape:
        raise StagingError(f"a {describe(mask)} cannot select from a {describe(like)}")
    fitted = (side if isinstance(side, Tensor) else component(like, side) for side in sides)
    return like.__assemble__(mapped(indexing.choose, mask, *fitted))


def is_none(key: Relation | None) -> Bool:
    if key is not None and not isinstance(key, Relation):
        raise StagingError(f"is_none needs a key, not {describe(key)}")
    symbolic = key_of(key)
    return symbolic.is_none() if symbolic else key is None  # type: ignore[return-value]


def when(test: Bool) -> AbstractContextManager[None, bool]:
    """A block that runs on the rows where `test` holds."""
    return builders.Block("when", builders.when(test))


def otherwise() -> AbstractContextManager[None, bool]:
    """A block that runs on the rows which the `when` just before it left out."""
    return builders.Block("otherwise", builders.otherwise())


def loop_while(test: Callable[[], Bool]) -> AbstractContextManager[None]:
    """A block that repeats as long as `test()` holds."""
    return builders.Block("loop_while", builders.loop_while(test))


def for_each(rows: Rows[_R]) -> AbstractContextManager[_R]:
    """A block that runs for each row of a query."""
    return builders.Block("for_each", builders.for_each(rows))
