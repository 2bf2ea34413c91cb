"""Writes the report of `Kernel.explain`: how a kernel is run on some rows, in the user's names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.device import Device, SlowPath
from relalg.backends.memory import SliceForm
from relalg.runtime import sparse_cells
from relalg.runtime.auxiliaries import prepare_auxiliaries
from relalg.runtime.colour_tasks import summary
from relalg.runtime.context import Context
from relalg.runtime.specialise import specialise
from relalg.staging.analysis.effects import Access, Effects
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.errors import DataError, DeviceError
from relalg.staging.ir.printer import show
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.passes.activation import activated_grids
from relalg.staging.source import NOWHERE, Position
from relalg.staging.stage import Staged
from relalg.storage.layouts import sharers, slow_accesses
from relalg.storage.sliced_index import slow_queries
from relalg.storage.sparse import SparseRows
from relalg.storage.tables import ColumnData, Style

_FORMS = {
    SliceForm.PLAIN: "sliced by the {}",
    SliceForm.TAILED: "sliced by the {}, with tails for long rows",
    SliceForm.GROUPED: "grouped by the {}",
}
_STYLES = {Style.BLOCKS: "lane blocks", Style.RECORDS: "records", Style.PLANES: "an array a slot"}


def explain(
    context: Context, staged: Staged, ids: NDArray[np.int64] | None, code: str | None
) -> str:
    storage, device = context.storage, context.device
    check_code(device, code)
    auxiliaries = prepare_auxiliaries(context, staged)
    task, program = specialise(context, staged, ids), staged.program
    colours, slow_colours = summary(storage, staged, ids, task) if program.is_sweep else ("", [])
    task = max(task.colours or [task], key=lambda x: len(x.rows.blocks) * (not x.in_turn))
    if code is not None:
        return show(task.program) if code == "ir" else device.code(task, storage, code)
    accesses, rows = staged.effects.accesses, storage.rows(program.table)
    topics = {
        "effects": list({f"{access.target}: {access}": None for access in accesses})
        + [
            f"{table}: emits its rows, after a run that counts them"
            for table in staged.effects.resized
        ],
        "stencil": sorted({line for access in accesses for line in _stencil(access)}),
        "layout": [f"{c}: {_layout(storage.column(c))}" for c in staged.effects.columns],
        "order": [f"{t}: {order_of(context, t)}" for t in staged.effects.tables],
        "colours": [colours] if colours else [],
        "structures": [f"{x.name}: {x.summary()}" for x in auxiliaries],
    }
    details = device.explain(task, storage)
    gathered = ""
    if task.program.table is not program.table:
        keys = " and ".join(map(_step, task.effects.own_inverses))
        gathered = f"a gather over {task.program.table}, by {keys}"
    elif program.table.is_grid and _scattered(staged.effects) - _scattered(task.effects):
        gathered = "a gather from the neighbouring cells"
    if gathered:
        rest = f"; the rest by {details['scatter']}" if "scatter" in details else ""
        details["scatter"] = gathered + rest
    topics |= {topic: [text] for topic, text in ({"scatter": "none"} | details).items()}
    slow = [(NOWHERE, why) for x in auxiliaries for why in x.slow_paths()]
    slow += sparse_cells.slow_paths(storage, program)
    if grids := activated_grids(program):
        topics["activation"] = [f"an inspector first finds the cells of {x}" for x in grids]
    slow += [(NOWHERE, why) for why in slow_colours]
    topics["slow"] = slow_lines([*staged.slow, *slow, *_slow_paths(context, task)])
    count = rows.count if ids is None else len(ids)
    heading = f"{program.name} over {count:,} rows of {program.table}, on {device.name}"
    return laid_out(heading, topics)


def _scattered(effects: Effects) -> set[object]:
    return {access.target for access in effects.accesses if access.reduces and not access.own}


def check_code(device: Device, code: str | None) -> None:
    """Refuse a form of code that a device does not have."""
    if code not in (None, "ir", "llvm", "assembly", "cuda", "wgsl"):
        raise DataError(f'code is "ir", "llvm", "assembly", "cuda" or "wgsl", not {code!r}')
    if code not in (None, "ir", *device.forms):
        forms = " or ".join(f'"{form}"' for form in ("ir", *device.forms))
        raise DeviceError(
            f"the {device.name} device has no code of the form {code!r}. Ask for {forms}"
        )


def laid_out(heading: str, topics: Mapping[str, Sequence[str]]) -> str:
    lines = [heading]
    for topic, texts in topics.items():
        lines += [f"  {'' if i else topic:14}{text}" for i, text in enumerate(texts)]
    return "\n".join(lines)


def slow_lines(paths: Iterable[tuple[Position, str]]) -> list[str]:
    return [why if where == NOWHERE else f"{where}: {why}" for where, why in dict.fromkeys(paths)]


def _slow_paths(context: Context, task: Task) -> Iterator[SlowPath]:
    yield from context.device.slow_paths(task, context.storage)
    yield from (SlowPath(*found) for found in slow_accesses(context.storage, task.effects))
    yield from (SlowPath(*found) for found in slow_queries(context.storage, task.effects))


def _slot(column: Column, slot: int) -> str:
    return f"{column}[{slot}]" if len(column.slots) > 1 else str(column)


def _step(step: Follow | Inverse | Affine) -> str:
    if isinstance(step, Follow):
        return _slot(step.column, step.slot)
    if isinstance(step, Inverse):
        return f"inverse of {', '.join(_slot(*key) for key in step.keys)}"
    if np.array_equal(step.matrix, np.eye(len(step.offset))):
        return f"{step.table} at offset {step.offset}"
    return f"{step.table} at {list(map(list, step.matrix))} @ index + {step.offset}"


def _path(path: Path) -> str:
    return " -> ".join(["own row", *map(_step, path)])


def _stencil(access: Access) -> Iterator[str]:
    if isinstance(access.target, Column) and access.mode != "invert":
        unknown = [f"rows of {access.target.table} that are known only when it runs"]
        yield from unknown if access.stencil is None else map(_path, access.stencil)


def _layout(column: ColumnData) -> str:
    others = [other.name for other in sharers(column) if other is not column]
    style = _STYLES[column.style] if others or len(column.slots) > 1 else "a plain array"
    shared = f", with {', '.join(others)}" if others else ""
    return style + shared + (" (pinned)" if column.is_pinned else "")


def order_of(context: Context, table: Table) -> str:
    rows = context.storage.rows(table)
    slicing = context.storage.slicings.get(rows)
    if isinstance(rows, SparseRows):
        return rows.summary()
    if slicing is not None:
        how = _FORMS[slicing.slices.form].format(_step(slicing.inverse))
        return f"{how}, {1 - rows.count / rows.capacity:.0%} holes"
    if rows.colour_sorts:
        return "by colour"
    return "as loaded" if rows.order is None else "renumbered"
