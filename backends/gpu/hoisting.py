"""Moves 64-bit arithmetic on parameters to the host.

A `float` parameter keeps 64 bits until it meets a typed value. Most GPUs are slow at that, and some
cannot do it at all.
"""

from __future__ import annotations

import dataclasses
import struct
from typing import Any

import numpy as np

from relalg.backends.device import parameter_struct
from relalg.staging import ir
from relalg.staging.ir.operations import evaluate
from relalg.staging.ir.types import stored_as
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.substitute import substitute

_MOST = 128  # operations: each costs the host a microsecond


class Hoisted:
    """A program with that arithmetic taken out.

    `program` takes what `pack` makes of the original program's arguments.

    A 64-bit parameter that is only ever shown in a message is `halved`, into two uniforms.
    """

    def __init__(self, original: ir.Program, *, is_needed: bool) -> None:
        ops = movable(original)
        self._ops = ops if is_needed or len(ops) <= _MOST else {}
        used = {arg for n in ir.walk(original.body) if n not in self._ops for arg in n.args}
        self._sent = [x for x in (*original.parameters, *self._ops) if x in used]
        inputs: dict[ir.Node, ir.Input] = {op: ir.Input(op.type) for op in self._ops}
        parameters = tuple(x if isinstance(x, ir.Input) else inputs[x] for x in self._sent)
        computing = (n for n in ir.walk(original.body) if not isinstance(n, ir.Fail | ir.Print))
        computed = {arg for n in computing if n not in self._ops for arg in n.args}
        self.halved = [x not in computed and stored_as(x.type).bits == 64 for x in self._sent]
        self.program = _hoist(original, inputs, parameters)
        self._parameters = original.parameters
        self._given, self._taken = parameter_struct(original), parameter_struct(self.program)
        self._last: tuple[bytes | None, bytes] = None, b""

    def pack(self, numbers: tuple[Any, ...]) -> bytes:
        given, (last, packed) = self._given.pack(*numbers), self._last
        if given != last:
            packed = self._compute(self._given, given)
            self._last = given, packed
        return packed

    def _compute(self, form: struct.Struct, given: bytes) -> bytes:
        values: dict[ir.Value, Any] = {
            node: stored_as(node.type).dtype.type(number)
            for node, number in zip(self._parameters, form.unpack(given), strict=True)
        }
        with np.errstate(all="ignore"):
            for op in self._ops:
                args = [x.value if isinstance(x, ir.Const) else values[x] for x in op.args]
                values[op] = evaluate(op, args)
        packed = self._taken.pack(*(values[x].item() for x in self._sent))
        words = (packed[i : i + 8] for i in range(0, len(packed), 8))
        return b"".join(
            struct.pack("4s4x4s4x", word[:4], word[4:]) if is_halved else word
            for word, is_halved in zip(words, self.halved, strict=True)
        )


@ir_pass
def _hoist(
    program: ir.Program, inputs: dict[ir.Node, ir.Input], parameters: tuple[ir.Input, ...]
) -> ir.Program:
    moved = substitute(program, lambda node, _: inputs.get(node))
    return dataclasses.replace(moved, parameters=parameters)


def movable(program: ir.Program) -> dict[ir.Op, None]:
    """The 64-bit operations on parameters alone, and those that they need, in order."""
    known: set[ir.Value] = set(program.parameters)
    ops = []
    for node in ir.walk(program.body):
        is_fixed = all(arg in known or isinstance(arg, ir.Const) for arg in node.args)
        if isinstance(node, ir.Op) and is_fixed:
            known.add(node)
            ops.append(node)
    wanted: set[ir.Value] = set()
    for op in reversed(ops):
        if op in wanted or any(stored_as(x.type).bits == 64 for x in (op, *op.args)):
            wanted |= {op, *op.args}
    return {op: None for op in ops if op in wanted}
