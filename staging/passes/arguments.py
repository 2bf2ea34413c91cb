"""Drops the checks that depend only on a launch's arguments, where those are known to pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


def passed_checks(program: ir.Program, numbers: Sequence[Any]) -> frozenset[ir.Node]:
    """The checks that these arguments pass.

    Only integers count, since a device may round floats otherwise.
    """
    known: dict[ir.Value, Any] = {
        parameter: parameter.type.dtype.type(number)
        for parameter, number in zip(program.parameters, numbers, strict=True)
        if isinstance(parameter.type, Scalar) and not parameter.type.is_float
    }
    passed = set[ir.Node]()
    for node in ir.walk(program.body) if known else ():
        args = [arg.value if isinstance(arg, ir.Const) else known.get(arg) for arg in node.args]
        if any(arg is None for arg in args):
            continue
        if isinstance(node, ir.Op) and isinstance(node.type, Scalar) and not node.type.is_float:
            with np.errstate(all="ignore"):
                if node.name == "cast":
                    known[node] = operations.cast(args[0], node.type)
                else:
                    known[node] = node.type.dtype.type(operations.OPERATIONS[node.name](*args))
        elif isinstance(node, ir.If) and not args[0] and not node.blocks[1]:
            passed |= {node for inner in node.blocks[0] if isinstance(inner, ir.Fail)}
    return frozenset(passed)


@ir_pass
def drop_checks(program: ir.Program, checks: frozenset[ir.Node]) -> ir.Program:
    return eliminate_dead_code(
        rebuild(program, lambda original, node: [] if original in checks else [node])
    )
