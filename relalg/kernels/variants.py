"""Stages a kernel's variants: from its function, or by a pass from another kernel's programs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias

from relalg.algebra.set_data import SetData
from relalg.frontend.specialiser import Resolve, Specialiser, Tables
from relalg.frontend.static_arguments import ArgumentKey, is_gone
from relalg.staging import ir
from relalg.staging.analysis.effects import check_races, effects_of
from relalg.staging.errors import EffectError
from relalg.staging.ir.dialects import Emit
from relalg.staging.ir.types import Column
from relalg.staging.ir.verifier import verify
from relalg.staging.stage import Staged, stage
from relalg.typed.fields import column_of
from relalg.typed.schemas import check_settable

KernelPass: TypeAlias = Callable[[ir.Program, Resolve], ir.Program]
"""Makes a program with the same row and parameters. It resolves any table that it brings in."""


class KernelSpecialiser(Specialiser[ArgumentKey, Staged]):
    """Stages a kernel.

    Plans are kept by the sets that they run over, and are dropped with their variants.
    """

    is_sweep = False

    def __init__(self, function: Callable[..., None], name: str | None = None) -> None:
        super().__init__(function, name)
        self.sets = weakref.WeakSet[SetData]()  # those that hold plans of this kernel
        self.token = object()  # names this kernel's plans, without keeping it alive
        weakref.finalize(self, _forget_plans, self.sets, self.token).atexit = False

    def stage(self, tables: Tables, key: ArgumentKey, resolve: Resolve) -> Staged:
        build = functools.partial(self.signature.build, key)
        staged = stage(
            self.name,
            self.function,
            tables[0],
            build,
            resolve,
            takes_auxiliaries=True,
            is_sweep=self.is_sweep,
        )
        check_primary_keys(staged)
        _check_outputs(staged)
        return staged

    def forget_dropped(self) -> None:
        super().forget_dropped()
        for over in list(self.sets):
            self.drop_orphans(over)

    def drop_orphans(self, over: SetData) -> None:
        """Drop the plans whose variants have gone, since they hold memory."""
        plans = list(over.plans.get(self.token, {}).items())
        kept = [
            plan
            for key, plan in plans
            if over.context.executor.keeps_plan(
                is_cached=((over.rows.table,), key) in self.variants,
                is_reachable=isinstance(key, ArgumentKey) and not is_gone(key),
            )
        ]
        over.plans[self.token] = {key: plan for key, plan in plans if plan in kept}


class DerivedSpecialiser(KernelSpecialiser):
    """Makes each variant by a pass over a variant of another kernel, whose guards it shares."""

    def __init__(self, source: KernelSpecialiser, name: str, transform: KernelPass) -> None:
        super().__init__(source.function, name)
        self._source, self._transform = source, transform

    def stage(self, tables: Tables, key: ArgumentKey, resolve: Resolve) -> Staged:
        source = self._source.variant(tables, key, resolve)
        meanings = dict(source.tables)
        program = self._transform(source.program, lambda x: meanings.setdefault(x, resolve(x)))
        program = dataclasses.replace(program, name=self.name)
        verify(program)
        staged = Staged(
            program, effects_of(program), source.guards, meanings, (), source.auxiliaries
        )
        check_races(self.name, staged.effects)
        check_primary_keys(staged)
        return staged


def check_primary_keys(staged: Staged) -> None:
    """Refuse code that writes a primary key, or any other field that may not be set."""
    for access in staged.effects.accesses:
        if access.changes and isinstance(column := access.target, Column):
            check_settable(column, f"\n{access.position.quote()}")
            relation = column.table.relation
            names = getattr(relation, "__primary_key__", ())
            if any(column_of(getattr(relation, name)) is column for name in names):
                raise EffectError(
                    f"{staged.program.name} writes {column}, which is part of a primary key\n"
                    f"{access.position.quote()}\nMerge finds a row by that key, so only the join "
                    "that makes the row, or a load, may set it. Write to another field"
                )


def _check_outputs(staged: Staged) -> None:
    """Refuse a kernel that uses the rows which its emits replace."""
    program, effects = staged.program, staged.effects
    for emit in (node for node in ir.walk(program.body) if isinstance(node, Emit)):
        table, quote = emit.site.table, emit.position.quote()
        if table is program.table:
            raise EffectError(
                f"{program.name} runs over {table}, so it cannot also replace its rows\n{quote}"
            )
        if table in effects.tables:
            uses = (a for a in effects.accesses if getattr(a.target, "table", None) is table)
            use = "".join(f"{a.position.quote()}      {a}\n" for a in itertools.islice(uses, 1))
            raise EffectError(
                f"{program.name} races on {table}\n{quote}      emits its rows\n{use}"
                "A kernel may touch only the row that emit gives it. Split it in two."
            )


def _forget_plans(sets: Iterable[SetData], token: object) -> None:
    for over in list(sets):
        over.plans.pop(token, None)
