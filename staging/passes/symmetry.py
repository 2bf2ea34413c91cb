"""Tells whether a program does the same when some of its inputs change places."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from relalg.staging import ir
from relalg.staging.ir.types import stored_as

_COMMON = {field.name for field in dataclasses.fields(ir.Node)}
_COMMUTING = {"add", "mul", "and", "or", "xor", "eq", "ne"}
_COMPARING = {"eq", "ne", "lt", "le"}


class _Term(NamedTuple):
    """An expression's value numbers. Up to the sign of a zero, it equals `sign * rough`."""

    exact: int
    rough: int
    sign: int


def is_symmetric(block: ir.Block, exchanged: Mapping[ir.Value, ir.Value]) -> bool:
    """Whether a block is the same with its inputs exchanged.

    It knows only that some operations commute, and that `a - b` equals `-(b - a)`.
    """
    numbers: dict[Hashable, int] = {}
    both = {**exchanged, **{b: a for a, b in exchanged.items()}}
    return _Form(numbers, {}).of(block) == _Form(numbers, both).of(block)


def _may_fuse(value: ir.Value) -> bool:
    return isinstance(value, ir.Read | ir.LoadElement) or (
        isinstance(value, ir.Op) and value.name in ("mul", "neg")
    )


class _Form:
    def __init__(self, numbers: dict[Hashable, int], inputs: Mapping[ir.Value, ir.Value]) -> None:
        self._numbers, self._inputs = numbers, inputs
        self._terms: dict[ir.Value, _Term] = {}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _plain(self, *key: Hashable) -> _Term:
        return _Term(self._number(*key), self._number(*key), 1)

    def _term(self, value: ir.Value) -> _Term:
        if isinstance(value, ir.Const):
            return self._plain(value.type, repr(value.value))
        return self._terms.get(value) or self._plain(self._inputs.get(value, value))

    def of(self, block: ir.Block) -> list[object]:
        statements: list[object] = []
        for node in block:
            args = list(map(self._term, node.args))
            details: Any = (
                type(node),
                *(x for name, x in vars(node).items() if name not in _COMMON),
            )
            if isinstance(node, ir.Read | ir.LoadElement):
                self._terms[node] = self._plain(node)
            elif isinstance(node, ir.Op):
                self._terms[node] = self._operation(node, details, args)
            elif isinstance(node, ir.Value):
                self._terms[node] = self._plain(details, *args)
            else:
                statements.append((details, args, list(map(self.of, node.blocks))))
        return statements

    def _operation(self, op: ir.Op, details: Hashable, args: list[_Term]) -> _Term:
        is_square = op.name == "mul" and args[0] == args[1]
        if is_square or (op.name == "abs" and stored_as(op.type).dtype.kind != "u"):
            return self._plain(details, args[0].rough)
        # Which of two products is fused into a sum depends on their order.
        may_turn = op.name not in ("add", "sub") or not any(map(_may_fuse, op.args))
        ordered = sorted if may_turn and op.name in _COMMUTING else list
        exact = self._number(details, *ordered(arg.exact for arg in args))
        rough = [(arg.rough, arg.sign) for arg in args]
        if op.name in _COMPARING:
            return self._plain(details, *ordered(rough))
        if op.name == "mul":
            size = self._number(details, "size", *sorted(arg.rough for arg in args))
            return _Term(exact, size, args[0].sign * args[1].sign)
        if op.name == "sub" and may_turn:
            sign = -1 if rough[0] > rough[1] else 1
            return _Term(exact, self._number(details, *sorted(rough)), sign)
        if op.name in ("add", "sub"):
            return _Term(exact, self._number(details, *ordered(rough)), 1)
        return _Term(exact, exact, 1)
