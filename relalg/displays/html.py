"""How stores and sets look in a notebook. Every name is escaped, and no field is allocated.

None of it is collective, since a notebook may show a value on only some ranks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.displays.outlines import fields_in_use, outlines_of, size_of
from relalg.runtime.context import Context
from relalg.staging.ir.types import Column
from relalg.storage.tables import TableData
from relalg.typed import arrays
from relalg.typed.fields import column_of, fields_of

_ENDS = 5  # rows shown at each end of a long set
_ITEMS = 9  # scalars shown of one value


def store_html(context: Context) -> str:
    """Each table with its size, fields and queries."""
    lines: list[Sequence[str]] = []
    for table in outlines_of(context):
        members = [(line.name, line.kind) for line in table.lines] or [("", "")]
        lines.append((table.name, table.size, *members[0]))
        lines += [("", "", *member) for member in members[1:]]
    caption = f"Store on {context.device.name}" + ("" if lines else ", with no tables")
    return _table(caption, ("table", "rows", "field", "type"), lines)


def set_html(context: Context, table: TableData, chosen: NDArray[np.int64] | None) -> str:
    """The first and last of some rows or of all, with their values. A rank shows its own."""
    ids: Any = range(table.count) if chosen is None else chosen
    caption = f"{len(ids):,} of the {size_of(table.shape)} rows of {table.table}"
    if (ranks := context.executor.ranks).size > 1:
        owned = context.executor.owned(table)
        ids = owned if chosen is None else chosen[np.isin(chosen, owned)]
        caption += f". Shown from the {len(ids):,} that rank {ranks.rank} owns"
    cut = len(ids) > 2 * _ENDS
    shown = np.concatenate([ids[:_ENDS], ids[-_ENDS:]]) if cut else np.array(ids, np.int64)
    declared = [column_of(field) for field in fields_of(table.table.relation)]
    with context.access("showing a set") as storage:
        used = fields_in_use(storage, table)
        columns = [_texts(context, column, shown) for column in used]
    prefix = f"{table.table}."
    heads = ["id", *(column.name.removeprefix(prefix) for column in used)]
    if table.table.axes:
        heads.insert(1, "index")
        cells = table.coordinates(shown).T
        columns.insert(0, [str(tuple(cell)) for cell in cells.tolist()])
    lines: list[Sequence[str]] = list(zip(map(str, shown), *columns, strict=True))
    if cut:
        lines.insert(_ENDS, ["…"] * len(heads))
    if unused := [column.name.removeprefix(prefix) for column in declared if column not in used]:
        caption += f". Not yet used: {', '.join(unused)}"
    return _table(caption, heads, lines)


def _texts(context: Context, column: Column, ids: NDArray[np.int64]) -> list[str]:
    """A field's values on a few rows, without a copy of the rest."""
    slots = context.executor.read_owned(column, ids)
    values = np.zeros(len(ids), arrays.dtype_of(column.kind))
    for view, found in zip(arrays.slot_views(column.kind, values, 1), slots, strict=True):
        view[...] = found
    return [_text(value) for value in values]


def _text(value: Any) -> str:
    if value.dtype.names and not value.ndim:
        return "(" + ", ".join(f"{name}={_text(value[name])}" for name in value.dtype.names) + ")"
    if not value.ndim:
        return f"{value:.6g}" if value.dtype.kind == "f" else str(value)
    count = max(_ITEMS * len(value) // value.size, 1)
    return "[" + ", ".join([*map(_text, value[:count]), *["…"] * (count < len(value))]) + "]"


def _table(caption: str, heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells)
        return f"<tr>{inside}</tr>"

    # The classes keep a notebook's MathJax from reading a name with $ in it as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(caption)}</caption>'
        f"<thead>{row('th', heads)}</thead>"
        f"<tbody>{''.join(row('td', line) for line in lines)}</tbody></table>"
    )
