"""Emits the loops over the ranges of a `Spread`, for groups of lanes that have the same ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I32, I64, LlvmValue, constant, constants
from relalg.staging import ir


@contextlib.contextmanager
def groups(
    lanes: Lanes, ranges: Sequence[LlvmValue], mask: LlvmValue
) -> Iterator[tuple[LlvmValue, LlvmValue, LlvmValue]]:
    """Loop over the runs of lanes that are on and have the same ranges.

    It yields the first lane, the one to stop at, and the address of the first lane's first bound.
    The other bounds follow a vector apart.
    """
    fn, width = lanes.fn, lanes.width
    bounds, waiting = fn.variable(ranges[0].type, len(ranges) + 2), fn.variable(I64)
    differs = lanes.no_lanes
    for i, vector in enumerate(ranges):
        fn.store(vector, fn.offset(bounds, 4 * width * i))
        before = fn.shuffle(vector, vector, [0, *range(width - 1)])
        differs = fn.binary("or", differs, fn.compare("ne", vector, before))
    if len(ranges) == 2:
        mask = fn.binary("and", mask, fn.compare("slt", *ranges))
    on = lanes.bits(mask)
    edges = fn.binary("or", lanes.bits(differs), fn.binary("xor", on, fn.binary("shl", on, 1)))
    fn.store(fn.binary("and", edges, on), waiting)
    head, after = fn.label(), fn.label()
    fn.fall_into(head)
    bits = fn.load(I64, waiting)
    fn.jump_unless(fn.compare("ne", bits, 0), after)
    fn.store(fn.binary("and", bits, fn.binary("sub", bits, 1)), waiting)
    low = fn.intrinsic("cttz", bits, constant(I1, 1))
    later = fn.binary("and", edges, fn.binary("shl", constant(I64, -2), low))
    yield low, fn.intrinsic("cttz", later, constant(I1, 1)), fn.offset(bounds, low, 4)
    fn.jump(head)
    fn.begin(after)


@contextlib.contextmanager
def vectors_of(
    lanes: Lanes, bounds: LlvmValue, count: int, slots: Mapping[ir.Value, Slot]
) -> Iterator[tuple[LlvmValue, LlvmValue, dict[ir.Value, LlvmValue]]]:
    """Loop over `count` ranges. It yields a vector of numbers, its mask, and the slots there."""
    fn, width, each = lanes.fn, lanes.width, constants(I32, range(lanes.width))

    def range_at(k: LlvmValue) -> list[LlvmValue]:
        own = fn.offset(bounds, k, 8 * width)
        return [fn.cast("zext", fn.load(I32, fn.offset(own, x)), I64) for x in (0, 4 * width)]

    def below(limit: LlvmValue) -> LlvmValue:
        return fn.compare("slt", each, lanes.splat(fn.cast("trunc", limit, I32)))

    def load(at: LlvmValue) -> list[LlvmValue]:
        rows = lanes.consecutive(at, aligned=False)
        return [rows.vector, *(lanes.memory.load(slot, rows, None) for slot in slots.values())]

    first, stop = range_at(constant(I64, 0))
    if count == 1:
        with fn.count(first, stop, width) as at, lanes.memory.scope():
            numbers, *loaded = load(at)
            yield numbers, below(fn.binary("sub", stop, at)), dict(zip(slots, loaded, strict=True))
        return

    state = [fn.variable(I64) for _ in range(4)]
    types = [kind.times(width) for kind in (I32, *(slot.type for slot in slots.values()))]
    places, head, piece = [fn.variable(kind) for kind in types], fn.label(), fn.label()
    for place, value in zip(state, (constant(I64, 0), first, stop), strict=False):
        fn.store(value, place)
    fn.fall_into(head)
    fn.store(constant(I64, 0), state[3])
    for place, kind in zip(places, types, strict=True):
        fn.store(constant(kind, 0), place)

    # Each piece of a range goes into the lanes after those that are filled.
    fn.fall_into(piece)
    k, at, end, filled = (fn.load(I64, place) for place in state)
    with lanes.memory.scope():
        kept, pieces = below(filled), load(fn.binary("sub", at, filled))
    vectors = [fn.select(kept, fn.load(x.type, p), x) for p, x in zip(places, pieces, strict=True)]
    left = fn.intrinsic("smax", fn.binary("sub", end, at), constant(I64, 0))
    room = fn.binary("sub", constant(I64, width), filled)
    taken, is_spent = fn.intrinsic("smin", left, room), fn.compare("sle", left, room)
    first, stop = range_at(fn.binary("add", k, 1))  # `bounds` has room for one past the last
    k, filled = fn.binary("add", k, fn.cast("zext", is_spent, I64)), fn.binary("add", filled, taken)
    at, end = (
        fn.select(is_spent, first, fn.binary("add", at, taken)),
        fn.select(is_spent, stop, end),
    )
    for place, value in zip((*state, *places), (k, at, end, filled, *vectors), strict=True):
        fn.store(value, place)
    is_last = fn.compare("eq", k, count)
    fn.jump_unless(fn.binary("or", is_last, fn.compare("eq", filled, width)), piece)

    with lanes.memory.scope():
        yield vectors[0], below(filled), dict(zip(slots, vectors[1:], strict=True))
    fn.jump_unless(is_last, head)
