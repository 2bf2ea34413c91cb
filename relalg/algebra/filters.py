"""Finds the rows that pass a staged test."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.frontend.parameters import Signature
from relalg.runtime.context import Context
from relalg.staging.capture import runtime
from relalg.staging.errors import EffectError, RestagingWarning
from relalg.staging.ir.fingerprint import fingerprint
from relalg.staging.source import user_depth
from relalg.staging.stage import Staged, stage
from relalg.storage.tables import TableData
from relalg.typed.fields import Field, column_of

_WARN_AFTER = 12  # different programs from one function on one table
_programs = weakref.WeakKeyDictionary[TableData, dict[CodeType, set[str]]]()


def filter_rows(
    context: Context,
    rows: TableData,
    ids: NDArray[np.int64] | None,
    keep: Callable[..., Any],
    args: Sequence[Any],
) -> NDArray[np.bool_]:
    """For each row of a table, whether it is among `ids` and passes."""
    passed: Field[Any, Any] = Field(rows.table.relation, bool)
    signature = Signature("where", keep)

    def test(row: Any, *args: Any, **kwargs: Any) -> None:
        passed[row] = runtime.truth(runtime.callee(keep)(row, *args, **kwargs))

    with context.access("where()") as storage:
        shape, numbers = signature.split(context, args, {})
        build = functools.partial(signature.build, shape)
        staged = stage("where", test, rows.table, build, storage.resolve)
        for access in staged.effects.accesses:
            if access.changes and access.target is not column_of(passed):
                raise EffectError(
                    f"where() only tests rows, but this changes {access.target}\n"
                    + access.position.quote()
                )
        _note(rows, keep, staged)
        try:
            context.executor.plan(staged, ids).run(*numbers)
            return context.executor.read(column_of(passed))
        finally:  # a join would otherwise take it for one of its output's fields, and keep it
            context.executor.forget(column_of(passed))


def _note(rows: TableData, keep: object, staged: Staged) -> None:
    code = getattr(keep, "__code__", None)
    if code is None:
        return
    seen = _programs.setdefault(rows, {}).setdefault(code, set())
    program = fingerprint(staged.program)
    if len(seen) < _WARN_AFTER and program not in seen:
        seen.add(program)
        if len(seen) == _WARN_AFTER:
            message = (
                "this test is compiled again whenever a value in it changes. Pass that as an "
                "argument: rows.where(lambda row, limit: row.x > limit, limit)"
            )
            warnings.warn(message, RestagingWarning, stacklevel=user_depth())
