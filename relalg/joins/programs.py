"""Builds the IR programs that find a join's pairs and run its body on them.

A join that only reduces, or takes argmins, does that during its nests. Any other first finds the
pairs on which its body does something, sorts them, and runs the body for each. For a merge, the
table's old rows are sorted in among the pairs, each just before the pair that it belongs to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from relalg.joins import argmin, rules
from relalg.joins.body import JoinBody, Output
from relalg.joins.emit import ManyRows, NextRows, OneRow
from relalg.joins.loop_nests import LoopNest
from relalg.joins.pairs import (
    Act,
    Compete,
    PairCode,
    Phase,
    Win,
    acts,
    acts_either_way,
)
from relalg.joins.payload import AHEAD, prefetch
from relalg.joins.sums import Rows
from relalg.primitives import sorting
from relalg.primitives.arrays import new_counter
from relalg.spatial import log
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import NO_ROW, Column, Scalar

FOUND = Scalar.I32.highest  # in a merge's list, where an old row has its id
REPEATED = new_counter("the first row whose primary key is another's", (Scalar.I32, FOUND))


def width(body: JoinBody) -> int:
    """The number of integers in an item of the list of pairs."""
    return 3 if body.merged else 2


def has_phases(body: JoinBody) -> bool:
    """Whether the pairs must be visited more than once. See `Phase`."""
    return bool(body.argmins) or not all(output.is_single for output in body.outputs)


def find(body: JoinBody, nest: LoopNest) -> ir.Program:
    """Build the program that appends to the log each pair on which the body has an effect.

    Its arguments are the join's, then the log's, then the walk's.
    """
    c = Builder()
    given, append = body.declare(c), log.appender(c, width(body))
    either_way = nest.is_half and acts_either_way(body, (nest.query, nest.other))
    with nest.pairs(c, body, given, either_way=either_way) as pair, c.when(acts(pair)):
        a, b = pair.ids
        append(*((a.min(b), a.max(b)) if either_way else (a, b)), *[FOUND] * (width(body) - 2))
    return c.program(f"{body.name}: search")


def act_at_once(body: JoinBody, nest: LoopNest) -> ir.Program:
    """Build the program that runs the body during a loop nest, with no list of pairs.

    Its arguments are the join's, then the phase, then the walk's.
    """
    c = Builder()
    given, phase = body.declare(c), c.parameter(name="phase")
    either_way = nest.is_half and body.is_symmetric
    is_phased = bool(body.argmins) and not nest.holds_argmins(body)
    with (
        c.when(phase.eq(Phase.TIE)) if body.argmins and not is_phased else contextlib.nullcontext(),
        nest.pairs(c, body, given, either_way=either_way) as pair,
    ):
        Compete(pair, phase if is_phased else None).block(body.staged.program.body)
    return c.program(body.name)


def act_on_winners(body: JoinBody, sides: Sequence[Side], column: Column) -> ir.Program:
    """Build the program that runs an argmin's block wherever the loop nests left a winner.

    Its arguments are the join's.
    """
    c = Builder()
    given, own = body.declare(c), c.item.to(column.table)
    least, rank = (c.load(each, c.item) for each in argmin.scratch(body, column))
    wins = least < c.load(column, c.item)
    for role in sorted(body.argmins[column]):
        with c.when(wins & (rank & 1).eq(role)):
            ids = [c.compute(ir.RowId(Scalar.I32, args=(own.node,))), (rank >> 1).to(Scalar.I32)]
            rows = {
                body.rows[role]: own.node,
                body.rows[1 - role]: sides[1 - role].key(ids[1]).node,
            }
            pair = PairCode(c, body, sides, ids[::-1] if role else ids, given | rows, Rows(c))
            Win(pair, column, role).write()
    return c.program(f"{body.name}: argmin")


def list_old_rows(body: JoinBody, merged: Output) -> ir.Program:
    """Build the program that appends the pair and the id of each of a merge's old rows."""
    c = Builder()
    append = log.appender(c, 3)
    keys = (
        c.load(column, c.item).to(t) for column, t in zip(merged.primary, body.tables, strict=True)
    )
    append(*(c.compute(ir.RowId(Scalar.I32, args=(key.node,))) for key in keys), c.item)
    return c.program("search")


def _is_same(item: Sequence[Expr], other: Sequence[Expr]) -> Expr:
    return item[0].eq(other[0]) & item[1].eq(other[1])


def find_repeats() -> ir.Program:
    """Build the program that looks for a repeated primary key in the sorted list."""
    c = Builder()
    item, after = (c.loads(sorting.in_order(3), at) for at in (c.item, c.item + 1))
    c.total(REPEATED, 0, "minimum", _is_same(item, after).pick(after[2], FOUND))
    return c.program("search")


def act(body: JoinBody, sides: Sequence[Side], drafts: Sequence[NextRows]) -> ir.Program:
    """Build the program that runs the body on each pair of the sorted list.

    Its arguments are the join's, then the phase, then the list's length.
    """
    c, listed = Builder(), sorting.in_order(width(body))
    values, item = body.declare(c), c.loads(listed, c.item)
    phase, count = c.named_parameters("phase", "pairs")
    values |= {row: side.key(x).node for row, side, x in zip(body.rows, sides, item, strict=False)}
    pair, old = PairCode(c, body, sides, item[:2], values, Rows(c)), None
    with c.when(c.item + AHEAD < count):  # the left rows come in order, but not the right
        prefetch(c, body, 1, sides[1].key(c.load(listed, c.item + AHEAD, 1)))
    if body.merged:
        before = c.loads(listed, (c.item - 1).max(0))
        after = c.loads(listed, (c.item + 1).min(count - 1))
        # An old row whose pair follows is left to that.
        own = (_is_same(item, after) & after[2].eq(FOUND)).pick(NO_ROW, item[2])
        found = (_is_same(item, before) & before[2].ne(FOUND)).pick(before[2], NO_ROW)
        old = item[2].eq(FOUND).pick(found, own)
    outputs = {
        draft.output.table: OneRow(pair, draft, old if draft.output.is_merge else None)
        if draft.output.is_single
        else ManyRows(c, draft, rules.sites_of(body.staged.program), phase, c.item)
        for draft in drafts
    }
    doer = Act(pair, phase if has_phases(body) else None, outputs)
    with c.when(item[2].eq(FOUND)) if body.merged else contextlib.nullcontext():
        doer.block(body.staged.program.body)
    if body.merged and body.keep and old is not None:
        row = outputs[body.merged.table]
        assert isinstance(row, OneRow)
        with c.when((old >= 0) & ~row.is_made.get()):
            doer.block(body.keep.program.body)
            row.is_made.set(doer.result[0])
    for rows in outputs.values():
        rows.finish()
    return c.program(body.name)
