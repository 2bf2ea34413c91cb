"""The adjoints of minima, maxima and products over many rows.

What a term counts for depends on all the others, so passes before the adjoint reduce them again.
Ties for an extreme share its adjoint, and the value that was there before is one of them. A product
is kept as that of its factors other than zero, with a count of the zeros. Its sign and logarithm
are kept too, for when it underflows or overflows and the product of all factors but one does not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from relalg.staging import ir
from relalg.staging.derivatives.activity import Load, Store
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.flows import (
    Target,
    load_at,
    load_like,
    runs_of,
    store_like,
    target_of,
)
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.structured import zero
from relalg.staging.derivatives.terms import Term
from relalg.staging.ir.types import Column, Register, stored_as
from relalg.staging.ir.unit import UNIT

_MOST_UNROLLED = 16  # slots


class Reduced:
    """A target that `store` and others reduce, with scratch for its result and for a count.

    Counts have the target's type, in which they are exact up to 2**24 and close beyond.
    """

    def __init__(self, store: Store, shadow: Target, *, is_varied: bool) -> None:
        assert store.reduction
        self._target, self._shadow, self._is_varied = target_of(store), shadow, is_varied
        self._reduction, self._position = store.reduction, store.position
        parts = ["result", "count", *["sign", "logarithm"] * (store.reduction == "mul")]
        self.scratch = tuple(map(self._twin, parts))
        self._result, self._count = self.scratch[:2]

    def _twin(self, what: str) -> Target:
        name = f"{what} of the {self._reduction} into {self._target}"
        if isinstance(self._shadow, Register):
            return dataclasses.replace(self._shadow, name=name, is_read_only=False)
        return dataclasses.replace(self._shadow, name=name)

    def start(self) -> ir.Program:
        def each(code: Draft, old: Load) -> None:
            first = code.const(1, old.type) if self._reduction == "mul" else old
            for target, value in zip(self.scratch, [first, zero(old.type)] * 2, strict=False):
                code.emit(store_like(old, target, (*old.args, value)))

        return self._over_target("start", each)

    def survey(
        self, code: Draft, store: Store, args: Sequence[ir.Value], *, is_second: bool
    ) -> None:
        """The first pass over the launch's rows finds the result, and the second counts ties."""
        *place, value = args
        if self._reduction == "mul" and not is_second:
            is_counted = code.op("eq", value, 0)
            factor = code.op("select", is_counted, 1, value)
            self._multiply(code, store, place, factor)
        elif self._reduction != "mul" and is_second:
            is_counted = code.op("eq", value, code.emit(load_like(store, self._result, place)))
        else:
            if not is_second:
                code.emit(store_like(store, self._result, args, self._reduction))
            return
        with code.only_if(is_counted) as inner:
            inner.emit(store_like(store, self._count, (*place, code.const(1, value.type)), "add"))

    def _multiply(
        self, code: Draft, like: Store, place: Sequence[ir.Value], factor: ir.Value
    ) -> None:
        result, _, sign, logarithm = self.scratch
        code.emit(store_like(like, result, (*place, factor), "mul"))
        code.emit(store_like(like, sign, (*place, _sign(code, factor)), "mul"))
        code.emit(store_like(like, logarithm, (*place, _logarithm(code, factor)), "add"))

    def finish(self) -> ir.Program:
        """Work out what the terms share, and the adjoint of the value that was there."""

        def each(code: Draft, old: Load) -> None:
            targets = self._shadow, self._result, self._count
            adjoint, result, count = (code.emit(load_like(old, x, old.args)) for x in targets)
            if self._reduction == "mul":
                own, counts = code.op("mul", adjoint, result), code.op("eq", count, 0)
                rest = [code.emit(load_like(old, x, old.args)) for x in self.scratch[2:]]
                sign = code.op("mul", rest[0], _sign(code, adjoint))
                size = code.op("add", rest[1], _logarithm(code, adjoint))
                own = _in_range(code, own, result, sign, size)
                whole = {
                    self._result: code.op("mul", own, old),
                    self.scratch[2]: code.op("mul", sign, _sign(code, old)),
                    self.scratch[3]: code.op("add", size, _logarithm(code, old)),
                }
                for target, value in whole.items():
                    code.emit(store_like(old, target, (*old.args, value)))
            else:
                counts = code.op("eq", old, result)
                ties = code.op("select", counts, code.op("add", count, 1), count)
                own = code.op("div", adjoint, code.op("max", ties, 1))
                code.emit(store_like(old, self._count, (*old.args, own)))
            if self._is_varied:
                own = code.op("select", counts, own, 0)
                code.emit(store_like(old, self._shadow, (*old.args, own)))

        return self._over_target("finish", each)

    def share(self, code: Draft, store: Store, place: Sequence[ir.Value], value: ir.Value) -> Term:
        """The adjoint of one term."""
        result, count, *rest = (code.emit(load_like(store, x, place)) for x in self.scratch)
        if self._reduction != "mul":
            return Term(count).where(code, code.op("eq", value, result), outcome=True)
        is_zero = code.op("eq", value, 0)
        factor = code.op("select", is_zero, 1, value)
        sign = code.op("mul", rest[0], _sign(code, factor))
        size = code.op("sub", rest[1], _logarithm(code, factor))
        others = _in_range(code, code.op("div", result, factor), result, sign, size)
        has_no_zero = code.op("eq", count, code.cast(is_zero, stored_as(value.type)))
        return Term(code.op("select", has_no_zero, others, 0))

    def _over_target(self, verb: str, each: Callable[[Draft, Load], None]) -> ir.Program:
        target, code = self._target, Draft()
        row = ir.Input(target.table if isinstance(target, Column) else UNIT)
        code.position = self._position
        for kind, slots in runs_of(target):
            if is_real(kind) and len(slots) > _MOST_UNROLLED:
                with code.each(0, len(slots)) as (inner, index):
                    each(inner, load_at(inner, target, row, slots, index))
            elif is_real(kind):
                for k in range(len(slots)):
                    each(code, load_at(code, target, row, slots, k))
        name = f"{verb} of the {self._reduction} into {target}"
        return ir.Program(name, row, (), code.finished(), "scalar" if row.type is UNIT else "rows")


def _sign(code: Draft, x: ir.Value) -> ir.Value:
    return code.op("select", code.op("lt", x, 0), code.const(-1, x.type), 1)


def _logarithm(code: Draft, x: ir.Value) -> ir.Value:
    return code.op("log", code.op("abs", x))


def _in_range(
    code: Draft, value: ir.Value, product: ir.Value, sign: ir.Value, logarithm: ir.Value
) -> ir.Value:
    """A value that was found from a product, or else from its sign and its logarithm."""
    limits, size = np.finfo(stored_as(value.type).dtype.name), code.op("abs", product)
    least, most = (code.const(float(x), value.type) for x in (limits.tiny, limits.max))
    is_normal = code.op("and", code.op("le", least, size), code.op("le", size, most))
    is_known = code.op("le", code.op("abs", logarithm), most)
    is_lost = code.op("and", code.op("not", is_normal), is_known)
    return code.op("select", is_lost, code.op("mul", sign, code.op("exp", logarithm)), value)
