"""Constant folding of integers and tests, by their ranges. It drops checks that cannot fail."""

from __future__ import annotations

import dataclasses

import numpy as np

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import ir_pass


@ir_pass
def fold(program: ir.Program) -> ir.Program:
    return dataclasses.replace(program, body=_Folding().block(program.body))


class _Folding:
    def __init__(self) -> None:
        self._indices = Indices()
        self._values: dict[ir.Value, ir.Value] = {}

    def block(self, nodes: ir.Block) -> ir.Block:
        result: list[ir.Node] = []
        for original in nodes:
            args = tuple(self._values.get(value, value) for value in original.args)
            self._indices.see(node := changed(original, args, original.blocks))
            if isinstance(node, ir.Value):
                assert isinstance(original, ir.Value)
                self._values[original] = value = self._simpler(node) or node
                result += [node] if value is node else []
            elif isinstance(node, ir.If) and isinstance(args[0], ir.Const):
                result += self.block(node.blocks[0 if args[0].value else 1])
            else:
                result.append(changed(node, args, tuple(map(self.block, node.blocks))))
        return tuple(result)

    def _simpler(self, node: ir.Value) -> ir.Value | None:
        kind = node.type
        match node:
            case ir.Lookup(args=(ir.Const(value=k),)) if 0 <= k < len(node.numbers):
                return ir.Const(kind, node.numbers[k])
            case ir.Op(name="select", args=(ir.Const(value=test), a, b)):
                return a if test else b
            case ir.Op(type=Scalar.BOOL, name="not", args=(ir.Const(value=test),)):
                return ir.Const(kind, np.bool_(not test))
            case ir.Op(type=Scalar.BOOL, name="and" | "or", args=(a, b)):
                known, other = (a, b) if isinstance(a, ir.Const) else (b, a)
                if isinstance(known, ir.Const):
                    return other if bool(known.value) == (node.name == "and") else known
            case ir.Op(type=Scalar.BOOL) if (outcome := self._indices.decide(node)) is not None:
                return ir.Const(kind, np.bool_(outcome))
            case ir.Op() if isinstance(kind, Scalar) and kind.is_integer:
                low, high = self._indices.bounds(node)
                return ir.Const(kind, kind.dtype.type(low)) if low == high else None
        return None
