"""Chooses how fields are packed: from a kernel's effects, for a swap, or as the user says."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

from relalg.staging.analysis.effects import Access, Effects
from relalg.staging.analysis.stencils import Affine, Path, Stencil
from relalg.staging.ir.types import Column, Inverse
from relalg.staging.source import Position
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData, Style, TableData, Use, grid_style, pack

_CHUNK = 16  # bytes that one lane gathers at a time
_LARGEST_GROUP = 64  # a cache line
_FEW = 8  # a launch that reaches under one cell in this many has no say in a grid's layout


def repack(storage: Storage, columns: Sequence[ColumnData], style: Style) -> None:
    storage.invalidate()
    pack(columns, style)


def pack_gathered(storage: Storage, effects: Effects, visits: float = math.inf) -> None:
    """Make records of the fields that are read through keys, and one of those read together.

    A launch that `visits` few cells, such as a probe, leaves a grid's fields to its stencils.
    """
    together: dict[tuple[TableData, Stencil], dict[ColumnData, None]] = {}
    uses: dict[ColumnData, Use] = {}
    for access in effects.accesses:
        paths = access.stencil
        if not isinstance(access.target, Column) or not (access.mode == "read" or access.reduces):
            continue
        column = storage.column(access.target)
        streams = paths is not None and all(_streams(storage, path) for path in paths)
        if column.rows.grid:
            if not streams and _FEW * visits < column.rows.count:
                continue
            use = Use(0) if access.own else Use.OFFSETS if streams else Use.GATHERED
            uses[column] = uses.get(column, Use(0)) | use
        if not (streams or access.reduces or column.is_pinned or _is_copied(storage, access)):
            together.setdefault((column.rows, paths), {})[column] = None
    for column, use in uses.items():
        note_use(storage, column, use)
    for columns in together.values():
        free = [
            c for c in columns if len(c.group) == 1 and not (c.is_swapped or Use.OFFSETS in c.uses)
        ]
        size = sum(column.size for column in free)
        if size <= _LARGEST_GROUP and _chunks(size) < sum(_chunks(column.size) for column in free):
            repack(storage, sorted(free, key=lambda c: -c.places[0].dtype.itemsize), Style.RECORDS)
        for column in columns:
            if column.places[0].packing.lanes > 1:
                repack(storage, [column], Style.RECORDS)


def note_use(storage: Storage, column: ColumnData, use: Use) -> None:
    """Give a field of a grid the layout for all its uses so far."""
    column.uses |= use
    if storage.optimises and not (column.is_pinned or Use.MATCHED in column.uses):
        style = grid_style(column, column.uses)
        if column.style is not style or (len(column.group) > 1 and Use.OFFSETS in column.uses):
            repack(storage, [column], style)


def slow_accesses(storage: Storage, effects: Effects) -> Iterator[tuple[Position, str]]:
    """The reads of grids that a field's layout does not suit, and why it has that layout."""
    seen: set[ColumnData] = set()
    for access in effects.accesses if storage.optimises else ():
        if not isinstance(access.target, Column) or access.mode != "read" or access.own:
            continue
        column, paths = storage.column(access.target), access.stencil
        if not column.rows.grid or column in seen or len(column.slots) * len(column.group) == 1:
            continue
        is_stencil = paths is not None and all(_streams(storage, path) for path in paths)
        if is_stencil and column.style is not Style.PLANES:
            how = "is read at offsets from " + column.style.name.lower()
        elif not is_stencil and column.style is Style.PLANES:
            how = "is gathered from an array for each slot"
        else:
            continue
        seen.add(column)
        yield access.position, f"{column.name} {how}, since {_cause(column)}"


def _cause(column: ColumnData) -> str:
    if column.is_pinned:
        return "it is pinned or borrowed"
    if Use.MATCHED in column.uses:
        return "it is swapped with a pinned field"
    if column.style is Style.PLANES:
        return 'stencils or other launches have more use of it. Pin it as "aos" to favour this one'
    if column.key_slots:
        return "it holds keys"
    if Use.LENT in column.uses:
        return "it has been borrowed. A field for each member would stay in planes"
    return 'it is also read at computed cells. Pin it as "soa" to favour the stencil'


def _chunks(size: int) -> int:
    return -(-size // _CHUNK)


def _is_copied(storage: Storage, access: Access) -> bool:
    """Whether a field is read from copies in the order of sliced indices, and only there."""
    return bool(access.stencil) and all(
        len(path) == 1
        and isinstance(path[0], Inverse)
        and any(column is access.target for column, _ in storage.copies(path[0], in_csr=False))
        for path in access.stencil or ()
    )


def _streams(storage: Storage, path: Path) -> bool:
    """Whether the lanes' rows at the end of a path lie side by side."""
    if len(path) == 1 and isinstance(path[0], Inverse):
        return storage.slices(path[0]) is not None
    return all(isinstance(step, Affine) for step in path)


_PACKING = operator.attrgetter("packing", "neighbours")


def _are_alike(a: ColumnData, b: ColumnData) -> bool:
    if len(a.group) != 1 or len(b.group) != 1:
        return False
    return [*map(_PACKING, a.places)] == [*map(_PACKING, b.places)]


def make_alike(storage: Storage, a: ColumnData, b: ColumnData) -> bool:
    """Pack two fields so that a swap can exchange their buffers, if the user's pins allow.

    A field copies a pinned partner only at its first swap, and later moves only to records. So its
    layout converges, however many partners and kernels want different ones.
    """
    pinned = a if a.is_pinned else b if b.is_pinned else None
    if pinned is None and a.uses == b.uses and _are_alike(a, b):  # as at each swap but the first
        a.is_swapped = b.is_swapped = True
        return True
    if a.rows.grid and (pinned or a.uses != b.uses):  # each will hold what the other does
        uses = a.uses | b.uses | (Use.MATCHED if pinned else Use(0))
        for column in a, b:
            note_use(storage, column, uses)
    style = pinned.style if pinned else Style.RECORDS
    for column in (a, b) if pinned is None or len(pinned.group) == 1 else ():
        may_move = not column.is_pinned and (style is Style.RECORDS or not column.is_swapped)
        suits = len(column.group) == 1 and column.style is style
        if may_move and not suits and not _are_alike(a, b):
            repack(storage, [column], style)
    a.is_swapped = b.is_swapped = True
    return _are_alike(a, b)


def pin(storage: Storage, columns: Sequence[ColumnData], style: Style) -> None:
    repack(storage, columns, style)
    for column in columns:
        column.is_pinned = True
    for column in columns[0].rows.columns.values():
        column.is_swapped = False  # so that it may follow the new pin


def sharers(column: ColumnData) -> list[ColumnData]:
    """The fields that are now in the same buffer as this one, itself included."""
    buffer = column.places[0].buffer
    return [other for other in column.rows.columns.values() if other.places[0].buffer is buffer]
