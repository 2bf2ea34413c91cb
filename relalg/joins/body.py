"""Stages a join's function for two tables, and works out which output tables it fills."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from relalg.frontend.specialiser import Resolve
from relalg.joins import rules
from relalg.joins.intrinsics import row_of
from relalg.spatial.functions import give, is_checked_by_host
from relalg.staging import ir
from relalg.staging.capture import runtime
from relalg.staging.errors import EffectError, SchemaError, StagingError
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.dialects import Emit, Site, Wins, Write
from relalg.staging.ir.types import Column, Table
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.symmetry import is_symmetric
from relalg.staging.source import defined_at
from relalg.staging.stage import Arguments, Staged, stage
from relalg.staging.tracing.forms import NOTHING
from relalg.staging.tracing.symbols import Key, describe
from relalg.staging.tracing.trace import current
from relalg.support.memo import Memo
from relalg.typed.fields import column_of
from relalg.typed.kinds import KeyKind, ScalarKind

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Output:
    """A table whose rows a join replaces, by `emit` or by `merge`."""

    table: Table
    is_merge: bool
    is_single: bool  # no pair makes more than one row
    primary: tuple[Column, ...]


class JoinBody(Memo):
    """A join's staged function and its `keep_if` test, with a cache of programs made from them."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        keep: Callable[..., Any] | None,
        tables: tuple[Table, Table],
        arguments: Arguments,
        resolve: Resolve,
    ) -> None:
        super().__init__()
        self.name, self.tables = name, tables
        body, arguments = _checked(function), _with_rows(tables, arguments)
        self._take(stage(name, body, ITEMS, arguments, resolve, rules.apply_rules, kind="items"))
        self.scratch: dict[Column, tuple[Column, Column]] = {}  # see `argmin.scratch`
        self.outputs = [self._output(t, resolve) for t in {s.table: None for s in self.sites}]
        self.merged = self._merged()
        self.keep = self._keep(keep, resolve) if keep else None
        self.parts = [self.staged, *filter(None, [self.keep])]
        for part in self.parts:
            self._check_primary_keys(part.program)

    def _take(self, staged: Staged) -> None:
        self.staged, program = staged, staged.program
        self.rows, self.parameters = program.parameters[:2], program.parameters[2:]
        self.nodes = list(ir.walk(program.body))
        self.sites = [node.site for node in self.nodes if isinstance(node, Emit)]
        loops = (node for node in self.nodes if isinstance(node, ir.Loop | ir.ForEach))
        self.repeated = set(ir.walk(tuple(loops)))
        self.argmins: dict[Column, set[int]] = {}  # each argmin's field, and the sides it is on
        for node in self.nodes:
            if isinstance(node, Wins):
                self.argmins.setdefault(node.column, set()).add(self.rows.index(node.args[0]))

    def with_parts(self, parts: Sequence[Staged]) -> JoinBody:
        """A body with other code for the function and for `keep_if`, which has the same outputs."""
        new = object.__new__(JoinBody)
        Memo.__init__(new)
        new.name, new.tables, new.scratch = parts[0].program.name, self.tables, self.scratch
        new.outputs, new.merged = self.outputs, self.merged
        new.parts, new.keep = list(parts), parts[1] if self.keep else None
        new._take(parts[0])
        return new

    def declare(self, c: Builder) -> dict[ir.Value, ir.Value]:
        """Give a program the join's own parameters, and return what stands for each."""
        return {parameter: c.parameter(parameter.type).node for parameter in self.parameters}

    def derived(self, start: set[ir.Value], kinds: tuple[type[ir.Value], ...]) -> list[ir.Value]:
        """Find the values of these node classes that depend only on `start` and on constants.

        None of them can fail, so they may be hoisted out of any branch.
        """
        known, found = set(start), []
        for node in self.nodes:
            is_indexed = isinstance(node, ir.LoadGlobal) and bool(node.axes)
            is_safe = (isinstance(node, kinds) and not is_indexed) or (
                isinstance(node, ir.Require) and is_checked_by_host(node)
            )
            if is_safe and all(arg in known or isinstance(arg, ir.Const) for arg in node.args):
                assert isinstance(node, ir.Value)
                known.add(node)
                found.append(node)
        return found

    @functools.cached_property
    def is_listed(self) -> bool:
        """Whether the order of its pairs shows, so that they must be listed and sorted."""
        return bool(self.outputs) or any(isinstance(node, ir.Print) for node in self.nodes)

    @functools.cached_property
    def is_symmetric(self) -> bool:
        """Whether a body that only reduces is sure to do the same with its rows exchanged."""
        left, right = self.rows
        return not self.argmins and is_symmetric(self.staged.program.body, {left: right})

    @functools.cached_property
    def changed_roles(self) -> set[int]:
        """The sides whose rows it reduces into, at once or through their keys."""
        stores = {node.args[0] for node in self.nodes if isinstance(node, ir.StoreField | Wins)}
        reached = ({row, *self.derived({row}, (ir.LoadField,))} for row in self.rows)
        return {role for role, rows in enumerate(reached) if rows & stores}

    @functools.cached_property
    def argmin_role(self) -> int | None:
        """The side that all its argmins are on, if there is one."""
        roles = set[int]().union(*self.argmins.values())
        return roles.pop() if len(roles) == 1 else None

    def _output(self, table: Table, resolve: Resolve) -> Output:
        sites = [site for site in self.sites if site.table is table]
        if table in self.tables:
            raise EffectError(
                f"{self.name} runs over {table}, so it cannot also replace its rows\n"
                + sites[0].position.quote()
            )
        is_single = rules.most_times(self.staged.program.body, sites) < 2
        primary = tuple(column_of(vars(table.relation)[n]) for n in table.relation.__primary_key__)
        for column, side in zip(primary, self.tables, strict=False):
            kind = column.kind
            if not isinstance(kind, KeyKind) or kind.nullable or resolve(kind.type) is not side:
                raise SchemaError(
                    f"{self.name} puts its pair in the primary key of {table}, so {column} must "
                    f"hold Row[{side}], not {kind}"
                )
        if primary and not is_single:
            lines = "\n".join({site.position.quote(): None for site in sites})
            raise EffectError(
                f"{table} has a primary key, so {self.name} may {sites[0].verb} at most once for a "
                f"pair, and not in a loop\n{lines}"
            )
        return Output(table, sites[0].is_merge, is_single, primary)

    def _merged(self) -> Output | None:
        found = [output for output in self.outputs if output.is_merge]
        if len(found) > 1:
            raise EffectError(
                f"{self.name} merges into both {found[0].table} and {found[1].table}. Use two joins"
            )
        return found[0] if found else None

    def _keep(self, test: Callable[..., Any], resolve: Resolve) -> Staged:
        if self.merged is None:
            raise StagingError(
                f"keep_if is for the rows that a merge does not reach, but {self.name} has no merge"
                f"\n{defined_at(test).quote()}"
            )
        site, name = Site(self.merged.table, True, defined_at(test)), f"{self.name}.keep_if"

        def body(_: object) -> None:
            result = runtime.callee(test)(row_of(current(), site))
            if result is None or result is NOTHING:
                raise StagingError(f"this must return a Bool\n{site.position.quote()}")
            give(runtime.truth(result), ScalarKind(bool))

        return stage(
            name, body, ITEMS, lambda _: ([], {}), resolve, rules.apply_rules, kind="items"
        )

    def _check_primary_keys(self, program: ir.Program) -> None:
        fixed = {c: row for o in self.outputs for c, row in zip(o.primary, self.rows, strict=False)}
        for node in ir.walk(program.body):
            if isinstance(node, Write) and fixed.get(node.column, node.args[0]) is not node.args[0]:
                raise EffectError(
                    f"{node.column} is part of a primary key, which always holds the join's pair\n"
                    + node.position.quote()
                )


def _with_rows(tables: tuple[Table, Table], arguments: Arguments) -> Arguments:
    """Put the join's two rows before its other symbolic arguments."""

    def build(declare: Any) -> tuple[list[Any], dict[str, Any]]:
        current().pair = pair = tuple(map(declare, tables))
        args, kwargs = arguments(declare)
        return [*(Key(row).row() for row in pair), *args], kwargs

    return build


def _checked(function: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a join's function so that returning a value is an error."""

    def body(_: object, /, *args: Any, **kwargs: Any) -> None:
        result = runtime.callee(function)(*args, **kwargs)
        if result is not None and result is not NOTHING:
            raise StagingError(
                f"a join returns nothing, but this one gives {describe(result)}. Use emit, or "
                f"reduce into a field\n{defined_at(function).quote()}"
            )

    return body
