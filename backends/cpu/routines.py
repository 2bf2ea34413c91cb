"""Native loops over keys, for the storage layer: NumPy would sort, and hold several copies.

`keys` is a list of equally long int32 arrays: the slots of each row, with -1 for None. A row counts
once for a key, however many of its slots hold it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu import jit
from relalg.backends.cpu.llvm import (
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    LlvmModule,
    LlvmValue,
    constant,
)
from relalg.backends.cpu.target import host
from relalg.backends.memory import zeros

Keys = Sequence[NDArray[np.int32]]
_ZERO = constant(I64, 0)


def count(keys: Keys, size: int) -> NDArray[np.int32]:
    """How many rows hold each key below `size`."""
    counts = zeros(size, np.int32)
    _call("distribute", keys, counts, 1, None)
    return counts


def distribute(keys: Keys, cursors: NDArray[np.int32], step: int, out: NDArray[np.int32]) -> None:
    """Write each row's number, in order, at its keys' cursors, which then advance by `step`."""
    _call("distribute", keys, cursors, step, out)


def breadth_first(
    keys: Keys, starts: NDArray[np.int32], holders: NDArray[np.int32], seeds: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Every key in the order of a search from each seed in turn, where a row links its keys."""
    order, seen = zeros(len(seeds), np.int32), zeros(len(starts) - 1, np.uint8)
    _call("search", keys, starts, holders, seeds, len(seeds), seen, order)
    return order


def _call(name: str, keys: Keys, *arguments: Any) -> None:
    """The arrays of keys may be strided, or in blocks: shaped (blocks, lanes)."""
    blocks = [array.reshape(-1, 1) if array.ndim == 1 else array for array in keys]
    lanes = blocks[0].shape[1]
    assert lanes in (1, 16)
    table = np.array([(array.ctypes.data, *array.strides) for array in blocks], np.int64)
    words: list[Any] = [
        x.ctypes.data if isinstance(x, np.ndarray) else x or 0
        for x in (table, len(keys), blocks[0].size, lanes.bit_length() - 1, *arguments)
    ]
    _library()[1][name](*map(ctypes.c_int64, words))


@functools.cache
def _library() -> tuple[jit.LoadedCode, dict[str, Callable[..., None]]]:
    module = LlvmModule()
    _distribute(_Writer(module, "distribute", 3))
    _search(_Writer(module, "search", 6))
    library = jit.load(str(module), host(), ["distribute", "search"])
    return library, {f.name: ctypes.CFUNCTYPE(None)(library[f.name]) for f in module.functions}


class _Writer(Function):
    def __init__(self, module: LlvmModule, name: str, extra: int) -> None:
        super().__init__(module, name, VOID, [I64] * (4 + extra))
        module.functions.append(self)
        self.table, self.slots, self.rows, self.shift, *self.extra = self.parameters

    def item(self, array: LlvmValue, index: LlvmValue, size: int = 4) -> LlvmValue:
        return self.offset(self.cast("inttoptr", array, PTR), index, size)

    def get(self, array: LlvmValue, index: LlvmValue) -> LlvmValue:
        return self.cast("sext", self.load(I32, self.item(array, index)), I64)

    def put(self, array: LlvmValue, index: LlvmValue, value: LlvmValue) -> None:
        self.store(self.cast("trunc", value, I32), self.item(array, index))

    def key(self, row: LlvmValue, slot: LlvmValue) -> LlvmValue:
        return self.get(self.key_address(row, slot), _ZERO)

    def key_address(self, row: LlvmValue, slot: LlvmValue) -> LlvmValue:
        record = self.item(self.table, slot, 24)
        base, outer, inner = (self.load(I64, self.offset(record, k)) for k in (0, 8, 16))
        block = self.binary("lshr", row, self.shift)
        lane = self.binary("sub", row, self.binary("shl", block, self.shift))
        distance = self.binary(
            "add", self.binary("mul", block, outer), self.binary("mul", lane, inner)
        )
        return self.binary("add", base, distance)

    @contextlib.contextmanager
    def keys_of(self, row: LlvmValue) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        with self.count(_ZERO, self.slots) as slot:
            key = self.key(row, slot)
            with self.when(self.compare("sge", key, 0)):
                yield slot, key


def _distribute(f: _Writer) -> None:
    cursors, step, out = f.extra
    last = f.binary("sub", f.rows, 1)

    def later_key(row: LlvmValue, ahead: int, slot: LlvmValue) -> LlvmValue:
        key = f.key(f.intrinsic("smin", f.binary("add", row, ahead), last), slot)
        return f.intrinsic("smax", key, _ZERO)

    with f.count(_ZERO, f.rows) as row, f.keys_of(row) as (slot, key):
        f.prefetch(f.item(cursors, later_key(row, 48, slot)))
        repeated = f.label()
        with f.count(_ZERO, slot) as earlier:
            f.jump_unless(f.compare("ne", f.key(row, earlier), key), repeated)
        cursor = f.get(cursors, key)
        f.put(cursors, key, f.binary("add", cursor, step))
        with f.when(f.compare("ne", out, 0)):
            f.put(out, cursor, row)
            f.prefetch(f.item(out, f.get(cursors, later_key(row, 24, slot))))
        f.fall_into(repeated)
    f.do("ret void")


def _search(f: _Writer) -> None:
    starts, holders, seeds, seed_count, seen, order = f.extra
    done, found = f.variable(I64), f.variable(I64)
    f.store(_ZERO, done)
    f.store(_ZERO, found)

    def visit(key: LlvmValue) -> None:
        mark = f.item(seen, key, 1)
        with f.when(f.compare("eq", f.load(I8, mark), 0)):
            f.store(constant(I8, 1), mark)
            f.put(order, f.load(I64, found), key)
            f.store(f.binary("add", f.load(I64, found), 1), found)

    @contextlib.contextmanager
    def queued(ahead: int) -> Iterator[LlvmValue]:
        place = f.binary("add", f.load(I64, done), ahead)
        with f.when(f.compare("slt", place, f.load(I64, found))):
            yield f.get(order, place)

    def look_ahead() -> None:
        """Each of a key's three lookups misses the cache, so each is begun some keys early."""
        with queued(12) as key:
            f.prefetch(f.item(starts, key))
        with queued(8) as key:
            f.prefetch(f.item(holders, f.get(starts, key)))
        with queued(3) as key:
            stop = f.get(starts, f.binary("add", key, 1))
            with f.count(f.get(starts, key), stop) as entry, f.count(_ZERO, f.slots) as slot:
                f.prefetch(f.item(f.key_address(f.get(holders, entry), slot), _ZERO))

    with f.count(_ZERO, seed_count) as number:
        visit(f.get(seeds, number))
        head, finished = f.label(), f.label()
        f.fall_into(head)
        f.jump_unless(f.compare("slt", f.load(I64, done), f.load(I64, found)), finished)
        look_ahead()
        key = f.get(order, f.load(I64, done))
        f.store(f.binary("add", f.load(I64, done), 1), done)
        stop = f.get(starts, f.binary("add", key, 1))
        with (
            f.count(f.get(starts, key), stop) as entry,
            f.keys_of(f.get(holders, entry)) as (_, other),
        ):
            visit(other)
        f.jump(head)
        f.begin(finished)
    f.do("ret void")
