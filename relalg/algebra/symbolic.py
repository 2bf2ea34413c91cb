"""Turns a stencil on grids into an islpy map, whose size does not depend on the grids'."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from relalg.algebra.pairs import Ids
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.errors import DataError, SchemaError
from relalg.storage.reach import check_dense, target_of
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

if TYPE_CHECKING:
    import islpy

_MAX_BOXES = 256  # isl's time grows with their square


def isl_map(
    storage: Storage, start: TableData, ids: Ids | None, paths: Iterable[Path], end: TableData
) -> islpy.Map:
    try:
        import islpy
    except ImportError:
        raise ImportError("symbolic maps need islpy: pip install 'relalg-sim[isl]'") from None
    for rows in (start, end):
        check_dense(rows.table)
        if not rows.table.is_grid:
            raise SchemaError(
                f"symbolic maps need grids, and {rows.table} is none. Use reads() or writes()"
            )
    own = _index(start, "i")
    domain = islpy.Set(f"{{ {own} : {' or '.join(_boxes(start, ids)) or 'false'} }}")
    found = islpy.Map(f"{{ {own} -> {_index(end, 'j')} : false }}")
    for path in sorted(paths, key=repr) if start.count else ():  # the same text on every run
        walked, rows = domain.identity(), start
        for step in path:
            if not isinstance(step, Affine):
                key = step.column if isinstance(step, Follow) else step.keys[0][0]
                raise SchemaError(
                    f"the way to {end.table} goes by the key {key}, which has no formula. Use "
                    "reads() or writes()"
                )
            target = target_of(storage, rows, step)
            text = f"{{ {_index(rows, 'i')} -> [{', '.join(_formulas(step, target))}] }}"
            walked, rows = walked.apply_range(islpy.Map(text)), target
        found = found.union(walked)
    # The names never pass through the parser, for which a class called `floor` is a keyword.
    found = found.coalesce().set_tuple_name(islpy.dim_type.in_, start.table.name)
    return found.set_tuple_name(islpy.dim_type.out, end.table.name)


def _index(grid: TableData, letter: str) -> str:
    return f"[{', '.join(f'{letter}{axis}' for axis in range(len(grid.shape)))}]"


def _formulas(step: Affine, target: TableData) -> Iterable[str]:
    axes = zip(step.matrix, step.offset, target.shape, target.table.periodic, strict=True)
    for factors, offset, size, wraps in axes:
        x = str(offset) + "".join(f" {k:+d}*i{axis}" for axis, k in enumerate(factors) if k)
        yield f"({x}) mod {size}" if wraps else f"max(0, min({x}, {size - 1}))"


def _boxes(grid: TableData, ids: Ids | None) -> list[str]:
    """Conditions for boxes that tile a set of cells."""
    if ids is None:
        low, high = np.zeros((len(grid.shape), 1), np.int64), np.array(grid.shape)[:, None] - 1
    elif not len(ids):
        return []
    else:
        low = high = np.array(np.unravel_index(ids, grid.shape))
        for axis in reversed(range(len(grid.shape))):
            low, high = _merged(low, high, axis)
    if low.shape[1] > _MAX_BOXES:
        raise DataError(
            f"these cells make {low.shape[1]:,} boxes, and a symbolic map takes {_MAX_BOXES}. Use "
            "all of the grid, or reads() or writes()"
        )
    return [
        " and ".join(f"{a} <= i{axis} <= {b}" for axis, (a, b) in enumerate(box))
        for box in np.stack([low.T, high.T], axis=2)
    ]


def _merged(low: Ids, high: Ids, axis: int) -> tuple[Ids, Ids]:
    """Join the boxes that touch along one axis and agree on the others."""
    others = np.concatenate([np.delete(low, axis, 0), np.delete(high, axis, 0)])
    order = np.lexsort([low[axis], *others])
    low, high, others = low[:, order], high[:, order], others[:, order]
    apart = (others[:, 1:] != others[:, :-1]).any(axis=0) | (low[axis, 1:] > high[axis, :-1] + 1)
    return low[:, np.r_[True, apart]], high[:, np.r_[apart, True]]
