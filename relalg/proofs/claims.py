"""Builds an operation's verification conditions: what may be assumed of the state before it, and
each fault that must be impossible."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.proofs import terms
from relalg.proofs.events import Event, Events, GuardedRows, Place, UndecidedError, any_of, place_of
from relalg.proofs.runs import SymbolicRun
from relalg.proofs.states import After, InitialState, World
from relalg.proofs.terms import (
    FALSE,
    NONE,
    OLD,
    TRUE,
    Term,
    Uninterpreted,
    and_,
    eq,
    implies,
    not_,
    or_,
)
from relalg.staging import ir
from relalg.staging.ir.dialects import Create, Yield
from relalg.staging.ir.types import Table
from relalg.staging.stage import Staged
from relalg.typed.fields import column_of

Kind = Literal["stray", "conflict", "unset", "dangling", "viewdef", "invariant"]


@dataclass(frozen=True, eq=False)
class Fault:
    """One way to break the schema. It happens if `when` holds for some values of the `variables`,
    and no fault of an earlier kind does."""

    kind: Kind
    subject: str
    variables: tuple[Term, ...]
    when: Term
    nodes: tuple[ir.Node, ...] = ()
    rows: tuple[Term, ...] = ()  # the row at fault, and for a key, where it leads
    places: tuple[Place, ...] = ()  # that it depends on


class Claims:
    """The assumptions (`givens`) and the `faults` of an operation. See `World` for `size`."""

    def __init__(
        self, variant: StagedOperation, schema: Schema, size: int | None, steps: int
    ) -> None:
        self.variant, self.schema = variant, schema
        self.world = World(schema, size, steps)
        self.before = InitialState(self.world)
        self.givens: list[Term] = []
        program = variant.program
        targets = [table for key in schema.keys for table in (key.column.table, key.target)]
        named = [x.type for x in (program.row, *program.parameters) if isinstance(x.type, Table)]
        every = dict.fromkeys([*schema.tables, *targets, *named])
        self.tables = [table for table in every if table not in self.world.views]
        for staged in (variant.staged, *schema.viewdefs, *schema.invariants):
            self._check_known(staged)
        for table in self.tables:
            self.givens += self._whole(table)
        for staged in (*schema.viewdefs, *schema.invariants):
            self._assume(self._run(staged, self.before))
        inputs: list[ir.Value] = [program.row, *program.parameters]
        self.arguments = {x: self._argument(x) for x in inputs}
        row, *parameters = self.arguments.values()
        run = SymbolicRun(self.before, self._kept())
        run.call(program, GuardedRows((), TRUE, row), parameters)
        self.events = run.events
        self._assume(self.events)
        self.after = After(self.before, self.events)
        self.faults = [fault for fault in self._faults() if fault.when is not FALSE]

    def _check_known(self, staged: Staged) -> None:
        """Give up if a program uses a field that the schema lacks, of which nothing is known."""
        for column in staged.effects.columns:
            keys = ((column, i) for i, kind in enumerate(column.slots) if isinstance(kind, Table))
            is_listed = column.table in self.tables or column.table in self.world.views
            if not (is_listed and all(key in self.world.keys for key in keys)):
                raise UndecidedError(f"{column} is not in the schema that it was proved against")

    def _whole(self, table: Table) -> Iterator[Term]:
        """Yield the assumptions about a table: no key dangles or is unset, and with a size, primary
        keys differ and the live rows come first."""
        world, before = self.world, self.before
        yield not_(world.liveness(table)(terms.none(table)))
        for variables, live, row in before.rows(table):
            for place, key in world.keys.items():
                if key.column.table is table:
                    leads = self._leads(before.load(place, row), key.target, key.nullable)
                    yield terms.forall(variables, implies(live, leads))
        columns = [column_of(vars(table.relation)[name]) for name in table.relation.__primary_key__]
        places = [(column, slot) for column in columns for slot in range(len(column.slots))]
        for a, b in itertools.combinations(before.rows(table), 2) if places else ():
            same = (eq(before.load(place, a.row), before.load(place, b.row)) for place in places)
            yield not_(and_(a.guard, b.guard, *same))
        for first, second in itertools.pairwise(world.old_rows(table)):
            yield implies(before.live(second), before.live(first))

    def _leads(self, key: Term, table: Table, nullable: bool) -> Term:
        among = TRUE
        if self.world.size is not None and table not in self.world.views:
            among = or_(*(eq(key, row) for row in self.world.old_rows(table)))
        is_none = eq(key, self.world.zero(table)) if nullable else FALSE
        return or_(is_none, and_(among, self.before.live(key)))

    def _argument(self, node: ir.Value) -> Term:
        if not isinstance(node.type, Table):
            return self.world.datum(node, None, node.type)
        nullable = node in self.variant.nullable
        key = self.world.key(node.type, lambda table: Uninterpreted(table, OLD | NONE * nullable)())
        self.givens.append(self._leads(key, node.type, nullable))
        return key

    def _kept(self) -> dict[Table, list[Place]]:
        """For each table that gains rows, list the slots whose values on a new row matter."""
        programs = [self.variant.staged, *self.schema.invariants]
        nodes = [node for staged in programs for node in ir.walk(staged.program.body)]
        loaded = [(node.column, node.slot) for node in nodes if isinstance(node, ir.LoadField)]
        places = dict.fromkeys([*self.world.keys, *loaded])
        made = [node.table for node in nodes if isinstance(node, Create)]
        return {table: [place for place in places if place[0].table is table] for table in made}

    def _run(self, staged: Staged, state: InitialState) -> Events:
        run = SymbolicRun(state)
        for rows in state.rows(staged.program.table):
            known = len(run.events.stops)
            run.call(staged.program, rows)
            for stop in run.events.stops[known:]:
                stop.args = (rows.row,)
        state.yields += run.events.yields
        return run.events

    def _assume(self, events: Events) -> None:
        self.givens += [not_(any_of([event])) for event in (*events.stops, *events.overruns)]

    def _faults(self) -> Iterator[Fault]:
        changed: set[object] = {*self.events.writes, *self.variant.resized}
        failures = []
        for kind, definitions in (
            ("viewdef", self.schema.viewdefs),
            ("invariant", self.schema.invariants),
        ):
            for staged in definitions:
                reads = _reads(staged)
                is_touched = not changed.isdisjoint(reads)
                if not (is_touched or kind == "viewdef"):
                    continue
                events = self._run(staged, self.after)
                if self.world.size is not None:
                    self.givens += [not_(event.guard) for event in events.overruns]
                if is_touched:
                    changed |= {
                        x.view for x in ir.walk(staged.program.body) if isinstance(x, Yield)
                    }
                    failures.append((kind == "viewdef", staged, reads, events.stops))
        for event in self.events.strays:
            yield Fault("stray", "", event.variables, event.guard)
        for place, writes in self.events.writes.items():
            yield from self._conflicts(place, writes)
        yield from self._broken_keys()
        for is_viewdef, staged, reads, stops in failures:
            places = tuple(read for read in reads if not isinstance(read, Table))
            role: Kind = "viewdef" if is_viewdef else "invariant"
            for e in stops:
                yield Fault(
                    role, staged.program.name, e.variables, e.guard, (e.node,), e.args, places
                )

    def _conflicts(self, place: Place, writes: list[Event]) -> Iterator[Fault]:
        is_key = isinstance(place[0].slots[place[1]], Table)
        updates = set() if is_key else _computed_from(self.variant.program, place)
        self.world.spend(len(writes) ** 2)
        for a, second in itertools.combinations_with_replacement(writes, 2):
            b = second.again()
            are_two = not_(and_(*map(eq, a.variables, b.variables))) if a is second else TRUE
            is_update = a.node.args[-1] in updates or b.node.args[-1] in updates
            differ = TRUE if is_update else terms.ne(a.args[-1], b.args[-1])
            rows = a.args[:-1]
            meet = and_(*map(eq, rows, b.args), *map(self.after.live, rows))
            when = and_(a.guard, b.guard, are_two, differ, meet)
            variables = *a.variables, *b.variables
            yield Fault("conflict", str(place[0]), variables, when, (a.node, b.node), rows)

    def _broken_keys(self) -> Iterator[Fault]:
        after, resized = self.after, self.variant.resized
        for place, key in self.world.keys.items():
            table, name = key.column.table, str(key.column)
            is_touched = place in self.events.writes or table in resized or key.target in resized
            for variables, live, row in (
                after.rows(table) if is_touched and table in self.tables else ()
            ):
                target = after.load(place, row)
                if not key.nullable:
                    when = and_(live, eq(target, terms.none(key.target)))
                    yield Fault("unset", name, variables, when, (), (row,), (place,))
                when = and_(live, after.is_deleted(target))
                yield Fault("dangling", name, variables, when, (), (row, target), (place,))


def _reads(staged: Staged) -> list[Place | Table]:
    found: list[Place | Table] = [staged.program.table]
    for node in ir.walk(staged.program.body):
        if isinstance(node, ir.LoadField | ir.LoadGlobal):
            found.append(place_of(node))
        elif isinstance(node, ir.ForEach):
            found += [node.inverse.table, *node.inverse.keys]
        elif isinstance(node, ir.Extent):
            found.append(node.table)
    return list(dict.fromkeys(found))


def _computed_from(program: ir.Program, place: Place) -> set[object]:
    """Find the values that may depend on a field's old value. Two writes of such values to one
    place look like updates, of which one would be lost."""
    edges: list[tuple[object, object]] = []
    for node in ir.walk(program.body):
        if isinstance(node, ir.LoadField | ir.LoadGlobal):
            edges.append((place_of(node)[0], node))
        elif isinstance(node, ir.Read):
            edges.append((node.variable, node))
        elif isinstance(node, ir.Assign):
            edges.append((node.args[0], node.variable))
        elif isinstance(node, ir.Value):
            edges += [(arg, node) for arg in node.args]
    uses: dict[object, list[object]] = {}
    for source, to in edges:
        uses.setdefault(source, []).append(to)
    found, pending = set[object](), list[object]([place[0]])
    while pending:
        found.add(source := pending.pop())
        pending += uses.pop(source, ())
    return found
