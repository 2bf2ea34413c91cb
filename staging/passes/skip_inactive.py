"""Lets a kernel run over whole blocks of a sparse grid, by testing whether its cell is active."""

from __future__ import annotations

import dataclasses

from relalg.staging import ir
from relalg.staging.ir.sparse import IS_ACTIVE
from relalg.staging.ir.types import Scalar, stored_as
from relalg.staging.passes.pipeline import ir_pass

_LITTLE = 200  # nodes: to compute so few in a hole costs less than a wrongly predicted branch


@ir_pass
def skip_inactive(program: ir.Program) -> ir.Program:
    """An inactive cell writes the zeros that it holds, so that no old value need be loaded."""
    harmless = (isinstance(x, ir.Value) and not isinstance(x, ir.Require) for x in program.body)
    first = next((i for i, is_harmless in enumerate(harmless) if not is_harmless), 0)
    first = first if first <= _LITTLE else 0
    stores = (x for x in ir.walk(program.body) if isinstance(x, ir.StoreField) and not x.reduction)
    own = {(x.column, x.slot): x for x in stores if x.column.table is program.table}
    zeros = tuple(
        dataclasses.replace(store, args=(program.row, _zero(store.args[1])))
        for store in own.values()
    )
    test = ir.LoadField(Scalar.BOOL, IS_ACTIVE, 0, args=(program.row,))
    rest = ir.If(args=(test,), blocks=(program.body[first:], zeros))
    return dataclasses.replace(program, body=(*program.body[:first], test, rest))


def _zero(like: ir.Value) -> ir.Const:
    return ir.Const(like.type, stored_as(like.type).dtype.type(0))
