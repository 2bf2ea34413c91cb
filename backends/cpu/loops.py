"""Chooses the forms of counted loops and computed indices that suit vector code."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.reductions import scatter
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK
from relalg.staging import ir
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.types import Column, stored_as
from relalg.staging.passes.copies import copy_gathered, drop_fills, elide_copies
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.elements import forward_stores, index_whole_fields, promote_elements
from relalg.staging.passes.expand import expand
from relalg.staging.passes.fold import fold
from relalg.staging.passes.hoist import hoist_invariants
from relalg.staging.passes.jam import jam
from relalg.staging.passes.narrow import narrow_choices
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import store_early
from relalg.staging.passes.unroll import unroll

_FEW = 8  # places: to select among them costs less than one access for each lane
_MOST_TURNS, _MOST_UNROLLED = 12, 128  # the second is in operations
_MOST_PROMOTED = 48  # slots of one field
_CHUNK, _LONG = 4, 256  # turns
_MOST_ITERATED = 16  # variables
_ARITHMETIC = (
    *(ir.Op, ir.Read, ir.Assign, ir.If, ir.Scope, ir.Leave, ir.Loop),
    *(ir.Extent, ir.Coordinate, ir.RowId, ir.LoadGlobal, ir.StoreGlobal),
)
_INDEXED = ir.For, ir.LoadElement, ir.StoreElement, ir.LoadFieldAt, ir.StoreFieldAt


@ir_pass
def prepare(program: ir.Program, layout: Layout, width: int) -> ir.Program:
    in_blocks = {column for column, places in layout.slots if places[0][1].lanes == BLOCK}
    if any(isinstance(node, _INDEXED) for node in ir.walk(program.body)):
        program = _optimised(program, layout, width, in_blocks)
    elif any(getattr(node, "axes", ()) for node in ir.walk(program.body)):
        program = eliminate_dead_code(fold(program))  # a clamped index into a global needs no check
    program = narrow_choices(program) if program.kind == "rows" else program
    stores = Counter(x.column for x in program.body if isinstance(x, ir.StoreField))
    long = {column for column, count in stores.items() if count > _MOST_PROMOTED} & in_blocks
    return store_early(program, long) if long and program.kind == "rows" else program


@ir_pass
def _optimised(
    program: ir.Program, layout: Layout, width: int, in_blocks: set[Column]
) -> ir.Program:
    program = elide_copies(drop_fills(fold(program)), in_blocks.__contains__)
    program = promote_elements(hoist_invariants(index_whole_fields(eliminate_dead_code(program))))
    program = copy_gathered(program, _gathering(program, layout))
    registers = 32 if width == BLOCK else 16
    program = unroll(jam(program, registers // 2), _factor)
    program = hoist_invariants(eliminate_common_values(fold(program)))
    return _expanded(eliminate_dead_code(promote_elements(forward_stores(program))))


def _gathering(program: ir.Program, layout: Layout) -> Callable[[ir.LoadFieldAt], bool]:
    """A test of whether a load takes an access for each lane."""
    in_records = {
        column for column, places in layout.slots if places[0][1].lanes == 1 < places[0][2]
    }
    uniformity = functools.cache(lambda: Uniformity(program))
    return lambda load: load.column in in_records and not uniformity().is_uniform(load.args[0])


def depends_on_rows(program: ir.Program) -> bool:
    """Whether some loop of a kernel makes more turns for one row than for another."""
    found = [node for node in ir.walk(program.body) if isinstance(node, ir.Loop | ir.Spread)]
    if not found or program.kind != "rows":
        return False
    loses_rows = Uniformity(program).loses_rows
    return any(isinstance(node, ir.Spread | ir.Descent) or loses_rows(node) for node in found)


def is_latency_bound(program: ir.Program) -> bool:
    """Whether a kernel only iterates on a few numbers of its own row, for as long as each needs.

    A turn then waits for the last, and two registers of lanes take hardly longer than one.
    """
    nodes = list(ir.walk(program.body))
    repeated = (x for loop in nodes if isinstance(loop, ir.Loop) for x in ir.walk(loop.blocks[0]))
    assigned = {node.variable for node in repeated if isinstance(node, ir.Assign)}
    is_own = (
        node.args[0] is program.row
        if isinstance(node, ir.LoadField | ir.StoreField)
        else isinstance(node, _ARITHMETIC) and not getattr(node, "axes", ())
        for node in nodes
    )
    return len(assigned) <= _MOST_ITERATED and all(is_own) and depends_on_rows(program)


def _factor(_: ir.For, loop: ir.For) -> int:
    """Unroll a short inner loop whole, and a light one enough to move records in chunks."""
    nodes, turns = list(ir.walk(loop.blocks[0])), len(loop.numbers or ())
    if any(isinstance(node, ir.Loop | ir.ForEach | ir.Spread) for node in nodes):
        return 0
    if loop.numbers is None:  # its count and its poll are a good part of a light turn
        is_light = cost(loop.blocks[0]) <= _MOST_UNROLLED // 2
        return _CHUNK if is_light and loop.usual_turns >= _LONG else 0
    # Arithmetic on indices will be folded away.
    weight = cost(loop.blocks[0]) - sum(
        isinstance(node, ir.Op) and stored_as(node.type).is_integer for node in nodes
    )
    weight = max(weight, len(nodes) // 4)
    if turns <= _MOST_TURNS and turns * weight <= _MOST_UNROLLED:
        return turns
    return _CHUNK if _CHUNK * weight <= _MOST_UNROLLED else 0


@ir_pass
def _expanded(program: ir.Program) -> ir.Program:
    """Expand what varies from lane to lane, where that is the better way or the only one."""
    is_uniform = Uniformity(program).is_uniform
    short = {
        node.array
        for node in ir.walk(program.body)
        if isinstance(node, ir.LoadElement | ir.StoreElement)
        if node.array.length <= _FEW and not is_uniform(node.args[0])
    }

    def is_wanted(node: ir.Node) -> bool:
        match node:
            case ir.LoadElement() | ir.StoreElement():
                return node.array in short
            case ir.StoreFieldAt() if node.reduction:
                return isinstance(node.args[1], ir.Const) or scatter.step_of(node) is None
            case ir.LoadFieldAt(args=(row, index, *_)) | ir.StoreFieldAt(args=(row, index, *_)):
                is_short = row is program.row and len(node.slots) <= _FEW
                return isinstance(index, ir.Const) or (is_short and not is_uniform(index))
        return not is_uniform(node)

    return expand(program, is_wanted)
