"""Emits a loop nest's reductions. Those into a row that the query fixes are held in variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, stored_as


class Either(NamedTuple):
    """A row that is the entry's where `is_entry` holds, and otherwise the query's."""

    is_entry: Expr
    entry: Expr
    query: Expr


class Rows:
    """Loads from rows and reduces into them, with nothing held back."""

    def __init__(self, c: Builder) -> None:
        self._c = c

    def load(self, column: Column, row: Expr) -> Expr:
        return self._c.load(column, row)

    def reduce(
        self, column: Column, slot: int, reduction: ir.Reduction, row: Expr, value: Expr
    ) -> None:
        self._c.reduce(column, slot, reduction, row, value)


class QuerySums(Rows):
    """What one query gathers during its walk. It must be made just before that.

    `key` is the query's row, and `fixed` are the other values that the walk does not change. If no
    other item has this query, `owned` is what a store to its row may name.
    """

    def __init__(
        self, c: Builder, key: Expr, fixed: Iterable[ir.Value], owned: Expr | None
    ) -> None:
        super().__init__(c)
        self.owned, self.either = owned, dict[ir.Value, Either]()
        self._key, self._fixed, self._before = key, {key.node, *fixed}, c.spot()
        self._sums: dict[tuple[Column, int, ir.Reduction, ir.Value], Local] = {}
        self._least: dict[tuple[Column, Column], tuple[Local, Local]] = {}
        self._scattered: set[Column] = set()

    def _variable(self, start: ir.Value) -> Local:
        variable = ir.Variable(start.type)
        self._before(ir.Assign(variable, args=(start,)))
        if not isinstance(start, ir.Const):
            self._before(start)  # which lands before the assignment
        return Local(self._c, variable)

    def load(self, column: Column, row: Expr) -> Expr:
        if either := self.either.get(row.node):
            return either.is_entry.pick(*(self.load(column, x) for x in either[1:]))
        if row.node is not self._key.node:
            return super().load(column, row)
        self._before(value := ir.LoadField(stored_as(column.slots[0]), column, 0, args=(row.node,)))
        return Expr(self._c, value)

    def reduce(
        self, column: Column, slot: int, reduction: ir.Reduction, row: Expr, value: Expr
    ) -> None:
        c, place = self._c, (column, slot, reduction, row.node)
        if either := self.either.get(row.node):
            for test, each in (either.is_entry, either.entry), (~either.is_entry, either.query):
                with c.when(test):
                    self.reduce(column, slot, reduction, each, value)
            return
        if row.node is not self._key.node:
            self._scattered.add(column)
        if row.node not in self._fixed:
            super().reduce(column, slot, reduction, row, value)
            return
        if place not in self._sums:
            total = self._variable(c.const(identity(reduction, value.type), value.type))
            self._sums[place], c.sums[total.variable] = total, reduction
        self._sums[place].set(c.apply(reduction, self._sums[place].get(), value))

    def keep_least(self, columns: tuple[Column, Column], value: Expr, rank: Expr) -> None:
        """Keep the least pair of a value and a rank, in two columns of the query's own row."""
        assert self.owned is not None
        if columns not in self._least:
            at = (self.owned.node,)
            a, b = (self._variable(ir.LoadField(x.slots[0], x, 0, args=at)) for x in columns)
            self._least[columns], self._c.argmins[a.variable] = (a, b), b.variable
        least, tie = self._least[columns]
        old, first = least.get(), tie.get()
        wins = (value < old) | (value.eq(old) & (rank < first))
        least.set(wins.pick(value, old))
        tie.set(wins.pick(rank, first))

    def finish(self) -> None:
        """Emit, after the walk, what brings the variables to their rows."""
        c, owned = self._c, self.owned
        for (column, slot, reduction, row), variable in self._sums.items():
            total = variable.get()
            if owned is not None and column not in self._scattered:
                old = c.load(column, owned, slot)
                new = c.apply(reduction, old, total)
                is_idle = total.eq(identity(reduction, total.type))  # and so -0.0 keeps its sign
                c.store(column, owned, is_idle.pick(old, new), first=slot)
            elif row is self._key.node:
                c.reduce(column, slot, reduction, self._key, total)
            else:
                with c.when(Expr(c, row).to(Scalar.I32) >= 0):
                    c.reduce(column, slot, reduction, Expr(c, row), total)
        for columns, variables in self._least.items():
            assert owned is not None
            for column, variable in zip(columns, variables, strict=True):
                c.store(column, owned, variable.get())
