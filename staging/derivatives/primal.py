"""Writes copies of a structured block as plain IR: the code whose values an adjoint needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from relalg.staging import ir
from relalg.staging.derivatives.activity import Activity, Load, Side, Store
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.structured import with_item, zero
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.regions import Branch, Repeat
from relalg.staging.ir.types import Scalar, Table, Type

OnStore: TypeAlias = Callable[[Draft, Store, Sequence[ir.Value]], None]
_MOST_REPEATED = 12  # the longest chain of integers that is computed again, and not saved


class Tape(Protocol):
    """Keeps what a `LoadElement` gives in each turn."""

    def load(self, copy: Copy, node: ir.LoadElement) -> ir.Value: ...


class Copy:
    """One copy of one block, which knows what stands in it for each value and array.

    Stores to fields and globals go only to `on_store`. It prints and fails only if it `reports`.
    """

    def __init__(self, activity: Activity, code: Draft, outer: Copy | None = None) -> None:
        self.activity, self.code, self.outer = activity, code, outer
        self.values: dict[ir.Value, ir.Value] = {}
        self.arrays: dict[ir.LocalArray, ir.LocalArray] = {}
        self.tapes: Mapping[ir.Node, Tape] = outer.tapes if outer else {}
        self.reports: bool = outer.reports if outer else False
        self.on_store: OnStore | None = outer.on_store if outer else None
        self.start = code.gap()
        self._unfilled: set[ir.LocalArray] = set()

    def get(self, value: ir.Value) -> ir.Value:
        copy: Copy | None = self
        while copy:
            if found := copy.own(value):
                return found
            copy = copy.outer
        return value

    def own(self, value: ir.Value) -> ir.Value | None:
        return self.values.get(value)

    def args(self, node: ir.Node) -> tuple[ir.Value, ...]:
        return tuple(map(self.get, node.args))

    def array(self, array: ir.LocalArray, *, filled: bool = False) -> ir.LocalArray:
        """If it is `filled`, all its elements may be loaded."""
        if array not in self.arrays:
            return self.outer.array(array, filled=filled) if self.outer else array
        if filled and array in self._unfilled:
            self._unfilled.remove(array)
            self.start.clear(self.arrays[array])
        return self.arrays[array]

    def declare(self, arrays: Sequence[ir.LocalArray]) -> None:
        self.arrays |= {array: dataclasses.replace(array) for array in arrays}
        self._unfilled.update(arrays)

    def write(self, block: ir.Block, side: Side | None) -> None:
        self.declare(self.activity.arrays[side])
        for node in block:
            if isinstance(node, Branch):
                self.branch(node)
            elif isinstance(node, Repeat):
                self.repeat(node)
            elif isinstance(node, ir.LoadElement) and node in self.tapes:
                self.values[node] = self.tapes[node].load(self, node)
            elif isinstance(node, ir.Value):
                self.values[node] = self.copy(node)
            elif isinstance(node, ir.StoreElement):
                self.code.set_element(self.array(node.array), *self.args(node))
            elif isinstance(node, Store):
                if self.on_store:
                    self.on_store(self.code, node, self.args(node))
            elif self.reports:
                self.code.emit(changed(node, self.args(node), ()))

    def copy(self, node: ir.Value) -> ir.Value:
        new = object.__new__(type(node))  # always a new node, since a node stands in one place
        vars(new).update(vars(node), args=self.args(node))
        if isinstance(node, ir.LoadElement):
            vars(new).update(array=self.array(node.array))
        return self.code.emit(new)

    def side(self, branch: Branch, k: int) -> Copy:
        return Copy(self.activity, Draft(self.code), self)

    def branch(self, branch: Branch) -> None:
        variables, sides = [ir.Variable(x.type) for x in branch.results], list[Draft]()
        for k, yields in enumerate(branch.yields):
            (side := self.side(branch, k)).write(branch.blocks[k], (branch, k))
            side.assign(variables, yields)
            sides.append(side.code)
        self.code.enclose(ir.If(args=self.args(branch), position=branch.position), *sides)
        self.values.update(zip(branch.results, map(self.code.read, variables), strict=True))

    def assign(self, variables: Sequence[ir.Variable], values: Sequence[ir.Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.code.assign(variable, self.get(value))

    def repeat(self, loop: Repeat) -> None:
        turn = Copy(self.activity, Draft(self.code), self)
        state = self.open_loop(loop, turn)
        turn.write(loop.blocks[0], (loop, 0))
        self.close_loop(loop, turn, state)

    def open_loop(self, loop: Repeat, turn: Copy) -> list[ir.Variable]:
        """Set up the variables that a loop carries, and bind what a turn starts from."""
        state = [self.code.variable(self.get(x.initial)) for x in loop.carried]
        item = loop.item and ir.Input(loop.item.type)
        turn.bind(loop, item, [turn.code.read(x) for x in state])
        return state

    def bind(self, loop: Repeat, item: ir.Value | None, starts: Sequence[ir.Value]) -> None:
        self.values.update(zip((x.start for x in loop.carried), starts, strict=True))
        if loop.item and item:
            self.values[loop.item] = item

    def close_loop(self, loop: Repeat, turn: Copy, state: Sequence[ir.Variable]) -> None:
        turn.assign(state, [x.end for x in loop.carried])
        item, label, scope = loop.item and turn.get(loop.item), ir.Label(), Draft()
        assert item is None or isinstance(item, ir.Input)
        if loop.stop:
            with turn.code.only_if(turn.get(loop.stop)) as code:
                code.leave(label)
        scope.enclose(with_item(loop.head, item, self.args(loop)), turn.code)
        self.code.enclose(ir.Scope(label, position=loop.position), scope)
        results = (x.result for x in loop.carried)
        self.values.update(zip(results, map(self.code.read, state), strict=True))

    def turn_number(self, loop: Repeat) -> ir.Value:
        """How many turns of a counted loop came before this one."""
        assert isinstance(loop.head, ir.For)
        code, step = self.code, loop.head.step
        ends = self.get(loop.head.number), self.get(loop.args[0])
        distance = code.op("sub", *(ends if step > 0 else ends[::-1]))
        turns = distance if abs(step) == 1 else code.op("floordiv", distance, abs(step))
        return code.cast(turns, Scalar.I32)


class Restored(Copy):
    """The values of a side of a branch that ran earlier, for the same side of its adjoint.

    Loads, keys and integers are computed again, so that stencils are still seen. The rest are saved
    in variables, which are first set at `early`.
    """

    def __init__(self, code: Draft, outer: Copy, source: Copy, early: Draft) -> None:
        super().__init__(outer.activity, code, outer)
        self.arrays, self._source, self._early, self._depth = source.arrays, source, early, 0

    def own(self, value: ir.Value) -> ir.Value | None:
        if value in self._source.values and value not in self.values:
            is_cheap = not is_real(value.type) and isinstance(value, ir.Op)
            is_cheap |= isinstance(value, Load | ir.Coordinate | ir.Extent | ir.RowId)
            is_cheap |= isinstance(value, ir.Cell | ir.Require)
            if is_cheap and (self._depth < _MOST_REPEATED or isinstance(value, ir.Cell)):
                self._depth += 1
                self.values[value] = self.copy(value)
                self._depth -= 1
            else:
                variable = self._early.variable(zero(value.type))
                self._source.assign([variable], [value])
                self.values[value] = self.code.read(variable)
        return self.values.get(value)


def new_array(kind: Type, length: int, early: Draft) -> ir.LocalArray:
    """Keys are cleared at `early`, since a lane that is off may follow one."""
    array = ir.LocalArray(kind, length)
    if isinstance(kind, Table):
        early.clear(array)
    return array
