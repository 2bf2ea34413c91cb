"""Saves and restores which cells of a sparse grid are active.

Its blocks are listed in the order of storage, on which a run's bits depend: the origin of each, and
a mask of its active cells. The format fixes the size of a block, whatever storage may come to use.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from relalg.checkpoints.container import ContainerWriter, Reader
from relalg.checkpoints.manifest import Record, damaged
from relalg.staging.ir.sparse import SIZE
from relalg.storage.sparse import SparseRows


def describe(rows: SparseRows, writer: ContainerWriter) -> dict[str, Any]:
    block = writer.block([*rows.origins[:, 1:], rows.active[1:]])
    return {"shape": rows.extent, "sparse": {"blocks": len(rows.active) - 1, "block": block}}


def restore(rows: SparseRows, entry: Record, reader: Reader) -> None:
    geometry, what = rows.geometry, f"the list of blocks of {rows.table}"
    dtypes: list[np.dtype[Any]] = [*[np.dtype(np.int32)] * rows.table.axes, np.dtype(np.uint64)]
    *axes, active = reader.arrays(entry.get("block", int), dtypes, entry.get("blocks", int), what)
    for x, size, digits in zip(axes, rows.extent, geometry.digits(np.arange(SIZE)), strict=True):
        beyond = np.packbits(digits >= (size - 1) % geometry.side + 1, bitorder="little")
        outside = active[x >= size - geometry.side] & beyond.view(np.uint64)
        if ((x < 0) | (x >= size) | (x % geometry.side != 0)).any() or outside.any():
            raise damaged(f"{what} has a cell outside the grid")
    if len(active):
        if len(np.unique(np.ravel_multi_index(axes, rows.extent))) < len(active):
            raise damaged(f"{what} has a block twice")
        rows.restore(np.array(axes), active)
