"""Shortcuts that find a launch's ghosts without following every step from every row."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from relalg.distributed.ids import Ids
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.localising import Lines, number
from relalg.distributed.needs import PathEnd
from relalg.staging import ir
from relalg.staging.analysis.stencils import Affine, Follow
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


def near_boundary(tables: LocalTables, root: PathEnd, ids: Ids) -> Ids:
    """Of some cells, at least those from which a stencil leaves this rank's block.

    Where each step keeps the axes apart, that can be worked out for each axis alone.
    """
    if not root.table.is_grid or not len(ids):
        return ids
    shape = tables.whole.rows(root.table).shape
    stays = [np.ones(size, bool) for size in shape]
    pending = [(root, [np.arange(size) for size in shape])]
    while pending:
        end, reached = pending.pop()
        ownership = tables.of(end.table).ownership
        if not len(ownership.owned) or len(ownership.owned) != np.prod(
            [x.sum() for x in ownership.projections]
        ):
            return ids
        for flags, projection, along in zip(stays, ownership.projections, reached, strict=True):
            flags &= projection[along]
        for step, further in end.steps.items():
            if not (isinstance(step, Affine) and _is_diagonal(step.matrix)):
                return ids
            sizes, moved = tables.whole.rows(step.table).shape, []
            for axis, (size, wraps) in enumerate(zip(sizes, step.table.periodic, strict=True)):
                x = step.matrix[axis][axis] * reached[axis] + step.offset[axis]
                moved.append(x % max(size, 1) if wraps else np.clip(x, 0, size - 1))
            pending.append((further, moved))
    is_inside, rest = np.ones(len(ids), bool), ids
    for flags in reversed(stays):
        rest, along = np.divmod(rest, len(flags))
        is_inside &= flags[along]
    return ids[~is_inside]


def _is_diagonal(matrix: tuple[tuple[int, ...], ...]) -> bool:
    return len(matrix) == len(matrix[0]) and np.array_equal(matrix, np.diag(np.diag(matrix)))


def drop_own_keys(own: PathEnd) -> None:
    """Prune the steps to rows whose values are not used. An owned row's keys always lead to rows
    that are held, so only going further needs a walk."""
    own.steps = {
        step: end
        for step, end in own.steps.items()
        if end.steps or end.reads or end.reduces or not isinstance(step, Follow)
    }


def cell_keys(program: ir.Program) -> list[Column]:
    """The own row's keys into grids that a program follows."""
    keys = (_cell_key(program, node) for node in ir.walk(program.body))
    return list({key.column: None for key in keys if key is not None})


def _cell_key(program: ir.Program, node: ir.Node) -> ir.LoadField | None:
    key = node.args[0] if isinstance(node, ir.Require) else None
    if isinstance(key, ir.LoadField) and key.args[0] is program.row:
        return key if isinstance(key.type, Table) and key.type.is_grid else None
    return None


@ir_pass
def as_located(program: ir.Program, keys: Collection[Column]) -> ir.Program:
    """The same program, except that it finds these keys' cells as `locate` would.

    A window then covers them, which outlasts changes to the keys.
    """

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        lines, key = Lines([node]), _cell_key(program, original)
        if key is not None and key.column in keys:
            assert isinstance(node, ir.Value)
            axes = range(ir.table_of(key).axes)
            found = [lines.value(ir.Coordinate(Scalar.I32, axis, args=(node,))) for axis in axes]
            hidden = tuple([lines.op("maximum", x, number(0)) for x in found])  # from `Stencils`
            lines.append(ir.Cell(key.type, args=hidden, position=node.position))
        return lines

    return rebuild(program, replace)
