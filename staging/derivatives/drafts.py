"""Blocks that can still grow after the code that follows them has been written.

Only the adjoint tells what the forward sweep before it has to set up and to save.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import TypeVar

from relalg.staging import ir
from relalg.staging.derivatives.hits import filtered
from relalg.staging.derivatives.structured import zero
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.operations import COMPARISONS
from relalg.staging.ir.regions import Hits
from relalg.staging.ir.types import Scalar, stored_as
from relalg.staging.source import NOWHERE, Position

_N = TypeVar("_N", bound=ir.Node)


class Draft(Builder):
    """One block. It sees the operations of the `outer` one, and simplifies signs and ones."""

    def __init__(self, outer: Draft | None = None) -> None:
        super().__init__()
        self.position: Position = outer.position if outer else NOWHERE
        self._outer = outer
        self._items: list[tuple[ir.Node | None, tuple[Draft, ...]]] = []
        self._operations: dict[Hashable, ir.Value] = {}

    def finished(self) -> ir.Block:
        nodes: list[ir.Node] = []
        for node, drafts in self._items:
            if node is None:
                nodes += drafts[0].finished()
            elif drafts:
                whole = changed(node, node.args, tuple(x.finished() for x in drafts))
                nodes.append(filtered(whole) if isinstance(whole, Hits) else whole)
            else:
                nodes.append(node)
        return tuple(nodes)

    def emit(self, node: _N) -> _N:
        self._items.append((node, ()))
        return node

    def gap(self) -> Draft:
        """A place at which to add code later."""
        self._items.append((None, (gap := Draft(),)))
        return gap

    def enclose(self, node: ir.Node, *blocks: Draft) -> None:
        self._items.append((node, blocks))

    @contextlib.contextmanager
    def only_if(self, test: ir.Value) -> Iterator[Draft]:
        yield (inner := Draft(self))
        self.enclose(ir.If(args=(test,), position=self.position), inner, Draft())

    @contextlib.contextmanager
    def each(
        self, first: ir.Value | int, stop: ir.Value | int, step: int = 1
    ) -> Iterator[tuple[Draft, ir.Value]]:
        ends = tuple(self.const(x) if isinstance(x, int) else x for x in (first, stop))
        yield (inner := Draft(self)), (number := ir.Input(Scalar.I32))
        self.enclose(ir.For(number, step, args=ends, position=self.position), inner)

    def variable(self, value: ir.Value) -> ir.Variable:
        self.assign(variable := ir.Variable(value.type), value)
        return variable

    def clear(self, array: ir.LocalArray) -> None:
        with self.each(0, array.length) as (code, index):
            code.set_element(array, index, zero(array.type))

    def op(self, name: str, *operands: ir.Value | int, to: Scalar | None = None) -> ir.Value:
        kind = next(x.type for x in reversed(operands) if isinstance(x, ir.Value))
        args = tuple(x if isinstance(x, ir.Value) else self.const(x, kind) for x in operands)
        if simpler := self._simpler(name, args, to or stored_as(kind)):
            return simpler
        key = name, to, *((x.type, repr(x.value)) if isinstance(x, ir.Const) else x for x in args)
        draft: Draft | None = self
        while draft:
            if key in draft._operations:
                return draft._operations[key]
            draft = draft._outer
        result = to or (Scalar.BOOL if name in COMPARISONS else kind)
        self._operations[key] = self.emit(ir.Op(result, name, args=args, position=self.position))
        return self._operations[key]

    def _simpler(self, name: str, args: tuple[ir.Value, ...], kind: Scalar) -> ir.Value | None:
        """Negations move outwards, until a sum takes them in."""
        match name, args:
            case "neg", (ir.Op(name="neg", args=(a,)),):
                return a
            case "neg", (ir.Const(value=number),):
                return self.const(-number, kind)
            case "cast", (ir.Const(value=0 | 1 | -1 as number),) if kind.is_float:
                return self.const(number, kind)
            case ("mul", (ir.Const(value=1), a)) | ("mul" | "div", (a, ir.Const(value=1))):
                return a
            case ("mul", (ir.Const(value=-1), a)) | ("mul", (a, ir.Const(value=-1))):
                return self.op("neg", a)
            case "mul" | "div", (ir.Op(name="neg", args=(a,)), b):
                return self.op("neg", self.op(name, a, b))
            case ("add", (a, ir.Op(name="neg", args=(b,)))) | (
                "add",
                (ir.Op(name="neg", args=(b,)), a),
            ):
                return self.op("sub", a, b)
            case ("add", (ir.Const(value=0), a)) | ("add" | "sub", (a, ir.Const(value=0))):
                return a
        return None
