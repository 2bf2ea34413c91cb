"""Keeps in 32 bits the choices among `Int64`s that fit, such as `2 if same else -1`.

A plain Python number is an `Int64`, which takes twice the registers, and shuffles to narrow.
"""

from __future__ import annotations

import numpy as np

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_I32, _I64 = Scalar.I32, Scalar.I64


@ir_pass
def narrow_choices(program: ir.Program) -> ir.Program:
    """For a kernel. Only what varies is narrowed, since the rest is scalar anyway."""
    fitting = _fitting(program)
    if not fitting:
        return program
    variables = {x: ir.Variable(_I32) for x in fitting if isinstance(x, ir.Variable)}
    narrowed: dict[ir.Value, ir.Value] = {}

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if getattr(node, "variable", original) not in fitting:
            return (node,)
        code = Builder()
        args = [
            ir.Const(_I32, np.int32(x.value))
            if isinstance(x, ir.Const) and x.type is _I64
            else narrowed.get(x) or (code.cast(x, _I32) if x.type is _I64 else x)
            for x in node.args
        ]
        if isinstance(node, ir.Assign):
            code.assign(variables[node.variable], args[0])
        else:
            if isinstance(node, ir.Read):
                value = code.read(variables[node.variable])
            else:
                value = code.op("select", *args)
            narrowed[code.cast(value, _I64)] = value
        return code.body

    return rebuild(program, replace)


def _fitting(program: ir.Program) -> set[object]:
    """The variables and selects that only ever choose among numbers that fit."""
    sources: dict[ir.Variable | ir.Node, list[ir.Value]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Assign) and node.variable.type is _I64:
            sources.setdefault(node.variable, []).append(node.args[0])
        elif isinstance(node, ir.Op) and node.name == "select" and node.type is _I64:
            sources[node] = list(node.args[1:])
    if not sources:
        return set()
    is_uniform, indices = Uniformity(program).is_uniform, Indices(program.body)
    found: set[object] = {x for x in sources if not is_uniform(x)}

    def fits(value: ir.Value) -> bool:
        low, high = indices.bounds(value)
        is_small = _I32.lowest <= low and high <= _I32.highest
        return is_small or getattr(value, "variable", value) in found

    known = -1
    while known != len(found):
        known = len(found)
        for choice, values in sources.items():  # in order, so that one pass usually does it all
            if not all(map(fits, values)):
                found.discard(choice)
    return found
