"""Stages a user's function once for each combination of tables and static arguments."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from relalg.frontend.parameters import Signature
from relalg.frontend.restagings import Restagings
from relalg.frontend.static_arguments import is_gone, weakly_held
from relalg.staging.capture.convert import keep_source
from relalg.staging.collector import collector_paused
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Table
from relalg.staging.stage import Staged
from relalg.typed.relations import redefinition

Resolve = Callable[[Table], Table]
"""Gives the table that a declared one means in some store: itself, or a subclass's."""
Tables = tuple[Table, ...]

_MOST_VARIANTS = 256
_MOST_MEANINGS = 8  # variants with one key, for stores in which its tables mean different things


class Compound(Protocol):
    """Code that is made of several staged functions."""

    @property
    def parts(self) -> Sequence[Staged]: ...


_Key = TypeVar("_Key", bound=Hashable)
_Code = TypeVar("_Code", bound=Staged | Compound)


def parts_of(code: Staged | Compound) -> Sequence[Staged]:
    return (code,) if isinstance(code, Staged) else code.parts


def _fits(code: Staged | Compound, resolve: Resolve) -> bool:
    """Whether each table that the code names still means what it did at staging."""
    return all(resolve(x) is meant for part in parts_of(code) for x, meant in part.tables.items())


class Specialiser(ABC, Generic[_Key, _Code]):
    """A function, and a cache of the variants that were staged from it.

    A variant is used again while its guards hold and its tables mean the same. It is forgotten when
    a field or a global in its key is dropped, or when too many newer ones have been staged.
    """

    # How a message begins, for each row that the function takes, if that is of the wrong relation.
    row_messages: tuple[str, ...] = ("{} runs over rows",)
    warns_of_restaging = True

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name = name or str(getattr(function, "__name__", type(function).__name__))
        self.signature = Signature(self.name, function, len(self.row_messages))
        self.restagings = Restagings(self.name)
        # Other threads and the collector may use it at any time, so it is replaced, never changed.
        self.variants: dict[tuple[Tables, _Key], list[_Code]] = {}
        keep_source(function)

    @abstractmethod
    def stage(self, tables: Tables, key: _Key, resolve: Resolve) -> _Code:
        """Make a new variant, for rows of `tables`."""

    def variant(self, tables: Tables, key: _Key, resolve: Resolve) -> _Code:
        """The code for rows of `tables`, which is staged unless the cache has it."""
        others = []
        for code in self.variants.get((tables, key), ()):
            if not _fits(code, resolve):
                others.append(code)
            elif not any(part.guards.broken() for part in parts_of(code)):
                return code
            elif self.warns_of_restaging:
                self.restagings.note(parts_of(code))
        self._check_relations(tables)
        with collector_paused():
            code = self.stage(tables, key, resolve)
        for thing in weakly_held(key) if (tables, key) not in self.variants else ():
            weakref.finalize(thing, _forget_dropped, weakref.ref(self)).atexit = False
        kept = dict(list(self.variants.items())[-_MOST_VARIANTS:])
        self.variants = kept | {(tables, key): [*others[-_MOST_MEANINGS:], code]}
        return code

    def forget_dropped(self) -> None:
        """Forget the variants whose keys have lost a field or a global."""
        variants = list(self.variants.items())
        self.variants = {key: known for key, known in variants if not is_gone(key[1])}

    def _check_relations(self, tables: Tables) -> None:
        for i, table in enumerate(tables):
            wanted = self.signature.relation(i)
            if wanted is not None and not issubclass(table.relation, wanted):
                raise StagingError(
                    f"{self.row_messages[i].format(self.name)} of {wanted.__name__}, not of {table}"
                    + redefinition(wanted, table.relation)
                )


def _forget_dropped(reference: weakref.ref[Specialiser[Any, Any]]) -> None:
    if (specialiser := reference()) is not None:
        specialiser.forget_dropped()


_S_co = TypeVar("_S_co", bound=Specialiser[Any, Any], covariant=True)


class Decorated(Generic[_S_co]):
    """The base of kernels, joins and operations, each of which wraps a user's function."""

    def __init__(self, specialiser: _S_co) -> None:
        self._specialiser = specialiser
        wrapper: Any = self
        functools.update_wrapper(wrapper, specialiser.function, updated=())

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle it by name, like a function."""
        return self.__qualname__  # type: ignore[attr-defined, no-any-return]


def specialiser_of(decorated: Decorated[_S_co]) -> _S_co:
    """Return the specialiser. This is not a method, so that users do not see it."""
    return decorated._specialiser
