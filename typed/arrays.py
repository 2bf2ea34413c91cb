"""Values as NumPy arrays: their dtype and shape, and the checks on data that is loaded."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Scalar, stored_as
from relalg.staging.tracing.promotion import operand
from relalg.staging.tracing.symbols import Symbol, describe, known_value
from relalg.typed import kinds
from relalg.typed.generic import CompositeValue
from relalg.typed.kinds import KeyKind, Kind, Leaf, Product
from relalg.typed.packed import Packed
from relalg.typed.relations import Relation, row_id
from relalg.typed.scalars import Number
from relalg.typed.tensors import Tensor

# A checker takes a list of ints and floats, or of rows and None, for one of objects.
Data: TypeAlias = (
    ArrayLike | Number | CompositeValue | Relation | Sequence[object] | Mapping[str, Any] | None
)
"""What can be loaded into a field or a global."""


def dtype_of(kind: Kind) -> np.dtype[Any]:
    """The dtype of one value, laid out as C would. NumPy unfolds a subarray into axes."""
    return kind.dtype if isinstance(kind, Product) else stored_as(kind.type).dtype


def slot_views(kind: Kind, array: NDArray[Any], axes: int) -> Iterator[NDArray[Any]]:
    """A view for each slot of an array of values, whose first `axes` axes count rows."""
    if not isinstance(kind, Product):
        yield array
        return
    rows = (slice(None),) * axes
    picks: Sequence[Any] = kind.dtype.names or [
        (*rows, *i, ...) for i in itertools.product(*map(range, kind.shape))
    ]
    for part, pick in zip(kind.parts, picks, strict=True):
        yield from slot_views(part, array[pick], axes)


def slot_offsets(kind: Kind) -> list[int]:
    """Where each slot lies in a value of `dtype_of(kind)`."""
    one = np.empty(1, dtype_of(kind))
    return [view.ctypes.data - one.ctypes.data for view in slot_views(kind, one, 1)]


def checked_slots(kind: Kind, data: Any, rows: tuple[int, ...], place: str) -> list[NDArray[Any]]:
    """For each slot, an array of shape `rows` whose numbers fit it. The ranges of keys remain."""
    if isinstance(kind, Product) and dtype_of(kind).base.names:
        columns = columns_of(kind, data, rows, place)
        if columns is None:
            return _from_objects(kind, _records(kind, data, len(rows), place), rows, place)
        pairs = zip(kind.parts, columns, strict=True)
        return [slot for part, column in pairs for slot in checked_slots(part, column, rows, place)]
    if isinstance(data, CompositeValue):
        return _from_objects(kind, _records(kind, data, 0, place), rows, place)
    array, shape = _as_array(kind, data, len(rows), place), rows + dtype_of(kind).shape
    if array.size == 0 and 0 in rows:
        array = np.zeros(shape, np.int8)
    slots = list(slot_views(kind, _broadcast(array, shape, place), len(rows)))
    if array.dtype == object:
        return _from_objects(kind, np.stack(slots, -1), rows, place)
    for leaf in set(kinds.leaves(kind)):
        _check_fit(leaf, array, place)
    return slots


def checked_numbers(
    kind: Kind, data: Any, rows: tuple[int, ...], place: str
) -> NDArray[Any] | None:
    """The data as one array, for a kind whose numbers have one type. None if it holds objects."""
    if isinstance(data, CompositeValue):
        return None
    if (array := _as_array(kind, data, len(rows), place)).dtype == object:
        return None
    whole = _broadcast(array, rows + dtype_of(kind).shape, place)
    _check_fit(kinds.leaves(kind)[0], array, place)
    return whole


def _broadcast(array: NDArray[Any], shape: tuple[int, ...], place: str) -> NDArray[Any]:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise DataError(f"{place} has shape {shape}, but the data has {array.shape}") from None


def _holds_integers(kind: Kind) -> bool:
    return any(stored_as(leaf.type).is_integer for leaf in kinds.leaves(kind))


def _is_masked(data: object) -> bool:
    if "numpy.ma" not in sys.modules:  # naming it would import it, for a third of a first call
        return False
    return isinstance(data, np.ma.MaskedArray) and bool(np.ma.is_masked(data))


def _as_array(kind: Kind, data: Any, axes: int, place: str) -> NDArray[Any]:
    """Data for `axes` axes of rows."""
    if _is_masked(data):
        raise DataError(f"{place} cannot hold masked values. Fill them first")
    try:
        array = np.asarray(data)
        # NumPy turns a list's integers into floats, where no integer type holds the whole list.
        may_round = isinstance(data, list | tuple) and array.dtype.kind == "f"
        if may_round and _holds_integers(kind) and (abs(array) >= 2.0**53).any():
            array = np.asarray(data, object)
    except (ValueError, TypeError) as error:
        raise DataError(f"the data for {place} is no array of numbers: {error}") from None
    if array.dtype.kind not in "biufO":
        raise DataError(f"{place} holds numbers, but the data has dtype {array.dtype}")
    while isinstance(kind, Product):
        if issubclass(kind.cls, Packed):
            return kind.cls.__packed__(array, axes, place)
        axes, kind = axes + len(kind.shape), kind.parts[0]
    return array


def columns_of(kind: Product, data: Any, rows: tuple[int, ...], place: str) -> list[Any] | None:
    """The data for each part, if it comes as a structured array or as a dict."""
    if isinstance(data, np.void):
        data = np.asarray(data)
    given = (
        list(data)
        if isinstance(data, Mapping)
        else getattr(getattr(data, "dtype", None), "names", None)
    )
    if given is None:
        return None
    names = kind.dtype.names
    if names is None and isinstance(data, np.ndarray):
        return list(np.moveaxis(_broadcast(data, rows + kind.dtype.shape, place), len(rows), 0))
    if names is None or set(given) != set(names):
        raise DataError(f"{place} holds {kind}, with the members {names}, not {tuple(given)}")
    return [data[name] for name in names]


def _records(kind: Kind, data: Any, axes: int, place: str) -> NDArray[Any]:
    """Python values, in lists up to `axes` deep, as an array whose last axis counts slots."""
    if axes and isinstance(data, list):
        inner = [_records(kind, item, axes - 1, place) for item in data]
        if len({array.shape for array in inner}) > 1:
            raise DataError(f"the lists for {place} differ in length")
        return np.stack(inner) if inner else np.empty((0, len(kinds.leaves(kind))), object)
    return np.fromiter(_flattened(kind, data, place), object)


def _flattened(kind: Kind, value: Any, place: str) -> Iterator[Any]:
    """The item for each slot of one value. As in NumPy, a tuple is a record."""
    if not isinstance(kind, Product):
        yield value
        return
    parts: Sequence[Any] = ()
    if isinstance(value, CompositeValue):
        parts = value.__parts__ if kinds.is_instance(kind, value) else ()
    elif issubclass(kind.cls, Tensor | Packed):
        parts = list(_broadcast(_as_array(kind, value, 0, place), kind.shape, place).flat)
    elif isinstance(value, int | float) and value == 0:
        parts = [None if getattr(part, "nullable", False) else 0 for part in kind.parts]
    elif isinstance(value, tuple | list) or np.ndim(value) > 0:
        parts = value
    else:
        parts = columns_of(kind, value, (), place) or ()
    if len(parts) != len(kind.parts):
        raise DataError(f"{place} holds {kind}, not {describe(value)}")
    for part, item in zip(kind.parts, parts, strict=True):
        yield from _flattened(part, item, place)


def _from_objects(
    kind: Kind, items: NDArray[Any], rows: tuple[int, ...], place: str
) -> list[NDArray[Any]]:
    """Checked slots, from an array of Python objects whose last axis counts slots."""
    slots = []
    for i, leaf in enumerate(kinds.leaves(kind)):
        column, dtype = items[..., i], stored_as(leaf.type).dtype
        with np.errstate(over="ignore"):
            numbers = np.array([_number(leaf, item, place) for item in column.flat], dtype)
        slots.append(_broadcast(numbers.reshape(column.shape), rows, place))
    return slots


def _number(leaf: Leaf, item: Any, place: str) -> float:
    """What a slot keeps for a Python object."""
    if isinstance(leaf, KeyKind):
        if item is None and leaf.nullable:
            return NO_ROW
        if isinstance(item, leaf.type.relation):
            return int(row_id(item))
    number = operand(known_value(item) if isinstance(item, Symbol) else item)
    if not isinstance(number, int | float) or (isinstance(leaf, KeyKind) and type(number) is bool):
        raise DataError(f"{place} holds {leaf}, not {describe(item)}")
    scalar = stored_as(leaf.type)
    if scalar.is_float:
        is_special = isinstance(number, float) and not math.isfinite(number)
        fits = is_special or (
            abs(number) <= sys.float_info.max and np.isfinite(scalar.dtype.type(number))
        )
    else:
        low, high = _range(scalar)
        fits = low <= number <= high and number == int(number)
    if not fits:
        raise DataError(f"{number} does not fit in {place}, which holds {leaf}")
    return number if scalar.is_float else int(number)


def _range(scalar: Scalar) -> tuple[int, int]:
    return (scalar.lowest, scalar.highest) if scalar.is_integer else (0, 1)


def _check_fit(leaf: Leaf, array: NDArray[Any], place: str) -> None:
    scalar = stored_as(leaf.type)
    if isinstance(leaf, KeyKind) and array.dtype.kind == "b":
        raise DataError(f"{place} holds keys, but the data is Boolean")
    if array.size == 0 or np.can_cast(array.dtype, scalar.dtype):
        return
    with np.errstate(all="ignore"):
        if scalar.is_float:
            extremes = np.array([array.min(), array.max()]).astype(scalar.dtype)
            if np.isfinite(extremes).all():
                return
            bad = np.isinf(array.astype(scalar.dtype)) & np.isfinite(array)
        else:
            low, high = _range(scalar)
            whole = array.dtype.kind != "f" or bool((np.floor(array) == array).all())
            if whole and low <= array.min().item() and array.max().item() <= high:
                return
            bad = ~(np.floor(array) == array) | (array < low) | (array >= high + 1)
    if bad.any():
        raise DataError(f"{array[bad].flat[0]} does not fit in {place}, which holds {leaf}")
