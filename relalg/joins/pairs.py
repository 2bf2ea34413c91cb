"""Inlines a join's body for one pair, either to test whether it has an effect or to run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import NamedTuple, Protocol

from relalg.joins import argmin
from relalg.joins.body import JoinBody
from relalg.spatial.functions import UserCode
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.dialects import ArgminStore, Emit, IsNew, ReadBack, Site, Wins, Write
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.staging.passes.symmetry import is_symmetric


class Phase(IntEnum):
    """The passes that some joins make over their pairs.

    One program serves every phase, since separate ones might round differently.
    """

    COUNT = 0  # the rows that each pair emits, and each argmin's least value
    TIE = 1  # which of the pairs with that least value wins
    FINAL = 2


class PairCode(NamedTuple):
    """The builder and the values with which code for one pair is emitted."""

    code: Builder
    body: JoinBody
    sides: Sequence[Side]
    ids: Sequence[Expr]
    values: Mapping[ir.Value, ir.Value]  # the rows, the parameters, and whatever else is at hand
    reduce: Callable[[Column, int, ir.Reduction, Expr, Expr], None]


class EmittedRows(Protocol):
    """The rows that a pair makes in one table."""

    def begin(self, site: Site) -> None: ...
    def slot(self, site: Site, column: Column, slot: int) -> Local: ...
    def is_new(self) -> Expr: ...


class _ForPair(UserCode):
    """Inlines the body with the pair's ids at hand. A failure names both rows."""

    def __init__(self, pair: PairCode) -> None:
        left, right = map(Side.name, pair.sides, pair.ids)
        super().__init__(pair.code, pair.values, ["on ", *left, " and ", *right, ": "])
        self._pair = pair

    def node(self, node: ir.Node) -> bool:
        if isinstance(node, ir.RowId) and node.args[0] in self._pair.body.rows:
            self.values[node] = self._pair.ids[self._pair.body.rows.index(node.args[0])].node
            return True
        return super().node(node)


def acts(pair: PairCode) -> Expr:
    """Emit a test of whether the body has any effect on a pair. It stops at the first effect."""
    c = pair.code
    found = c.var(False, Scalar.BOOL)
    with c.scope() as end:
        _Test(pair, found, end).block(pair.body.staged.program.body)
    return found.get()


def acts_either_way(body: JoinBody, sides: Sequence[Side]) -> bool:
    """Whether `acts` is sure to give the same with a self-join's rows exchanged."""
    c, ids = Builder(), [ir.Input(Scalar.I32) for _ in sides]
    values: dict[ir.Value, ir.Value] = {x: x for x in (*body.rows, *body.parameters)}
    acts(PairCode(c, body, sides, [Expr(c, x) for x in ids], values, c.reduce))
    return is_symmetric(c.body, {body.rows[0]: body.rows[1], ids[0]: ids[1]})


class _Test(_ForPair):
    """Inlines the body with each effect replaced by setting `found` and leaving."""

    def __init__(self, pair: PairCode, found: Local, end: ir.Label) -> None:
        super().__init__(pair)
        self._found, self._end = found, end

    def node(self, node: ir.Node) -> bool:
        if isinstance(
            node, ir.StoreField | ir.StoreGlobal | ir.Print | ir.Fail | Emit | ArgminStore
        ):
            self.fail(node, (), ())
            return False
        if isinstance(node, Wins):
            row, value = map(self.get, node.args)
            self.values[node] = (value < self.code.load(node.column, row)).node
            return True
        return super().node(node)

    def fail(self, node: ir.Node, template: ir.Template, shown: tuple[ir.Value, ...]) -> None:
        self._found.set(True)
        self.code.leave(self._end)


class Act(_ForPair):
    """Inlines the body with its effects. `phase` is None if there is only the final one."""

    def __init__(
        self, pair: PairCode, phase: Expr | None, outputs: Mapping[Table, EmittedRows]
    ) -> None:
        super().__init__(pair)
        self._phase, self._outputs = phase, outputs
        self._has_won = {
            (column, role): self.code.var(False, Scalar.BOOL)
            for column, roles in pair.body.argmins.items()
            for role in roles
        }

    def _finally(self) -> AbstractContextManager[None]:
        if self._phase is None:
            return contextlib.nullcontext()
        return self.code.when(self._phase.eq(Phase.FINAL))

    def node(self, node: ir.Node) -> bool:
        match node:
            case Emit(site=site):
                self._outputs[site.table].begin(site)
            case IsNew(site=site):
                self.values[node] = self._outputs[site.table].is_new().node
            case ReadBack(site=site):
                value = self._outputs[site.table].slot(site, node.column, node.slot).get()
                self.values[node] = value.to(node.type).node
            case Write(site=site):
                self._outputs[site.table].slot(site, node.column, node.slot).set(
                    self.get(*node.args)
                )
            case Wins():
                self.values[node] = self._wins(node).node
            case ArgminStore():
                self.code.store(node.column, *map(self.get, node.args), first=node.slot)
            case ir.StoreField():
                assert node.reduction is not None
                row, value = map(self.get, node.args)
                with self._finally():
                    self._pair.reduce(node.column, node.slot, node.reduction, row, value)
            case ir.StoreGlobal() | ir.Print():
                with self._finally():
                    super().node(node)
            case _:
                return super().node(node)
        return True

    def _wins(self, node: Wins) -> Expr:
        """Emit an argmin's work in each phase, and return whether this pair is its winner."""
        c, pair, phase = self.code, self._pair, self._phase
        assert phase is not None
        role, (row, value) = pair.body.rows.index(node.args[0]), map(self.get, node.args)
        least, tie = argmin.scratch(pair.body, node.column)
        rank = pair.ids[1 - role].to(Scalar.U32) * 2 + role
        beats, is_least = value < c.load(node.column, row), value.eq(c.load(least, row))
        with c.when(phase.eq(Phase.COUNT) & beats):
            pair.reduce(least, 0, "minimum", row, value)
        with c.when(phase.eq(Phase.TIE) & beats & is_least):
            pair.reduce(tie, 0, "minimum", row, rank)
        has_won = self._has_won[node.column, role]
        wins = phase.eq(Phase.FINAL) & is_least & rank.eq(c.load(tie, row)) & ~has_won.get()
        has_won.set(has_won.get() | wins)
        return wins
