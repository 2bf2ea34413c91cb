"""Emits the loops over the ranges of a `Spread` in which each row has ranges of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I16, I32, I64, LlvmValue, constant, constants
from relalg.backends.cpu.unchecked_stores import compressor
from relalg.backends.memory import BLOCK

_MOST_VECTORS = 4  # of one range, in a round


class RowVectors:
    """The vectors that cover each lane's ranges, which may be given as indices into `offsets`.

    They go in rounds. In each, a lane has a table of vectors, and a word with a bit for each that
    is not empty. So short and empty ranges cost no branch.
    """

    def __init__(
        self, lanes: Lanes, ranges: Sequence[LlvmValue], offsets: Slot | None, mask: LlvmValue
    ) -> None:
        self._lanes, self._fn, fn = lanes, lanes.fn, lanes.fn
        self._kind, self._size = kind, size = I32.times(lanes.width), 4 * lanes.width
        self._each = min(2 * I32.bits // len(ranges), _MOST_VECTORS)
        self._table, self._wanted = fn.variable(kind, 2 * I32.bits), fn.variable(kind)
        bounds = fn.variable(kind, len(ranges))
        self._bounds = [fn.offset(bounds, size * i) for i in range(len(ranges))]
        for place, bound in zip(self._bounds, ranges, strict=True):
            fn.store(fn.select(mask, bound, 0), place)
        if offsets is not None:  # scalar moves take half the time of gathers
            with lanes.each(lanes.bits(mask)) as lane:
                for place in (fn.offset(place, lane, 4) for place in self._bounds):
                    at = fn.offset(offsets.base, _word(lanes, place), offsets.packing.stride)
                    fn.store(fn.load(I32, at), place)

    @contextlib.contextmanager
    def rounds(self, going: LlvmValue | None = None) -> Iterator[None]:
        """Loop until no lane has numbers left, or none of those in the mask at `going`."""
        fn, lanes, kind, width = self._fn, self._lanes, self._kind, self._lanes.width
        fn.fall_into(head := fn.label())
        wanted, rest = constant(kind, 0), lanes.no_lanes
        for k, places in enumerate(zip(self._bounds[::2], self._bounds[1::2], strict=True)):
            at, stop = (fn.load(kind, place) for place in places)
            for bit in range(k * self._each, (k + 1) * self._each):
                left = fn.intrinsic("smin", fn.binary("sub", stop, at), constant(kind, width))
                is_there = fn.compare("sgt", left, 0)
                if width == BLOCK:  # masks have registers, which load as bits
                    ones = fn.binary("shl", constant(kind, 1), fn.binary("and", left, I32.bits - 1))
                    left = fn.binary("sub", ones, 1)
                for i, vector in enumerate((at, left), 2 * bit):
                    fn.store(vector, fn.offset(self._table, i * self._size))
                wanted = fn.select(is_there, fn.binary("or", wanted, 1 << bit), wanted)
                at = fn.binary("add", at, width)
            fn.store(at, places[0])
            rest = fn.binary("or", rest, fn.compare("slt", at, stop))
        fn.store(wanted, self._wanted)
        yield
        rest = rest if going is None else fn.binary("and", rest, fn.load(lanes.bit, going))
        fn.jump_unless(fn.binary("xor", fn.any(rest), 1), head)

    def rows(self) -> contextlib.AbstractContextManager[LlvmValue]:
        """Loop over the lanes that have a vector in this round."""
        fn, lanes = self._fn, self._lanes
        return lanes.each(lanes.bits(fn.compare("ne", fn.load(self._kind, self._wanted), 0)))

    @contextlib.contextmanager
    def of(self, lane: LlvmValue) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        """Loop over a lane's vectors. It yields the first number of each, and its mask."""
        fn, lanes = self._fn, self._lanes
        own = fn.offset(self._table, lane, 4)
        with lanes.each(_word(lanes, fn.offset(self._wanted, lane, 4))) as bit:
            item = fn.offset(own, bit, 2 * self._size)
            at, on = _word(lanes, item), fn.offset(item, self._size)
            if lanes.width == BLOCK:
                yield at, fn.cast("bitcast", fn.load(I16, on), lanes.bit)
            else:
                limit = lanes.splat(fn.load(I32, on))
                yield at, fn.compare("slt", constants(I32, range(lanes.width)), limit)


class Hits:
    """For each lane, the numbers of one round that have passed a test."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._fn, fn, kind = lanes, lanes.fn, lanes.fn, I32.times(lanes.width)
        vectors = I32.bits + 1  # an odd number, so that the lists share no set of the cache
        self._lists, self._stride = (
            fn.variable(kind, lanes.width * vectors),
            4 * lanes.width * vectors,
        )
        self._counts, self._count = fn.variable(kind), fn.variable(I64)
        fn.store(constant(kind, 0), self._counts)

    @contextlib.contextmanager
    def listing(self, lane: LlvmValue) -> Iterator[None]:
        fn = self._fn
        fn.store(constant(I64, 0), self._count)
        yield
        fn.store(fn.cast("trunc", fn.load(I64, self._count), I32), fn.offset(self._counts, lane, 4))

    def add(self, lane: LlvmValue, numbers: LlvmValue, mask: LlvmValue) -> None:
        fn, bits, count = self._fn, self._lanes.bits(mask), self._fn.load(I64, self._count)
        end = fn.offset(fn.offset(self._lists, lane, self._stride), count, 4)
        fn.store(compressor(self._lanes, mask, bits)(numbers), end)
        fn.store(fn.binary("add", count, fn.intrinsic("ctpop", bits)), self._count)

    @contextlib.contextmanager
    def turns(self, going: LlvmValue) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        """Loop while a lane in the mask at `going` has one left. It yields them, and their mask."""
        fn, lanes, turn = self._fn, self._lanes, self._fn.variable(I32)
        counts = fn.load(I32.times(lanes.width), self._counts)
        fn.store(constant(I32, 0), turn)
        fn.fall_into(head := fn.label())
        k, numbers = fn.load(I32, turn), constant(counts.type, 0)
        on = fn.binary("and", fn.load(lanes.bit, going), fn.compare("slt", lanes.splat(k), counts))
        fn.jump_unless(fn.any(on), after := fn.label())
        first = fn.offset(self._lists, fn.cast("zext", k, I64), 4)
        for lane in range(lanes.width):
            numbers = fn.insert(numbers, fn.load(I32, fn.offset(first, lane * self._stride)), lane)
        yield fn.select(on, fn.let(numbers.type, f"freeze {numbers}"), 0), on
        fn.store(fn.binary("add", k, 1), turn)
        fn.jump(head)
        fn.begin(after)


def _word(lanes: Lanes, place: LlvmValue) -> LlvmValue:
    return lanes.fn.cast("zext", lanes.fn.load(I32, place), I64)
