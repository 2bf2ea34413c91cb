"""Declares scratch arrays and counters. Programs name them, and each `Workspace` backs them."""

from __future__ import annotations

import functools
import struct
from typing import Literal, TypeAlias

from relalg.backends.device import word_struct
from relalg.staging.ir.types import Column, Register, Scalar, Table
from relalg.staging.ir.unit import ITEMS

Form: TypeAlias = Literal["records", "planes", "blocks"]


@functools.cache
def array(name: str, *slots: Scalar, form: Form = "records") -> Column:
    """Declare a scratch array, as an array of structs ("records"), a struct of arrays ("planes"),
    or a struct of arrays for each block of items ("blocks")."""
    return Column(name, ITEMS, slots, form)


@functools.cache
def integers(name: str, count: int = 1, form: Form = "records") -> Column:
    return array(name, *[Scalar.I32] * count, form=form)


@functools.cache
def twin(column: Column, role: str) -> Column:
    """Declare a second array of the same form, so that one program can use two such arrays."""
    return array(f"{role} {column}", *map(_scalar, column.slots), form=column.kind)


def _scalar(kind: Scalar | Table) -> Scalar:
    assert isinstance(kind, Scalar)
    return kind


class Counter(Register):
    """A scratch global, into which programs reduce and which the host reads back."""

    @functools.cached_property
    def form(self) -> struct.Struct:
        return word_struct(self.slots)


def new_counter(name: str, *slots: tuple[Scalar, float]) -> Counter:
    """Declare a counter. Each slot is a type, and the value that it is reset to."""
    initial = tuple(kind.dtype.type(value) for kind, value in slots)
    return Counter(name, tuple(kind for kind, _ in slots), initial)
