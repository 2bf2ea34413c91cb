"""Finds a launch's ghost rows, by following each step of its stencils from the rows that it owns.

A step is a map between the rows of two tables, held as pairs of ids like a `Map`'s. Each rank makes
the part of it that its own launch needs, and asks the owners about rows that are not its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from relalg.algebra import cells, pairs
from relalg.distributed.alltoall import AllToAll
from relalg.distributed.ids import NONE, Ids, find, merged
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.needs import HaloNeeds, PathEnd, Step
from relalg.staging.analysis.stencils import Affine, Follow
from relalg.staging.ir.types import Column, Inverse, Table


@dataclass
class Ghosts:
    """The rows of other ranks that a launch must hold, reads and reduces into. Every rank has the
    same keys in these dicts, in the same order."""

    held: dict[Table, Ids] = field(default_factory=dict)
    read: dict[Column, Ids] = field(default_factory=dict)
    reduced: dict[Column, Ids] = field(default_factory=dict)
    border: Ids = field(default_factory=lambda: NONE)  # the launch's rows that touch any of them


def find_ghosts(tables: LocalTables, needs: HaloNeeds, starts: Mapping[PathEnd, Ids]) -> Ghosts:
    """`starts` has the rows at each root. It is collective."""
    walk = _Walk(tables)
    touching = {root: walk.visit(root, starts[root], root is needs.own) for root in needs.roots}
    border = touching.pop(needs.own)
    if any(map(len, touching.values())):  # which rows go there is known only when they run
        border = starts[needs.own]
    found = Ghosts(border=border)
    found.held = {table: merged(parts) for table, parts in walk.held.items()}
    found.read = {column: merged(parts) for column, parts in walk.read.items()}
    found.reduced = {column: merged(parts) for column, parts in walk.reduced.items()}
    return found


class _Walk:
    def __init__(self, tables: LocalTables) -> None:
        self._tables = tables
        self.held: dict[Table, list[Ids]] = {}
        self.read: dict[Column, list[Ids]] = {}
        self.reduced: dict[Column, list[Ids]] = {}
        self._inverses: dict[Inverse, tuple[Ids, Ids]] = {}

    def visit(self, end: PathEnd, ids: Ids, are_owned: bool = False) -> Ids:
        """Note the ghosts among these rows and beyond them. Give those of the rows from which a
        ghost's value is touched."""
        ghosts = NONE if are_owned else self._tables.of(end.table).ownership.others(ids)
        if not are_owned:
            self.held.setdefault(end.table, []).append(ghosts)
            for columns, found in (end.reads, self.read), (end.reduces, self.reduced):
                for column in columns:
                    found.setdefault(column, []).append(ghosts)
        touching = [ghosts] if end.reads or end.reduces else []
        for step, further in end.steps.items():
            sources, targets = self._take(end.table, ids, step)
            beyond = self.visit(further, _distinct(targets))
            touching.append(sources[find(beyond, targets) >= 0])
        return merged(touching)

    def _take(self, table: Table, ids: Ids, step: Step) -> tuple[Ids, Ids]:
        """Follow one step from some rows, and give the pairs of source and target."""
        whole = self._tables.whole
        if isinstance(step, Affine):
            source, target = whole.rows(table), whole.rows(step.table)
            return (ids, cells.moved(source, step, target, ids)) if target.count else (NONE, NONE)
        if isinstance(step, Follow):
            (keys,) = self._tables.fetch(step.column, ids, [step.slot])
            return ids[keys >= 0], keys[keys >= 0]
        return self._referrers(table, ids, step)

    def _referrers(self, table: Table, ids: Ids, inverse: Inverse) -> tuple[Ids, Ids]:
        channel, ownership = self._tables.channel, self._tables.of(table).ownership
        targets, referrers = self._inverse(table, inverse)
        theirs = ownership.others(ids).astype(np.int32)
        asking = AllToAll(channel, ownership.owners(theirs))
        (asked,) = asking.send(theirs)
        wanted = find(merged([asked]), targets) >= 0
        keys, rows = pairs.normal(targets[wanted], referrers[wanted])
        question, pair = pairs.matches(asked.astype(np.int64), keys)
        answer, ours = AllToAll(channel, asking.senders()[question]), find(ids, targets) >= 0
        keys, rows = answer.send(keys[pair].astype(np.int32), rows[pair].astype(np.int32))
        return np.concatenate([targets[ours], keys]), np.concatenate([referrers[ours], rows])

    def _inverse(self, table: Table, inverse: Inverse) -> tuple[Ids, Ids]:
        """Each owned row, paired with each of its referrers on any rank."""
        if inverse not in self._inverses:
            tables = self._tables
            ownership, owned = tables.of(table).ownership, tables.of(inverse.table).ownership.owned
            keys = np.concatenate([tables.take(c, None, [slot])[0] for c, slot in inverse.keys])
            rows, is_ours = np.tile(owned, len(inverse.keys)), ownership.owns(keys)
            is_theirs = ~is_ours & (keys >= 0)
            exchange = AllToAll(tables.channel, ownership.owners(keys[is_theirs]))
            far_keys, far_rows = exchange.send(keys[is_theirs], rows[is_theirs])
            targets = np.concatenate([keys[is_ours], far_keys])
            referrers = np.concatenate([rows[is_ours], far_rows])
            self._inverses[inverse] = targets, referrers
        return self._inverses[inverse]


def _distinct(ids: Ids) -> Ids:
    """The distinct ids in order, by a bitmap where that is quicker than sorting."""
    if not len(ids) or (span := int(np.ptp(ids)) + 1) > 8 * len(ids):
        return merged([ids])
    is_present, first = np.zeros(span, bool), ids.min()
    is_present[ids - first] = True
    return np.asarray(np.flatnonzero(is_present) + first, np.int32)
