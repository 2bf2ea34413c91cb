"""Places a shader's large local arrays in a scratch buffer, for an adapter that needs it.

lavapipe takes minutes to compile a shader whose local arrays have a thousand entries. In a storage
buffer they cost it nothing. The buffer is of a bounded size, so the threads run in batches.
"""

from __future__ import annotations

from relalg.backends.wgpu.target import AdapterLimits
from relalg.staging import ir
from relalg.staging.ir.shaders import Shader
from relalg.staging.ir.types import Scalar, stored_as

_MOST_KEPT = 64  # entries of all the arrays that stay local
_MOST_BYTES = 1 << 25  # of the buffer, unless one workgroup needs more


class Spills:
    """Each thread of a batch has `stride` bytes, in which the arrays start at their `offsets`."""

    def __init__(self, shader: Shader, target: AdapterLimits) -> None:
        nodes = ir.walk(shader.body) if target.cuts_loops else ()
        arrays = {x.array: None for x in nodes if isinstance(x, ir.LoadElement | ir.StoreElement)}
        self.offsets: dict[ir.LocalArray, int] = {}
        self.stride = entries = 0
        for array in sorted(arrays, key=lambda array: array.length):
            entries += array.length
            if entries > _MOST_KEPT:
                self.offsets[array] = self.stride
                self.stride += array.length * entry_type(array).dtype.itemsize + 7 & -8

    def groups(self, block: int) -> int:
        """The workgroups of one batch."""
        return max(_MOST_BYTES // (block * self.stride), 1)


def entry_type(array: ir.LocalArray) -> Scalar:
    """A narrow entry takes a whole word, which needs no atomic to store."""
    kind = stored_as(array.type)
    return kind if kind.bits >= 32 else Scalar.I32
