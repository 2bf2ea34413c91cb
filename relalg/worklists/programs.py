"""Builds the programs that run a kernel over a worklist's round, and those that advance it.

A kernel has two forms. The masked one is the usual vector code over the whole table, under a test
of each row's mark. The listed one goes through the round's list, and reduces straight into fields.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from relalg.algebra.set_loops import SetRows
from relalg.backends.cpu.flow import cost
from relalg.runtime.moves import library_code
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of, with_accesses
from relalg.staging.analysis.sparse import sparse_grids
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.ir.unit import UNIT
from relalg.staging.passes.expand import expand
from relalg.staging.source import NOWHERE
from relalg.staging.stage import Staged
from relalg.typed.globals import register_of
from relalg.worklists.rounds import MOST_WAITING, UNLISTED, Rounds

_MOST_ENTRIES = 1000  # of values with computed indices, since scalar code selects among them all
_MOST_SPECULATED = 32  # nodes in a branch
_SPECULATED = (
    *(ir.Read, ir.Assign, ir.If, ir.LoadField, ir.LoadGlobal),
    *(ir.RowId, ir.Extent, ir.Coordinate, ir.Cell),
)


def why_masked(staged: Staged, rounds: Rounds) -> str | None:
    """What keeps a kernel from running from a list, if anything does."""
    nodes = list(ir.walk(staged.program.body))
    for other in (x for x in staged.auxiliaries if not isinstance(x, Rounds | SetRows)):
        return f"uses {other.name}"
    for table in sparse_grids(staged.program):
        return f"uses the sparse grid {table}"
    if staged.effects.resized:
        return "emits"
    if any(isinstance(node, ir.Print) for node in nodes):
        return "prints"
    entries = sum(x.array.length for x in nodes if isinstance(x, ir.LoadElement | ir.StoreElement))
    entries += sum(len(x.slots) for x in nodes if isinstance(x, ir.LoadFieldAt | ir.StoreFieldAt))
    return "indexes large values" if rounds.is_sequential and entries > _MOST_ENTRIES else None


def weight(staged: Staged, rounds: Rounds) -> int:
    """By what factor a kernel's longest listed round is shorter than a light kernel's.

    Arithmetic gains most from lanes and threads, so a heavy kernel takes the masked form as soon as
    its arithmetic outweighs the pass over the marks.
    """
    nodes = ir.walk(staged.program.body)
    arithmetic = cost(tuple(node for node in nodes if isinstance(node, ir.Op | ir.Loop)))
    return max(arithmetic // (rounds.context.device.tuning.mask_cost * rounds.share), 1)


def masked(staged: Staged, rounds: Rounds) -> Staged:
    c, program = Builder(), staged.program
    with c.when(c.load(rounds.marks, Expr(c, program.row)).ne(0)):
        for node in program.body:
            c.emit(node)
    why = why_masked(staged, rounds)
    slow = [(NOWHERE, f"it {why}, so each round looks at every row's mark")] * bool(why)
    staged = _derived(staged, rounds, dataclasses.replace(program, body=c.body))
    return dataclasses.replace(staged, slow=(*staged.slow, *slow), is_frontier=True)


def listed(staged: Staged, rounds: Rounds) -> Staged:
    c, program = _builder(rounds), staged.program
    if rounds.is_sequential:
        inliner: _Listed = _Sequential(c, dataclasses.replace(staged, program=expand(program)))
    else:
        inliner = _Listed(c, staged)
    with _each(c, rounds, c.load_global(rounds.count)) as i:
        inliner.row(c.load(rounds.list, i).to(program.table))
    inliner.finish()
    built = dataclasses.replace(c.program(program.name), contracts=program.contracts)
    return dataclasses.replace(_derived(staged, rounds, built), items=rounds.threads)


def _derived(staged: Staged, rounds: Rounds, program: ir.Program) -> Staged:
    effects = effects_of(program, as_kernel=True)
    if program.table is staged.program.table:  # what its searches count as reading
        effects = with_accesses(effects, staged.effects.accesses)
    auxiliaries = tuple(dict.fromkeys((*staged.auxiliaries, rounds)))
    return dataclasses.replace(staged, program=program, effects=effects, auxiliaries=auxiliaries)


class _Listed(Inliner):
    """Inlines a kernel for one row of a list, among other threads."""

    def __init__(self, code: Builder, staged: Staged) -> None:
        self._program = program = staged.program
        super().__init__(code, {x: code.parameter(x.type).node for x in program.parameters})
        every = [x for x in staged.auxiliaries if isinstance(x, Rounds)]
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

    def __init__(self, code: Builder, staged: Staged) -> None:
        super().__init__(code, staged)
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
            case ir.Loop():  # the user's loop may never end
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
    launches: list[list[Callable[[Builder, Rounds], None]]] = (
        [[_unmark, _move, _begin]]
        if rounds.is_sequential
        else [[_unmark, _list_the_rest], [_move], [_begin]]
    )
    found = []
    for parts in launches:
        c = _builder(rounds)
        for part in parts:
            part(c, rounds)
        items = 1 if _begin in parts else rounds.threads
        found.append(library_code(c.program("advance"), rounds, items=items))
    return found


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
