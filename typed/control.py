"""The builders that Python's own `if`, `while` and `for` become. They need no source text."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from relalg.staging.capture import builders
from relalg.staging.errors import StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import describe, key_of
from relalg.typed.relations import Relation
from relalg.typed.rows import Rows
from relalg.typed.scalars import Bool, Real

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Real)
_R = TypeVar("_R", bound=Relation)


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
def select(test: Bool, a: _F, b: float) -> _F: ...
@overload
def select(test: Bool, a: float, b: _F) -> _F: ...
@overload
def select(test: Bool, a: _T, b: _T) -> _T: ...
def select(test: Bool, a: Any, b: Any) -> Any:
    """`a` where `test` holds, and `b` elsewhere. Both have been computed."""
    return indexing.choose(test, a, b)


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
