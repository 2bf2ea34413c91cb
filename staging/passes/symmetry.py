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
    """Whether a block is the same with its inputs exchanged, but for the order of its reductions.

    It knows only that some operations commute, and how a change of sign passes through others.
    """
    numbers: dict[Hashable, int] = {}
    both = {**exchanged, **{b: a for a, b in exchanged.items()}}
    return _Form(numbers, {}).of(block) == _Form(numbers, both).of(block)


def _may_fuse(value: ir.Value) -> str:
    """The form of an operand that may be fused into a sum, or "" for any other."""
    if isinstance(value, ir.Op) and value.name in ("mul", "neg"):
        return "mul" if value.name == "mul" else f"-{_may_fuse(value.args[0])}"
    return "read" if isinstance(value, ir.Read | ir.LoadElement) else ""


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

    def of(self, block: ir.Block) -> tuple[int, ...]:
        """Number a block's statements. Each run of those that only reduce is sorted."""
        statements: list[int] = []
        run: list[int] = []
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
                run += [self._terms[node].exact] * isinstance(node, ir.Require)
            else:
                if isinstance(node, ir.StoreField | ir.StoreGlobal) and node.reduction == "add":
                    args[-1] = args[-1]._replace(exact=0)  # a zero adds nothing, whatever its sign
                number = self._number(details, *args, *map(self.of, node.blocks))
                if all(map(_only_reduces, ir.walk((node,)))):
                    run.append(number)
                else:
                    statements, run = [*statements, *sorted(run), number], []
        return (*statements, *sorted(run))

    def _operation(self, op: ir.Op, details: Hashable, args: list[_Term]) -> _Term:
        kind = stored_as(op.type)
        is_square = op.name == "mul" and args[0] == args[1]
        if is_square or (op.name == "abs" and kind.dtype.kind != "u"):
            return self._plain(details, args[0].rough)
        # Which of two products is fused into a sum depends on their order.
        fused = tuple(map(_may_fuse, op.args)) if op.name in ("add", "sub") else ()
        ordered = sorted if not any(fused) and op.name in _COMMUTING else list
        exact = self._number(details, *ordered(arg.exact for arg in args))
        rough = [(arg.rough, arg.sign) for arg in args]
        if op.name in _COMPARING:
            return self._plain(details, *ordered(rough))
        if op.name in ("minimum", "maximum"):  # their order decides only between two zeros
            return _Term(exact, self._number(details, "size", *sorted(rough)), 1)
        if op.name == "neg":
            return _Term(exact, args[0].rough, -args[0].sign)
        if op.name == "mul":
            size = self._number(details, "size", *sorted(arg.rough for arg in args))
            return _Term(exact, size, args[0].sign * args[1].sign)
        if op.name == "div" and kind.is_float:  # the sign of a zero divisor shows
            size = self._number(details, "size", args[0].rough, args[1].exact)
            return _Term(exact, size, args[0].sign)
        if op.name in ("add", "sub"):
            terms = [rough[0], (rough[1][0], -rough[1][1]) if op.name == "sub" else rough[1]]
            (a, sign), (b, other) = terms if any(fused) else sorted(terms)
            return _Term(exact, self._number(kind, "sum", fused, a, b, sign * other), sign)
        return _Term(exact, exact, 1)


def _only_reduces(node: ir.Node) -> bool:
    if isinstance(node, ir.StoreField | ir.StoreGlobal):
        return node.reduction is not None
    return isinstance(node, ir.If | ir.Value)
