"""Copies a staged block into a program that is being written."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.nodes import changed


class Inliner:
    """Each copy has state and labels of its own. A subclass may replace nodes in `node`."""

    def __init__(self, code: Builder, values: Mapping[ir.Value, ir.Value]) -> None:
        self.code = code
        self.values = dict(values)  # a node that is here already is not copied
        self._own: dict[object, Any] = {}

    def get(self, value: ir.Value) -> Expr:
        return Expr(self.code, value if isinstance(value, ir.Const) else self.values[value])

    def block(self, nodes: ir.Block) -> None:
        for node in nodes:
            if node not in self.values and not self.node(node):
                return

    def node(self, node: ir.Node) -> bool:
        """Copy a node, and say whether the rest of its block is wanted."""
        own: dict[str, Any] = {}
        if isinstance(node, ir.Read | ir.Assign | ir.Claim):
            own["variable"] = self._variable(node.variable)
        elif isinstance(node, ir.LoadElement | ir.StoreElement):
            own["array"] = self._own.setdefault(node.array, dataclasses.replace(node.array))
        elif isinstance(node, ir.For):
            own["number"] = self.values[node.number] = ir.Input(node.number.type)
        elif isinstance(node, ir.Spread):
            own["number"] = self.values[node.number] = ir.Input(node.number.type)
            own["sums"] = tuple((self._variable(x), how) for x, how in node.sums)
            own["argmins"] = tuple(tuple(map(self._variable, pair)) for pair in node.argmins)
        elif isinstance(node, ir.Descent):
            for name, part in vars(node).items():
                if isinstance(part, ir.Variable):
                    own[name] = self._variable(part)
                elif isinstance(part, ir.Input):
                    own[name] = self.values[part] = ir.Input(part.type)
        elif isinstance(node, ir.Scope | ir.Leave):
            own["label"] = self._own.setdefault(node.label, ir.Label())
        elif isinstance(node, ir.ForEach):
            own["row"] = self.values[node.row] = ir.Input(node.row.type)
        args = tuple(self.get(arg).node for arg in node.args)
        copy = changed(dataclasses.replace(node, **own), args, tuple(map(self.nested, node.blocks)))
        self.code.emit(copy)
        if isinstance(node, ir.Value) and isinstance(copy, ir.Value):
            self.values[node] = copy
        return True

    def _variable(self, variable: ir.Variable) -> Any:
        return self._own.setdefault(variable, ir.Variable(variable.type))

    def nested(self, block: ir.Block) -> ir.Block:
        with self.code.block() as nodes:
            self.block(block)
        return tuple(nodes)
