"""Native loops over keys, which build CSR, sliced ELL and breadth-first orders for storage.

NumPy would sort, and hold several copies.

`keys` is a list of equally long int32 arrays: the slots of each row, with -1 for None. A row counts
once for a key, however many of its slots hold it.

The JIT loads these routines, and an exported library has them linked in.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu import jit
from relalg.backends.cpu.llvm import (
    I8,
    I32,
    I64,
    PTR,
    Function,
    LlvmModule,
    LlvmValue,
    constant,
    constants,
)
from relalg.backends.cpu.target import host
from relalg.backends.lowering_cache import LOWERING_CODE, cached
from relalg.backends.memory import BLOCK, zeros

Keys = Sequence[NDArray[np.int32]]
_ZERO = constant(I64, 0)

# Every routine takes the address of one record of words, and reads those that it needs.
ARRAYS = ("keys", "positions", "cursors", "out", "starts", "entries", "seeds", "seen")
NUMBERS = ("slots", "rows", "shift", "step", "writes_ids", "count", "is_self_linked")
# Each slot of `keys`. A block has `1 << shift` lanes.
SLOT_WORDS = ("base", "block_stride", "lane_stride")


def count(keys: Keys, size: int) -> NDArray[np.int32]:
    """How many rows hold each key below `size`."""
    counts = zeros(size, np.int32)
    _call_with_keys("distribute", keys, cursors=counts, step=1)
    return counts


def distribute(keys: Keys, cursors: NDArray[np.int32], step: int, out: NDArray[np.int32]) -> None:
    """Write each row's number, in order, at its keys' cursors, which then advance by `step`."""
    _call_with_keys("distribute", keys, cursors=cursors, step=step, out=out)


def breadth_first(
    keys: Keys, starts: NDArray[np.int32], referrers: NDArray[np.int32], seeds: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Every key in the order of a search from each seed in turn, where a row links its keys."""
    order, seen = zeros(len(seeds), np.int32), zeros(len(starts) - 1, np.uint8)
    arrays = {"starts": starts, "entries": referrers, "seeds": seeds, "seen": seen, "out": order}
    _call_with_keys("breadth_first", keys, count=len(seeds), **arrays)
    return order


def sliced_size(degrees: NDArray[np.int32]) -> int:
    """The positions that slices would take, holes included, given each key's `count`."""
    return _call("lay_out_slices", cursors=degrees, count=len(degrees) // BLOCK)


def lay_out_slices(degrees: NDArray[np.int32]) -> NDArray[np.int32]:
    """The block at which each slice starts, and one more. Each degree becomes its key's cursor."""
    starts = zeros(len(degrees) // BLOCK + 1, np.int32)
    _call("lay_out_slices", cursors=degrees, count=len(degrees) // BLOCK, starts=starts)
    return starts


def _call_with_keys(name: str, keys: Keys, **arguments: NDArray[Any] | int) -> None:
    """The arrays of keys may be strided, or in blocks: shaped (blocks, lanes)."""
    blocks = [array.reshape(-1, 1) if array.ndim == 1 else array for array in keys]
    lanes = blocks[0].shape[1]
    assert lanes in (1, BLOCK)
    table = np.array([(array.ctypes.data, *array.strides) for array in blocks], np.int64)
    shape = {"slots": len(keys), "rows": blocks[0].size, "shift": lanes.bit_length() - 1}
    _call(name, keys=table, **shape, **arguments)


def _call(name: str, **arguments: NDArray[Any] | int) -> int:
    given = [arguments.get(word, 0) for word in (*ARRAYS, *NUMBERS)]
    words = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in given], np.int64)
    return _library()[1][name](words.ctypes.data)


@functools.cache
def _library() -> tuple[jit.LoadedCode, dict[str, Callable[[int], int]]]:
    library = jit.load(cached(llvm_text, _FOR_PYTHON), host(), _FOR_PYTHON)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
    return library, {name: signature(library[name]) for name in _FOR_PYTHON}


def llvm_text(names: Iterable[str]) -> str:
    """A module with some of the `ROUTINES`."""
    module = LlvmModule()
    for name in names:
        writer = _Writer(module, name)
        writer.do(f"ret {ROUTINES[name](writer)}")
    return str(module)


class _Writer(Function):
    def __init__(self, module: LlvmModule, name: str) -> None:
        super().__init__(module, name, I64, [PTR])
        module.functions.append(self)
        self.table, self.slots, self.rows, self.shift = self.words("keys", "slots", "rows", "shift")

    def words(self, *names: str) -> list[LlvmValue]:
        offsets = (8 * (*ARRAYS, *NUMBERS).index(name) for name in names)
        return [self.load(I64, self.offset(self.parameters[0], offset)) for offset in offsets]

    def item(self, array: LlvmValue, index: LlvmValue, size: int = 4) -> LlvmValue:
        return self.offset(self.cast("inttoptr", array, PTR), index, size)

    def get(self, array: LlvmValue, index: LlvmValue) -> LlvmValue:
        return self.cast("sext", self.load(I32, self.item(array, index)), I64)

    def put(self, array: LlvmValue, index: LlvmValue, value: LlvmValue) -> None:
        self.store(self.cast("trunc", value, I32), self.item(array, index))

    def key(self, row: LlvmValue, slot: LlvmValue) -> LlvmValue:
        return self.get(self.key_address(row, slot), _ZERO)

    def key_address(self, row: LlvmValue, slot: LlvmValue) -> LlvmValue:
        record = self.item(self.table, slot, 8 * len(SLOT_WORDS))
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


def _distribute(f: _Writer, *, by_id: bool = False) -> LlvmValue:
    """Emit the scatter step of a counting sort. With no `out`, it only advances the cursors.

    `by_id` takes the rows at `positions` in turn. It writes positions, unless it `writes_ids`.
    """
    cursors, step, out = f.words("cursors", "step", "out")
    positions, writes_ids = f.words("positions", "writes_ids")
    last = f.binary("sub", f.rows, 1)

    def row_at(number: LlvmValue) -> LlvmValue:
        return f.get(positions, number) if by_id else number

    def later_key(number: LlvmValue, ahead: int, slot: LlvmValue) -> LlvmValue:
        key = f.key(row_at(f.intrinsic("smin", f.binary("add", number, ahead), last)), slot)
        return f.intrinsic("smax", key, _ZERO)

    with f.count(_ZERO, f.rows) as number, f.keys_of(row := row_at(number)) as (slot, key):
        f.prefetch(f.item(cursors, later_key(number, 48, slot)))
        repeated = f.label()
        with f.count(_ZERO, slot) as earlier:
            f.jump_unless(f.compare("ne", f.key(row, earlier), key), repeated)
        cursor = f.get(cursors, key)
        f.put(cursors, key, f.binary("add", cursor, step))
        with f.when(f.compare("ne", out, 0)):
            f.put(out, cursor, f.select(f.compare("ne", writes_ids, 0), number, row))
            f.prefetch(f.item(out, f.get(cursors, later_key(number, 24, slot))))
        f.fall_into(repeated)
    return _ZERO


def _breadth_first(f: _Writer) -> LlvmValue:
    """Emit the search. It returns how many keys it added to `out`, none of which had been `seen`.

    In a table that `is_self_linked`, each row is also a neighbour of its own keys.
    """
    starts, referrers, seen, order = f.words("starts", "entries", "seen", "out")
    seeds, seed_count, self_linked = f.words("seeds", "count", "is_self_linked")
    is_self_linked = f.compare("ne", self_linked, 0)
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
            f.prefetch(f.item(referrers, f.get(starts, key)))
        with queued(3) as key:
            stop = f.get(starts, f.binary("add", key, 1))
            with f.count(f.get(starts, key), stop) as entry, f.count(_ZERO, f.slots) as slot:
                f.prefetch(f.item(f.key_address(f.get(referrers, entry), slot), _ZERO))

    with f.count(_ZERO, seed_count) as number:
        visit(f.get(seeds, number))
        head, finished = f.label(), f.label()
        f.fall_into(head)
        f.jump_unless(f.compare("slt", f.load(I64, done), f.load(I64, found)), finished)
        look_ahead()
        key = f.get(order, f.load(I64, done))
        f.store(f.binary("add", f.load(I64, done), 1), done)
        stop = f.get(starts, f.binary("add", key, 1))
        with f.when(is_self_linked), f.keys_of(key) as (_, other):
            visit(other)
        with f.count(f.get(starts, key), stop) as entry:
            row = f.get(referrers, entry)
            with f.when(is_self_linked):
                visit(row)
            with f.keys_of(row) as (_, other):
                visit(other)
        f.jump(head)
        f.begin(finished)
    return f.load(I64, found)


def _lay_out_slices(f: _Writer) -> LlvmValue:
    """Emit the layout of sliced ELL.

    It returns the positions that `count` slices take. With no `starts`, it changes nothing.
    """
    degrees, blocks, starts = f.words("cursors", "count", "starts")
    taken = f.variable(I64)  # blocks
    f.store(_ZERO, taken)
    with f.count(_ZERO, blocks) as block:
        place, first = f.item(degrees, block, 4 * BLOCK), f.load(I64, taken)
        vector = f.load(I32.times(BLOCK), place)
        deepest = f.call(f"llvm.vector.reduce.smax.{vector.type.suffix}", I32, vector)
        f.store(f.binary("add", first, f.cast("sext", deepest, I64)), taken)
        with f.when(f.compare("ne", starts, 0)):
            position = f.splat(f.cast("trunc", f.binary("mul", first, BLOCK), I32), BLOCK)
            f.store(f.binary("add", position, constants(I32, range(BLOCK))), place)
            f.put(starts, f.binary("add", block, 1), f.load(I64, taken))
    return f.binary("mul", f.load(I64, taken), BLOCK)


ROUTINES: dict[str, Callable[[_Writer], LlvmValue]] = {
    "distribute": _distribute,
    "distribute_by_id": functools.partial(_distribute, by_id=True),
    "breadth_first": _breadth_first,
    "lay_out_slices": _lay_out_slices,
}
_FOR_PYTHON = ("distribute", "breadth_first", "lay_out_slices")
LOWERING_CODE.watch()
