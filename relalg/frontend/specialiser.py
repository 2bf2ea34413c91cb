"""The cache of staged code."""

from __future__ import annotations

from collections.abc import Callable

from relalg.staging.ir.types import Table
from relalg.staging.stage import Staged

Resolve = Callable[[Table], Table]


def is_current(staged: Staged, resolve: Resolve) -> bool:
    meanings = staged.tables.items()
    return not staged.guards.broken() and all(resolve(name) is meant for name, meant in meanings)
