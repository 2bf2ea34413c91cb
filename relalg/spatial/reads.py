"""Checks, and tracks changes to, the fields that the functions of joins and indexes read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from relalg.staging import ir
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Register
from relalg.staging.ir.unit import ITEMS
from relalg.staging.stage import Staged
from relalg.storage import layouts
from relalg.storage.storage import Storage


def prepare(storage: Storage, parts: Sequence[Staged], *, packs: bool) -> None:
    """Check that the keys which these functions follow are set, and build their inverses.

    With `packs`, also interleave the fields that they gather.
    """
    for part in parts:
        effects, name = part.effects, part.program.name
        for table in effects.tables:
            rows = None if table is ITEMS else storage.rows(table)
            if rows and rows.is_empty_grid:
                nodes = ir.walk(part.program.body)
                if any(isinstance(node, ir.Cell) and node.type is table for node in nodes):
                    raise DataError(f"{name} needs a cell of {table}, which has none")
        for column in effects.required:
            if not storage.column(column).check_complete():
                raise DataError(f"{name} uses {column}, which was never loaded or written")
        for inverse in effects.inverses:
            storage.check_keys(inverse)
            storage.csr(inverse)
        if storage.optimises and packs:
            layouts.pack_gathered(storage, effects)


def versions(storage: Storage, targets: Iterable[Column | Register]) -> list[Hashable]:
    """Return the versions of these fields and globals, which differ if any has since changed."""
    found: list[Hashable] = []
    for target in targets:
        if isinstance(target, Register):
            found.append(storage.register(target).read().tobytes())
        else:
            column = storage.column(target)
            storage.watch(column)
            found.append((column, column.version))
    return found
