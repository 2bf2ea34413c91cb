"""Vector loads and stores of slots, for any packing and any rows.

No access is masked. A lane that is off reads some harmless row, and a block belongs to one thread,
which may write back what it does not change.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.arithmetic import from_memory, in_memory, to_memory
from relalg.backends.cpu.llvm import (
    DOUBLE,
    FLOAT,
    I32,
    I64,
    Function,
    LlvmValue,
    Spot,
    Type,
    constant,
)
from relalg.backends.memory import BLOCK, LEAD, Packing

CHUNK = 16  # bytes: what one lane loads at a time
_PAIR = 2 * CHUNK
_AHEAD, _LINE = 12288, 64  # bytes
_T = TypeVar("_T")


@dataclass(frozen=True)
class Positions:
    """A row for each lane."""

    vector: LlvmValue
    start: LlvmValue | None = None  # lane 0's position, where the others follow it
    aligned: bool = False  # and lie in one block
    streams: bool = False  # and later vectors go on from there, through a table that is no grid
    home: LlvmValue | None = None  # the address of the keys, if they were loaded side by side
    has_neighbours: bool = False  # the next few rows are wanted too
    leader: LlvmValue | None = None  # like `start`, but only the lanes that are on follow it
    # Loads a slot without a gather. It is given a function that gathers, for where it cannot.
    load: Callable[[Slot, Callable[[], LlvmValue]], LlvmValue] | None = None


class Slot(NamedTuple):
    base: LlvmValue
    packing: Packing
    type: Type  # of one element


def _word(kind: Type) -> Type:
    """The type that an element is shuffled as. Narrow ones travel inside 32 bits."""
    return DOUBLE if kind.bits == 64 else FLOAT


def _size(kind: Type) -> int:
    return in_memory(kind).bits // 8


def gathered_bytes(slot: Slot, rows: Positions) -> int:
    """What a gather loads for each lane. Among single words, a whole chunk would often straddle
    two cache lines."""
    size = _size(_word(slot.type))
    return size if slot.packing.stride <= size and not rows.has_neighbours else CHUNK


class VectorAccess:
    """Emits vector loads and stores, and reuses what has already been loaded in the same scope."""

    def __init__(self, fn: Function, width: int) -> None:
        self.fn, self.width = fn, width
        self._known: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def scope(self, *, afresh: bool = False) -> Iterator[None]:
        """Forget, afterwards, what was loaded in code that may not have run.

        Code whose lanes stand for other rows starts `afresh`, since keys may be nodes of the IR.
        """
        outer, self._known = self._known, {} if afresh else dict(self._known)
        yield
        self._known = outer

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` emits, unless that has been done in this scope."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]  # type: ignore[no-any-return]

    def note(self, key: Hashable, value: object) -> None:
        """Have `once` give this for the rest of the scope."""
        self._known[key] = value

    def addresses(
        self, base: LlvmValue, rows: LlvmValue, stride: int, *, in_turn: bool = False
    ) -> Callable[[int], LlvmValue]:
        """Return a function from a lane to the address of its row's record.

        The indices go through the stack: a scalar load is cheaper than an extract, and loading
        again at each use keeps them from crowding the registers. If the lanes are asked for
        `in_turn`, one load serves two.
        """
        fn, unit = self.fn, min(stride & -stride, 8)
        factor = stride // unit
        kind = I32 if factor <= 2 else I64

        def spill() -> LlvmValue:
            scaled = fn.binary("mul", fn.cast("zext", rows, kind.times(self.width)), factor)
            place = fn.variable(scaled.type)
            fn.do(f"store volatile {scaled}, {place}, align 64")
            return place

        place = self.once(("spill", rows, factor), spill)

        def address(lane: int) -> LlvmValue:
            pointer = fn.offset(place, lane * kind.bits // 8)
            index = fn.let(kind, f"load volatile {kind}, {pointer}, align 4")
            return fn.offset(base, fn.cast("zext", index, I64), unit)

        @functools.cache
        def pair(number: int) -> list[LlvmValue]:
            both = fn.let(I64, f"load volatile i64, {fn.offset(place, 8 * number)}, align 8")
            indices = fn.binary("and", both, 2**32 - 1), fn.binary("lshr", both, 32)
            return [fn.offset(base, index, unit) for index in indices]

        return (lambda lane: pair(lane // 2)[lane % 2]) if in_turn and kind == I32 else address

    def _records(
        self, slot: Slot, rows: Positions, mask: LlvmValue | None, *, in_turn: bool = False
    ) -> Callable[[int], LlvmValue]:
        fn, stride = self.fn, slot.packing.stride
        if rows.start is not None:
            first = fn.offset(slot.base, rows.start, stride)
            return lambda lane: fn.offset(first, lane * stride)
        if rows.home is not None and stride <= LEAD:
            # A stored key is a row or NO_ROW in every lane, and a buffer has room for row -1.
            home = rows.home

            def address(lane: int) -> LlvmValue:
                key = fn.load(I32, fn.offset(home, 4 * lane))
                return fn.offset(slot.base, fn.cast("sext", key, I64), stride)

            return address
        return self.addresses(slot.base, self._safe(rows.vector, mask), stride, in_turn=in_turn)

    def _safe(self, rows: LlvmValue, mask: LlvmValue | None) -> LlvmValue:
        if mask is None:
            return rows
        return self.once(("safe", rows, mask), lambda: self.fn.select(mask, rows, 0))

    def side_by_side(self, slot: Slot, rows: Positions) -> LlvmValue | None:
        """The address of the lanes' values, if they are adjacent."""
        fn, (offset, stride, lanes) = self.fn, slot.packing
        if rows.start is None:
            return None
        if stride == _size(slot.type):
            return fn.offset(slot.base, rows.start, stride)
        if lanes == 1 or not rows.aligned:
            return None
        if self.width == BLOCK:
            return fn.offset(fn.offset(slot.base, rows.start, stride), offset * BLOCK)
        block = fn.offset(slot.base, fn.binary("and", rows.start, -BLOCK), stride)
        lane = fn.binary("and", rows.start, BLOCK - 1)
        return fn.offset(fn.offset(block, offset * BLOCK), lane, _size(slot.type))

    def _streams(self, slot: Slot, rows: Positions) -> list[LlvmValue] | None:
        """The addresses of the vectors that the lanes' records fill, if those are few."""
        (_, stride, lanes), size = slot.packing, _size(_word(slot.type))
        if rows.start is None or lanes > 1 or stride not in (size, 2 * size, 4 * size, 8 * size):
            return None
        first = self.fn.offset(slot.base, rows.start, stride)
        return [self.fn.offset(first, i * size * self.width) for i in range(stride // size)]

    def prefetch(self, slot: Slot, rows: Positions, pointer: LlvmValue) -> None:
        """Prefetch a few blocks ahead in a stream, since the hardware stops at a page's end.

        Lines go only as far as L2: a prefetch into L1 holds a buffer that loads are waiting for.
        """
        if rows.streams:
            block = BLOCK * slot.packing.stride
            for line in range(0, self.width * _size(slot.type), _LINE):
                self.fn.prefetch(self.fn.offset(pointer, -(-_AHEAD // block) * block + line), 2)

    def load(self, slot: Slot, rows: Positions, mask: LlvmValue | None) -> LlvmValue:
        fn, (offset, stride, lanes) = self.fn, slot.packing
        if rows.load is not None:
            raw = slot._replace(type=in_memory(slot.type))
            value = rows.load(raw, lambda: self.load(raw, Positions(rows.vector), mask))
            return from_memory(fn, value, slot.type)
        stored = in_memory(slot.type).times(self.width)
        pointer = self.side_by_side(slot, rows)
        if pointer is not None:
            self.prefetch(slot, rows, pointer)
            return from_memory(fn, fn.load(stored, pointer), slot.type)
        if lanes > 1 and stride > _size(slot.type):
            return from_memory(fn, self._load_from_blocks(slot, rows, mask), slot.type)
        word = _word(slot.type)
        streams = self._streams(slot, rows)
        span = gathered_bytes(slot, rows)
        start = 0 if streams else offset // span * span

        def load_words() -> list[LlvmValue]:
            if streams:
                for stream in streams:
                    self.prefetch(slot, rows, stream)
                vectors = [fn.load(word.times(self.width), stream) for stream in streams]
                return shuffles.deinterleave(fn, vectors)
            if rows.start is None and stride % _PAIR == 0 and self.width >= 8:
                return self._from_pair(slot, rows, mask, start)
            record = self._records(slot, rows, mask, in_turn=True)
            if span < CHUNK:
                return [self._by_lane(word, lambda lane: fn.offset(record(lane), start))]
            chunk = word.times(CHUNK // _size(word))
            chunks = [fn.load(chunk, fn.offset(record(i), start)) for i in range(self.width)]
            return shuffles.from_chunks(fn, chunks)

        # Lanes only ever go off inside a scope, so what a wider mask loaded still serves.
        words = self.once((slot.base, rows, word, start), load_words)
        index, byte = divmod(offset - start, _size(word))
        if stored.bits >= 32:
            return fn.cast("bitcast", words[index], stored)
        whole = fn.binary("lshr", fn.cast("bitcast", words[index], stored.of("i32")), 8 * byte)
        return from_memory(fn, fn.cast("trunc", whole, stored), slot.type)

    def _from_pair(
        self, slot: Slot, rows: Positions, mask: LlvmValue | None, start: int
    ) -> list[LlvmValue]:
        """Gather the words of a chunk. Loads are what limits a gather, so if the other chunk of
        its pair has been gathered, that code is replaced by one load a lane for both."""
        fn, word, first = self.fn, _word(slot.type), start // _PAIR * _PAIR
        count, vector = CHUNK // _size(word), word.times(self.width)

        def begin() -> tuple[list[Callable[[int], LlvmValue]], Spot, list[LlvmValue]]:
            records = [self._records(slot, rows, mask, in_turn=True) for _ in range(2)]
            return records, fn.spot(), [fn.variable(vector) for _ in range(2 * count)]

        unused, spot, places = self.once(("pair", slot.base, rows, word, first), begin)
        ours = places[:count] if start == first else places[count:]
        if unused:  # one for each version of the code, since they keep what they have emitted
            record, is_both = unused.pop(), bool(spot)
            at, filled = (first, places) if is_both else (start, ours)
            spot.clear()
            with fn.inserting(spot):  # LLVM would split wide loads, were they not volatile
                load = functools.partial(fn.load, word.times(len(filled)), volatile=is_both)
                chunks = [load(fn.offset(record(lane), at)) for lane in range(self.width)]
                for value, place in zip(shuffles.from_chunks(fn, chunks), filled, strict=True):
                    fn.store(value, place)
        return [fn.load(vector, place) for place in ours]

    def _by_lane(self, kind: Type, address: Callable[[int], LlvmValue]) -> LlvmValue:
        result = constant(kind.times(self.width), 0)
        for lane in range(self.width):
            result = self.fn.insert(result, self.fn.load(kind, address(lane)), lane)
        return result

    def either(self, test: LlvmValue, a: Positions, b: Positions) -> Positions:
        """A choice between rows that are safe and cheap to load in all lanes."""

        def load(slot: Slot, _: Callable[[], LlvmValue]) -> LlvmValue:
            return self.fn.select(test, self.load(slot, a, None), self.load(slot, b, None))

        return Positions(self.fn.select(test, a.vector, b.vector), load=load)

    def _load_from_blocks(self, slot: Slot, rows: Positions, mask: LlvmValue | None) -> LlvmValue:
        fn, (offset, stride, _), size = self.fn, slot.packing, _size(slot.type)

        def distances() -> LlvmValue:
            wide = fn.cast("zext", self._safe(rows.vector, mask), I64.times(self.width))
            block = fn.binary("mul", fn.binary("and", wide, -BLOCK), stride)
            return fn.binary(
                "add", block, fn.binary("mul", fn.binary("and", wide, BLOCK - 1), size)
            )

        spots = self.once(("blocks", rows, stride, size), distances)
        base, kind = fn.offset(slot.base, offset * BLOCK), in_memory(slot.type)
        return self._by_lane(kind, lambda lane: fn.offset(base, fn.extract(spots, lane)))

    def store(
        self, values: Mapping[Slot, LlvmValue], rows: Positions, filled: set[LlvmValue]
    ) -> None:
        """Write slots of one block. In the buffers that are `filled`, all the rest is padding."""
        by_buffer: dict[tuple[LlvmValue, Type], dict[Slot, LlvmValue]] = {}
        for slot, value in values.items():
            pointer = self.side_by_side(slot, rows)
            if pointer is not None:
                self.prefetch(slot, rows, pointer)
                self.fn.store(to_memory(self.fn, value), pointer)
            elif _size(slot.type) < 4:
                self._store_lanes(slot, value, rows)
            else:
                by_buffer.setdefault((slot.base, _word(slot.type)), {})[slot] = value
        for (base, word), slots in by_buffer.items():
            mixed = len(slots) < sum(slot.base == base for slot in values)
            self._store_records(slots, word, rows, keep=mixed or base not in filled)

    def _store_lanes(self, slot: Slot, value: LlvmValue, rows: Positions) -> None:
        fn, record = self.fn, self._records(slot, rows, None)
        stored = to_memory(fn, value)
        for lane in range(self.width):
            fn.store(fn.extract(stored, lane), fn.offset(record(lane), slot.packing.offset))

    def _store_records(
        self, slots: Mapping[Slot, LlvmValue], word: Type, rows: Positions, *, keep: bool
    ) -> None:
        fn, first, size = self.fn, next(iter(slots)), _size(word)
        vector = word.times(self.width)
        new = {s.packing.offset // size: fn.cast("bitcast", v, vector) for s, v in slots.items()}
        streams = self._streams(first, rows)
        if streams:
            old = [constant(vector, 0)] * len(streams)
            if keep:
                old = shuffles.deinterleave(fn, [fn.load(vector, stream) for stream in streams])
            words = [new.get(i, value) for i, value in enumerate(old)]
            for stream, value in zip(streams, shuffles.interleave(fn, words), strict=True):
                fn.store(value, stream)
            return
        k, record = CHUNK // size, self._records(first, rows, None)
        for start in sorted({i // k * k for i in new}):
            indices = range(start, start + k)
            if all(i in new for i in indices):
                for lane, chunk in enumerate(shuffles.to_chunks(fn, [new[i] for i in indices])):
                    fn.store(chunk, fn.offset(record(lane), start * size))
            else:
                for slot, value in slots.items():
                    if slot.packing.offset // size in indices:
                        self._store_lanes(slot, value, rows)
