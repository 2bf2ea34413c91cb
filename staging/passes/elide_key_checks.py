"""Drops the checks on keys that storage knows to be set on every row, or that were just tested."""

from __future__ import annotations

from collections.abc import Container, Iterator

from relalg.staging import ir
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.substitute import substitute


@ir_pass
def trust_keys(program: ir.Program, complete: Container[Column]) -> ir.Program:
    tested = set(_tested(program.body, frozenset()))

    def replace(original: ir.Node, node: ir.Node) -> ir.Value | None:
        if not isinstance(node, ir.Require):
            return None
        key = node.args[0]
        is_set = (
            node.error is DataError
            and isinstance(key, ir.LoadField | ir.LoadFieldAt)
            and key.column in complete
        )
        return key if is_set or original in tested else None

    return substitute(program, replace)


def _tested(block: ir.Block, present: frozenset[ir.Value]) -> Iterator[ir.Require]:
    """The checks that stand in a branch which only rows that have the key take."""
    for node in block:
        if isinstance(node, ir.Require) and node.args[0] in present:
            yield node
        for i, inner in enumerate(node.blocks):
            found = _present(node.args[0], holds=not i) if isinstance(node, ir.If) else []
            yield from _tested(inner, present.union(found))


def _present(test: ir.Value, *, holds: bool) -> list[ir.Value]:
    """The keys that are not None if a test holds, or if it fails."""
    match test:
        case ir.Op(name="not", args=(inner,)):
            return _present(inner, holds=not holds)
        case ir.Op(name="eq", args=(key, ir.Const(type=Table(), value=value))):
            return [key] if value == NO_ROW and not holds else []
    return []


def can_stop(program: ir.Program) -> bool:
    """Whether a program may fail or print, and so may not be reordered, fused or run twice."""
    return any(isinstance(n, ir.Fail | ir.Require | ir.Print) for n in ir.walk(program.body))
