"""Rewrites a `Descent` as plain loops, in which each row goes through the tree by itself.

It needs no array for a stack. Each open node leaves a bit for each child that is still to enter,
and the bounds of those are computed again on the way back.
"""

from __future__ import annotations

from collections.abc import Callable

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_WORD = 32  # bits


@ir_pass
def expand_descents(
    program: ir.Program, wanted: Callable[[ir.Descent], bool] = lambda _: True
) -> ir.Program:
    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if isinstance(original, ir.Descent) and wanted(original):
            assert isinstance(node, ir.Descent)
            return as_loops(node)
        return (node,)

    has_any = any(isinstance(node, ir.Descent) for node in ir.walk(program.body))
    return rebuild(program, replace) if has_any else program


class _Trail:
    """A stack of masks of `width` bits, in words that shift together."""

    def __init__(self, c: Builder, width: int) -> None:
        depth = -(-(_WORD - 1) // (width.bit_length() - 1))
        self._words = [c.var(0, Scalar.U32) for _ in range(-(-depth * width // _WORD))]
        self._width = width

    def push(self, mask: Expr) -> None:
        for word in self._words:
            old = word.get()
            word.set((old << self._width) | mask)
            mask = old >> (_WORD - self._width)

    def pop(self) -> Expr:
        old = [word.get() for word in self._words]
        for i, word in enumerate(self._words):
            rest = old[i] >> self._width
            word.set(rest | (old[i + 1] << (_WORD - self._width)) if old[i + 1 :] else rest)
        return old[0] & ((1 << self._width) - 1)


def as_loops(descent: ir.Descent) -> ir.Block:
    c, arity, bits = Builder(), descent.arity, descent.arity.bit_length() - 1
    first_leaf, entries = (Expr(c, x) for x in descent.args)
    bound, limit = Local(c, descent.bound), Local(c, descent.limit)
    total, every = first_leaf + ((entries + (arity - 1)) >> bits), (1 << arity) - 1
    node, waiting, trail = c.var(-1), c.var(every, Scalar.U32), _Trail(c, arity)

    def count(number: ir.Input, first: Expr, stop: Expr, body: list[ir.Node]) -> None:
        ends = first.node, stop.min(first + arity).node
        c.emit(ir.For(number, args=ends, blocks=(tuple(body),), position=descent.position))

    def bit(number: Expr) -> Expr:
        return 1 << (number & (arity - 1)).to(Scalar.U32)

    def ascend() -> None:
        node.set((node.get() >> bits) - 1)
        waiting.set(trail.pop())

    with c.loop() as done:
        # Rows that run side by side each find a leaf, and then do the costly part together.
        with c.loop() as found:
            at, candidates, child = node.get(), waiting.get(), Expr(c, descent.child)
            chosen, nearest, left = c.var(-1), c.var(limit.get()), c.var(0, Scalar.U32)
            with c.block() as body, c.when((candidates & bit(child)).ne(0)):
                for each in descent.turn(is_entry=False):
                    c.emit(each)
                with c.when(bound.get() <= limit.get()):
                    left.set(left.get() | bit(child))
                    with c.when((chosen.get() < 0) | (bound.get() < nearest.get())):
                        chosen.set(child)
                        nearest.set(bound.get())
            count(descent.child, (at + 1) << bits, candidates.ne(0).pick(total, 0), body)
            with c.when(is_spent := chosen.get() < 0):
                c.leave_if(at < 0, done)
                ascend()
            with c.when(~is_spent):
                trail.push(left.get() ^ bit(chosen.get()))
                node.set(chosen.get())
                waiting.set(every)
                c.leave_if(chosen.get() >= first_leaf, found)
        first = (node.get() - first_leaf) << bits
        count(descent.entry, first, entries, [*descent.turn(is_entry=True)])
        ascend()
    return c.body
