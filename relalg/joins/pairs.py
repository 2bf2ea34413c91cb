"""Inlines a join's body for one pair, either to test whether it has an effect or to run it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import NamedTuple, Protocol

from relalg.joins import argmin
from relalg.joins.body import JoinBody
from relalg.joins.sums import QuerySums, Rows
from relalg.spatial.functions import UserCode
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.dialects import ArgminStore, Emit, IsNew, ReadBack, Site, Wins, Write
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, Table, stored_as
from relalg.staging.passes.symmetry import is_symmetric


class Phase(IntEnum):
    """The passes that some joins make over their pairs.

    One program serves every phase, since separate ones might round differently.
    """

    COUNT = 0  # the rows that each pair emits, and each argmin's least value
    TIE = 1  # which of the pairs with that least value wins
    FINAL = 2  # after loop nests that act at once, this is a pass over the winners alone


class PairCode(NamedTuple):
    """The builder and the values with which code for one pair is emitted."""

    code: Builder
    body: JoinBody
    sides: Sequence[Side]
    ids: Sequence[Expr]
    values: Mapping[ir.Value, ir.Value]  # the rows, the parameters, and whatever else is at hand
    rows: Rows
    is_loose: bool = False  # this is a self-join, but the left row may have the higher id
    asker: Expr | None = None  # the query's id, if the pair is met from its other row too


class EmittedRows(Protocol):
    """The rows that a pair makes in one table."""

    def begin(self, site: Site) -> None: ...
    def slot(self, site: Site, column: Column, slot: int) -> Local: ...
    def is_new(self) -> Expr: ...


class _ForPair(UserCode):
    """Inlines the body with the pair's ids at hand. A failure names both rows."""

    def __init__(self, pair: PairCode) -> None:
        a, b = pair.ids
        left, right = map(Side.name, pair.sides, (a.min(b), a.max(b)) if pair.is_loose else (a, b))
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


def _bare_test(body: JoinBody, sides: Sequence[Side], ids: Sequence[ir.Value]) -> ir.Block:
    c = Builder()
    values: dict[ir.Value, ir.Value] = {x: x for x in (*body.rows, *body.parameters)}
    with c.when(acts(PairCode(c, body, sides, [Expr(c, x) for x in ids], values, Rows(c)))):
        c.emit(ir.Pause())  # any effect, which keeps the test alive
    return without_dead_code(c.body)


def guard_of(body: JoinBody, sides: Sequence[Side]) -> ir.Block:
    """The code that `acts` comes to."""
    return _bare_test(body, sides, [ir.Input(Scalar.I32) for _ in sides])


def acts_either_way(body: JoinBody, sides: Sequence[Side]) -> bool:
    """Whether `acts` is sure to give the same with a self-join's rows exchanged."""
    a, b = ir.Input(Scalar.I32), ir.Input(Scalar.I32)
    return is_symmetric(_bare_test(body, sides, (a, b)), {body.rows[0]: body.rows[1], a: b})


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

    _last = Phase.FINAL  # in which it reduces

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
        return self.code.when(self._phase.eq(self._last))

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
                    self._pair.rows.reduce(node.column, node.slot, node.reduction, row, value)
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
        rank = argmin.rank(pair.ids[1 - role], role)
        beats, is_least = value < c.load(node.column, row), value.eq(c.load(least, row))
        with c.when(phase.eq(Phase.COUNT) & beats):
            pair.rows.reduce(least, 0, "minimum", row, value)
        with c.when(phase.eq(Phase.TIE) & beats & is_least):
            pair.rows.reduce(tie, 0, "minimum", row, rank)
        has_won = self._has_won[node.column, role]
        wins = phase.eq(Phase.FINAL) & is_least & rank.eq(c.load(tie, row)) & ~has_won.get()
        has_won.set(has_won.get() | wins)
        return wins


def _opens_argmin(node: ir.Node) -> bool:
    return isinstance(node, ir.If) and isinstance(node.args[0], Wins)


class Compete(Act):
    """Inlines the body into a loop nest. Its argmins only find their winners, for `Win`.

    With no `phase`, every argmin is on the query's row, and one loop nest settles it in variables.
    """

    _last = Phase.TIE

    def __init__(self, pair: PairCode, phase: Expr | None) -> None:
        super().__init__(pair, phase, {})

    def _if_asking(self, role: int) -> AbstractContextManager[None]:
        asker, row_id = self._pair.asker, self._pair.ids[role]
        return contextlib.nullcontext() if asker is None else self.code.when(asker.eq(row_id))

    def _finally(self) -> AbstractContextManager[None]:
        return self._if_asking(0) if self._phase is None else super()._finally()

    def node(self, node: ir.Node) -> bool:
        if not isinstance(node, Wins):
            return _opens_argmin(node) or super().node(node)
        c, pair, phase, rows = self.code, self._pair, self._phase, self._pair.rows
        role, (row, value) = pair.body.rows.index(node.args[0]), map(self.get, node.args)
        least, tie = argmin.scratch(pair.body, node.column)
        rank = argmin.rank(pair.ids[1 - role], role)
        if phase is None:
            assert isinstance(rows, QuerySums)
            with self._if_asking(role):
                rows.keep_least((least, tie), value, rank)
            return True
        with c.when(phase.eq(Phase.COUNT) & (value < identity("minimum", value.type))):
            rows.reduce(least, 0, "minimum", row, value)
        with c.when(phase.eq(Phase.TIE) & value.eq(rows.load(least, row))):
            rows.reduce(tie, 0, "minimum", row, rank)
        return True


class Win(_ForPair):
    """Inlines the body for the pair that won an argmin on the program's own item.

    Nothing has an effect but that argmin's block. If the pair may reach the argmin several times,
    the body runs twice, first to find the least value: another program might round it differently.
    """

    def __init__(self, pair: PairCode, column: Column, role: int) -> None:
        super().__init__(pair)
        self._row, body = pair.body.rows[role], pair.body
        self._sites = [
            node
            for node in body.nodes
            if isinstance(node, Wins) and node.column is column and node.args[0] is self._row
        ]
        self._turns: tuple[Expr, Local, Local] | None = None

    def write(self) -> None:
        c, body, kind = self.code, self._pair.body, stored_as(self._sites[0].args[1].type)
        if len(self._sites) == 1 and self._sites[0] not in body.repeated:
            self.block(body.staged.program.body)
            return
        least, has_won = c.var(identity("minimum", kind), kind), c.var(False, Scalar.BOOL)
        with c.range(0, 2) as turn:
            self._turns = turn, least, has_won
            self.block(body.staged.program.body)

    def node(self, node: ir.Node) -> bool:
        c = self.code
        if isinstance(node, Wins) and node in self._sites:
            self.values[node] = self._wins(self.get(node.args[1])).node
        elif isinstance(node, ArgminStore):
            c.store(node.column, c.item, self.get(node.args[1]), first=node.slot)
        elif isinstance(node, ir.LoadField) and node.args[0] is self._row:
            self.values[node] = c.load(node.column, c.item, node.slot).to(node.type).node
        elif not isinstance(node, Wins | ir.StoreField | ir.StoreGlobal):
            is_another = _opens_argmin(node) and node.args[0] not in self._sites
            return is_another or super().node(node)
        return True

    def _wins(self, value: Expr) -> Expr:
        if self._turns is None:
            return self.code.value(True, Scalar.BOOL)
        turn, least, has_won = self._turns
        wins = turn.eq(1) & value.eq(least.get()) & ~has_won.get()
        least.set((value < least.get()).pick(value, least.get()))
        has_won.set(has_won.get() | wins)
        return wins
