"""Copies values between a rank's tables and the bytes of its messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.distributed.ids import Ids
from relalg.distributed.local_tables import LocalTables
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, stored_as

COMBINE: dict[ir.Reduction, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def neutral(reduction: ir.Reduction, kind: Scalar) -> Any:
    """A reduction's identity. Adding it leaves even the sign of a zero alone."""
    value = identity(reduction, kind)
    return -value if reduction == "add" and kind.is_float else value


class Batch(NamedTuple):
    """Some rows of a field. A row may come several times, in the order of the ranks."""

    column: Column
    ids: Ids
    places: dict[int, NDArray[Any]]  # by slot: where each row's value is, counting such values
    reduction: ir.Reduction | None


class _Move(NamedTuple):
    buffer: Buffer
    message: NDArray[Any]  # all the bytes, as values of the slots' type
    neutral: Any
    reduction: ir.Reduction | None
    stored: NDArray[np.intp]
    packed: NDArray[np.intp] | slice


class Packer:
    """Packs and unpacks messages in the host's memory. It follows rows and fields when the local
    store moves them."""

    def __init__(
        self, tables: LocalTables, batches: Sequence[Batch], data: NDArray[np.uint8]
    ) -> None:
        self._tables, self._batches, self._data = tables, batches, data
        self._epoch, self._found = -1, list[_Move]()

    def _moves(self) -> list[_Move]:
        """The gathers and scatters to do: one for all the slots of a type that share a buffer."""
        tables = self._tables
        if self._epoch != tables.storage.epoch:
            found: dict[tuple[Buffer, Scalar, ir.Reduction | None], list[Any]] = {}
            for column, ids, places, reduction in self._batches:
                positions = tables.positions(tables.of(column.table), ids).astype(np.intp)
                block, lane = np.divmod(positions, BLOCK)
                for slot, packed in places.items():
                    place = tables.storage.places(column)[slot]
                    (offset, stride, lanes), size = place.resolved, place.dtype.itemsize
                    at = (
                        block * BLOCK * stride
                        + offset * lanes
                        + lane * (size if lanes > 1 else stride)
                    )
                    key = place.buffer, stored_as(column.slots[slot]), reduction
                    found.setdefault(key, []).append((at // size, packed))
            self._found = [self._move(*key, *np.concatenate(x, axis=1)) for key, x in found.items()]
            self._epoch = tables.storage.epoch
        return self._found

    def _move(
        self, buffer: Buffer, kind: Scalar, reduction: ir.Reduction | None, *places: NDArray[Any]
    ) -> _Move:
        stored, packed = places
        is_run = (np.diff(packed) == 1).all()
        run = slice(int(packed[0]), int(packed[-1]) + 1) if is_run else packed
        return _Move(
            buffer,
            self._data.view(kind.dtype),
            reduction and neutral(reduction, kind),
            reduction,
            stored,
            run,
        )

    def pack(self) -> None:
        for buffer, message, _, _, stored, packed in self._moves():
            message[packed] = buffer.unfetched().view(message.dtype).take(stored)

    def unpack(self) -> None:
        for buffer, message, _, reduction, stored, packed in self._moves():
            if reduction is None:
                buffer.data.view(message.dtype)[stored] = message[packed]
            else:
                with np.errstate(all="ignore"):
                    COMBINE[reduction].at(buffer.data.view(message.dtype), stored, message[packed])

    def clear(self) -> None:
        for buffer, message, nothing, _, stored, _ in self._moves():
            buffer.data.view(message.dtype)[stored] = nothing
