"""What a `Tree` keeps for its searches, on top of a BVH's volumes and order."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from relalg.primitives.arrays import integers
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.specialise import tables_of
from relalg.spatial import reads
from relalg.spatial.index_state import ESCAPED
from relalg.spatial.sides import Side
from relalg.spatial.trees import LEAVES, TreeState
from relalg.staging import ir
from relalg.staging.analysis.effects import Access
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column
from relalg.staging.tracing.trace import Trace
from relalg.support.memo import Memo
from relalg.typed.schemas import is_view

SIZES, NODE_COUNT = integers("sizes"), integers("the count of nodes")
LEAF_POSITIONS = integers("positions of leaves")


class TreeData(Auxiliary):
    """Arrays in a `TreeState`'s workspace, which follow its volumes and its rows' positions."""

    def __init__(self, state: TreeState) -> None:
        super().__init__(state.space.context, state.staged.name)
        self.state, self.parts = state, list(state.staged.parts)
        self.tables = (state.members.rows.table,)
        self.versions = () if state.members.subset is None else (state.members.subset,)
        self._programs = Memo()
        self._checked = -1  # the epoch in which the fields that it gathers were last packed
        self._updated: tuple[Hashable, ...] = ()

    def declare(self, trace: Trace) -> None:
        """Have a kernel count as reading, on every row, all that the volumes depend on."""
        for part in self.parts:
            trace.reads.guards.adopt(part.guards)
        trace.use(self, self.accesses())

    def accesses(self) -> list[Access]:
        every = (access for part in self.parts for access in part.effects.accesses)
        return [dataclasses.replace(x, own=False, stencil=None) for x in every]

    def published(self, column: Column) -> Column:
        return self.state.space.published(column)

    def prepare(self) -> None:
        state, storage, rows = self.state, self.context.storage, self.state.members.rows
        for table in (x for part in self.parts for x in tables_of(part) if is_view(x)):
            storage.rows(table).refresh()
        if state.members.count:
            reads.prepare(storage, self.parts, packs=self._checked != storage.epoch)
            self._checked = storage.epoch
        state.refresh()
        state.order()
        if self._updated != (version := (state.version, rows.orders, self.choose_order())):
            self._updated = ()
            self.update(state.side())
            self._updated = version

    def choose_order(self) -> Column:
        """The array with the ids of the rows that the BVH holds, in the order to use now."""
        return LEAVES

    @abstractmethod
    def update(self, side: Side) -> None: ...

    def run(
        self,
        make: Callable[..., ir.Program],
        count: int,
        *numbers: Any,
        about: tuple[Hashable, ...] = (),
    ) -> None:
        program = self._programs.once((make.__name__, *about), functools.partial(make, *about))
        self.state.space.run(program, count, *numbers)

    @staticmethod
    def id_at(c: Builder, order: Column, rank: Expr, held: Expr) -> Expr:
        """The id of a row, where the `held` rows of the BVH come before those that escape it."""
        row_id = c.var(0)
        with c.when(rank < held):
            row_id.set(c.load(order, rank))
        with c.when(rank >= held):
            row_id.set(c.load(ESCAPED, rank - held))
        return row_id.get()

    def summary(self) -> str:
        return self.state.summary()

    def slow_paths(self) -> Iterator[str]:
        return self.state.slow_paths()


class OverlapTree(TreeData):
    """The BVH's own nodes, and after them a leaf for each row that escapes it."""

    def update(self, side: Side) -> None:
        state, count = self.state, self.state.members.count
        nodes, _ = state.fit(spare=state.escaped)
        state.space.reserve(LEAF_POSITIONS, count)
        self.run(self._list, count, count - state.escaped, nodes, about=(side,))
        state.space.write(NODE_COUNT, np.array([nodes + state.escaped]))

    def _list(self, side: Side) -> ir.Program:
        c, volumes = Builder(), self.state.staged
        held, nodes = c.named_parameters("held", "nodes")
        row_id = self.id_at(c, LEAVES, c.item, held)
        c.store(LEAF_POSITIONS, c.item, side.key(row_id).to(row_id.type))
        with c.when(c.item >= held):
            own = nodes + (c.item - held)
            c.store(volumes.nodes, own, *c.loads(volumes.described, row_id), own + 1, c.item)
        return c.program("refit")
