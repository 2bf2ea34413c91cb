"""Vectorises an inner loop: the lanes take turns, and each runs its range a vector at a time.

What the range indexes is then loaded in whole vectors, where it would have been gathered.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.arithmetic import element, operate, to_memory
from relalg.backends.cpu.inner_loops.lane_sums import Spills
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I32, I64, LlvmValue, constant, constants
from relalg.backends.cpu.reductions.bins import across
from relalg.staging import ir
from relalg.staging.ir.operations import exact_identity
from relalg.staging.ir.types import Scalar


@contextlib.contextmanager
def spread(
    lanes: Lanes,
    mask: LlvmValue,
    ranges: Sequence[LlvmValue],
    given: Sequence[LlvmValue],
    sums: Sequence[tuple[LlvmValue, Scalar, ir.Reduction]],
) -> Iterator[tuple[Positions, LlvmValue, list[LlvmValue]]]:
    """Emit the loop over each lane's range, whose body is the `with` block.

    It yields the numbers, their mask, and the present lane of each `given` vector in every lane.
    Within a lane's turn, the variables of `sums` hold a partial result for each number.
    """
    fn, width = lanes.fn, lanes.width
    waiting, cursor = fn.variable(I64), fn.variable(I64)
    mask = fn.binary("and", mask, fn.compare("slt", *ranges))
    fn.store(lanes.bits(mask), waiting)
    bounds = fn.variable(ranges[0].type, len(ranges))
    for i, vector in enumerate(ranges):
        fn.store(vector, fn.offset(bounds, 4 * width * i))
    spilled = Spills(lanes, given)
    kept = Spills(lanes, earlier := [fn.load(element(x).times(width), at) for at, x, _ in sums])
    head, turn, after = fn.label(), fn.label(), fn.label()

    fn.fall_into(head)
    bits = fn.load(I64, waiting)
    fn.jump_unless(fn.compare("ne", bits, 0), after)
    fn.store(fn.binary("and", bits, fn.binary("sub", bits, 1)), waiting)
    lane = fn.intrinsic("cttz", bits, constant(I1, 1))
    for place, kind, reduction in sums:
        fn.store(constant(element(kind).times(width), exact_identity(reduction, kind)), place)
    splats, own = spilled.splats(lane), fn.offset(bounds, lane, 4)

    first, end = (fn.cast("zext", fn.load(I32, fn.offset(own, k)), I64) for k in (0, 4 * width))
    fn.store(first, cursor)
    fn.fall_into(turn)
    at = fn.load(I64, cursor)
    left = lanes.splat(fn.cast("trunc", fn.binary("sub", end, at), I32))
    inside = fn.compare("sgt", left, constants(I32, range(width)))
    with lanes.memory.scope():
        yield lanes.consecutive(at, aligned=False), inside, [splats[x] for x in given]
    fn.store(at := fn.binary("add", at, width), cursor)
    fn.jump_unless(fn.compare("sge", at, end), turn)

    for (place, kind, reduction), total in zip(sums, earlier, strict=True):
        share = across(lanes, reduction, kind, fn.load(element(kind).times(width), place))
        joined = operate(fn, reduction, kind, fn.splat(kept.at(total, lane), 1), share)
        fn.store(to_memory(fn, joined), kept.address(total, lane))
    fn.jump(head)

    fn.begin(after)
    for (place, _, _), total in zip(sums, earlier, strict=True):
        fn.store(kept.whole(total), place)
