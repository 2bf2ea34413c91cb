"""Lowers a program to an LLVM module: `rows` runs a part's rows, and `merge` combines the parts."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.backends.cpu import loops, stacks
from relalg.backends.cpu.body import VectorBody
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import Services
from relalg.backends.cpu.diagnostics import Diagnostics
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.footprints import footprints
from relalg.backends.cpu.grids.grid_loops import grid_loops, uses_coordinates
from relalg.backends.cpu.grids.narrow import widening
from relalg.backends.cpu.grids.shifts import shifts
from relalg.backends.cpu.grids.tiles import tile_loops
from relalg.backends.cpu.inner_loops.descents import prepare_descents
from relalg.backends.cpu.inner_loops.hubs import split_of
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.late_stores import LateStores
from relalg.backends.cpu.llvm import I64, LlvmModule, LlvmValue, constant
from relalg.backends.cpu.reductions import accumulators, scatter
from relalg.backends.cpu.reductions.accumulators import Accumulator
from relalg.backends.cpu.reductions.global_reductions import GlobalReductions
from relalg.backends.cpu.reductions.scatter import Scatter
from relalg.backends.cpu.runs import each_run
from relalg.backends.cpu.scalar import ScalarBody
from relalg.backends.cpu.spread_parts import split_spreads
from relalg.backends.cpu.unchecked_stores import Logs
from relalg.backends.device import SlowPath
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Need
from relalg.staging import ir
from relalg.staging.passes.fma import contract
from relalg.staging.passes.hoist import hoist_reads
from relalg.staging.passes.pipeline import check_runnable
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.registers import promote_globals
from relalg.staging.passes.short_circuits import flatten_short_circuits


@dataclass(frozen=True)
class LoweredModule:
    text: str
    needs: list[Need]  # the argument's words, after the parameters
    diagnostics: Diagnostics
    partials_size: int
    accumulators: list[Accumulator]
    width: int  # in lanes
    cost: int  # of one block of rows
    slow_paths: list[SlowPath]
    piece_size: int  # the bytes that a part saves for a hub, or 0 if no hub can be shared
    is_uneven: bool  # its rows may differ much in cost, and any part can run any of them


def lower(program: ir.Program, layout: Layout, width: int) -> LoweredModule:
    check_runnable(program)
    program, factor = contract(program), 1
    if program.kind == "task":
        width = 1
    else:
        program = promote_own_fields(promote_globals(loops.prepare(program, layout, width)))
        if width < BLOCK and loops.is_latency_bound(program):
            width *= 2
        if uses_coordinates(program):
            program = flatten_short_circuits(program, shifts(program))
            factor = 1 if program.is_sweep else widening(program, layout, shifts(program))
        program = hoist_reads(program)
    program, slow_searches = prepare_descents(program, width * factor)
    program, spreads = split_spreads(program)
    module = LlvmModule()
    needs: dict[Need, int] = {(i,): i for i in range(len(program.parameters))}
    diagnostics, reductions, sums = (
        Diagnostics(program, width),
        GlobalReductions(program),
        scatter.accumulators(program),
    )

    lanes = Lanes(module, "rows", width * factor, layout, needs)
    lanes.footprints = footprints(program)
    lanes.is_widened = factor > 1
    budget = lanes.variable(constant(I64, 1024))
    services = Services(
        diagnostics,
        reductions,
        Scatter(lanes, sums, program.row),
        Logs(lanes),
        LateStores(lanes, program),
        budget,
        spreads,
    )
    reductions.start(lanes)
    _runs(lanes, services, program)
    reductions.finish(lanes)
    services.scatter.finish()
    services.logs.finish()
    services.late.flush()
    if layout.outgrows_caches:  # non-temporal stores are not otherwise ordered
        lanes.fn.do("fence seq_cst")
    lanes.fn.do("ret i32 0")
    slow_paths = lanes.slow_paths + slow_searches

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
        width * factor,
        max(cost(program.body) // factor, 1),
        slow_paths,
        split.size if split else 0,
        not sums and loops.depends_on_rows(program),
    )


def _runs(lanes: Lanes, services: Services, program: ir.Program) -> None:
    """Loop over this part's runs, and over the vectors of each."""
    fn = lanes.fn

    def body(cells: VectorCells, start: LlvmValue, mask: LlvmValue, is_full: LlvmValue) -> None:
        VectorBody(lanes, services, cells, program, start).write(mask, is_full)

    if uses_coordinates(program):
        grid_loops(lanes, services.budget, program, body)
        return
    with each_run(lanes, services.budget) as (begin, end, bits):
        if program.kind == "task":  # each has a block to itself
            with fn.count(fn.binary("udiv", begin, BLOCK), fn.binary("udiv", end, BLOCK)) as task:
                ScalarBody(lanes, services, program, task).block(program.body)
        elif program.table.is_sparse:
            tile_loops(lanes, program, (begin, end, bits), body)
        else:
            with fn.count(begin, end, lanes.width) as start:
                body(VectorCells(lanes), start, lanes.mask(bits, start), fn.compare("eq", bits, -1))
