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

from relalg.backends.cpu.llvm import (
    I8,
    I32,
    I64,
    PTR,
    Function,
    LlvmModule,
    LlvmValue,
    constant,
)
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import host
from relalg.backends.lowering_cache import LOWERING_CODE, cached
from relalg.backends.memory import BLOCK, SHORT_ROW, TAILED_WORDS, SliceForm, zeros

Keys = Sequence[NDArray[np.int32]]
_ZERO = constant(I64, 0)
_TAIL_TURNS = 2  # what starting and finishing a tail is taken to cost

# Every routine takes the address of one record of words, and reads those that it needs.
ARRAYS = ("keys", "positions", "cursors", "out", "starts", "entries", "seeds", "seen")
NUMBERS = ("slots", "rows", "shift", "step", "writes_ids", "count", "is_self_linked", "form")
# Each slot of `keys`. A block has `1 << shift` lanes.
SLOT_WORDS = ("base", "block_stride", "lane_stride")


def count(keys: Keys, size: int) -> NDArray[np.int32]:
    """How many rows hold each key below `size`."""
    counts = zeros(size, np.int32)
    _call_with_keys("distribute", keys, cursors=counts, step=1)
    return counts


def distribute(
    keys: Keys,
    cursors: NDArray[np.int32],
    step: int,
    out: NDArray[np.int32],
    tails: NDArray[np.int32] | int = 0,
) -> None:
    """Write each row's number, in order, at its keys' cursors, which then advance by `step`.

    With the words of `Slices` that have `tails`, a cursor goes on from its slice to its tail.
    """
    _call_with_keys("distribute", keys, cursors=cursors, step=step, out=out, starts=tails)


def breadth_first(
    keys: Keys, starts: NDArray[np.int32], referrers: NDArray[np.int32], seeds: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Every key in the order of a search from each seed in turn, where a row links its keys."""
    order, seen = zeros(len(seeds), np.int32), zeros(len(starts) - 1, np.uint8)
    arrays = {"starts": starts, "entries": referrers, "seeds": seeds, "seen": seen, "out": order}
    _call_with_keys("breadth_first", keys, count=len(seeds), **arrays)
    return order


def sliced_cost(degrees: NDArray[np.int32], form: SliceForm) -> int:
    """The time that a loop over slices would take, in referrers, given each key's `count`. They
    take no more positions than that."""
    return _call("lay_out_slices", cursors=degrees, count=len(degrees) // BLOCK, **_shape(form))


def lay_out_slices(degrees: NDArray[np.int32], form: SliceForm) -> NDArray[np.int32]:
    """The words of `Slices`. Each degree becomes its key's cursor."""
    blocks, shape = len(degrees) // BLOCK, _shape(form)
    words = zeros(blocks * shape["step"] + 1, np.int32)
    _call("lay_out_slices", cursors=degrees, count=blocks, starts=words, **shape)
    return words


def _shape(form: SliceForm) -> dict[str, int]:
    return {"form": form, "step": 1 if form is SliceForm.PLAIN else TAILED_WORDS}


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
    cursors, step, out, tails = f.words("cursors", "step", "out", "starts")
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
        f.put(cursors, key, onward := f.binary("add", cursor, step))
        with f.when(f.compare("ne", tails, 0)):
            record = f.binary("add", f.binary("mul", f.binary("udiv", key, BLOCK), TAILED_WORDS), 1)
            end, own = f.get(tails, record), f.binary("add", record, f.binary("urem", key, BLOCK))
            onward = f.select(f.compare("slt", onward, end), onward, f.get(tails, own))
            in_slice = f.compare("slt", cursor, end)
            f.put(cursors, key, f.select(in_slice, onward, f.binary("add", cursor, 1)))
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
    """Emit the layout of sliced ELL, for `count` blocks that have `step` words each.

    It returns the cost of a loop over it. With no `starts`, it changes nothing.
    """
    degrees, blocks, words, step, form = f.words("cursors", "count", "starts", "step", "form")
    taken, total = f.variable(I64), f.variable(I64)  # positions, and turns
    f.store(_ZERO, taken)
    f.store(_ZERO, total)
    has_tails, wide = f.compare("ne", step, 1), I64.times(BLOCK)
    with f.count(_ZERO, blocks) as block:
        place, first = f.item(degrees, block, 4 * BLOCK), f.load(I64, taken)
        vector = f.cast("sext", f.load(I32.times(BLOCK), place), wide)
        depth = _depth(f, vector, form)
        f.store(f.binary("add", f.load(I64, total), _turns(f, vector, depth)), total)
        with f.when(f.compare("ne", words, 0)):
            record = f.binary("mul", block, step)
            f.store(f.binary("add", first, f.binary("mul", depth, BLOCK)), taken)
            with f.count(_ZERO, constant(I64, BLOCK)) as lane:
                tail, key = f.load(I64, taken), f.binary("add", f.binary("mul", block, BLOCK), lane)
                rest = f.intrinsic("smax", f.binary("sub", f.get(degrees, key), depth), _ZERO)
                f.store(f.binary("add", tail, rest), taken)
                is_all_tail = f.binary("and", has_tails, f.compare("eq", depth, 0))
                f.put(degrees, key, f.select(is_all_tail, tail, f.binary("add", first, lane)))
                with f.when(has_tails):
                    f.put(words, f.binary("add", f.binary("add", record, lane), 1), tail)
            with f.when(has_tails):
                f.put(words, f.binary("add", record, TAILED_WORDS - 1), f.load(I64, taken))
            end = f.binary("and", f.binary("add", f.load(I64, taken), BLOCK - 1), -BLOCK)
            f.store(end, taken)
            end = f.select(has_tails, end, f.binary("udiv", end, BLOCK))
            f.put(words, f.binary("add", record, step), end)
    return f.binary("mul", f.load(I64, total), BLOCK)


def _reduced(f: _Writer, how: str, vector: LlvmValue) -> LlvmValue:
    return f.call(f"llvm.vector.reduce.{how}.{vector.type.suffix}", I64, vector)


def _turns(f: _Writer, degrees: LlvmValue, depth: LlvmValue) -> LlvmValue:
    """The turns of a loop over one block's slice and tails."""
    rest = f.binary("sub", degrees, f.splat(depth, BLOCK))
    each = f.binary("udiv", f.binary("add", rest, (_TAIL_TURNS + 1) * BLOCK - 1), BLOCK)
    return f.binary("add", depth, _reduced(f, "add", f.select(f.compare("sgt", rest, 0), each, 0)))


def _depth(f: _Writer, degrees: LlvmValue, form: LlvmValue) -> LlvmValue:
    """How deep to make one block's slice."""
    best, deepest = f.variable(I64), _reduced(f, "smax", degrees)
    f.store(f.select(f.compare("eq", form, SliceForm.GROUPED), _ZERO, deepest), best)
    is_tailed = f.compare("eq", form, SliceForm.TAILED)
    with f.when(f.binary("and", is_tailed, f.compare("sgt", deepest, SHORT_ROW))):
        least = _reduced(f, "smax", f.select(f.compare("sle", degrees, SHORT_ROW), degrees, 0))
        with f.count(constant(I64, -1), constant(I64, BLOCK)) as lane:
            own = f.intrinsic("smax", f.extract(degrees, f.intrinsic("smax", lane, _ZERO)), least)
            depth, old = f.select(f.compare("slt", lane, 0), least, own), f.load(I64, best)
            is_better = f.compare("slt", _turns(f, degrees, depth), _turns(f, degrees, old))
            f.store(f.select(is_better, depth, old), best)
    return f.load(I64, best)


ROUTINES: dict[str, Callable[[_Writer], LlvmValue]] = {
    "distribute": _distribute,
    "distribute_by_id": functools.partial(_distribute, by_id=True),
    "breadth_first": _breadth_first,
    "lay_out_slices": _lay_out_slices,
}
_FOR_PYTHON = ("distribute", "breadth_first", "lay_out_slices")
LOWERING_CODE.watch()
