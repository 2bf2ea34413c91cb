"""A global's value as words: each slot in the low bytes of one `uint64`, as devices hold it.

Slots move a group at a time, so that the host's cost does not grow with an array's length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging.ir.types import Scalar, stored_as
from relalg.typed import arrays, kinds
from relalg.typed.kinds import Kind, Product, ScalarKind

Words = NDArray[np.uint64]


def as_type(words: Words, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A view of the slots that some words hold."""
    return words[..., None].view(dtype)[..., 0]


def _members(kind: Product, words: NDArray[Any]) -> Iterator[tuple[Kind, NDArray[Any]]]:
    """Each part of a struct or a tuple, with its share of the last axis."""
    first = 0
    for part in kind.parts:
        yield part, words[..., first : (first := first + len(kinds.leaves(part)))]


def _items(kind: Product, words: NDArray[Any]) -> NDArray[Any]:
    """The words of an array, with its axes before the last."""
    return words.reshape(*words.shape[:-1], *kind.shape, -1)


def groups(kind: Kind, words: NDArray[Any]) -> Iterator[tuple[tuple[str, ...], NDArray[Any]]]:
    """For each array of plain numbers in a value, the names that lead to it and a view of its
    words. The last axis of `words` counts slots."""
    dtype = arrays.dtype_of(kind)
    if not isinstance(kind, Product) or not dtype.base.names:
        yield (), words.reshape(words.shape[:-1] + dtype.shape)
    elif not dtype.names:
        yield from groups(kind.parts[0], _items(kind, words))
    else:
        for name, member in zip(dtype.names, _members(kind, words), strict=True):
            yield from (((name, *names), view) for names, view in groups(*member))


def value_of(kind: Kind, words: Words) -> NDArray[Any]:
    if type(kind) is ScalarKind:
        return np.array(words.view(kind.type.dtype)[0])
    result = np.zeros(1, arrays.dtype_of(kind))[0, ...]
    for names, view in groups(kind, words):
        target = result
        for name in names:
            target = target[name]
        target[...] = as_type(view, target.dtype)
    return result


def checked_words(kind: Kind, data: Any, place: str) -> Words:
    """The words for some data, which must fit."""
    words = np.zeros(len(kinds.leaves(kind)), np.uint64)
    if type(kind) is ScalarKind and _plainly_fits(data, scalar := kind.type):  # at each step
        words.view(scalar.dtype)[0] = data
    else:
        _load(kind, data, place, words)
    return words


def _plainly_fits(data: object, scalar: Scalar) -> bool:
    if type(data) is float:
        return scalar.is_float and abs(data) < 1e38
    if type(data) is int and scalar.is_float:
        return abs(data) <= 1 << 53  # so that it is rounded once
    return type(data) is int and scalar.is_integer and scalar.lowest <= data <= scalar.highest


def _load(kind: Kind, data: Any, place: str, words: Words) -> None:
    rows, dtype = words.shape[:-1], arrays.dtype_of(kind)
    if not isinstance(kind, Product) or not dtype.base.names:
        if (numbers := arrays.checked_numbers(kind, data, rows, place)) is not None:
            as_type(words, dtype.base)[...] = numbers.reshape(*rows, math.prod(dtype.shape))
            return
    elif type(data) is int and data == 0:
        return
    elif dtype.names and (columns := arrays.columns_of(kind, data, rows, place)) is not None:
        for (part, share), column in zip(_members(kind, words), columns, strict=True):
            _load(part, column, place, share)
        return
    elif isinstance(data, np.ndarray) and data.dtype.names and data.shape == rows + dtype.shape:
        _load(kind.parts[0], data, place, _items(kind, words))
        return
    slots = zip(arrays.checked_slots(kind, data, rows, place), kinds.leaves(kind), strict=True)
    for slot, (values, leaf) in enumerate(slots):
        as_type(words[..., slot], stored_as(leaf.type).dtype)[...] = values
