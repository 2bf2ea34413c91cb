"""Splits a `Spread`'s block into what depends on its number alone, and what each row must do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from relalg.backends.cpu import vmath
from relalg.backends.cpu.flow import cost
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, stored_as
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.rebuild import rebuild

_WORTH_QUEUEING, _PER_VALUE, _MOST_QUEUED = 16, 8, 6  # the first two are in operations
_IN_ORDER = ir.Claim, ir.Print, ir.Append, ir.LoadElement, ir.StoreElement


class SpreadParts(NamedTuple):
    """A `Spread` whose block is `loads`, `start`, `body` and `end`, one after another.

    Rows with the same ranges may share all but the body. Of the guards that the body ends in, the
    `compacted` one has a block that needs only the `queued` values, and so may run later.
    """

    spread: ir.Spread
    loads: tuple[ir.LoadField, ...]  # at the number
    start: ir.Block
    body: ir.Block
    end: ir.Block  # reduces into the number's rows what the body has summed for them
    compacted: ir.If | None
    queued: tuple[ir.Value, ...]
    offsets: Column | None = None  # the array that the bounds are still to be looked up in


def guards(block: ir.Block) -> Iterator[ir.If]:
    """The `If` with no `else` that a block ends in, then the one that ends its block, and so on."""
    while block and isinstance(last := block[-1], ir.If) and not last.blocks[1]:
        yield last
        block = last.blocks[0]


def split_spreads(program: ir.Program) -> tuple[ir.Program, dict[ir.Spread, SpreadParts]]:
    """Rearrange each `Spread`, and give its parts. A later pass would leave those out of date."""
    invariant, found = set[ir.Node](program.parameters), dict[ir.Spread, SpreadParts]()

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if _is_computed(node) and all(isinstance(x, ir.Const) or x in invariant for x in node.args):
            invariant.add(node)
        if isinstance(node, ir.Spread):
            parts = _filtered(node) if node.is_ordered else _Splitter(node, invariant).split()
            if node.number in offsets:
                parts = parts._replace(offsets=offsets[node.number])
            found[node := parts.spread] = parts
        return [node]

    def before_lookup(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        columns = {x.column if isinstance(x, ir.LoadField) else None for x in node.args}
        if isinstance(node, ir.Spread) and len(columns) == 1 and (column := columns.pop()):
            offsets[node.number] = column
            return [changed(node, tuple(x.args[0] for x in node.args), node.blocks)]
        return [node]

    if not any(isinstance(node, ir.Spread) for node in ir.walk(program.body)):
        return program, found
    offsets: dict[ir.Input, Column] = {}
    if program.kind == "rows":
        program = eliminate_dead_code(rebuild(program, before_lookup))
    return rebuild(program, replace), found


def _filtered(spread: ir.Spread) -> SpreadParts:
    """The parts of an ordered loop. `start` computes the test of the guard that is its body."""
    *head, guard = spread.blocks[0]
    assert [guard] == [*guards(spread.blocks[0])][:1]
    loads = tuple(node for node in head if isinstance(node, ir.LoadField))
    start = tuple(node for node in head if node not in loads)
    return SpreadParts(spread, loads, start, (guard,), (), None, ())


def _is_computed(node: ir.Node) -> bool:
    return isinstance(node, ir.Op | ir.Extent) or (
        isinstance(node, ir.LoadGlobal) and not node.args
    )


class _Splitter:
    def __init__(self, spread: ir.Spread, invariant: set[ir.Node]) -> None:
        self._spread, self._invariant = spread, invariant
        self._shared: set[ir.Node] = {spread.number}
        self._loads, self._start = list[ir.LoadField](), list[ir.Node]()
        self._totals: dict[tuple[object, ...], tuple[ir.Variable, ir.StoreField]] = {}
        self._compacted: ir.If | None = None
        self._queued: tuple[ir.Value, ...] = ()

    def split(self) -> SpreadParts:
        old = self._spread
        body = self._rest(old.blocks[0], is_certain=True, is_last=True)
        parts = tuple(self._loads), tuple(self._start), body, self._end()
        block = tuple(node for part in parts for node in part)
        return SpreadParts(changed(old, old.args, (block,)), *parts, self._compacted, self._queued)

    def _is_shared(self, node: ir.Node, is_certain: bool) -> bool:
        known = self._shared, self._invariant
        if not all(isinstance(x, ir.Const) or any(x in each for each in known) for x in node.args):
            return False
        if isinstance(node, ir.LoadField):  # under a branch, its row may be none
            return is_certain or node.args[0] is self._spread.number
        is_heavy = isinstance(node, ir.Op) and node.name in vmath.NAMES
        return _is_computed(node) and (is_certain or not is_heavy or node in self._invariant)

    def _rest(self, block: ir.Block, *, is_certain: bool, is_last: bool) -> ir.Block:
        """What is left of a block when the shared values have gone."""
        kept, guard = list[ir.Node](), next(guards(block), None) if is_last else None
        for node in block:
            if self._is_shared(node, is_certain):
                self._shared.add(node)
                if isinstance(node, ir.LoadField) and node.args[0] is self._spread.number:
                    self._loads.append(node)
                else:
                    self._start.append(node)
            elif (
                isinstance(node, ir.StoreField) and node.reduction and node.args[0] in self._shared
            ):
                kept += self._summed(node, node.reduction)
            elif node is guard and (queued := self._needs(guard)):
                self._compacted, self._queued = guard, queued
                kept.append(guard)
            else:
                blocks = (
                    self._rest(x, is_certain=False, is_last=node is guard) for x in node.blocks
                )
                kept.append(changed(node, node.args, tuple(blocks)))
                is_certain &= not any(isinstance(x, ir.Fail) for x in ir.walk((node,)))
        return tuple(kept)

    def _needs(self, guard: ir.If) -> tuple[ir.Value, ...]:
        """The values that a guard's block takes from outside, if it pays to queue them."""
        nodes = list(ir.walk(guard.blocks[0]))
        inside = {*nodes, *(x for n in nodes for x in vars(n).values() if isinstance(x, ir.Input))}
        used = {x: None for node in nodes for x in node.args if not isinstance(x, ir.Const)}
        taken = tuple(x for x in used if x not in inside and x not in self._invariant)
        others = [x for x in ir.walk(self._spread.blocks[0]) if x not in inside]
        outer = {x.variable for x in others if isinstance(x, ir.Read | ir.Assign)}
        outer |= {*dict(self._spread.sums), *(x for pair in self._spread.argmins for x in pair)}
        rows = [x.args[0] for x in nodes if isinstance(x, ir.StoreField)]
        is_refused = (
            self._spread.number in guard.args[0].args
            or any(isinstance(x, ir.LoadField) and x.args[0] is self._spread.number for x in nodes)
            or (rows and self._shared.issuperset(rows))  # summing those costs less
            or any(isinstance(x, ir.Read | ir.Assign) and x.variable in outer for x in nodes)
            or any(isinstance(x, _IN_ORDER) for x in nodes)
            or not self._can_wait(nodes)
            or len(taken) > _MOST_QUEUED
            or cost(guard.blocks[0]) < _WORTH_QUEUEING + _PER_VALUE * len(taken)
        )
        return () if is_refused else taken

    def _can_wait(self, nodes: list[ir.Node]) -> bool:
        """Whether these read no variable that they have not assigned themselves."""
        assigned = {node.variable for node in nodes if isinstance(node, ir.Assign)}
        return all(node.variable in assigned for node in nodes if isinstance(node, ir.Read))

    def _summed(self, store: ir.StoreField, reduction: ir.Reduction) -> ir.Block:
        """A reduction into a variable, in place of one into a shared row."""
        c, (row, value) = Builder(), store.args
        if (place := (store.column, store.slot, reduction, row)) not in self._totals:
            variable, kind = ir.Variable(value.type), stored_as(value.type)
            self._start.append(
                ir.Assign(variable, args=(c.const(identity(reduction, kind), kind),))
            )
            self._totals[place] = variable, store
        variable, _ = self._totals[place]
        is_negated = isinstance(value, ir.Op) and value.name == "neg"
        term, old = value.args[0] if is_negated else value, c.read(variable)
        is_product = isinstance(term, ir.Op) and term.name == "mul"
        if reduction == "add" and is_product and stored_as(value.type).is_float:
            a, b = term.args
            c.assign(variable, c.op("fma", c.op("neg", a) if is_negated else a, b, old))
        else:
            c.assign(variable, c.op(reduction, old, value))
        return c.body

    def _end(self) -> ir.Block:
        c, stores, touched = Builder(), [], None
        for variable, store in self._totals.values():
            assert store.reduction is not None
            total, kind = c.read(variable), stored_as(variable.type)
            differs = c.op("ne", total, c.const(identity(store.reduction, kind), kind))
            touched = differs if touched is None else c.op("or", touched, differs)
            stores.append(changed(store, (store.args[0], total), ()))
        if touched is not None:
            c.emit(ir.If(args=(touched,), blocks=(tuple(stores), ())))
        return c.body
