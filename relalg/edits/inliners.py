"""Inlines the user's operations, viewdefs and invariants into a transaction's code."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from relalg.edits.metadata import STATE, ControlWord
from relalg.edits.transaction import Transaction
from relalg.edits.writes import Writes
from relalg.staging import ir
from relalg.staging.errors import RelalgError
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.dialects import Abort, Before, Create, Created, Delete, Yield
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.types import Table
from relalg.staging.stage import Staged


class _QueryInliner(Inliner):
    """Inlines a program, with its queries and comparisons of rows done on the edit metadata."""

    def __init__(self, tx: Transaction, values: Mapping[ir.Value, ir.Value]) -> None:
        super().__init__(tx.c, values)
        self.tx = tx

    def node(self, node: ir.Node) -> bool:
        lists = self.tx.lists
        if isinstance(node, Before):
            table = ir.table_of(node.args[0])
            self.values[node] = lists.precedes(table, *map(self.get, node.args)).node
        elif isinstance(node, ir.ForEach):
            listing, target = self.tx.metadata.listing(node.inverse), self.get(node.args[0])
            with lists.each(listing, target, in_order=True) as row:
                self.values[node.row] = row.to(node.row.type).node
                self.turn(node.blocks[0])
        else:
            return super().node(node)
        return True

    def turn(self, body: ir.Block) -> None:
        self.block(body)


class OperationInliner(_QueryInliner):
    """Inlines an operation, with its writes to old rows and globals sent to logs.

    Nothing has changed while that code runs, so it may fail or be stopped anywhere.
    """

    def __init__(
        self, tx: Transaction, writes: Writes, values: Mapping[ir.Value, ir.Value]
    ) -> None:
        super().__init__(tx, values)
        self._writes, self._made = writes, dict[ir.Label, Expr]()
        self._lines = tx.c.var(0)

    def turn(self, body: ir.Block) -> None:
        with self._writes.turn():
            self.block(body)

    def node(self, node: ir.Node) -> bool:
        c, tx = self.code, self.tx
        match node:
            case Create():
                tx.need(node.table, 1)
                self._made[node.call] = tx.create(node.table, *map(self.get, node.args))
            case Created():
                self.values[node] = self._made[node.call].to(node.type).node
            case Delete(args=(row,)):
                tx.delete(ir.table_of(row), self.get(row))
            case Abort():
                c.leave(tx.escape)
                return False
            case ir.StoreGlobal():
                self._writes.add(node, c.value(0), self.get(node.args[0]))
            case ir.StoreField():
                self._store(node, *map(self.get, node.args))
            case ir.Loop():
                with c.block() as body:
                    c.emit(ir.Pause())
                    self.turn(node.blocks[0])
                c.emit(ir.Loop(blocks=(tuple(body),)))
            case ir.Print():
                self._lines.set(line := self._lines.get() + 1)
                with c.when(line > c.load(STATE, 0, ControlWord.PRINTED)):
                    c.store(STATE, 0, line, first=ControlWord.PRINTED)
                    super().node(node)
            case _:
                return super().node(node)
        return True

    def _store(self, node: ir.StoreField, row: Expr, value: Expr) -> None:
        c = self.code
        if isinstance(node.args[0], Created):
            c.store(node.column, row, value, first=node.slot)
            return
        is_new = self.tx.is_new(node.column.table, row)
        with c.when(is_new):
            c.store(node.column, row, value, first=node.slot)
        with c.when(~is_new):
            self._writes.add(node, row, value)


class _DefinitionInliner(_QueryInliner):
    """Inlines a viewdef or an invariant. A failure in it undoes the transaction."""

    def __init__(
        self,
        tx: Transaction,
        definition: Staged,
        row: Expr,
        error: type[RelalgError],
        take: Callable[[Table, list[Expr]], None] | None,
    ) -> None:
        program = definition.program
        super().__init__(tx, {program.row: row.to(program.table).node})
        self._name, self._error, self._take = program.name, error, take

    def node(self, node: ir.Node) -> bool:
        c, args = self.code, node.args
        if isinstance(node, ir.Require):
            self.values[node] = self.get(args[0]).node
            with c.when(self.get(args[0]) < 0):
                self.tx.refuse(node.error, f"in {self._name}: {node.message}", node.position)
        elif isinstance(node, ir.Fail):
            self.tx.refuse(self._error, f"{self._name} would not hold", node.position)
            return False
        elif isinstance(node, Yield):
            keys = list(map(self.get, args))
            if self._take and node.view in self.tx.columns:
                with c.when(~c.every([key >= 0 for key in keys])):
                    message = f"{self._name} leaves a key of {node.view} unset"
                    self.tx.refuse(self._error, message, node.position)
                self._take(node.view, keys)
        else:
            return super().node(node)
        return True


def evaluate(
    tx: Transaction,
    definition: Staged,
    row: Expr,
    error: type[RelalgError],
    take: Callable[[Table, list[Expr]], None] | None = None,
) -> None:
    """Generate code that runs a definition for a row. `take` is called at each `Yield`, with its
    view and its keys."""
    _DefinitionInliner(tx, definition, row, error, take).block(definition.program.body)
