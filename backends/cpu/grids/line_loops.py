"""Emits the loops that go over a grid line by line. A block is visited once for each line in it."""

from __future__ import annotations

from relalg.backends.cpu.cells import axis_steps
from relalg.backends.cpu.grids.line_cells import LineCells
from relalg.backends.cpu.grids.line_reads import GridLine
from relalg.backends.cpu.hoisting import Hoister, Level, Number, llvm
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue
from relalg.backends.cpu.runs import RunCursor, WriteBody
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir


def by_lines(lanes: Lanes, budget: LlvmValue, program: ir.Program, body: WriteBody) -> GridLine:
    fn, table, hoister = lanes.fn, program.table, Hoister(lanes)
    capacity = hoister.size(Word.EXTENT, table, 0) * axis_steps(hoister, table)[0]
    runs, new_line, same_line = RunCursor(lanes, budget), fn.label(), fn.label()
    fn.fall_into(new_line)
    position = hoister.given(runs.current().begin, Level.LINE)
    hoister.spots[Level.LINE] = fn.spot()
    line = GridLine(lanes, hoister, program, position)
    first, beyond = llvm(line.first), llvm(line.first + line.pitch)

    fn.fall_into(same_line)
    run = runs.current()
    begin = fn.binary("sub", fn.binary("and", run.begin, -min(lanes.width, BLOCK)), first)
    end = fn.intrinsic("smin", run.end, llvm(capacity))
    stop = fn.binary("sub", fn.intrinsic("smin", end, beyond), first)
    _along_line(lanes, line, body, (begin, stop), run.bits)
    runs.move_to(beyond)
    fn.jump_unless(fn.compare("sle", end, beyond), new_line)
    distance = fn.binary("sub", runs.advance().begin, first)
    fn.branch(fn.compare("ult", distance, llvm(line.pitch)), same_line, new_line)
    fn.begin(runs.done)
    return line


def _along_line(
    lanes: Lanes,
    line: GridLine,
    body: WriteBody,
    span: tuple[LlvmValue, LlvmValue],
    bits: LlvmValue,
) -> None:
    fn, hoister, width, (begin, stop) = lanes.fn, line.hoister, lanes.width, span
    cursor, is_full = fn.variable(I64), fn.compare("eq", bits, -1)
    head, ends, tight, after = (fn.label() for _ in range(4))

    def vector(along: LlvmValue, *, inside: bool) -> LlvmValue:
        cells = LineCells(lanes, line, hoister.given(along, Level.VECTOR), inside=inside)
        start = fn.binary("add", llvm(line.first), along)
        mask, full = lanes.mask(bits, start), is_full
        if not inside:
            length: Number = line.length
            if width > BLOCK:  # then the run may end inside a vector
                length = hoister.least(length, hoister.given(stop, Level.VECTOR))
            mask = fn.binary("and", mask, cells.within(length))
            starts = hoister.most(length - (width - 1), 0)
            full = fn.binary("and", full, fn.compare("ult", along, llvm(starts)))
        body(cells, start, mask, full)
        fn.store(following := fn.binary("add", along, width), cursor)
        return following

    fn.store(begin, cursor)
    fn.fall_into(head)
    at = fn.load(I64, cursor)
    fn.jump_unless(fn.compare("slt", at, stop), after)
    choice = fn.spot()
    vector(at, inside=False)
    fn.jump(head)
    if line.interior.is_worth_a_loop:
        fn.begin(tight)
        following = vector(fn.load(I64, cursor), inside=True)
        with fn.inserting(choice):
            low, high = map(llvm, line.inside())
            last = fn.binary("sub", fn.intrinsic("smin", high, stop), width)
            fn.jump_unless(fn.compare("sge", at, low), ends)
            fn.branch(fn.compare("sle", at, last), tight, ends)
            fn.begin(ends)
        fn.branch(fn.compare("sle", following, last), tight, head)
    fn.begin(after)
