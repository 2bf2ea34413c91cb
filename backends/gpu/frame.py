"""A shader under construction, with the buffers and the numbers that it will need from the host."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from relalg.backends.gpu import status
from relalg.backends.memory import BLOCK, Packing
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.shaders import STATUS, Address, Fetch, Put, Shader
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import check_runnable


class ShaderBuilder(Builder):
    """Builds a shader, whose uniforms are the parameters, the `numbers` and the predicate.

    Unless the predicate is zero, it names a word of the status, and threads run only if that is
    set.
    """

    def __init__(self) -> None:
        super().__init__()
        self.thread, self._predicate = ir.Input(Scalar.I32), ir.Input(Scalar.I32)
        self.buffers: dict[Need, int] = {(Word.STATUS,): STATUS}
        self.numbers: dict[Need, ir.Input] = {}

    def binding(self, *need: Hashable) -> int:
        return self.buffers.setdefault(need, len(self.buffers))

    def number(self, *need: Hashable, kind: Scalar = Scalar.I32) -> ir.Input:
        return self.numbers.setdefault(need, ir.Input(kind))

    def fetch(self, kind: Scalar, address: Address, *terms: ir.Value) -> ir.Value:
        return self.emit(Fetch(kind, address, args=terms))

    def put(self, address: Address, *args: ir.Value, reduction: ir.Reduction | None = None) -> None:
        self.emit(Put(address, reduction, args=args))

    def integer(self, index: ir.Value, *need: Hashable, offset: int = 0) -> ir.Value:
        """An element of a plain array of `Int32`, or the one `offset` bytes on."""
        return self.fetch(Scalar.I32, Address(self.binding(*need), offset, (4,)), index)

    def slot(
        self, binding: int, packing: Packing, size: int, row: ir.Value
    ) -> tuple[Address, *tuple[ir.Value, ...]]:
        offset, stride, lanes = packing
        if lanes == 1:
            return Address(binding, offset, (stride,)), row
        scales = BLOCK * stride, size
        return Address(binding, offset * BLOCK, scales), *self.block_and_lane(row)

    def block_and_lane(self, row: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.op("shr", row, BLOCK.bit_length() - 1), self.op("and", row, BLOCK - 1)

    def test_predicate(self, end: ir.Label) -> None:
        with self.when(self.op("ne", self._predicate, 0)):
            self.leave_if(
                self.op("eq", self.fetch(Scalar.I32, status.WORD, self._predicate), 0), end
            )

    def shader(self, name: str, parameters: Sequence[ir.Input]) -> Shader:
        uniforms = (*parameters, *self.numbers.values(), self._predicate)
        shader = Shader(name, len(self.buffers), self.thread, uniforms, self.body)
        check_runnable(shader)
        return shader
