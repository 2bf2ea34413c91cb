"""Executes a program symbolically, down all its paths at once, and records its events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relalg.proofs import flow, numbers, terms
from relalg.proofs.events import (
    Creation,
    Event,
    Events,
    GuardedRows,
    Place,
    UndecidedError,
    place_of,
)
from relalg.proofs.flow import End, Ends, Locals
from relalg.proofs.loops import Summary
from relalg.proofs.states import InitialState
from relalg.proofs.terms import (
    BOOL,
    FALSE,
    NEW,
    OLD,
    TRUE,
    Term,
    Uninterpreted,
    and_,
    eq,
    ite,
    not_,
    or_,
)
from relalg.staging import ir
from relalg.staging.ir.dialects import Abort, Before, Create, Created, Delete, Yield
from relalg.staging.ir.types import Scalar, Table

_LONGEST_RANGE = 16  # that is unrolled


class SymbolicRun:
    """A symbolic interpreter of the IR.

    `kept` has the slots of new rows that anything reads. A method's `path` is the whole path
    condition, and `values` has the local variables.
    """

    def __init__(
        self, state: InitialState, kept: Mapping[Table, Sequence[Place]] | None = None
    ) -> None:
        self.events = Events()
        self._state, self._world, self._kept = state, state.world, kept or {}
        self._values: dict[ir.Node | ir.Label, Term] = {}
        self._variables: tuple[Term, ...] = ()
        self._turn = object()

    def call(self, program: ir.Program, rows: GuardedRows, parameters: Sequence[Term] = ()) -> None:
        self._values = dict(zip(program.parameters, parameters, strict=True))
        self._values[program.row], self._variables = rows.row, rows.variables
        if rows.guard is not FALSE:
            self._finish(self.events.creations, self._block(program.body, {}, rows.guard))

    def _value(self, node: ir.Value) -> Term:
        if not isinstance(node, ir.Const):
            return self._values[node]
        kind = node.type
        return (
            self._world.zero(kind) if isinstance(kind, Table) else numbers.encode(node.value, kind)
        )

    def _event(self, node: ir.Node, path: Term, *args: Term) -> Event:
        return Event(node, self._variables, path, args, self._turn)

    def _block(self, block: ir.Block, values: Locals, path: Term) -> Ends:
        self._world.spend(len(block) + 1)
        done, here = flow.Sequence(values), path
        for node in block:
            args = [self._value(arg) for arg in node.args]
            if isinstance(node, ir.Value):
                self._values[node] = self._compute(node, args, done.values, here)
                continue
            done.then(self._do(node, args, done.values, here))
            if (here := and_(path, done.when)) is FALSE:
                done.when = FALSE
                break
        return done.ends()

    def _compute(self, node: ir.Value, args: list[Term], values: Locals, path: Term) -> Term:
        world, kind = self._world, node.type
        match node:
            case ir.Op():
                return world.arithmetic.compute(node, args)
            case ir.Read():
                return values[node.variable]
            case ir.LoadField():
                return self._load(place_of(node), args[0], values)
            case ir.LoadGlobal():
                return self._state.load(place_of(node))
            case ir.Require():
                if (fails := and_(path, eq(args[0], world.zero(kind)))) is not FALSE:
                    self.events.stops.append(self._event(node, fails))
                return args[0]
            case Created():
                return self._values[node.call]
            case Before():
                return terms.less(world.rank(args[0]), world.rank(args[1]))
            case ir.Lookup() if isinstance(kind, Scalar):
                found = world.zero(kind)
                for i, each in enumerate(node.numbers):
                    found = ite(eq(args[0], terms.number(i)), numbers.encode(each, kind), found)
                return found
            case ir.Cell() if isinstance(kind, Table):
                cell = world.symbol(("cell", kind), kind, OLD)(*args)
                self.events.stops.append(self._event(node, and_(path, not_(world.was_live(cell)))))
                return cell
            case ir.Extent():
                when = None if node.table.is_grid else self._state
                return world.symbol(("extent", node.table, node.axis, when), terms.INT)()
            case ir.Coordinate() | ir.RowId():
                name = "coordinate", args[0].sort, getattr(node, "axis", None)
                return world.symbol(name, terms.INT)(*args)
        raise UndecidedError(f"the prover does not know {type(node).__name__}")

    def _do(self, node: ir.Node, args: list[Term], values: Locals, path: Term) -> Ends:
        match node:
            case ir.Assign():
                values = values | {node.variable: args[0]}
            case ir.If():
                return self._branch(args[0], node.blocks[0], node.blocks[1], values, path)
            case ir.Scope():
                ends = dict(self._block(node.blocks[0], values, path))
                if node.label in ends:
                    left, rest = ends.pop(node.label), ends.pop(None, None)
                    ends[None] = left
                    if rest is not None:
                        flow.add_end(ends, None, *rest)
                return flow.normalised(ends)
            case ir.Leave():
                return {node.label: End(TRUE, values)}
            case ir.ForEach():
                return self._for_each(node, args[0], values, path)
            case ir.Loop():
                return self._loop(node, values, path)
            case ir.Fail() | Abort():
                self.events.stops.append(self._event(node, path))
                return {}
            case ir.StoreField(reduction=None):
                values = self._store(node, args[0], args[1], values, path)
            case ir.StoreGlobal(reduction=None):
                self._write(place_of(node), self._event(node, path, *args))
            case Create():
                values = self._create(node, args, values, path)
            case Delete():
                self.events.deletes.append(self._event(node, path, *args))
            case Yield():
                self.events.yields.append(self._event(node, path, *args))
                unset = or_(
                    *(
                        eq(key, self._world.zero(x.type))
                        for key, x in zip(args, node.args, strict=True)
                    )
                )
                self.events.stops.append(self._event(node, and_(path, unset)))
            case ir.Print():
                pass
            case _:
                raise UndecidedError(f"the prover does not know {type(node).__name__}")
        return {None: End(TRUE, values)}

    def _branch(self, test: Term, a: ir.Block, b: ir.Block, values: Locals, path: Term) -> Ends:
        if test.op == "const":
            return self._block(a if test is TRUE else b, values, path)
        then = self._block(a, values, and_(path, test))
        return flow.branched(test, then, self._block(b, values, and_(path, not_(test))))

    def _new_slots(
        self, place: Place, row: Term, values: Locals
    ) -> dict[tuple[Creation, Place], Term]:
        """Find the new rows in scope that `row` may be. Give each one's slot, with the test for
        it."""
        creations = self.events.creations if row.may_be & NEW and row.op != "bundle" else []
        return {(b, place): eq(row, b.event.args[0]) for b in creations if (b, place) in values}

    def _load(self, place: Place, row: Term, values: Locals) -> Term:
        found = self._state.load(place, row)
        if self._kept and row.may_be & NEW and row.op != "bundle" and self._world.size is None:
            # It may be from another turn of a loop.
            found = ite(self._state.live(row), found, terms.unknown(found, *self._variables))
        for name, is_it in self._new_slots(place, row, values).items():
            found = ite(is_it, values[name], found)
        return found

    def _store(
        self, node: ir.StoreField, row: Term, value: Term, values: Locals, path: Term
    ) -> Locals:
        place, slots = place_of(node), self._new_slots(place_of(node), row, values)
        is_old = self._state.live(row) if row.may_be & NEW and row.op != "bundle" else TRUE
        is_new = or_(*slots.values())
        if is_new is not TRUE:
            self._write(place, self._event(node, and_(path, is_old), row, value))
        if place in self._kept.get(node.column.table, ()) and self._world.size is None:
            self.events.strays.append(self._event(node, and_(path, not_(is_old), not_(is_new))))
        return values | {name: ite(is_it, value, values[name]) for name, is_it in slots.items()}

    def _write(self, place: Place, event: Event) -> None:
        if event.guard is FALSE:
            return
        writes = self.events.writes.setdefault(place, [])
        path = _access_path(event.node)
        for earlier in writes:
            if earlier.turn is event.turn and _access_path(earlier.node) == path:
                same = map(eq, earlier.args[:-1], event.args[:-1])
                earlier.guard = and_(earlier.guard, not_(and_(event.guard, *same)))
        writes.append(event)

    def _create(self, node: Create, source: list[Term], values: Locals, path: Term) -> Locals:
        row = self._world.new_row(node.table, self._variables)
        creation, slots = Creation(self._event(node, path, row)), Locals()
        for place in self._kept[node.table]:
            zero = self._world.zero(self._world.kind(place))
            creation.values[place] = zero
            slots[creation, place] = self._load(place, source[0], values) if source else zero
        self.events.creations.append(creation)
        self._values[node.call] = row
        return values | slots

    def _finish(self, creations: Sequence[Creation], ends: Ends) -> Ends:
        """Record the final values of these rows, and drop them from the variables."""
        merged: Ends = {}
        for end in ends.values() if creations else ():
            flow.add_end(merged, None, *end)
        for creation in creations if merged else ():
            final = merged[None].values
            creation.values = {
                p: final.get((creation, p), zero) for p, zero in creation.values.items()
            }
        return {
            label: End(
                when,
                {
                    n: x
                    for n, x in values.items()
                    if isinstance(n, ir.Variable) or n[0] not in creations
                },
            )
            for label, (when, values) in ends.items()
        }

    def _body(self, node: ir.Loop | ir.ForEach, values: Locals, path: Term) -> Ends:
        outer, self._turn = self._turn, object()
        ends = dict(self._block(node.blocks[0], values, path))
        self._turn = outer
        if None in ends:  # the next turn assigns its own variables before it reads them
            when, after = ends[None]
            ends[None] = End(
                when, {n: x for n, x in after.items() if n in values or isinstance(n, tuple)}
            )
        return ends

    def _for_each(self, node: ir.ForEach, target: Term, values: Locals, path: Term) -> Ends:
        keys, done = node.inverse.keys, flow.Sequence(values)
        known: dict[Place, Term] = {keys[0]: target} if len(keys) == 1 else {}
        for variables, live, row in self._state.rows(node.inverse.table, known):
            visits = and_(live, or_(*(eq(self._state.load(key, row), target) for key in keys)))
            self._values[node.row], here = row, and_(path, done.when)
            if variables and visits is not FALSE:
                return self._summarise(node, variables, visits, values, path)
            if and_(here, visits) is not FALSE:
                ends = self._body(node, done.values, and_(here, visits))
                done.then(flow.branched(visits, ends, {None: End(TRUE, done.values)}))
        return done.ends()

    def _loop(self, node: ir.Loop, values: Locals, path: Term) -> Ends:
        size, done = self._world.size, flow.Sequence(values)
        assigned = (x.variable for x in ir.walk(node.blocks[0]) if isinstance(x, ir.Assign))
        counts = [len(x.values[: _LONGEST_RANGE + 1]) for x in assigned if x.values and x in values]
        turns = max((count + 1 for count in counts if count <= _LONGEST_RANGE), default=0)
        for _ in range(turns if size is None else max(turns, size + 2)):
            if done.when is not FALSE:
                done.then(self._body(node, done.values, and_(path, done.when)))
        if done.when is FALSE:
            return done.ends()
        here = and_(path, done.when)
        if size is None:
            turn = terms.variable("turn")
            happens = Uninterpreted(BOOL)(*self._variables, turn)
            ends = self._summarise(node, (turn,), happens, done.values, here)
            # What has not left the loop never ends.
            self.events.overruns.append(self._event(node, and_(here, ends.pop(None, (FALSE,))[0])))
            done.then(ends)
        else:
            self.events.overruns.append(self._event(node, here))
            done.then({})
        return done.ends()

    def _summarise(
        self,
        node: ir.Loop | ir.ForEach,
        own: tuple[Term, ...],
        visits: Term,
        values: Locals,
        path: Term,
    ) -> Ends:
        outer, known = self._variables, len(self.events.creations)
        summary = Summary(node, outer, own, visits, values)
        self._variables = (*outer, *own)
        ends = self._body(node, summary.entry, and_(path, summary.runs))
        self._variables = outer
        made = [b for b in self.events.creations[known:] if b.event.variables == (*outer, *own)]
        return summary.close(self._finish(made, ends))


def _access_path(write: ir.Node) -> tuple[object, ...]:
    """Identify how a write names its row: by a value, and the keys that are followed from it."""
    if not isinstance(write, ir.StoreField):
        return ()
    row, keys = write.args[0], []
    while isinstance(row, ir.Require | ir.LoadField):
        keys += [place_of(row)] if isinstance(row, ir.LoadField) else []
        row = row.args[0]
    return row, *keys
