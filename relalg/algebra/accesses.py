"""The rows at which a kernel reads or writes a field, found by walking its stencil."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from relalg.algebra import cells, keys, pairs
from relalg.algebra.pairs import Ids, Pairs
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Column, Inverse
from relalg.staging.stage import Staged
from relalg.storage.reach import target_of
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

Verb: TypeAlias = Literal["reads", "writes"]


def paths_of(staged: Staged, column: Column, verb: Verb) -> set[Path]:
    """The stencil paths by which a kernel reads, or writes, a field. A reduction does both."""
    paths: set[Path] = set()
    for access in staged.effects.accesses:
        counts = access.changes if verb == "writes" else access.mode != "write"
        if access.target is not column or not counts:
            continue
        if access.stencil is None:
            why = "on every row" if access.mode == "invert" else "on rows known only when it runs"
            raise StagingError(
                f"{staged.program.name} {verb} {column} {why}\n"
                f"{access.position.quote()}      {access}\n"
                f"Take it that each row {verb} all of {column.table}."
            )
        paths |= access.stencil
    return paths


def reached(storage: Storage, start: TableData, ids: Ids, paths: Iterable[Path]) -> Pairs:
    """Each of these rows, paired with the rows at the ends of the paths."""
    parts, count = [], 0
    for part in _walk(storage, start, (ids, ids), list(paths)):
        parts.append(part)
        count += len(part[0])
        pairs.check_count(count)
    return pairs.union(*parts)


def _walk(storage: Storage, start: TableData, own: Pairs, paths: list[Path]) -> Iterator[Pairs]:
    """Yield the pairs at the end of each path. Paths with a common prefix share that work."""
    pending = [(start, own, paths)]
    while pending:
        rows, held, paths = pending.pop()
        rests: dict[Follow | Inverse | Affine, list[Path]] = {}
        for path in paths:
            if path:
                rests.setdefault(path[0], []).append(path[1:])
            else:
                yield held
        pending += [(*_take(storage, rows, held, step), rest) for step, rest in rests.items()]


def _take(
    storage: Storage, rows: TableData, held: Pairs, step: Follow | Inverse | Affine
) -> tuple[TableData, Pairs]:
    """Advance the second row of each pair by one step of a path."""
    own, at = held
    if isinstance(step, Affine):
        target = target_of(storage, rows, step)
        return target, (own, cells.moved(rows, step, target, at))
    if isinstance(step, Follow):
        found = keys.read_slot(storage, step.column, step.slot, at)
        target = keys.target_of(storage, [(step.column, step.slot)])
        return target, (own[found >= 0], found[found >= 0])
    referrers = pairs.normal(*keys.read_pairs(storage, step.keys)[::-1])
    return storage.rows(step.table), pairs.compose(held, referrers)
