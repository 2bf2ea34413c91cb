"""Multiply-adds that fuse in the same way wherever they stand.

LLVM fuses only what it finds in one basic block. A join's body is copied into many programs, with
different parts of it hoisted, and each copy must round alike to find the same pairs.
"""

from __future__ import annotations

from collections.abc import Callable

from relalg.backends.cpu.llvm import Function, Value
from relalg.staging import ir
from relalg.staging.types import stored_as


def is_sum(node: ir.Node) -> bool:
    return isinstance(node, ir.Op) and node.name in ("add", "sub") and stored_as(node.type).is_float


def _product(node: ir.Node) -> int | None:
    """Which operand of a sum is fused into it."""
    terms = enumerate(node.args if is_sum(node) else ())
    return next((i for i, x in terms if isinstance(x, ir.Op) and x.name == "mul"), None)


def operands(node: ir.Node) -> tuple[ir.Value, ...]:
    """A node's arguments, with a fused product's two factors first and in its place."""
    i = _product(node)
    return node.args if i is None else (*node.args[i].args, node.args[1 - i])


def add(fn: Function, op: ir.Op, get: Callable[[ir.Value], Value]) -> Value:
    i, values = _product(op), list(map(get, operands(op)))
    if i is None:
        return fn.binary("f" + op.name, values[0], values[1])
    if op.name == "sub":
        negated = 0 if i else 2
        values[negated] = fn.let(values[0].type, f"fneg {values[negated]}")
    return fn.intrinsic("fmuladd", *values)
