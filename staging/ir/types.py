"""The IR's types, and the names by which it refers to a store's data."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np


class Scalar(Enum):
    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F32 = "float32"
    F64 = "float64"

    def __init__(self, name: str) -> None:
        self.dtype: np.dtype[Any] = np.dtype(name)
        self.bits = 8 * self.dtype.itemsize
        self.is_float = self.dtype.kind == "f"
        self.is_integer = self.dtype.kind in "iu"
        self.is_signed = self.dtype.kind == "i"
        self.lowest = -(1 << (self.bits - 1)) if self.is_signed else 0
        self.highest = self.lowest + (1 << self.bits) - 1

    __hash__ = object.__hash__  # an enumeration's own is written in Python

    def __str__(self) -> str:
        """The name that users know: Float32, UInt8."""
        return self.dtype.name.capitalize().replace("Uint", "UInt")


class RowBase:
    """A row. Its one attribute of ours is a dunder, so that completion shows only the schema."""

    __slots__ = ("__row__",)
    __row__: Any  # a `Key` in a kernel; on the host, a handle from the store


@dataclass(frozen=True, eq=False)
class Table:
    """A relation. As a type, a key to one of its rows."""

    name: str
    relation: type[Any]
    periodic: tuple[bool, ...] = ()  # an entry for each axis of a grid
    is_sparse: bool = False

    @property
    def is_grid(self) -> bool:
        """Whether it is a dense one. To a device, a sparse grid is a plain table with holes."""
        return bool(self.periodic) and not self.is_sparse

    @property
    def is_internal(self) -> bool:
        """Whether it is the library's own, and in no schema."""
        return self.relation is RowBase

    @property
    def axes(self) -> int:
        """How many a grid has, dense or sparse. Any other table has none."""
        return len(self.periodic)

    def __str__(self) -> str:
        return self.name


Type: TypeAlias = Scalar | Table

NO_ROW = -1  # a key that is None, or was never set


def stored_as(kind: Type) -> Scalar:
    return Scalar.I32 if isinstance(kind, Table) else kind


@dataclass(eq=False)
class Column:
    """A field, flattened to one slot for each scalar or key in its value."""

    name: str
    table: Table
    slots: tuple[Type, ...]
    kind: Any  # how slots make up the value; only the floors above look inside

    def __str__(self) -> str:
        return self.name


@dataclass(eq=False)
class Register:
    """A global, flattened like a column."""

    name: str
    slots: tuple[Scalar, ...]
    initial: tuple[Any, ...]
    is_read_only: bool = False  # for users
    has_global: bool = False  # else no user can reach it

    @classmethod
    def zeros(cls, name: str, kind: Scalar, slots: int = 1) -> Register:
        return cls(name, (kind,) * slots, (kind.dtype.type(0),) * slots)

    @functools.cached_property
    def blank(self) -> bytes:
        """The initial value as devices hold it, with 8 bytes for each slot."""
        return b"".join(value.tobytes().ljust(8, b"\0") for value in self.initial)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Inverse:
    """The rows of a table that hold a given row in any of these key slots."""

    keys: tuple[tuple[Column, int], ...]

    @property
    def table(self) -> Table:
        return self.keys[0][0].table

    def __str__(self) -> str:
        return "inverse(" + ", ".join(f"{column}[{slot}]" for column, slot in self.keys) + ")"
