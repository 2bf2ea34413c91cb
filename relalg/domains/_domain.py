"""What all domains share: their data as arrays and files, and their named groups."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from relalg import Array, Bool, Field, Mat, Number, Relation, Set, Store, Vec, fields_of, io

_V = TypeVar("_V", bound=Relation, covariant=True)
_C = TypeVar("_C", bound=Relation, covariant=True)


class Domain(ABC):
    """Tables of one store that make up a shape. A subclass says how they look as a mesh."""

    _store: Store
    _schema: tuple[Any, ...]

    def __repr__(self) -> str:
        sets = [f"{name} {rows!r}" for name, rows in vars(self).items() if isinstance(rows, Set)]
        return f"<{type(self).__name__}: {', '.join(x for x in sets if x[0] != '_')}>"

    @abstractmethod
    def data(self) -> io.MeshData:
        """The points and cells as they are now, with their numeric fields."""

    def piece(self) -> io.MeshData:
        """The cells that this rank owns, with their points. Unless overridden, it is `data()`."""
        return self.data()

    def write(self, path: str | PathLike[str]) -> None:
        """Write `data()` to a file, or `piece()` to `.pvtu`. The suffix chooses the format."""
        io.write(path, self.piece() if names_pieces(path) else self.data())


def store_of(domain: Domain) -> Store:
    return domain._store


def schema_of(domain: Domain) -> tuple[Any, ...]:
    """The user's classes, in the order in which the domain takes them."""
    return domain._schema


def names_pieces(path: object) -> bool:
    return isinstance(path, str | PathLike) and os.fsdecode(path).lower().endswith(".pvtu")


@dataclass(frozen=True, repr=False, eq=False)
class Group(Generic[_V, _C]):
    """The part of a mesh that a file names."""

    vertices: Set[_V]
    """Those that it names, and the corners of its cells and of its marked faces and lines."""
    cells: Set[_C]
    _parts: tuple[str, ...] = dataclass_field(default=(), kw_only=True, repr=False, compare=False)
    """The names of the groups that it merges, if the file has it in several dimensions."""

    if not TYPE_CHECKING:  # a checker would take any name for an attribute

        def __getattribute__(self, name: str) -> Any:
            if name == "vertices" and (parts := self._parts):
                warnings.warn(
                    f"the group {parts[0].rpartition(':')[0]!r} merges parts of the file that "
                    "differ in dimension, and has the vertices of them all. Take those of "
                    f"{' or '.join(f'groups[{part!r}]' for part in parts)}",
                    stacklevel=2,
                )
            return super().__getattribute__(name)

    # A dataclass's own methods would take the vertices, and so warn.
    def __repr__(self) -> str:
        sets = (f"{name.lstrip('_')}={rows!r}" for name, rows in _sets(self).items())
        return f"{type(self).__name__}({', '.join(sets)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _sets(self) == _sets(other)

    def __hash__(self) -> int:
        return hash(tuple(_sets(self).values()))


def _sets(group: object) -> dict[str, Set[Any]]:
    return {name: rows for name, rows in vars(group).items() if isinstance(rows, Set)}


def ids_of(group: Group[Any, Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Its vertices and cells, with no warning if it is merged."""
    return _sets(group)["vertices"].ids(), group.cells.ids()


def numeric_fields(
    store: Store, relation: type[Relation], *, omit: tuple[str, ...] = ()
) -> dict[str, NDArray[Any]]:
    """The values of the fields that hold numbers, vectors or matrices, or several of one type."""
    return read_numeric(store.__getitem__, relation, omit)


def read_numeric(
    read: Callable[[Field[Any, Any]], NDArray[Any]], relation: type[Relation], omit: tuple[str, ...]
) -> dict[str, NDArray[Any]]:
    found = {}
    for name, field in fields_of(relation).items():
        kind = field.kind
        is_array = isinstance(kind, type) and issubclass(kind, Array)
        if name not in omit and (is_array or _is_numeric(kind)):
            values = read(field)
            # An array of keys reads as int32 too, and its ids must not pass for data.
            if values.dtype.names is None and not (is_array and values.dtype == np.int32):
                found[name] = values
    return found


def _is_numeric(kind: Any) -> bool:
    if parts := get_args(kind):
        return all(map(_is_numeric, parts))
    return isinstance(kind, type) and issubclass(kind, Number | Bool | Vec | Mat)
