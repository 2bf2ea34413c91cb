"""Lowers a program to an LLVM module: `rows` runs a part's rows, and `merge` combines the parts."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.backends.cpu import accumulators, loops, scatter, stacks
from relalg.backends.cpu.accumulators import Accumulator
from relalg.backends.cpu.body import VectorBody
from relalg.backends.cpu.cells import GridLine, VectorCells
from relalg.backends.cpu.common import Services, poll
from relalg.backends.cpu.diagnostics import Diagnostics
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.global_reductions import GlobalReductions
from relalg.backends.cpu.hubs import split_of
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I16, I32, I64, LlvmModule, LlvmValue, constant
from relalg.backends.cpu.scalar import ScalarBody
from relalg.backends.cpu.scatter import Scatter
from relalg.backends.cpu.schedule import RUN_BYTES, RunWord
from relalg.backends.cpu.unchecked_stores import Logs
from relalg.backends.device import SlowPath
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.passes.expand import expand
from relalg.staging.passes.fma import contract
from relalg.staging.passes.hoist import hoist_reads
from relalg.staging.passes.pipeline import check_runnable
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.registers import promote_globals


@dataclass(frozen=True)
class LoweredModule:
    text: str
    needs: list[Need]  # the argument's words, after the parameters
    diagnostics: Diagnostics
    partials_size: int
    accumulators: list[Accumulator]
    cost: int  # of one vector of rows
    slow_paths: list[SlowPath]
    piece_size: int  # the bytes that a part saves for a hub, or 0 if no hub can be shared


def lower(program: ir.Program, layout: Layout, width: int) -> LoweredModule:
    check_runnable(program)
    program = contract(program)
    if program.kind == "task":
        program, width = expand(program), 1
    else:
        program = hoist_reads(
            promote_own_fields(promote_globals(loops.prepare(program, layout, width)))
        )
    module = LlvmModule()
    needs: dict[Need, int] = {(i,): i for i in range(len(program.parameters))}
    diagnostics, reductions, sums = (
        Diagnostics(program, width),
        GlobalReductions(program),
        scatter.accumulators(program),
    )

    lanes = Lanes(module, "rows", width, layout, needs)
    budget = lanes.variable(constant(I64, 1024))
    services = Services(
        diagnostics, reductions, Scatter(lanes, sums, program.table), Logs(lanes), budget
    )
    reductions.start(lanes)
    _runs(lanes, services, program)
    reductions.finish(lanes)
    services.logs.finish()
    lanes.fn.do("ret i32 0")
    slow_paths = lanes.slow_paths

    lanes = Lanes(module, "merge", width, layout, needs)
    for accumulator in sums:
        accumulators.merge(lanes, accumulator)
    reductions.merge(lanes)
    lanes.fn.do("ret i32 0")

    for function in list(module.functions):
        stacks.protect(function)
    words = list(needs)[len(program.parameters) :]
    split = split_of(program, layout)
    return LoweredModule(
        str(module),
        words,
        diagnostics,
        reductions.size,
        sums,
        cost(program.body),
        slow_paths,
        split.size if split else 0,
    )


def _runs(lanes: Lanes, services: Services, program: ir.Program) -> None:
    """Loop over this part's runs, and over the vectors of each."""
    fn, table = lanes.fn, lanes.arguments.buffer(Word.RUNS)

    def word(record: LlvmValue, i: int) -> LlvmValue:
        return fn.cast("zext", fn.load(I32, fn.offset(record, 4 * i)), I64)

    share = fn.offset(table, lanes.part, RUN_BYTES)
    with fn.count(word(share, RunWord.FIRST), word(share, RunWord.STOP)) as number:
        run = fn.offset(table, number, RUN_BYTES)
        begin, end = (fn.binary("mul", word(run, i), BLOCK) for i in (RunWord.FIRST, RunWord.STOP))
        bits = fn.cast("trunc", word(run, RunWord.MASK), I16)
        line = GridLine(lanes, program.table, begin) if program.table.is_grid else None
        if program.kind == "task":  # each has a block to itself
            with fn.count(word(run, RunWord.FIRST), word(run, RunWord.STOP)) as task:
                ScalarBody(lanes, services, program, task).block(program.body)
        else:
            with fn.count(begin, end, lanes.width) as start:
                _vector(lanes, services, program, line, start, bits)
        poll(
            lanes,
            services.budget,
            fn.binary("sub", word(run, RunWord.STOP), word(run, RunWord.FIRST)),
        )


def _vector(
    lanes: Lanes,
    services: Services,
    program: ir.Program,
    line: GridLine | None,
    start: LlvmValue,
    bits: LlvmValue,
) -> None:
    fn = lanes.fn
    mask, is_full = lanes.mask(bits, start), fn.compare("eq", bits, -1)
    cells = VectorCells(lanes, line, program.row, start)
    choice, after = fn.spot(), fn.label()
    VectorBody(lanes, services, cells, program, start).write(mask, is_full)
    if line is not None and cells.has_inside:
        inside, ends = fn.label(), fn.label()
        fn.jump(after)
        fn.begin(inside)
        along, cells = cells.along, VectorCells(lanes, line, program.row, start)
        cells.inside = True
        VectorBody(lanes, services, cells, program, start).write(
            constant(lanes.bit, 1), constant(is_full.type, 1)
        )
        with fn.inserting(choice):
            low = fn.compare("sge", along, line.inside[0])
            high = fn.compare("sle", fn.binary("add", along, lanes.width), line.inside[1])
            fits = fn.binary("and", fn.binary("and", low, high), is_full)
            fn.do(f"br {fits}, label %{inside}, label %{ends}")
            fn.begin(ends)
    fn.fall_into(after)
