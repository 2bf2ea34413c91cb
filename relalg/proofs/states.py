"""Models a store's state symbolically: before an operation, when it is unknown, and afterwards,
when it follows from the operation's events."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from relalg.constraints.schema import Schema
from relalg.proofs import numbers, terms
from relalg.proofs.events import Creation, Event, Events, GuardedRows, Place, UndecidedError, any_of
from relalg.proofs.terms import (
    ANY,
    BOOL,
    FALSE,
    INT,
    NEW,
    NONE,
    OLD,
    Sort,
    Term,
    Uninterpreted,
    and_,
    eq,
    ite,
    not_,
    or_,
)
from relalg.staging.ir.dialects import Yield
from relalg.staging.ir.types import Column, Scalar, Table, Type


class World:
    """The symbols that one attempt's terms share, and its budget of steps.

    With a `size`, no table has more rows than that, and loops unroll. With None, tables have any
    size.
    """

    def __init__(self, schema: Schema, size: int | None, steps: int) -> None:
        self.schema, self.size, self.steps = schema, size, steps
        self.views = {t: [(k.column, k.slot) for k in keys] for t, keys in schema.views.items()}
        self.keys = {(key.column, key.slot): key for key in schema.keys}
        self.arithmetic = numbers.Arithmetic()
        self.data: dict[Uninterpreted, tuple[Place | None, Scalar]] = {}  # the unknown numbers
        self._made: list[Term] = []
        self._symbols: dict[object, Uninterpreted] = {}

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise UndecidedError("it is too long")

    def symbol(self, name: object, sort: Sort, may_be: int = ANY) -> Uninterpreted:
        if name not in self._symbols:
            self._symbols[name] = Uninterpreted(sort, may_be)
        return self._symbols[name]

    def key(self, table: Table, make: Callable[[Table], Term]) -> Term:
        if table not in self.views:
            return make(table)
        return terms.bundle(table, (make(self.keys[place].target) for place in self.views[table]))

    def kind(self, place: Place) -> Type:
        """Give a slot's type. A key leads to the store's table, which may be a subclass of the one
        that it names."""
        owner, slot = place
        key = self.keys.get((owner, slot)) if isinstance(owner, Column) else None
        return owner.slots[slot] if key is None else key.target

    def zero(self, kind: Type) -> Term:
        return self.key(kind, terms.none) if isinstance(kind, Table) else numbers.encode(0, kind)

    def datum(self, name: object, place: Place | None, kind: Scalar, *row: Term) -> Term:
        symbol = self.symbol(name, numbers.sort_of(kind))
        self.data[symbol] = place, kind
        return numbers.in_range(symbol(*row), kind)

    def was_live(self, row: Term) -> Term:
        """Whether a row, which is not a view's, existed before the operation."""
        return self.liveness(row.sort)(row) if row.may_be & OLD else FALSE

    def liveness(self, table: Sort) -> Uninterpreted:
        return self.symbol(("live", table), BOOL)

    def rank(self, row: Term) -> Term:
        """A number that orders rows as their ids do."""
        if self.size is not None:
            rank = terms.number(-1)
            for known in (*self.old_rows(row.sort), *self._made):
                if known.sort is row.sort:
                    rank = ite(eq(row, known), terms.number(known.data), rank)
            return rank
        symbol = self.symbol(("rank", row.sort), INT)
        if not symbol.axioms:
            a, b = terms.variable(row.sort), terms.variable(row.sort)
            is_older = and_(self.was_live(a), not_(self.was_live(b)))
            differ = terms.implies(eq(symbol(a), symbol(b)), eq(a, b))
            ordered = terms.implies(is_older, terms.less(symbol(a), symbol(b)))
            symbol.axioms.append(terms.forall((a, b), and_(differ, ordered)))
        return symbol(row)

    def new_row(self, table: Table, variables: tuple[Term, ...]) -> Term:
        """Make the term for a new row, which differs for each turn of the loops that have these
        variables."""
        if variables:
            return Uninterpreted(table, NEW)(*variables)
        self._made.append(terms.const(table, (self.size or 0) + len(self._made), NEW))
        return self._made[-1]

    def old_rows(self, table: Sort) -> list[Term]:
        return [terms.const(table, i, OLD) for i in range(self.size or 0)]


class InitialState:
    """The state before the operation, in which each slot is an uninterpreted function."""

    may_be = OLD

    def __init__(self, world: World) -> None:
        self.world = world
        self.yields: list[Event] = []  # of all viewdefs, on this state
        self._lives: dict[Term, Term] = {}

    def candidates(self, table: Table) -> list[Term]:
        """List all that may be rows, in order. That is one variable, if the world has no size."""
        if self.world.size is None:
            return [terms.variable(table, self.may_be)]
        return self.world.old_rows(table)

    def rows(self, table: Table, known: Mapping[Place, Term] | None = None) -> list[GuardedRows]:
        """List a table's rows in order. Those that lack the `known` keys may be left out."""
        world, known = self.world, known or {}
        if table not in world.views:
            found = self.candidates(table)
            return [GuardedRows((x,) * (x.op == "variable"), self.live(x), x) for x in found]
        places = world.views[table]
        choices = [
            [known[p]] if p in known else self.candidates(world.keys[p].target) for p in places
        ]
        rows = []
        for keys in itertools.product(*choices):
            row = terms.bundle(table, keys)
            free = (x for p, x in zip(places, keys, strict=True) if p not in known)
            rows.append(
                GuardedRows(tuple(x for x in free if x.op == "variable"), self.live(row), row)
            )
        return rows

    def live(self, row: Term) -> Term:
        if row not in self._lives:
            self._lives[row] = self._in_view(row) if row.op == "bundle" else self._in_table(row)
        return self._lives[row]

    def _in_view(self, row: Term) -> Term:
        own = [e for e in self.yields if isinstance(e.node, Yield) and e.node.view is row.sort]
        self.world.spend(len(own))
        return any_of(own, lambda e: and_(e.guard, *map(eq, e.args, row.args)))

    def _in_table(self, row: Term) -> Term:
        return self.world.was_live(row)

    def load(self, place: Place, *row: Term) -> Term:
        world, (owner, slot) = self.world, place
        kind = world.kind(place)
        if isinstance(kind, Scalar):
            return world.datum(place, place, kind, *row)
        assert isinstance(owner, Column)
        if owner.table in world.views:
            return row[0].args[world.views[owner.table].index((owner, slot))]
        return world.symbol(place, kind, OLD | NONE * world.keys[owner, slot].nullable)(*row)


class After(InitialState):
    """The state after the operation. It means something only if no writes conflict."""

    may_be = OLD | NEW

    def __init__(self, before: InitialState, events: Events) -> None:
        super().__init__(before.world)
        self._before, self._events = before, events
        self._loads: dict[tuple[object, ...], Term] = {}
        for site, creation in enumerate(events.creations):
            self._tell_apart(creation.event, terms.const("site", site))

    def _tell_apart(self, event: Event, site: Term) -> None:
        """Add axioms that make new rows distinct. A row made in a loop is a function of the loop's
        variables, and that function has an inverse."""
        (row,), world = event.args, self.world
        tag = world.symbol(("site", row.sort), "site")
        facts = [eq(tag(row), site), not_(world.liveness(row.sort)(row))]
        facts += [eq(origin, x) for x, origin in self._origin(event, row).items()]
        if event.variables:
            row.data.axioms.append(
                terms.forall(event.variables, terms.implies(event.guard, and_(*facts)))
            )
            tag.axioms.append(terms.ne(tag(terms.none(row.sort)), site))
        else:
            world.liveness(row.sort).axioms.append(facts[1])
            tag.axioms.append(facts[0])

    def _origin(self, event: Event, row: Term) -> dict[Term, Term]:
        return {
            x: self.world.symbol(("origin", row.sort, depth, x.sort), x.sort)(row)
            for depth, x in enumerate(event.variables)
        }

    def creations(self, table: Sort) -> list[Creation]:
        return [
            creation for creation in self._events.creations if creation.event.args[0].sort is table
        ]

    def is_made(self, creation: Creation, row: Term) -> Term:
        event = creation.event.at(self._origin(creation.event, row))
        return and_(event.guard, eq(event.args[0], row)) if row.may_be & NEW else FALSE

    def candidates(self, table: Table) -> list[Term]:
        made = [] if self.world.size is None else [b.event.args[0] for b in self.creations(table)]
        return super().candidates(table) + made

    def is_deleted(self, row: Term) -> Term:
        own = [event for event in self._events.deletes if event.args[0].sort is row.sort]
        self.world.spend(len(own))
        return or_(*(any_of([event], lambda e: and_(e.guard, eq(e.args[0], row))) for event in own))

    def _in_table(self, row: Term) -> Term:
        made = (self.is_made(creation, row) for creation in self.creations(row.sort))
        return and_(or_(self._before.live(row), *made), not_(self.is_deleted(row)))

    def load(self, place: Place, *row: Term) -> Term:
        if (place, *row) not in self._loads:
            self._loads[place, *row] = self._load(place, *row)
        return self._loads[place, *row]

    def _load(self, place: Place, *row: Term) -> Term:
        value, kind = self._before.load(place, *row), self.world.kind(place)
        writes = self._events.writes.get(place, [])
        creations = self.creations(row[0].sort) if row else []
        self.world.spend(len(writes) + len(creations))
        for write in writes:
            landing = self._landing(write, *row)
            value = ite(and_(landing.guard, *map(eq, landing.args, row)), landing.args[-1], value)
        if row and row[0].op == "bundle" and isinstance(kind, Scalar):
            return ite(self._before.live(row[0]), value, self.world.zero(kind))
        for creation in creations:
            final = terms.substitute(creation.values[place], self._origin(creation.event, row[0]))
            value = ite(self.is_made(creation, row[0]), final, value)
        return value

    def _landing(self, write: Event, *row: Term) -> Event:
        """The write, in a turn of its loops in which it lands on this row, if there is one."""
        written = write.args[:-1]
        symbols = {x: self.world.symbol((write, x), x.sort) for x in write.variables}

        def turn(at: tuple[Term, ...]) -> dict[Term, Term]:
            given: dict[Term, Term] = {}
            for own, other in zip(written, at, strict=True):
                given |= zip(terms.parts(own), terms.parts(other), strict=True)
            return {x: given.get(x) or symbol(*at) for x, symbol in symbols.items()}

        for symbol in (symbol for symbol in symbols.values() if not symbol.axioms):
            chosen = write.at(turn(written))
            lands = and_(chosen.guard, *map(eq, chosen.args, written))
            symbol.axioms.append(terms.forall(write.variables, terms.implies(write.guard, lands)))
        return write.at(turn(row)) if symbols else write
