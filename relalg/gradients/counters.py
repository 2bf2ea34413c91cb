"""Scalar steps that count a loop's turns, so that a device can retrace them by itself."""

from __future__ import annotations

from collections.abc import Callable

from relalg.runtime import moves
from relalg.runtime.steps import Launch, Step, When, While
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.ir.unit import UNIT

_NO_LIMIT = 2**63 - 1


def scalar(name: str, write: Callable[[Builder], None]) -> Launch:
    write(c := Builder())
    return moves.launch(ir.Program(name, ir.Input(UNIT), (), c.body, "scalar"))


def assign(register: Register, value: int | Register) -> Launch:
    def write(c: Builder) -> None:
        c.store_global(register, 0, c.load_global(value) if isinstance(value, Register) else value)

    return scalar(f"set {register}", write)


def increase(c: Builder, register: Register, by: Expr | int) -> None:
    c.store_global(register, 0, c.load_global(register) + by)


def counter(name: str) -> Register:
    return Register.zeros(name, Scalar.I64)


def _test(decide: Callable[[Builder], Expr]) -> tuple[Launch, Register]:
    flag = Register.zeros("the condition", Scalar.BOOL)
    return scalar("count turns", lambda c: c.store_global(flag, 0, decide(c))), flag


def when_above(count: Register, least: int, body: list[Step]) -> When:
    return When(*_test(lambda c: c.load_global(count) > least), body)


def count_down(
    left: Register, body: list[Step], by: int = 1, until: int = 0, turns: Register | None = None
) -> While:
    """While `left` is above `until`, take `by` from it, add one to `turns`, and run the body."""

    def decide(c: Builder) -> Expr:
        holds = c.load_global(left) > until
        step = holds.to(Scalar.I64)
        increase(c, left, step * -by)
        if turns is not None:
            increase(c, turns, step)
        return holds

    return While(*_test(decide), _NO_LIMIT, "", body)


class Counted:
    """The count of the turns of a `loop_while`, whose test runs before it and in its body."""

    def __init__(self, flag: Register, message: str) -> None:
        self.flag, self._message, self.turns = flag, message, counter("the turns of a loop")
        self.start = assign(self.turns, -1)
        self._count = scalar("count turns", lambda c: increase(c, self.turns, 1))

    def loop(self, limit: int, body: list[Step]) -> While:
        return While(self._count, self.flag, limit, self._message, body)
