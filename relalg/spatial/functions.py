"""Stages the user's functions that a traversal calls, once, and inlines them at each use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relalg.frontend.specialiser import Resolve
from relalg.frontend.static_arguments import symbolic
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.capture import runtime
from relalg.staging.errors import DataError, EffectError, StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.dialects import Result
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.types import Scalar
from relalg.staging.ir.unit import ITEMS
from relalg.staging.source import defined_at
from relalg.staging.stage import stage
from relalg.staging.tracing.symbols import describe, node_of
from relalg.staging.tracing.trace import const, emit
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Kind


def give(value: Any, kind: Kind) -> None:
    """Emit the result of the function that is being staged."""
    parts = kinds.split(kind, value, "the result")
    emit(
        Result(
            args=tuple(const(Scalar.BOOL, x) if isinstance(x, bool) else node_of(x) for x in parts)
        )
    )


class UserCode(Inliner):
    """Inlines a user's function. A failure's message starts with `who`, the rows that it ran for.

    The stored keys that it follows are known to be set, so their checks are dropped.
    """

    def __init__(
        self, code: Builder, values: Mapping[ir.Value, ir.Value], who: Sequence[str | Expr]
    ) -> None:
        super().__init__(code, values)
        self._who, self.result = who, list[Expr]()

    def node(self, node: ir.Node) -> bool:
        if isinstance(node, Result):
            self.result = list(map(self.get, node.args))
        elif isinstance(node, ir.Require):
            key = self.get(node.args[0])
            self.values[node] = key.node
            if not is_checked_by_host(node):
                with self.code.when(key < 0):
                    self.fail(node, (node.message,), ())
        elif isinstance(node, ir.Fail):
            self.fail(node, node.template, tuple(self.get(arg).node for arg in node.args))
        else:
            return super().node(node)
        return True

    def fail(self, node: ir.Node, template: ir.Template, shown: tuple[ir.Value, ...]) -> None:
        who = tuple(part if isinstance(part, str) else ("", None) for part in self._who)
        ids = tuple(part.node for part in self._who if isinstance(part, Expr))
        self.code.emit(ir.Fail(who + template, args=ids + shown, position=node.position))


def is_checked_by_host(check: ir.Require) -> bool:
    """Whether this tests that a stored key is set, which `reads.prepare` has already checked."""
    return check.error is DataError and isinstance(check.args[0], ir.LoadField)


class PureFunction:
    """A function that only reads, and returns numbers of one `kind`."""

    kind: Kind

    def __init__(
        self, name: str, function: Callable[..., Any], takes: Sequence[Kind], resolve: Resolve
    ) -> None:
        def body(_: object, *args: Any) -> None:
            value = runtime.callee(function)(*args)
            annotation = kinds.annotation_of(value)
            kind = None if annotation is None else kinds.kind_of(annotation)
            if kind is None or any(isinstance(leaf, KeyKind) for leaf in kinds.leaves(kind)):
                raise StagingError(
                    f"this must return typed numbers, such as a Box3 or a Vec3i, not "
                    f"{describe(value)}\n{defined_at(function).quote()}"
                )
            self.kind = kind
            give(value, kind)

        def arguments(declare: Any) -> tuple[list[Any], dict[str, Any]]:
            return [symbolic(kind, declare) for kind in takes], {}

        self.staged = stage(name, body, ITEMS, arguments, resolve, _only_reads, kind="items")

    def __call__(self, code: Builder, *args: Expr, who: Sequence[str | Expr] = ()) -> list[Expr]:
        program = self.staged.program
        inputs = zip(program.parameters, args, strict=True)
        copy = UserCode(code, {name: value.node for name, value in inputs}, who)
        copy.block(program.body)
        return copy.result


def _only_reads(program: ir.Program) -> tuple[ir.Program, Effects]:
    effects = effects_of(program)
    for access in effects.accesses:
        if access.changes:
            raise EffectError(
                f"an index's functions may only read, but {program.name} changes {access.target}\n"
                + access.position.quote()
            )
    return program, effects
