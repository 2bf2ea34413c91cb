"""Builds the programs that run a kernel over a worklist's round, and those that advance it.

A kernel has two forms. The masked one is the usual vector code over the whole table, under a test
of each row's mark. The listed one goes through the round's list, and reduces straight into fields.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from relalg.backends.cpu.flow import cost
from relalg.runtime.auxiliaries import auxiliaries_of
from relalg.runtime.moves import library_code
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of, with_accesses
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.ir.unit import UNIT
from relalg.staging.passes.descents import expand_descents
from relalg.staging.passes.expand import expand
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.spread import expand_spreads
from relalg.staging.source import NOWHERE
from relalg.staging.stage import Staged
from relalg.typed.globals import register_of
from relalg.worklists.rounds import MOST_WAITING, UNLISTED, Rounds

_SPREAD_DISCOUNT = 4  # scattered rows share no candidates, so their searches gain less
_MOST_SPECULATED = 32  # nodes in a branch
_SPECULATED = (
    *(ir.Read, ir.Assign, ir.If, ir.LoadField, ir.LoadGlobal),
    *(ir.RowId, ir.Extent, ir.Coordinate, ir.Cell),
)


def weight(staged: Staged, rounds: Rounds) -> int:
    """By what factor a kernel's longest listed round is shorter than a light kernel's.

    Arithmetic gains most from lanes and threads, so a heavy kernel takes the masked form as soon as
    its arithmetic outweighs the pass over the marks.
    """
    nodes = list(ir.walk(staged.program.body))
    arithmetic = cost(tuple(node for node in nodes if isinstance(node, ir.Op | ir.Loop)))
    spreads = tuple(node for node in nodes if isinstance(node, ir.Spread) and not node.is_ordered)
    arithmetic += cost(spreads) // _SPREAD_DISCOUNT
    return max(arithmetic // (rounds.context.device.tuning.mask_cost * rounds.share), 1)


def masked(staged: Staged, rounds: Rounds) -> Staged:
    c, program = Builder(), staged.program
    with c.when(c.load(rounds.marks, Expr(c, program.row)).ne(0)):
        for node in program.body:
            c.emit(node)
    program = dataclasses.replace(program, body=c.body)
    why = NOWHERE, "it emits, so each round looks at every row's mark"
    return dataclasses.replace(
        staged,
        program=program,
        effects=with_accesses(effects_of(program), staged.effects.accesses),  # of its searches too
        auxiliaries=tuple(dict.fromkeys((*staged.auxiliaries, rounds))),
        slow=(*staged.slow, why) if staged.effects.resized else staged.slow,
        is_frontier=True,
        over_round=(rounds, staged),
    )


def listed(staged: Staged, rounds: Rounds) -> Staged:
    """It stays a kernel until it is bound, so that its sparse cells are handled as in any other."""
    used = [x.for_few_rows() for x in auxiliaries_of(rounds.context, staged)]
    every, program = [x for x in used if isinstance(x, Rounds)], staged.unadapted or staged.program
    for auxiliary in used:
        program = auxiliary.adapt(program)

    @ir_pass
    def over_list(program: ir.Program) -> ir.Program:
        c, program = _builder(rounds), expand_descents(program)
        if rounds.is_sequential:  # only the user's loops need a `Pause`
            program = expand_spreads(expand(program, lambda x: isinstance(x, ir.For)))
        inliner = (_Sequential if rounds.is_sequential else _Listed)(c, program, every)
        with _each(c, rounds, c.load_global(rounds.count)) as i:
            inliner.row(c.load(rounds.list, i).to(program.table))
        inliner.finish()
        return dataclasses.replace(c.program(program.name), contracts=program.contracts)

    auxiliaries = tuple(dict.fromkeys((*used, rounds)))
    form = dataclasses.replace(staged, program=program, auxiliaries=auxiliaries, is_frontier=True)
    return _threaded(dataclasses.replace(form, over_round=(rounds, staged)), rounds, over_list)


def _threaded(staged: Staged, rounds: Rounds, write: Callable[[ir.Program], ir.Program]) -> Staged:
    """Have its program written for the number of threads that it is bound with."""
    written = functools.cache(lambda program, threads: (write(program), threads))
    return dataclasses.replace(staged, listing=lambda program: written(program, rounds.threads))


class _Listed(Inliner):
    """Inlines a kernel for one row of a list, among other threads."""

    def __init__(self, code: Builder, program: ir.Program, every: Sequence[Rounds]) -> None:
        self._program = program
        super().__init__(code, {x: code.parameter(x.type).node for x in program.parameters})
        self._added = {x.next_marks: x for x in every}
        self._flags = {x.has_unlisted for x in every}

    def row(self, row: Expr) -> None:
        self.values[self._program.row] = row.node
        self.block(self._program.body)

    def finish(self) -> None:
        """Emit what follows the last row."""

    def _add(self, rounds: Rounds, row: Expr) -> None:
        c = self.code
        is_unmarked = c.load(rounds.next_marks, row).eq(0)  # which spares most atomics
        with c.when(is_unmarked), c.when(c.claim(rounds.next_marks, row).eq(0)):
            _append(c, rounds, row)

    def node(self, node: ir.Node) -> bool:
        match node:
            case ir.StoreField() if node.column in self._added:
                self._add(self._added[node.column], self.get(node.args[0]))
            case ir.StoreGlobal() if node.register in self._flags:
                pass
            case ir.Fail():
                row = self.values[self._program.row]
                row_id = self.code.emit(ir.RowId(Scalar.I32, args=(row,)))
                template = "on row ", ("", None), f" of {row.type}: ", *node.template
                args = row_id, *(self.get(arg).node for arg in node.args)
                self.code.emit(ir.Fail(template, args=args, position=node.position))
            case _:
                return super().node(node)
        return True


class _Sequential(_Listed):
    """Inlines it for the only thread.

    A frontier's tests are hard to predict. So added rows wait in a buffer, from which a loop takes
    the new ones with no branch, and a short branch that only adds is always run (if-conversion).
    """

    def __init__(self, code: Builder, program: ir.Program, every: Sequence[Rounds]) -> None:
        super().__init__(code, program, every)
        self._waiting = {rounds: code.var(0) for rounds in self._added.values()}
        self._test: Expr | None = None  # of the branches that are being converted

    def _add(self, rounds: Rounds, row: Expr) -> None:
        c, count = self.code, self._waiting[rounds]
        c.store(rounds.waiting, count.get(), row.to(Scalar.I32))
        count.set(count.get() + (1 if self._test is None else self._test.to(Scalar.I32)))
        with c.when(count.get().eq(MOST_WAITING)):
            self._flush(rounds)

    def _flush(self, rounds: Rounds) -> None:
        c = self.code
        at = c.var(c.load(rounds.next_count, 0))
        with c.range(0, self._waiting[rounds].get()) as i:
            mark = c.load(rounds.next_marks, row := c.load(rounds.waiting, i))
            c.store(rounds.next_list, at.get(), row)
            at.set(at.get() + mark.eq(0).to(Scalar.I32))
            c.store(rounds.next_marks, row, mark.eq(0).pick(at.get(), mark))
        c.store(rounds.next_count, 0, at.get())
        self._waiting[rounds].set(0)

    def finish(self) -> None:
        for rounds in self._waiting:
            self._flush(rounds)

    def row(self, row: Expr) -> None:
        super().row(row)
        self.code.emit(ir.Pause())

    def _can_convert(self, branch: ir.If) -> bool:
        inside = list(ir.walk((branch,)))
        return len(inside) <= _MOST_SPECULATED and all(map(self._can_always_run, inside))

    def _can_always_run(self, node: ir.Node) -> bool:
        match node:
            case ir.StoreField(column=target) | ir.StoreGlobal(register=target):
                return target in self._added or target in self._flags
            case ir.Op():
                return node.name not in ELEMENTARY
            case ir.LoadField() if node.column.table.is_internal:  # it may have no first item
                return False
        return isinstance(node, _SPECULATED) and not getattr(node, "axes", ())

    def _may_be_no_row(self, key: ir.Value) -> bool:
        """Whether a key may be invalid when its branch is run though its test has failed."""
        is_given = key in self._program.parameters or isinstance(key.type, Scalar)
        return is_given or not isinstance(key, ir.Input | ir.Cell | ir.Require)

    def node(self, node: ir.Node) -> bool:
        c, outer = self.code, self._test
        match node:
            case ir.If() if self._can_convert(node):
                test = self.get(node.args[0])
                for taken, block in zip((test, ~test), node.blocks, strict=True):
                    self._test = taken if outer is None else taken & outer
                    self.block(block)
                self._test = outer
            case ir.LoadField(args=(given, *_)) | ir.RowId(args=(given, *_)) if (
                outer is not None and self._may_be_no_row(given)
            ):
                key = self.get(given)
                safe = outer.pick(key.to(Scalar.I32), 0).to(key.node.type)
                self.values[node] = c.emit(dataclasses.replace(node, args=(safe.node,)))
            case ir.Assign() if outer is not None:
                own = Local(c, self._own.setdefault(node.variable, ir.Variable(node.variable.type)))
                own.set(outer.pick(self.get(node.args[0]), own.get()))
            case ir.StoreField(reduction=how) if how and node.column not in self._added:
                row, value = map(self.get, node.args)
                total = c.apply(how, c.load(node.column, row, node.slot), value)
                c.store(node.column, row, total, first=node.slot)
            case ir.StoreFieldAt(column=column, slots=slots, reduction=how) if how:
                *at, term = (self.get(arg).node for arg in node.args)
                old = c.emit(ir.LoadFieldAt(term.type, column, slots, args=(*at,)))
                c.emit(ir.StoreFieldAt(column, slots, args=(*at, c.op(how, old, term))))
            case ir.Loop() if not isinstance(node, ir.For):  # the user's loop may never end
                c.emit(ir.Loop(blocks=((ir.Pause(), *self.nested(node.blocks[0])),)))
            case _:
                return super().node(node)
        return True


def _builder(rounds: Rounds) -> Builder:
    return Builder("task" if rounds.is_sequential else "items")


@contextlib.contextmanager
def _each(c: Builder, rounds: Rounds, count: Expr) -> Iterator[Expr]:
    """This thread's share of the numbers below a count."""
    with c.counted((c.item + 0).node, count.node, rounds.threads) as number:
        yield Expr(c, number)


def _append(c: Builder, rounds: Rounds, row: Expr) -> None:
    at = c.claim(rounds.next_count, c.value(0))
    c.store(rounds.next_list, at, row.to(Scalar.I32))
    c.store(rounds.next_marks, row, at + 1)


def _unmark(c: Builder, rounds: Rounds) -> None:
    with _each(c, rounds, c.load_global(rounds.count)) as i:
        c.store(rounds.marks, c.load(rounds.list, i), 0)


def _list_the_rest(c: Builder, rounds: Rounds) -> None:
    with (
        c.when(c.load_global(rounds.has_unlisted)),
        _each(c, rounds, c.load_global(rounds.capacity)) as row,
        c.when(c.load(rounds.next_marks, row).eq(UNLISTED)),
    ):
        _append(c, rounds, row)


def _enter(c: Builder, rounds: Rounds, place: Expr, row: Expr) -> None:
    """Put a row in the present round."""
    c.store(rounds.list, place, row)
    c.store(rounds.marks, row, place + 1)


def _move(c: Builder, rounds: Rounds) -> None:
    with _each(c, rounds, c.load(rounds.next_count, 0)) as i:
        _enter(c, rounds, i, row := c.load(rounds.next_list, i))
        c.store(rounds.next_marks, row, 0)


def _begin(c: Builder, rounds: Rounds, count: Expr | None = None) -> None:
    """Start a round of so many rows, or of all that were listed."""
    count = c.load(rounds.next_count, 0) if count is None else count
    c.store_global(rounds.count, 0, count)
    c.store_global(register_of(rounds.size), 0, count.to(Scalar.I64))
    c.store_global(rounds.has_unlisted, 0, False)
    c.store(rounds.next_count, 0, 0)


def advance_lists(rounds: Rounds) -> list[Staged]:
    """Advance by the lists. On the CPU they must hold every row of both rounds."""

    def launch(*parts: Callable[[Builder, Rounds], None]) -> Staged:
        def write() -> ir.Program:
            c = _builder(rounds)
            for part in parts:
                part(c, rounds)
            return c.program("advance")

        staged = library_code(write(), rounds)
        return staged if _begin in parts else _threaded(staged, rounds, lambda _: write())

    if rounds.is_sequential:
        return [launch(_unmark, _move, _begin)]
    return [launch(_unmark, _list_the_rest), launch(_move), launch(_begin)]


def advance_marks(rounds: Rounds) -> list[Staged]:
    """Advance by a pass over the table, and then list the new round if it is short."""
    c, row = Builder(), ir.Input(rounds.rows.table)
    mark = c.load(rounds.next_marks, Expr(c, row)).ne(0).pick(1, 0)
    c.store(rounds.marks, Expr(c, row), mark)
    c.store(rounds.next_marks, Expr(c, row), 0)
    c.total(rounds.found, 0, "add", mark)
    moving = ir.Program("advance", row, (), c.body, "rows")
    c = Builder("task")
    count, place = c.load_global(rounds.found), c.var(0)
    with (
        c.when((count > 0) & (count <= c.load_global(rounds.longest))),
        _each(c, rounds, c.load_global(rounds.capacity)) as position,
        c.when(c.load(rounds.marks, position).ne(0)),
    ):
        _enter(c, rounds, place.get(), position)
        place.set(place.get() + 1)
    c.store_global(rounds.found, 0, 0)
    _begin(c, rounds, count)
    return [library_code(moving, rounds), library_code(c.program("advance"), rounds)]


def needs_marks(
    rounds: Rounds, flag: Register, weight: int = 1, *, to_advance: bool = False
) -> Staged:
    """A scalar step that sets a flag if a kernel, or the advance, must pass over the marks."""
    c = Builder()
    is_long = c.load_global(rounds.count) > c.apply(
        "floordiv", c.load_global(rounds.longest), weight
    )
    c.store_global(flag, 0, is_long | c.load_global(rounds.has_unlisted) if to_advance else is_long)
    return library_code(
        ir.Program("the test for a long round", ir.Input(UNIT), (), c.body, "scalar"), rounds
    )
