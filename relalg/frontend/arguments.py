"""Checks a launch's arguments, and splits each into a static shape and run-time numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from relalg.frontend.annotations import Choice, Expected, FieldOrGlobal, Fixed, Maybe, Repeated
from relalg.frontend.static_arguments import ArgumentKey, Constant, Shape
from relalg.runtime.context import Context
from relalg.runtime.host import Handle
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.types import NO_ROW
from relalg.staging.tracing.guards import same
from relalg.staging.tracing.promotion import operand
from relalg.staging.tracing.symbols import Symbol, describe, known_value
from relalg.typed import arrays, kinds
from relalg.typed.fields import Field, column_of
from relalg.typed.globals import global_kind
from relalg.typed.kinds import KeyKind, Kind, Product, ScalarKind

MAX_ITEMS = 1024  # in one container: each becomes a parameter of its own
MAX_NESTED_ITEMS = 16_384  # in all the containers of one argument
MAX_DEPTH = 32


class Splitter:
    """Takes one argument apart. Its numbers and rows go to the end of `found`."""

    def __init__(self, context: Context, place: str, found: list[Any]) -> None:
        self._context, self._place, self._found = context, place, found
        self._depth = self._items = 0

    def split(self, value: Any, expected: Expected) -> Shape:
        match expected:
            case None:
                return self._inferred(value)
            case type():
                return self._weak(value, expected)
            case FieldOrGlobal():
                return self._field_or_global(value, expected)
            case Choice(values):
                if not any(same(value, allowed) for allowed in values):
                    choices = " or ".join(map(repr, values))
                    raise StagingError(f"{self._place} must be {choices}, not {value!r}")
                return Constant(value)
            case Maybe(inner):
                return Constant(None) if value is None else self.split(value, inner)
            case Fixed(items):
                value = self._listed(value)
                if not isinstance(value, tuple | list) or len(value) != len(items):
                    raise self._refuse(f"a tuple of {len(items)}", value)
                return self._group(tuple(value) if isinstance(value, list) else value, items)
            case Repeated(item):
                value = self._listed(value)
                if isinstance(value, tuple | list | dict):
                    return self._group(value, [item] * len(value))
                if not isinstance(value, Iterable):
                    raise self._refuse("a sequence", value)
                return self._inferred(value)
            case _:
                return self._typed(value, expected)

    def _refuse(self, wanted: object, value: object) -> StagingError:
        return StagingError(f"{self._place} must be {wanted}, not {describe(value)}")

    def _weak(self, value: Any, python: type[Any]) -> Shape:
        number = operand(_plain(value))
        if number is None or (python is int and isinstance(number, float)):
            raise self._refuse("a float" if python is float else "an int", value)
        limit = 2**63 if python is int else 2**1023
        if isinstance(number, int) and not -limit <= number < limit:
            raise DataError(f"{self._place} does not fit in 64 bits")
        self._found.append(python(number))
        return python

    def _field_or_global(self, value: Any, wanted: FieldOrGlobal) -> Shape:
        if not isinstance(value, wanted.cls):
            raise self._refuse(f"a {wanted.cls.__name__}", value)
        if wanted.relation is not None:
            ours, theirs = wanted.relation, value.relation
            if not (issubclass(ours, theirs) or issubclass(theirs, ours)):
                raise StagingError(
                    f"{self._place} must be a field of {ours.__name__}, not {value!r}"
                )
        held = column_of(value).kind if isinstance(value, Field) else global_kind(value)
        # A key may lead to a subclass of the relation named, which staging sorts out.
        if wanted.kind is not None and wanted.kind != held and not _has_keys(wanted.kind):
            raise StagingError(f"{self._place} must hold {wanted.kind}, but {value!r} holds {held}")
        return Constant(value)

    def _typed(self, value: Any, kind: Kind) -> Shape:
        leaves = kinds.leaves(kind)
        if isinstance(kind, Product) and kind.cls is tuple:
            items = self._listed(value)
            if not isinstance(items, tuple | list) or len(items) != len(kind.parts):
                raise self._refuse(kind, value)
            for item, part in zip(items, kind.parts, strict=True):
                self._typed(item, part)
        elif isinstance(value, list | tuple | np.ndarray) and not _has_keys(kind):
            slots = arrays.checked_slots(kind, value, (), self._place)
            pairs = zip(slots, leaves, strict=True)
            self._found += [x.astype(arrays.dtype_of(leaf)).item() for x, leaf in pairs]
        else:
            for leaf, part in zip(leaves, self._parts(value, kind), strict=True):
                is_number = isinstance(leaf, ScalarKind)
                self._found.append(_plain(part) if is_number else self._row(part, leaf))
        return kind

    def _parts(self, value: Any, kind: Kind) -> list[Any]:
        try:
            return list(kinds.split(kind, value, self._place))
        except StagingError as error:
            if self._place in str(error):
                raise
            raise DataError(f"{self._place}: {error}") from None  # a number that does not fit

    def _row(self, row: Any, wanted: Any) -> Handle | int:
        if row is None:
            return NO_ROW
        handle = row.__row__
        if not isinstance(handle, Handle) or handle.context is not self._context:
            raise DataError(f"{self._place} is a row of another store")
        if handle.rows.table is not self._context.storage.resolve(wanted.type):
            raise self._refuse(wanted, row)
        _ = handle.position  # which refuses a row that has gone
        return handle

    def _inferred(self, value: Any) -> Shape:
        value = self._listed(value)
        if isinstance(value, np.generic):
            value = float(value) if isinstance(value, np.floating) else value.item()
        if type(value) in (int, float):
            return self._weak(value, type(value))
        if isinstance(value, tuple | list | dict):
            return self._group(value, [None] * len(value))
        if isinstance(value, set | bytearray):  # a change to it would go unseen
            raise StagingError(f"{self._place} is a {describe(value)}. Pass a tuple")
        annotation = kinds.annotation_of(value)
        if annotation is None:
            return Constant(value)
        return self._typed(value, kinds.kind_of(annotation))

    def _listed(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        self._check_size(value.size)
        return value.tolist()

    def _check_size(self, count: int) -> None:
        if count > MAX_ITEMS:
            raise DataError(f"{self._place} has over {MAX_ITEMS} items. Put them in a table")

    def _group(self, value: Any, expected: Iterable[Expected]) -> Shape:
        self._check_size(len(value))
        self._items += len(value)
        if self._items > MAX_NESTED_ITEMS:
            raise DataError(
                f"{self._place} has over {MAX_NESTED_ITEMS:,} items in all. Put them in a table"
            )
        if self._depth == MAX_DEPTH:
            raise DataError(f"{self._place} holds itself, or is nested over {MAX_DEPTH} deep")
        names, items = (tuple(value), value.values()) if isinstance(value, dict) else ((), value)
        self._depth += 1
        shapes = tuple(map(self.split, items, expected))
        self._depth -= 1
        return ArgumentKey(type(value), shapes, names)


def _plain(value: Any) -> Any:
    return known_value(value) if isinstance(value, Symbol) else value


def _has_keys(kind: Kind) -> bool:
    return any(isinstance(leaf, KeyKind) for leaf in kinds.leaves(kind))
