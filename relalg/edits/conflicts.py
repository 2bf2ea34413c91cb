"""Generates the run-time check for conflicting writes, by the same rule that the prover has.

A write hides an earlier one of the same turn of a loop, if both name the row in the same way. Any
other two writes to one place must have one value, which is not computed from that field.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from relalg.edits.counts import BUCKETS, bucket_of
from relalg.edits.transaction import Transaction
from relalg.edits.writes import LoggedSlots, Write, Writes
from relalg.staging import ir
from relalg.staging.errors import VerificationError
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import Scalar

_HIDDEN = -1  # in place of a turn


def check_conflicts(tx: Transaction, writes: Writes, program: ir.Program) -> None:
    """Generate the check. It must come before the code that applies the logged writes."""
    for target in writes.made:
        _chain(tx, writes, target)
        _hide(tx, writes, target)
        _compare(tx, writes, target, program)


def _chain(tx: Transaction, writes: Writes, target: LoggedSlots) -> None:
    """Link each logged write to the one before it in a hash table of their rows.

    The buckets are never cleared: one is in use only if the entry that it names agrees.
    """
    c, log = tx.c, writes.log(target)
    with log.each() as (at, (row, _, _)):
        named = c.load(BUCKETS, bucket := bucket_of(tx, [row]))
        is_earlier = named.to(Scalar.U32) < at.to(Scalar.U32)
        theirs = bucket_of(tx, [c.load(log.array, is_earlier.pick(named, 0))])
        tx.log(("earlier", target)).add((is_earlier & theirs.eq(bucket)).pick(named, -1))
        c.store(BUCKETS, bucket, at)


@contextlib.contextmanager
def _earlier(tx: Transaction, target: LoggedSlots, at: Expr) -> Iterator[tuple[Expr, ir.Label]]:
    """Loop back over the entries before one that may be for the same row."""
    c, cursor = tx.c, tx.c.var(at)
    with c.loop() as done:
        cursor.set(i := c.load(tx.log(("earlier", target)).array, cursor.get()))
        c.leave_if(i < 0, done)
        yield i, done


def _hide(tx: Transaction, writes: Writes, target: LoggedSlots) -> None:
    """Mark each logged write that a later one replaces."""
    c, turns = tx.c, writes.turns(target).array
    names = [(write.slot, *map(_name, write.args[:-1])) for write in writes.made[target]]
    if len(set(names)) == len(names):
        return
    with writes.landing(target) as (at, (row, site, _)), _earlier(tx, target, at) as (i, _):
        other_row, other, _ = c.loads(writes.log(target).array, i)
        ours, theirs = (writes.about(x, list(map(names.index, names))) for x in (site, other))
        with c.when(row.eq(other_row) & ours.eq(theirs) & c.load(turns, i).eq(c.load(turns, at))):
            c.store(turns, i, _HIDDEN)


def _compare(tx: Transaction, writes: Writes, target: LoggedSlots, program: ir.Program) -> None:
    """Fail the transaction if two of the remaining writes conflict."""
    c, sites, turns = tx.c, writes.made[target], writes.turns(target).array
    facts = [w.slot for w in sites], [int(_reads_itself(w, target, program)) for w in sites]
    with (
        writes.landing(target) as (at, (row, site, value)),
        c.when(c.load(turns, at).ne(_HIDDEN)),
        _earlier(tx, target, at) as (i, done),
    ):
        other_row, other, other_value = c.loads(writes.log(target).array, i)
        with c.when(row.eq(other_row) & c.load(turns, i).ne(_HIDDEN)):
            slots, reads = ([writes.about(x, fact) for x in (site, other)] for fact in facts)
            is_same = value.eq(other_value) | (value.ne(value) & other_value.ne(other_value))
            with c.when(Expr.eq(*slots) & ~(is_same & (reads[0] | reads[1]).eq(0))):
                message = f"two of its writes to {target.owner} conflict"
                tx.refuse(VerificationError, message, sites[-1].position)
            c.leave_if(Expr.eq(*slots), done)  # that one agrees with all before it


def _name(row: ir.Value) -> Hashable:
    """Identify how the source names a row: by a value, and the keys followed from it."""
    if isinstance(row, ir.Require):
        return _name(row.args[0])
    return (row.column, row.slot, _name(row.args[0])) if isinstance(row, ir.LoadField) else row


def _reads_itself(write: Write, target: LoggedSlots, program: ir.Program) -> bool:
    """Whether a number may be computed from the field that it goes to."""
    assigned = [node for node in ir.walk(program.body) if isinstance(node, ir.Assign)]
    seen, pending = set[ir.Node](), [] if target.holds_keys else [write.args[-1]]
    while pending:
        if (node := pending.pop()) not in seen:
            if target.owner in (getattr(node, name, None) for name in ("column", "register")):
                return True
            seen.add(node)
            pending += node.args
            if isinstance(node, ir.Read):
                pending += [each.args[0] for each in assigned if each.variable is node.variable]
    return False
