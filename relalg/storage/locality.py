"""Hidden renumbering, so that rows which keys join lie near each other in memory.

A mesh's vertices are put in breadth-first order from one of least degree, as Cuthill and McKee do,
and its elements in the order of their first vertices. Tables that are well numbered are left alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import BLOCK
from relalg.staging.analysis.effects import Effects
from relalg.staging.analysis.stencils import Follow
from relalg.staging.ir.types import Column, Inverse
from relalg.storage.indices import Slots, by_position, referrers
from relalg.storage.renumber import reorder
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

_SAMPLES = 256  # blocks
FAR, _FAR_AFTER_EDITS = 0.1, 0.02  # the share of keys that may lead far: as loaded, and after edits
FAR_FACTOR, FAR_POWER = 4, 2 / 3  # keys are far apart beyond this multiple of a power of the rows
_STEP = 256  # rows: an edited table is sorted again if its neighbouring keys differ by more

Links = dict[tuple[TableData, TableData], Slots]


def keys_used(effects: Effects) -> list[tuple[Column, int]]:
    """The slots that a kernel follows or inverts."""
    found = {
        key: None
        for access in effects.accesses
        for path in access.stencil or ()
        for step in path
        if isinstance(step, Follow | Inverse)
        for key in (step.keys if isinstance(step, Inverse) else [(step.column, step.slot)])
    }
    return sorted(found, key=lambda key: (key[0].name, key[1]))


def links(storage: Storage, effects: Effects) -> Links:
    """The steady keys into large tables that a kernel goes through, by source and target."""
    result: dict[tuple[TableData, TableData], list[Any]] = {}
    for declared, slot in keys_used(effects):
        column = storage.column(declared)
        target = storage.target(column, slot)
        if target and column.is_steady and target.count >= storage.tuning.large_table:
            result.setdefault((column.rows, target), []).append((column, slot))
    return dict(result.items())


def _is_new(storage: Storage, rows: TableData, keys: Slots) -> bool:
    """Whether a table's order is due to be checked. That happens once, and again only if its keys
    change."""
    if rows.is_order_checked or not storage.is_free(rows):
        return False
    rows.is_order_checked = True
    for column, _ in keys:
        column.is_relied_on = True
    return True


def _is_edited(rows: TableData) -> bool:
    return bool(rows.generation) and not rows.is_output


def _are_far(storage: Storage, a: NDArray[Any], b: NDArray[Any], target: TableData) -> bool:
    """Whether pairs of keys are further apart than in a well-numbered solid mesh.

    Edits put new rows wherever there is room, so that even a few cost a miss each.
    """
    share = _FAR_AFTER_EDITS if _is_edited(target) else FAR
    distances = np.abs(a - b)[(a >= 0) & (b >= 0)]
    far = np.count_nonzero(distances > FAR_FACTOR * target.count**FAR_POWER)
    return bool(storage.tuning.always_reorders or far > share * distances.size)


def _sample(view: NDArray[Any]) -> NDArray[Any]:
    return view[:: max(1, len(view) // _SAMPLES)]


def order_targets(storage: Storage, found: Links) -> None:
    """Renumber breadth first the tables whose rows the keys join, such as vertices."""
    for (source, target), keys in found.items():
        if (source is target or len(keys) > 1) and _is_new(storage, target, keys):
            orders = target.orders
            _reorder(storage, target, _target_order(storage, keys, target))
            if target.orders != orders and _is_edited(target):
                review_referrers(storage, target)


def review_referrers(storage: Storage, target: TableData) -> None:
    """Have the orders of the other tables that have a key into this one checked again."""
    for rows in storage.tables.values():
        ends = (
            storage.target(c, slot) for c in list(rows.columns.values()) for slot in c.key_slots
        )
        if rows is not target and target in ends:
            rows.is_order_checked = False


def order_sources(storage: Storage, found: Links) -> None:
    """Sort the tables that have the keys, such as elements, by their first key."""
    for (source, target), keys in found.items():
        if source is not target and _is_new(storage, source, keys):
            _reorder(storage, source, _source_order(storage, keys, target))


def _reorder(storage: Storage, rows: TableData, positions: NDArray[np.int32] | None) -> None:
    """Apply an order, if there is one. By now no view of the old keys is left to keep them in
    memory."""
    if positions is not None:
        reorder(storage, rows, positions)


def _target_order(storage: Storage, keys: Slots, target: TableData) -> NDArray[np.int32] | None:
    views = by_position(keys)
    if keys[0][0].rows is target:
        own = np.arange(target.capacity, dtype=np.int32).reshape(-1, BLOCK)
        views.insert(0, np.where(np.max(views, axis=0) < 0, -1, own).astype(np.int32))
    far = any(_are_far(storage, _sample(views[0]), _sample(view), target) for view in views[1:])
    return _breadth_first(views, target) if far else None


def _breadth_first(views: list[NDArray[np.int32]], target: TableData) -> NDArray[np.int32]:
    seeds, degrees = target.occupied(), routines.count(views, target.capacity)
    degrees -= 1
    start = int(
        np.searchsorted(seeds, np.int32(np.argmin(degrees.view(np.uint32))))
    )  # 0 ranks last
    seeds[[0, start]] = seeds[[start, 0]]
    del degrees
    return routines.breadth_first(views, *referrers(views, target.capacity), seeds)


def _source_order(storage: Storage, keys: Slots, target: TableData) -> NDArray[np.int32] | None:
    source, view = keys[0][0].rows, by_position(keys)[0]
    a, b = _sample(view)[:, 1:], _sample(view)[:, :-1]
    is_mixed = (
        _is_edited(source) and (np.abs(a - b)[(a >= 0) & (b >= 0)] > _STEP).sum() > FAR * a.size
    )
    if not (is_mixed or _are_far(storage, a, b, target)):
        return None
    ranked = referrers([view], target.capacity)[1]
    if len(ranked) == source.count:
        return ranked
    present = source.occupied()
    return np.concatenate([ranked, present[view.reshape(-1)[present] < 0]])
