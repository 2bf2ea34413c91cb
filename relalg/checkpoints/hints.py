"""Saves and restores storage's hidden orders and layouts. The order of a reduction, and so a run's
bits, depend on them.

No value depends on them, so any device or release may ignore them. Compiled code trusts storage, so
each is checked, or worked out afresh, before it is followed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relalg.backends.memory import BLOCK, Buffer, SliceForm
from relalg.checkpoints.container import ContainerWriter, Reader
from relalg.checkpoints.manifest import Record, damaged, pick
from relalg.spatial import history
from relalg.staging.ir.types import NO_ROW, Column, Inverse, Table
from relalg.storage.sliced_ell import restore_slicing
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS, ColumnData, Style, TableData, Use, pack

# The names of hints are part of the format, so some differ from the attributes that they save.
SCHEME = "cpu-1"  # change it whenever a hint, or BLOCK, changes its meaning
Fields = list[Column | None]  # a table's, as the manifest lists them; None if one is not loaded


def describe(storage: Storage, fields: list[Fields], writer: ContainerWriter) -> dict[str, Any]:
    tables = []
    for rows, listed in zip(storage.tables.values(), fields, strict=True):
        buffers: dict[Buffer, int] = {}
        order = None if rows.table.is_sparse else rows.order
        hint: dict[str, Any] = {
            "order": None if order is None else writer.block([order]),
            "pinned": rows.pinned,
            "surveyed": rows.is_order_checked,
            **({"edits": rows.edits} if rows.edits else {}),
            **({"colour_sorts": rows.colour_sorts} if rows.colour_sorts else {}),
            **({} if rows.compact_after is None else {"patience": rows.compact_after}),
            "style": storage.pins[rows].value if rows in storage.pins else None,
            "fields": [
                _of_field(number, rows.columns[column], buffers)
                for number, column in enumerate(listed)
                if column is not None
            ],
        }
        if slicing := storage.slicings.get(rows):
            ((column, slot),) = slicing.inverse.keys
            if column in listed:
                hint["slicing"] = {
                    "field": listed.index(column),
                    "slot": slot,
                    "firm": slicing.firm,
                }
                if slicing.slices.form is not SliceForm.PLAIN:
                    hint["slicing"]["form"] = slicing.slices.form.name.lower()
        if builds := history.builds_of(rows):
            hint["indexes"] = [
                {"key": key, "leaves": writer.block([build.leaves]), "wear": build.wear}
                for key, build in builds.items()
            ]
        tables.append(hint)
    return {"scheme": SCHEME, "tables": tables}


def _of_field(number: int, column: ColumnData, buffers: dict[Buffer, int]) -> dict[str, Any]:
    return {
        "field": number,
        "style": column.style.value,
        "buffer": buffers.setdefault(column.places[0].buffer, len(buffers)),
        "offset": column.places[0].packing.offset,
        "grouped": len(column.group) > 1,
        "pinned": column.is_pinned,
        "swapped": column.is_swapped,
        **({"uses": column.uses.value} if column.uses else {}),
        "relied_on": column.is_relied_on,
        "upsets": column.invalidations,
        **({"patience": column.steady_after} if column.key_slots else {}),
    }


def usable(manifest: Record, storage: Storage) -> list[Record]:
    """The hints for each table, or none at all."""
    if not storage.optimises or not manifest.has("hints"):
        return []
    hints = manifest.record("hints")
    if hints.get("scheme", str) != SCHEME:
        return []
    if len(hints.records("tables")) != len(storage.tables):
        raise damaged("its hints are for other tables")
    return hints.records("tables")


def _style(hint: Record) -> Style:
    if hint.get("style", str) not in [style.value for style in Style]:
        raise damaged("a hint names no layout")
    return Style(hint.get("style", str))


def follow_order(storage: Storage, rows: TableData, hint: Record, reader: Reader) -> None:
    """Restore the order of a table that has no fields yet."""
    rows.pinned |= hint.get("pinned", bool)
    rows.is_order_checked = hint.get("surveyed", bool)
    rows.edits = hint.get("edits", int) if hint.has("edits") else 0
    if hint.has("style"):
        storage.pins[rows] = _style(hint)
    if not hint.has("order"):
        return
    block, what = hint.get("order", int), f"the order of {rows.table}"
    length = reader.size(block) // 4
    if rows.pinned or length % BLOCK or not max(rows.count, 1) <= length <= MAX_POSITIONS:
        raise damaged(f"{what} does not fit it")
    (order,) = reader.arrays(block, [np.dtype(np.int32)], length, what)
    if not is_permutation(order[order != NO_ROW], rows.count):
        raise damaged(f"{what} loses a row")
    rows.set_order(Buffer().fill(order))
    rows.colour_sorts = max(hint.get("colour_sorts", int), 0) if hint.has("colour_sorts") else 0
    rows.compact_after = hint.get("patience", int) if hint.has("patience") else None


def index_builds(rows: TableData, hint: Record, reader: Reader) -> dict[str, history.Build]:
    builds, what = {}, f"an index of {rows.table}"
    for entry in hint.records("indexes") if hint.has("indexes") else ():
        block, wear = entry.get("leaves", int), entry.get("wear", float)
        (leaves,) = reader.arrays(block, [np.dtype(np.int32)], reader.size(block) // 4, what)
        is_inside = ((leaves >= 0) & (leaves < rows.count)).all()
        if not (is_inside and len(np.unique(leaves)) == len(leaves) and 0 <= wear < math.inf):
            raise damaged(f"{what} does not fit it")
        builds[entry.get("key", str)] = history.Build(leaves, wear)
    return builds


def is_permutation(ids: Any, count: int) -> bool:
    if len(ids) != count or ids.min(initial=0) < 0 or ids.max(initial=-1) >= count:
        return False
    seen = np.zeros(count, bool)
    seen[ids] = True
    return bool(seen.all())


def follow_fields(
    storage: Storage, rows: TableData, hint: Record, fields: Fields, reader: Reader
) -> None:
    """Restore the layouts of a table whose values, and whose keys' targets, are in place."""
    groups: dict[tuple[int, Style], list[tuple[int, ColumnData, bool]]] = {}
    for entry in hint.records("fields"):
        number = entry.get("field", int)
        if (declared := pick(fields, number, "field")) is None:
            continue
        column, style = rows.columns[declared], _style(entry)
        if any(column is other for group in groups.values() for _, other, _ in group):
            raise damaged(f"{column.name} has two layouts")
        column.is_pinned, column.is_swapped = entry.get("pinned", bool), entry.get("swapped", bool)
        column.is_relied_on, column.invalidations = (
            entry.get("relied_on", bool),
            entry.get("upsets", int),
        )
        if entry.has("patience"):
            column.steady_after = entry.get("patience", int)
        if entry.has("uses"):
            column.uses = Use(entry.get("uses", int) & (~Use(0)).value)
        member = entry.get("offset", int), column, entry.get("grouped", bool)
        groups.setdefault((entry.get("buffer", int), style), []).append(member)
    for (_, style), group in groups.items():
        columns = [column for _, column, _ in sorted(group, key=lambda member: member[0])]
        if len(columns) > 1 or columns[0].style is not style:
            pack(columns, style)
        if len(group) == 1 and group[0][2]:  # its partners left, but it is still not free to join
            columns[0].group += ("another",)
    if hint.has("slicing"):
        slicing = hint.record("slicing")
        if (key := pick(fields, slicing.get("field", int), "field")) is not None:
            _slice(storage, key, slicing, reader)


def _slice(storage: Storage, key: Column, hint: Record, reader: Reader) -> None:
    """Restore a sliced ELL order, if the hint can be one."""
    slot, firm = hint.get("slot", int), hint.get("firm", bool)
    column, is_key = storage.column(key), isinstance(pick(list(key.slots), slot, "slot"), Table)
    rows, target = column.rows, storage.target(column, slot) if is_key else None
    if target is None or target is rows or rows.order is None or not column.is_steady:
        return
    if target.capacity > max(reader.length, 1 << 20):  # a few bytes can claim any number of rows
        return
    forms = {form.name.lower(): form for form in SliceForm}
    if (form := forms.get(hint.get("form", str) if hint.has("form") else "plain")) is not None:
        restore_slicing(storage, Inverse(((key, slot),)), form, firm=firm)
