"""Fits a store's data and a staged program to each other, and makes a task for the device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.cpu.flow import cost, leaves
from relalg.backends.memory import BLOCK, Selection
from relalg.runtime.colour_tasks import coloured, store_by_colour
from relalg.runtime.context import Context
from relalg.runtime.size_classes import nominal
from relalg.runtime.sparse_cells import lowering_for
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.arguments import drop_checks
from relalg.staging.passes.elide_key_checks import trust_keys
from relalg.staging.passes.gather import gather, gatherable, other_end
from relalg.staging.passes.stencil_gather import (
    Margins,
    gather_stencil,
    margins_of,
    scatters_on_its_grid,
    within,
)
from relalg.staging.stage import Staged
from relalg.storage import layouts, locality, resizing
from relalg.storage.copies import make_copies
from relalg.storage.sliced_ell import try_slicing
from relalg.storage.sliced_index import is_worth_indexing, try_indexing
from relalg.storage.sparse import SparseRows
from relalg.storage.storage import Storage
from relalg.typed import kinds

_QUERY_PADDING = 2.0  # a query loop over CSR is several times slower than over slices
_GATHER_PADDING = 1.15
# Rows. A gather saves a fixed time on each, which matters less the more else a kernel does.
_FEWEST_TO_GATHER, _FEWEST_FOR_HEAVY = 1 << 12, 1 << 17
_HEAVY = 150  # nodes
_LIGHT = 40  # operations
_MOST_COPIED = 6  # values for each referrer

_Variant = tuple[ir.Program, Effects]
_variants = weakref.WeakKeyDictionary[ir.Program, dict[Hashable, _Variant]]()
_stencils = weakref.WeakKeyDictionary[ir.Program, dict[Hashable, _Variant | None]]()


def _variant(program: ir.Program, key: Hashable, make: Callable[[], ir.Program]) -> _Variant:
    """A program derived from another. It is cached, so that stores share its compiled code."""
    known = _variants.setdefault(program, {})
    if key not in known:
        derived = make()
        known[key] = derived, effects_of(derived, as_kernel=True)
    return known[key]


def specialise(
    context: Context,
    staged: Staged,
    ids: NDArray[np.int64] | None,
    passed: frozenset[ir.Node] = frozenset(),
    *,
    is_once: bool = False,
    for_any_rows: bool = False,
) -> Task:
    """Make the task for a launch. This may move rows and repack fields, which advances the
    storage's epoch.

    `passed` are checks that cannot fail with the only arguments that the task will get. No search
    for a better order pays for a task that `is_once` to be run. One `for_any_rows` will also get
    other subsets than `ids`.
    """
    storage, program, effects = context.storage, staged.program, staged.effects
    _check(storage, staged, ids)
    if staged.listing or program.table is ITEMS:
        return _library_task(context, staged)
    is_sweep = program.is_sweep
    if context.device.optimises:
        resizing.close_holes(storage, storage.rows(program.table))
        links = {} if is_once else locality.links(storage, effects)
        locality.order_targets(storage, links)
        if is_sweep:
            own = storage.rows(program.table)
            locality.order_sources(storage, {x: keys for x, keys in links.items() if x[0] is own})
            store_by_colour(storage, staged)
            storage.stop_copying(map(storage.column, effects.changed))
        for inverse in effects.own_inverses:
            is_sparse = _pushes_under_a_branch(program, inverse)
            try_slicing(
                storage,
                inverse,
                padding=_QUERY_PADDING,
                firm=True,
                is_sparse=is_sparse,
                is_frontier=staged.is_frontier,
            )
        complete = frozenset(c for c in effects.required if storage.column(c).check_complete())
        if passed:
            program, effects = _variant(program, passed, partial(drop_checks, program, passed))
        program, effects = _variant(program, complete, partial(trust_keys, program, complete))
        if _may_gather_stencil(context, staged) and (ids is None or not for_any_rows):
            grid = storage.rows(program.table).grid
            margins = () if ids is None else margins_of(grid.shape, ids) if grid else None
            if margins is not None and (gathered := _gathered_stencil(context, program, margins)):
                (program, effects), ids = gathered, None
        key = _gathering_key(context, program) if ids is None and not is_sweep else None
        if (
            ids is not None
            and not is_sweep
            and not for_any_rows
            and (found := _gathered_part(context, program, ids))
        ):
            key, ids = found
        if key is not None:
            other = _other_end(context, program, key) if ids is None else None
            program, effects = _variant(program, (key, other), partial(gather, program, key, other))
        locality.order_sources(storage, links)
        if context.device.reads_indices and not is_once:
            _index(storage, program, effects)
        layouts.pack_gathered(storage, effects, _visits(storage, program, ids))
    if lowering := lowering_for(storage, program, context.device.lanes, is_whole=ids is None):
        program, effects = _variant(program, lowering, partial(lowering.apply, program))
    table = storage.rows(program.table)
    is_elastic = ids is None and table.is_output and context.device.optimises and not is_sweep
    if lowering and lowering.by_blocks and isinstance(table, SparseRows):
        rows = table.whole_blocks()
    else:
        rows = Selection.first(nominal(table.count)) if is_elastic else table.selection(ids)
    task = task_of(storage, program, effects, rows, ids is None, is_elastic=is_elastic)
    return coloured(storage, context.device, staged, ids, task) if is_sweep else task


def _library_task(context: Context, staged: Staged) -> Task:
    """A program over items has no say in any order or layout."""
    storage, program, required = context.storage, staged.program, staged.effects.required
    if lowering := lowering_for(storage, program, 1, is_whole=False):
        program, _ = _variant(program, lowering, partial(lowering.apply, program))
    program, items = staged.listing(program) if staged.listing else (program, 1)
    complete = frozenset(c for c in required if storage.column(c).check_complete())
    program, effects = _variant(program, complete, partial(trust_keys, program, complete))
    if context.device.reads_indices:
        _index(storage, program, effects)
    positions = items * (BLOCK if program.kind == "task" else 1)
    return Task(program, effects, Selection.first(positions), False, 0)


def _visits(storage: Storage, program: ir.Program, ids: NDArray[np.int64] | None) -> float:
    """About how many cells a launch reaches. A loop, or a table that joins fill, has no bound."""
    rows = storage.rows(program.table)
    loops = (node for node in ir.walk(program.body) if isinstance(node, ir.Loop | ir.ForEach))
    return np.inf if rows.is_output or any(loops) else rows.count if ids is None else len(ids)


def _pushes_under_a_branch(program: ir.Program, inverse: Inverse) -> bool:
    """Whether only some rows run a query's loops, to scatter, as in a search's frontier. A scatter
    goes lane by lane anyway, so little is lost if all rows do."""
    guarded: set[ir.Node] = set()
    for block in (program.body, *(x for node in ir.walk(program.body) for x in node.blocks)):
        may_have_left = False
        for node in block:
            if may_have_left or isinstance(node, ir.If):
                guarded.update(ir.walk((node,)))
            may_have_left |= leaves((node,))
    return all(
        loop in guarded
        and any(isinstance(x, ir.StoreField) and x.reduction for x in ir.walk(loop.blocks[0]))
        for loop in ir.walk(program.body)
        if isinstance(loop, ir.ForEach) and loop.inverse == inverse
    )


def tables_of(staged: Staged) -> list[Table]:
    """The tables that a program touches, and those of the rows that it is given."""
    given = (parameter.type for parameter in staged.program.parameters)
    return [*staged.effects.tables, *(kind for kind in given if isinstance(kind, Table))]


def _check(storage: Storage, staged: Staged, ids: NDArray[np.int64] | None) -> None:
    check_cells(storage, staged, ids)
    for inverse in staged.effects.inverses:
        storage.check_keys(inverse)


def check_cells(storage: Storage, staged: Staged, ids: NDArray[np.int64] | None) -> None:
    """Bring the views that a program uses up to date, and raise if it needs a cell of an empty
    grid."""
    tables = [storage.rows(table) for table in staged.effects.tables]
    for table in tables_of(staged):
        storage.rows(table).refresh()
    empty = {rows.table for rows in tables if rows.is_empty_grid}
    if empty and (tables[0].count if ids is None else len(ids)):
        for node in ir.walk(staged.program.body):
            if isinstance(node, ir.Cell) and node.type in empty:
                raise DataError(
                    f"{staged.program.name} needs a cell of {node.type}, which has none"
                )


def _may_gather_stencil(context: Context, staged: Staged) -> bool:
    """A frontier's few rows do better to send."""
    is_dense = not (staged.is_frontier or staged.auxiliaries)
    is_wanted = is_dense and context.device.scatter in (None, "gather")
    return is_wanted and scatters_on_its_grid(staged.program)


def _gathered_stencil(context: Context, program: ir.Program, margins: Margins) -> _Variant | None:
    key = margins, (is_forced := context.device.scatter == "gather")
    known = _stencils.setdefault(program, {})
    if key not in known:
        gathered = gather_stencil(within(program, margins), at_any_cost=is_forced)
        known[key] = (gathered, effects_of(gathered)) if gathered else None
    return known[key]


def _gathering_key(context: Context, program: ir.Program) -> Inverse | None:
    """The key by which a scatter can profitably become a gather, once its table is sliced."""
    storage, device = context.storage, context.device
    if device.scatter not in (None, "gather"):
        return None
    source, keys = storage.rows(program.table), gatherable(program)
    is_heavy = sum(1 for _ in ir.walk(program.body)) > _HEAVY
    fewest = _FEWEST_FOR_HEAVY if is_heavy else _FEWEST_TO_GATHER
    for inverse in sorted(keys, key=lambda key: storage.slices(key) is None):
        ((column, slot),) = inverse.keys
        pays = source.count >= max(2 * storage.index(inverse).target.count, fewest)
        if getattr(kinds.leaves(column.kind)[slot], "nullable", True) or not source.count:
            continue
        padding = np.inf if device.scatter else _GATHER_PADDING
        if (pays or device.scatter) and try_slicing(storage, inverse, padding=padding, firm=False):
            return inverse
    return None


def _other_end(context: Context, program: ir.Program, key: Inverse) -> Inverse | None:
    """A second key to gather by, where running each row twice is cheaper than one scatter."""
    other, nodes = other_end(program, key), ir.walk(program.body)
    arithmetic = cost(tuple(node for node in nodes if isinstance(node, ir.Op | ir.Loop)))
    if other is None or not context.device.reads_indices or arithmetic > _LIGHT:
        return None
    return other if try_indexing(context.storage, other) else None


def _index(storage: Storage, program: ir.Program, effects: Effects) -> None:
    """Serve the queries that their table's own order does not."""
    for inverse in effects.own_inverses:
        if storage.slices(inverse) is None and try_indexing(storage, inverse):
            make_copies(storage, inverse, _slots_read(program, inverse), in_csr=False)
    # The rows of such a query are mostly particles, whose numbers change at every step.
    for inverse in filter(partial(is_worth_indexing, storage), effects.far_inverses):
        keys = [(c, i) for c, i in _slots_read(program, inverse) if isinstance(c.slots[i], Table)]
        make_copies(storage, inverse, keys, in_csr=True)


def _slots_read(program: ir.Program, inverse: Inverse) -> list[tuple[Column, int]]:
    """What a query's loops read from their rows, unless a gather of it all is as good as copies."""
    nodes = list(ir.walk(program.body))
    rows = {node.row for node in nodes if isinstance(node, ir.ForEach) and node.inverse == inverse}
    loads = (node for node in nodes if isinstance(node, ir.LoadField) and node.args[0] in rows)
    found = list({(node.column, node.slot): None for node in loads})
    return found if len(found) * len(inverse.keys) <= _MOST_COPIED else []


def _gathered_part(
    context: Context, program: ir.Program, ids: NDArray[np.int64]
) -> tuple[Inverse, NDArray[np.int64]] | None:
    """The key that a table is sliced by, and some of its targets, if a subset is exactly the
    referrers of those."""
    storage, source = context.storage, context.storage.rows(program.table)
    slicing = storage.slicings.get(source)
    if slicing is None or context.device.scatter not in (None, "gather"):
        return None
    if slicing.inverse not in gatherable(program):
        return None
    keys = storage.keys(*slicing.inverse.keys[0])
    is_chosen = np.zeros(slicing.target.count + 1, bool)  # the last is for None
    is_chosen[keys[ids]] = True
    is_closed = not is_chosen[-1] and np.count_nonzero(is_chosen[keys]) == len(ids)
    return (slicing.inverse, np.flatnonzero(is_chosen)) if is_closed else None


def task_of(
    storage: Storage,
    program: ir.Program,
    effects: Effects,
    rows: Selection,
    is_whole: bool,
    *,
    is_elastic: bool,
) -> Task:
    """Make a task, whose traffic counts each value that is read, and each that is written, once.

    A task that touches a join's output serves for many sizes, so it claims none.
    """
    if any(storage.rows(table).is_output for table in effects.tables):
        return Task(program, effects, rows, is_whole, 0, is_elastic)
    own, traffic = int(np.bitwise_count(rows.masks).sum()), 0
    share = own / max(storage.rows(program.table).count, 1)
    moves = {
        (access.target, changes)
        for access in effects.accesses
        if isinstance(access.target, Column)
        for changes in ((False, True) if access.reduces else (access.changes,))
        if access.mode != "invert"
    }
    for column, _ in moves:
        data = storage.column(column)
        traffic += round(data.size * data.rows.count * share)
    return Task(program, effects, rows, is_whole, traffic)
