"""Lowers the loop over a query's rows, for one vector of the rows that they refer to.

across    Each lane takes its own row's referrers, one a turn. That suits rows of like degree.
along     The lanes share one row's referrers. That suits long rows, and needs a body that only
          reduces.
one lane  Scalar code, for the long rows of any other body. Vector code may skip ahead of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.flow import cost, leaves
from relalg.backends.cpu.inner_loops import one_lane
from relalg.backends.cpu.inner_loops.hubs import Pieces, has_query, split_of
from relalg.backends.cpu.inner_loops.inner_vectorise import spread
from relalg.backends.cpu.inner_loops.referrers import Ranges, Referrers
from relalg.backends.cpu.llvm import I1, I16, I32, I64, LlvmValue, constant, constants
from relalg.backends.memory import BLOCK, SHORT_ROW, TAILED_WORDS, IndexArray, SliceForm
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.analysis.accumulation import PURE, Sums, Uses, carried, sums_of, uses_in
from relalg.staging.ir.types import stored_as

_LIGHT = 64  # in operations: a turn of a cheaper body is mostly gathers, which go lane by lane
_MOST_FAR_LOOPS = 12  # with more, a second way through each takes too long to compile


class QueryLoops(Referrers):
    """The part of the vector lowering that handles `ForEach`."""

    _places: dict[ir.Variable | ir.Label, LlvmValue]
    _pieces: Pieces | None = None

    @abstractmethod
    def _place(self, owner: ir.Variable | ir.Label) -> LlvmValue:
        """The address of a variable, or of the mask of the lanes that have left a scope."""

    @functools.cached_property
    def _uses(self) -> Uses:
        return uses_in(self._program.body)

    @functools.cached_property
    def _far_loops(self) -> int:
        loops = (node for node in ir.walk(self._program.body) if isinstance(node, ir.ForEach))
        return sum(loop.args[0] is not self._program.row for loop in loops)

    @contextlib.contextmanager
    def _after_hubs(self) -> Iterator[ir.Block]:
        """Lower the start of the body, if threads may share its loops. Yield the rest, which is
        skipped for a piece of a hub."""
        body, split = self._program.body, split_of(self._program, self._lanes.layout)
        if split is None:
            yield body
        else:
            self._pieces = Pieces(self._lanes, split)
            self._block(body[: split.length])
            with self._fn.when(self._fn.binary("xor", self._pieces.is_piece, 1)):
                yield body[split.length :]
        if any(map(has_query, body)):
            poll(self._lanes, self._services.budget, 0)  # for the turns that were only counted

    def _pieces_of(self, node: ir.ForEach) -> Pieces | None:
        return self._pieces if self._pieces and node in self._pieces.split.loops else None

    def _for_each(self, node: ir.ForEach) -> None:
        if pieces := self._pieces_of(node):
            places = {variable: self._place(variable) for variable in pieces.split.loops[node]}
            with pieces.around(node, places, self._mask):
                self._query(node)
        else:
            self._query(node)

    def _query(self, node: ir.ForEach) -> None:
        fn, lanes = self._fn, self._lanes
        is_own = node.args[0] is self._program.row and not self._is_along
        form = lanes.layout.form_of(node.inverse) if is_own else None
        going = fn.variable(self._mask.type)
        fn.store(self._mask, going)
        if form is None and not is_own and self._far_loops > _MOST_FAR_LOOPS:
            lanes.slow(node, _MANY.format(_MOST_FAR_LOOPS))
            self._across(node, going, self._csr(node))
        elif form is None:
            self._any_rows(node, going, self._csr(node))
        elif form is SliceForm.GROUPED:
            self._any_rows(node, going, self._tails(node, going))
        elif form is SliceForm.PLAIN:
            bounds = fn.offset(self._words(node), fn.binary("udiv", self._start, BLOCK), 4)
            self._slice(node, going, self._word(bounds, 0), self._word(bounds, 1))
        else:
            record = self._record(node)
            first, middle, stop = (self._word(record, i) for i in (0, 1, TAILED_WORDS - 1))
            self._slice(node, going, *(fn.binary("udiv", x, BLOCK) for x in (first, middle)))
            with fn.when(fn.compare("ne", middle, stop)), lanes.memory.scope():
                self._long_rows(node, going, self._tails(node, going))
        self._mask = fn.load(lanes.bit, going)

    # Which way each row goes

    def _long_rows(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        if (sums := sums_of(node, self._uses)) is not None:
            self._along(node, ranges, sums)
        elif one_lane.can_run(node.blocks[0]):
            if not _can_skip(node, carried(node.blocks[0], self._uses), self._program):
                self._lanes.slow(node, _IN_ORDER)
            self._lane_by_lane(node, going, ranges)
        else:
            self._lanes.slow(node, _IN_STEP)
            self._across(node, going, ranges)

    def _any_rows(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        fn, lanes, (first, stop, entries) = self._fn, self._lanes, ranges
        if (sums := sums_of(node, self._uses)) is not None:
            is_long = self._are_long(fn.binary("sub", stop, first), sums)
            middle = fn.select(is_long, first, stop)
            pieces = self._pieces_of(node)
            end = fn.select(pieces.is_piece, first, middle) if pieces else middle
            self._across(node, going, Ranges(first, end, entries))
            with fn.when(fn.any(is_long)), lanes.memory.scope():
                self._along(node, Ranges(middle, stop, entries), sums)
        elif one_lane.can_run(node.blocks[0]):
            few = max(lanes.width // (4 if cost(node.blocks[0]) <= _LIGHT else 8), 1)
            middle = self._across(node, going, ranges, few)
            stop = fn.select(fn.load(lanes.bit, going), stop, middle)
            self._lane_by_lane(node, going, Ranges(middle, stop, entries))
        else:
            self._across(node, going, ranges)

    def _are_long(self, degrees: LlvmValue, sums: Sums) -> LlvmValue:
        """Which rows to go along. A short row's floats are always summed in order."""
        fn, width = self._fn, self._lanes.width
        is_long = fn.compare("sgt", degrees, SHORT_ROW)
        if any(stored_as(variable.type).is_float for variable in sums):
            return is_long
        short, suffix = fn.select(is_long, constant(degrees.type, 0), degrees), degrees.type.suffix
        is_held = fn.compare("sgt", degrees, 0)
        turns = fn.binary("udiv", fn.binary("add", short, (2 if sums else 1) * width - 1), width)
        along = fn.call(f"llvm.vector.reduce.add.{suffix}", I32, fn.select(is_held, turns, 0))
        across = fn.call(f"llvm.vector.reduce.smax.{suffix}", I32, short)
        # A turn across has one more gather.
        pays = fn.compare("slt", fn.binary("mul", along, 2), fn.binary("mul", across, 3))
        return fn.select(pays, is_held, is_long)

    # The ways

    def _turn(
        self,
        node: ir.ForEach,
        going: LlvmValue,
        entries: Need | None,
        index: Positions,
        present: LlvmValue,
    ) -> None:
        fn = self._fn
        self._visit(node, entries, index, present)
        if leaves(node.blocks[0]):
            left = fn.binary("xor", present, self._mask)
            fn.store(fn.binary("xor", fn.load(left.type, going), left), going)

    def _slice(self, node: ir.ForEach, going: LlvmValue, first: LlvmValue, stop: LlvmValue) -> None:
        """Go across the blocks of a slice."""
        fn, lanes, lane, after = self._fn, self._lanes, self._first_lane(), self._fn.label()
        need = self._in_index(node, IndexArray.MASKS) or (Word.MASKS, node.inverse.table)
        masks, entries = lanes.arguments.buffer(*need), self._in_index(node, IndexArray.ENTRIES)
        if pieces := self._pieces_of(node):
            first, stop = pieces.turns(first, stop, SHORT_ROW)
        with fn.count(first, stop) as block, lanes.memory.scope():
            bits = fn.load(I16, fn.offset(masks, block, 2))
            present = fn.binary("and", fn.load(lanes.bit, going), lanes.mask(bits, self._start))
            if leaves(node.blocks[0]):
                fn.jump_unless(fn.any(present), after)
            start = fn.binary("add", fn.binary("mul", block, BLOCK), lane)
            self._turn(node, going, entries, lanes.consecutive(start, streams=True), present)
            self._count_turn(node)
        fn.fall_into(after)

    def _across(
        self, node: ir.ForEach, going: LlvmValue, ranges: Ranges, few: int = 0
    ) -> LlvmValue:
        """Go across while more than a `few` lanes have referrers left. Return how far each got.

        The turn is a scalar. To add 1 to a vector, LLVM may make all ones with `vpternlog`, which
        waits for the register's old value, and so for the whole of the turn before.
        """
        fn, lanes = self._fn, self._lanes
        counter, head, after = fn.variable(I32), fn.label(), fn.label()
        degrees = fn.binary("sub", ranges.stop, ranges.first)
        fn.store(constant(I32, 0), counter)
        fn.fall_into(head)
        turns = lanes.splat(turn := fn.load(I32, counter))
        present = fn.binary("and", fn.load(lanes.bit, going), fn.compare("slt", turns, degrees))
        many = fn.compare("sgt", fn.intrinsic("ctpop", lanes.bits(present)), few) if few else None
        fn.jump_unless(many or fn.any(present), after)
        index = fn.select(present, fn.binary("add", ranges.first, turns), 0)
        with lanes.memory.scope():
            self._turn(node, going, ranges.entries, Positions(index), present)
        fn.store(fn.binary("add", turn, 1), counter)
        self._count_turn(node)
        fn.jump(head)
        fn.begin(after)
        return fn.binary("add", ranges.first, fn.intrinsic("smin", turns, degrees))

    def _along(self, node: ir.ForEach, ranges: Ranges, sums: Sums) -> None:
        fn, lanes = self._fn, self._lanes
        if pieces := self._pieces_of(node):
            ranges = Ranges(*pieces.share(ranges.first, ranges.stop), ranges.entries)
        places = [(self._place(x), stored_as(x.type), how) for x, how in sums.items()]
        varying, aligned = self._varying(node), self._needs_alignment(node, ranges)
        begin = fn.binary("and", ranges.first, -lanes.width) if aligned else ranges.first
        given = [*map(self._get, varying), ranges.first]
        is_held = fn.compare("slt", ranges.first, ranges.stop)
        with spread(lanes, is_held, [begin, ranges.stop], given, places) as (index, mask, splats):
            if aligned:
                mask = fn.binary("and", mask, fn.compare("sge", index.vector, splats[-1]))
            index = dataclasses.replace(index, aligned=aligned)
            self._visit_along(node, ranges, index, mask, dict(zip(varying, splats, strict=False)))

    def _lane_by_lane(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        fn, lanes, body = self._fn, self._lanes, node.blocks[0]
        waiting, head, done, after = fn.variable(I64), fn.label(), fn.label(), fn.label()
        fn.store(lanes.bits(fn.compare("slt", ranges.first, ranges.stop)), waiting)
        fn.fall_into(head)
        bits = fn.load(I64, waiting)
        fn.jump_unless(fn.compare("ne", bits, 0), after)
        fn.store(fn.binary("and", bits, fn.binary("sub", bits, 1)), waiting)
        lane = fn.intrinsic("cttz", bits, constant(I1, 1))
        number = lanes.splat(fn.cast("trunc", lane, I32))
        self._mask = only = fn.compare("eq", number, constants(I32, range(lanes.width)))

        def in_vector(statement: ir.Node, args: list[LlvmValue]) -> None:
            if isinstance(statement, ir.Require):
                self._services.diagnostics.fail(lanes, statement, only, self._start, ())
            else:
                self._common_statement(statement, args)

        def blend(value: LlvmValue, place: LlvmValue) -> None:
            fn.store(fn.select(only, value, fn.load(value.type, place)), place)

        code = one_lane.OneLane(lanes, self._services, self._program, self._start, lane, in_vector)
        for value in self._given(node):
            code.give(value, self._get(value))
        variables = carried(body, self._uses)
        for variable in variables:
            kind = element(variable.type).times(lanes.width)
            code.assign(variable, fn.load(kind, self._place(variable)))
        inner = {x.label for x in ir.walk(body) if isinstance(x, ir.Scope)}
        left = (x.label for x in ir.walk(body) if isinstance(x, ir.Leave) and x.label not in inner)
        exits = {label: code.exit_for(label) for label in left}
        first, stop = (fn.extract(bound, lane) for bound in ranges[:2])
        if _can_skip(node, variables, self._program):
            state = {variable: functools.partial(code.result, variable) for variable in variables}
            with self._eventful(node, ranges, lane, state, list(exits)) as (first, stop):
                code.loop(node, first, stop, ranges.entries)
        else:
            code.loop(node, first, stop, ranges.entries)
        for label, target in exits.items():
            fn.jump(done)
            fn.begin(target)
            blend(constant(lanes.bit, 1), self._place(label))
            blend(lanes.no_lanes, going)
        fn.fall_into(done)
        for variable in variables:
            blend(code.result(variable), self._place(variable))
        fn.jump(head)
        fn.begin(after)

    @contextlib.contextmanager
    def _eventful(
        self,
        node: ir.ForEach,
        ranges: Ranges,
        lane: LlvmValue,
        state: Mapping[ir.Variable, Callable[[], LlvmValue]],
        exits: Sequence[ir.Label],
    ) -> Iterator[tuple[LlvmValue, LlvmValue]]:
        """Loop over the stretches of one lane's range in which something happens.

        A vector of turns is tried at once, each from the present state. If none would change that
        or leave, as is usual in a search or for a maximum, they are all skipped.
        """
        fn, lanes, places, only = self._fn, self._lanes, self._places, self._mask
        first, stop = (fn.cast("zext", fn.extract(bound, lane), I64) for bound in ranges[:2])
        given = {x: lanes.splat(fn.extract(self._get(x), lane)) for x in self._varying(node)}
        aligned = self._needs_alignment(node, ranges)
        begin = fn.binary("and", first, -lanes.width) if aligned else first
        with fn.count(begin, stop, lanes.width) as start:
            end = fn.intrinsic("smin", fn.binary("add", start, lanes.width), stop)
            low, high = (
                fn.cast("trunc", x, I32) for x in (fn.intrinsic("smax", start, first), end)
            )
            index = lanes.consecutive(start, aligned=aligned)
            offset = fn.binary("sub", index.vector, lanes.splat(low))
            mask = fn.compare("ult", offset, lanes.splat(fn.binary("sub", high, low)))
            before = {variable: value() for variable, value in state.items()}
            self._places = places | {label: fn.variable(lanes.bit) for label in exits}
            for variable, value in before.items():
                self._places[variable] = fn.variable(value.type)
                fn.store(value, self._places[variable])
            with lanes.memory.scope():
                self._visit_along(node, ranges, index, mask, given)
            events = fn.binary("xor", mask, self._mask)
            for variable, old in before.items():
                bits = old.type.of(f"i{old.type.bits}")
                both = (
                    fn.cast("bitcast", x, bits)
                    for x in (old, fn.load(old.type, self._places[variable]))
                )
                events = fn.binary("or", events, fn.binary("and", mask, fn.compare("ne", *both)))
            self._places, self._mask = places, only
            with fn.when(fn.any(events)):
                yield low, high


def _can_skip(loop: ir.ForEach, variables: Sequence[ir.Variable], program: ir.Program) -> bool:
    """Whether it may pay to try a loop's turns out, and is harmless. It is done only for the own
    row, since a kernel may have dozens of other loops to compile."""
    nodes = list(ir.walk(loop.blocks[0]))
    is_pure = all(isinstance(x, (*PURE, ir.Assign, ir.If, ir.Scope, ir.Leave)) for x in nodes)
    always = (x for x in loop.blocks[0] if isinstance(x, ir.Assign) and x.variable in variables)
    is_computed = any(isinstance(x.args[0], ir.Op) and _is_arithmetic(x.args[0]) for x in always)
    return is_pure and not is_computed and loop.args[0] is program.row


def _is_arithmetic(op: ir.Op) -> bool:
    return op.name in ("add", "sub", "mul", "div", "fma", "xor")


_IN_ORDER = (
    "the loop takes a long row's referrers one at a time, since their order matters to it or it "
    "can fail. One that only adds, or takes a minimum or maximum, takes a vector of them at a time"
)
_IN_STEP = (
    "the loop runs a whole vector for each referrer of a long row, since it carries or writes a "
    "large value. Sum its parts in separate variables"
)
_MANY = (
    "the kernel has over {} loops over other rows' queries, so each waits for the longest of a "
    "vector's rows. If their lengths differ much, roll the loops into one with `range`"
)
