"""Runs a join's body only on the pairs that pass its own tests, where that pays.

A nest computes the whole body for every candidate, in lanes that are mostly off. A filtered nest
computes just the tests, and the CPU then packs the hits into full vectors, for which it must gather
and scatter. Which costs less depends on the data, so a sample of the queries is tried at each call.
"""

from __future__ import annotations

from collections.abc import Iterable

from relalg.backends.memory import BLOCK
from relalg.joins.body import JoinBody
from relalg.joins.loop_nests import LoopNest
from relalg.joins.pairs import (
    Compete,
    PairCode,
    acts,
    acts_either_way,
    guard_of,
)
from relalg.joins.sums import Rows
from relalg.primitives.arrays import new_counter
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Scalar, stored_as

GAIN = new_counter("the cycles that a filter saves", (Scalar.F32, 0))
SAMPLE_BITS = 9  # a sample has about two to this power of queries

# In cycles for 16 pairs. Memory is gathered and scattered 16 bytes at a time.
_QUEUE, _GATHER, _SCATTER, _CHUNK = 5, 45, 75, 16
_SHARED = 15  # a loop nest that does not filter scatters once for about this many vectors
_SLOW = dict.fromkeys(("sqrt", "div", "floordiv", "mod"), 8)
_SLOW |= dict.fromkeys(("exp", "log", "pow", "sin", "cos", "tan", "atan2", "acos", "asin"), 20)


def may_pay(body: JoinBody, nest: LoopNest) -> bool:
    is_plain = not (body.is_listed or body.argmins)
    has_tests = any(isinstance(node, ir.If) for node in body.nodes)
    return is_plain and has_tests and nest.name == "an index" and nest.form == "planes"


def sample_shift(queries: int) -> int:
    return max(queries.bit_length() - SAMPLE_BITS - 1, 0)


def probe(body: JoinBody, nest: LoopNest) -> ir.Program:
    """Build the program that sums in `GAIN` what a filter would save on a sample of the queries.

    Its arguments are the join's, then the `sample_shift`, then the walk's.
    """
    c, sides = Builder(), (nest.query, nest.other)
    given, shift = body.declare(c), c.parameter(name="sample")
    per_query, per_candidate, per_hit = _gains(body, nest)
    with c.when((c.item & (((1 << shift) - 1) * BLOCK)).eq(0)):
        c.total(GAIN, 0, "add", per_query)
        either_way = nest.is_half and acts_either_way(body, sides)
        with nest.pairs(c, body, given, either_way=either_way) as pair:
            gain = c.value(per_candidate, Scalar.F32)
            c.total(GAIN, 0, "add", acts(pair).pick(gain + per_hit, gain))
    return c.program(f"{body.name}: sample")


def act_on_hits(body: JoinBody, nest: LoopNest) -> ir.Program:
    """Build a filtered loop nest. Its arguments are those of `programs.act_at_once`."""
    c, sides = Builder(), (nest.query, nest.other)
    given, _ = body.declare(c), c.parameter(name="phase")
    either_way = nest.is_half and acts_either_way(body, sides)
    with nest.pairs(c, body, given, either_way=either_way) as pair:
        ids = list(pair.ids)
        places = [
            Expr(c, pair.values[row]).to(Scalar.I32) if side.is_moved else row_id
            for row, side, row_id in zip(body.rows, pair.sides, ids, strict=True)
        ]
        with c.when(acts(pair)):
            is_loose = either_way and body.is_symmetric
            if either_way and not is_loose:
                is_sorted = ids[0] <= ids[1]
                ids, places = (
                    [is_sorted.pick(a, b), is_sorted.pick(b, a)] for a, b in (ids, places)
                )
            keys = (x.to(table).node for x, table in zip(places, body.tables, strict=True))
            values = given | dict(zip(body.rows, keys, strict=True))
            hit = PairCode(c, body, pair.sides, ids, values, Rows(c), is_loose)
            Compete(hit, None).block(body.staged.program.body)
    return c.program(body.name)


def _gains(body: JoinBody, nest: LoopNest) -> tuple[float, float, float]:
    """What a filter saves for each query, each candidate and each hit."""
    whole, test = _work(body.staged.program.body), _work(guard_of(body, (nest.query, nest.other)))
    stores = [node for node in body.nodes if isinstance(node, ir.StoreField)]
    loads = [node for node in body.nodes if isinstance(node, ir.LoadField)]
    found = body.rows[nest.other.role]
    shared = _chunks(x for x in stores if nest.is_half or x.args[0] is found)
    spared = _SCATTER * shared / (2 if nest.is_half else 1)
    rest = max(whole - test, 0) + len(stores)
    hit = whole + _GATHER * _chunks(loads) + _SCATTER * _chunks(stores)
    return (rest + spared) / 2, (rest + spared / _SHARED - _QUEUE) / BLOCK, -hit / BLOCK


def _chunks(accesses: Iterable[ir.LoadField | ir.StoreField]) -> int:
    slots: dict[ir.Value, set[tuple[object, int, int]]] = {}
    for node in accesses:
        size = stored_as(node.column.slots[node.slot]).dtype.itemsize
        slots.setdefault(node.args[0], set()).add((node.column, node.slot, size))
    return sum(-(-sum(size for *_, size in each) // _CHUNK) for each in slots.values())


def _work(block: ir.Block) -> float:
    """Roughly, the cycles that a block's arithmetic takes."""
    total = 0.0
    for node in block:
        if isinstance(node, ir.Op):
            total += _SLOW.get(node.name, 0.6) * (2 if stored_as(node.type).bits == 64 else 1)
        elif isinstance(node, ir.StoreGlobal):
            total += _SCATTER if node.axes else 2
        total += sum(map(_work, node.blocks)) * (8 if isinstance(node, ir.Loop | ir.ForEach) else 1)
    return total
