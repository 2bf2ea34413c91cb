"""Readies a kernel that searches to be differentiated, and its adjoints to be run.

A search reads copies of positions from its own arrays, and these are tied to the fields that they
came from. The row that `nearest` or `first_hit` finds is a constant, and its distance is computed
again. An adjoint searches the same structures, which follow the fields as those are restored.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

from relalg.algebra.set_loops import SetRows
from relalg.runtime import moves
from relalg.spatial.box_trees import POSITIONS, BoxTree
from relalg.spatial.cell_search import Search
from relalg.spatial.tree_data import TreeData
from relalg.staging import ir
from relalg.staging.analysis.effects import Access, effects_of, with_accesses
from relalg.staging.derivatives.rules import marked, same_rule
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.types import NO_ROW, Column, Scalar
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild, rebuild_block
from relalg.staging.passes.substitute import copied
from relalg.staging.stage import Staged
from relalg.staging.tracing.trace import Auxiliary
from relalg.typed.kinds import kind_of
from relalg.typed.scalars import Int32
from relalg.worklists.rounds import Rounds

KNOWN = Search, TreeData, SetRows, Rounds
Winners = Mapping[ir.Variable, Column]
"""For the `rank` of some descents, a field with the id of the row that each found."""


class Searches:
    """`program` is the kernel to differentiate.

    If it `records`, each descent that a row makes only once leaves its winner in a field of
    `written`, and the program finds that in the one of `held`. It then needs no tree.
    """

    def __init__(self, staged: Staged, *, records: bool) -> None:
        self._auxiliaries, program = list(staged.auxiliaries), staged.differentiable()
        ranks = [x for x in _single(staged.program.body) if records]
        self.written, self.held = (
            {x: Column(name, program.table, (Scalar.I32,), kind_of(Int32)) for x in ranks}
            for name in (f"the rows that {program.name} {verb}" for verb in ("finds", "found"))
        )
        self.recording = _recording(staged, self.written) if ranks else staged
        for used in staged.auxiliaries:
            if isinstance(used, Search):
                program = _with_positions(program, used)
            elif isinstance(used, BoxTree):
                self._auxiliaries.append(
                    rows := SetRows(used.context, used.state.members.rows, None)
                )
                program = _with_winners(program, used, rows.positions(), self.held)
        if staged.auxiliaries:
            program = eliminate_dead_code(eliminate_common_values(program))
        self.program = program

    def code(self, program: ir.Program) -> Staged:
        """Stage a program that was derived from the kernel, with the structures that it uses."""
        if not self._auxiliaries:
            return moves.library_code(program)
        effects = effects_of(program, as_kernel=True)
        touched = {access.target for access in (*effects.accesses, *effects.scratch)}
        used = [
            Search(x.cells) if isinstance(x, Search) else x  # since it will want other copies
            for x in self._auxiliaries
            if not touched.isdisjoint(_arrays(x))
        ]
        adapted = functools.reduce(lambda so_far, x: x.adapt(so_far), used, program)
        effects = with_accesses(effects, inputs_of(used), (y for x in used for y in x.tables))
        return dataclasses.replace(
            moves.library_code(adapted, *used),
            effects=dataclasses.replace(effects, scratch=effects_of(adapted).scratch),
            unadapted=program if used else None,
        )


def inputs_of(auxiliaries: Iterable[Auxiliary]) -> list[Access]:
    """The reads of all that some structures are built from."""
    return [y for x in auxiliaries if isinstance(x, Search | TreeData) for y in x.accesses()]


def _arrays(auxiliary: Auxiliary) -> Iterable[object]:
    if isinstance(auxiliary, Rounds):
        return auxiliary.now + auxiliary.next
    if isinstance(auxiliary, Search):
        return [auxiliary.entries]
    assert isinstance(auxiliary, TreeData | SetRows)
    return (auxiliary.state.space if isinstance(auxiliary, TreeData) else auxiliary.space).names()


def _single(block: ir.Block) -> list[ir.Variable]:
    """The `rank` of each descent that is in no loop, and is the only one with its variables."""
    found = [x.rank for x in ir.walk(block) if isinstance(x, ir.Descent)]
    loops = (x for x in ir.walk(block) if isinstance(x, ir.Loop | ir.ForEach | ir.Spread))
    inner = {x.rank for y in loops for x in ir.walk(y.blocks[0]) if isinstance(x, ir.Descent)}
    return [x for x in found if x not in inner and found.count(x) == 1]


def _recording(staged: Staged, winners: Winners) -> Staged:
    c, row = Builder(), staged.program.row

    def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        if not (isinstance(node, ir.Descent) and node.rank in winners):
            return [node]
        rank = ir.Read(node.rank.type, node.rank)
        return [node, rank, ir.StoreField(winners[node.rank], 0, args=(row, rank))]

    for column in winners.values():
        c.store(column, Expr(c, row), NO_ROW)
    body = *c.body, *rebuild_block(staged.program.body, replace)
    program = dataclasses.replace(staged.program, body=body)
    writes = (x for x in effects_of(program).accesses if x.target in winners.values())
    effects = with_accesses(staged.effects, writes)
    return dataclasses.replace(staged, program=program, effects=effects, marked=None)


@ir_pass
def _with_positions(program: ir.Program, search: Search) -> ir.Program:
    """Give each entry's point the derivative of its row's position, wrapped or not."""
    points = search.cells.staged
    function = points.parts[0].differentiable()

    def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        is_entry = isinstance(node, ir.LoadField) and node.column is search.entries
        if not (isinstance(node, ir.LoadField) and is_entry and node.slot < points.axes):
            return [node]
        c, (row,) = Builder(), function.parameters
        key = c.load(search.entries, Expr(c, node.args[0]), points.axes).to(row.type)
        *nodes, result = copied(function.body, {row: key.node})
        return [*c.body, *nodes, node, *marked(node, same_rule, result.args[node.slot])]

    return rebuild(program, replace)


@ir_pass
def _with_winners(
    program: ir.Program, tree: BoxTree, positions: Column, held: Winners
) -> ir.Program:
    """`positions` has each row's by its id, as the tree's own array does."""
    entries, by_id = tree.published(tree.entries), tree.published(POSITIONS)
    table, paths = tree.state.members.rows.table, list(tree.copied)

    def reloaded(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        if isinstance(node, ir.LoadField) and node.column is by_id:
            return [dataclasses.replace(node, column=positions)]
        if not (isinstance(node, ir.LoadField) and node.column is entries and node.slot > 1):
            return [node]
        c = Builder()
        tree.reached(c, c.load(entries, Expr(c, node.args[0])).to(table), paths[node.slot - 2])
        return c.body

    def measured(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        if not isinstance(node, ir.Descent):
            return [node]
        *turn, choice = node.turn(is_entry=True)
        loads = [x for x in turn if isinstance(x, ir.LoadField) and x.column is entries]
        if not (loads := [x for x in loads if x.args[0] is node.entry]):  # it is in another tree
            return [node]
        c = Builder()
        least, rank = Local(c, node.least), Local(c, node.rank)
        within = least.get()
        if node.rank in held:
            rank.set(c.load(held[node.rank], Expr(c, program.row)))
        else:
            c.emit(node)
            least.set(within)
        with c.when((winner := rank.get()) >= 0):
            known = c.load(positions, winner).node, winner.node
            values = dict[ir.Value, ir.Value]((x, known[x.slot]) for x in loads)
            taken = next(x for x in choice.blocks[0] if getattr(x, "variable", 0) is node.least)
            for each in copied([*(x for x in turn if x not in values), taken], values):
                c.emit(each)
        return c.body

    return rebuild(rebuild(program, reloaded), measured)
