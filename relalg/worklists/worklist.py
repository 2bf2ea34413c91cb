"""The public `Worklist` class, and the launches over one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from typing_extensions import override

from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Set, as_set, data_of
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.context import recording
from relalg.runtime.executor import Ids, Runnable
from relalg.runtime.steps import Launch, Step, When
from relalg.staging import ir
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.source import here
from relalg.staging.stage import Staged
from relalg.staging.tracing.symbols import describe, key_of
from relalg.staging.tracing.trace import active, const
from relalg.typed import slots
from relalg.typed.globals import Global
from relalg.typed.relations import Relation, handle_of
from relalg.typed.scalars import Int64
from relalg.typed.schemas import is_view
from relalg.worklists import programs
from relalg.worklists.rounds import UNLISTED, Rounds

_R = TypeVar("_R", bound=Relation)


class Worklist(Set[_R]):
    """A set that kernels fill for the next round. Its first round is `start`."""

    __slots__ = ()
    __data__: _WorklistData

    def __init__(self, start: Set[_R]) -> None:
        data = data_of(as_set("a Worklist", start))
        context, rows, name = data.context, data.rows, slots.assigned_name("worklist")
        context.executor.check_alone("a Worklist")
        if is_view(rows.table):
            raise SchemaError(f"{rows.table} is a view, so it cannot have a Worklist")
        if rows.table.is_sparse:
            raise SchemaError(f"the sparse grid {rows.table} cannot have a Worklist. Use activate")
        with context.access("making a Worklist"):
            rounds = Rounds(context, name, rows)
            rounds.start(data.listed())
        self.__data__ = _WorklistData(rounds)

    @property
    def size(self) -> Global[Int64]:
        """The number of rows in this round, for a graph's tests."""
        return self.__data__.rounds.size

    def add(self, row: _R) -> None:
        """In a kernel, put a row in the next round."""
        rounds, trace, at = self.__data__.rounds, active.trace, here()
        if trace is None:
            raise StagingError(f"a worklist's add works only in a kernel\n{at.quote()}")
        handle_of(row, "add")
        if (key := key_of(row)) is None or key.table is not rounds.rows.table:
            raise StagingError(
                f"{rounds.name} holds rows of {rounds.rows.table}, not {describe(row)}\n"
                + at.quote()
            )
        trace.use(rounds)
        args = key.followed(), const(Scalar.I32, UNLISTED)
        trace.emit(ir.StoreField(rounds.next_marks, 0, "or", args=args, position=at))
        true = const(Scalar.BOOL, True)
        trace.emit(ir.StoreGlobal(rounds.has_unlisted, 0, "or", args=(true,), position=at))

    def advance(self) -> None:
        """Make the rows that were added the set, and start an empty next round."""
        data = self.__data__
        data.context.perform("advancing a worklist", data.advance, lambda: steps.copied(data.steps))


class _Forms(NamedTuple):
    """A kernel for long rounds, and for short ones. The two may be the same."""

    long: Staged
    short: Staged


class _WorklistData(SetData):
    __slots__ = ("_flag", "_forms", "_runner", "rounds", "steps")

    def __init__(self, rounds: Rounds) -> None:
        self.context, self.space, self.plans, self.rounds = rounds.context, rounds.rows, {}, rounds
        self._flag = Register.zeros("the round is long", Scalar.BOOL)
        self._forms = weakref.WeakKeyDictionary[Staged, _Forms]()
        self._runner: Runner | None = None
        self.steps = _launches(programs.advance_lists(rounds))  # of `advance`
        if rounds.is_sequential:
            long = _launches(programs.advance_marks(rounds))
            self.steps = [self._either(long, self.steps, to_advance=True)]

    def _either(self, long: list[Step], short: list[Step], *, to_advance: bool = False) -> When:
        test = programs.needs_marks(self.rounds, self._flag, to_advance=to_advance)
        return When(Launch(lambda: test), self._flag, long, short)

    def advance(self) -> None:
        self._runner = self._runner or Runner(self.context, self.steps)
        self._runner.run([])

    @property
    @override
    def ids(self) -> Ids:
        with self.context.access("reading a worklist"):
            return self.rounds.ids()

    @property
    @override
    def count(self) -> int:
        with self.context.access("a worklist's length"):
            return self.rounds.length()

    @property
    def subset(self) -> NoReturn:  # type: ignore[override]
        raise StagingError(
            f"{self.rounds.name} changes from round to round, so here it can only be the set that "
            f"a kernel runs over\n{here().quote()}"
        )

    @property
    @override
    def versions(self) -> tuple[()]:
        return ()

    @override
    def frozen(self) -> SetData:
        if active.trace is not None or recording.recorder is not None:
            _ = self.subset
        return SetData(self.context, self.space, self.ids)

    def forms(self, staged: Staged) -> _Forms:
        if staged not in self._forms:
            rounds = self.rounds
            long = short = programs.masked(staged, rounds)
            if self.context.device.optimises and not programs.why_masked(staged, rounds):
                short = programs.listed(staged, rounds)
            self._forms[staged] = _Forms(long if rounds.is_sequential else short, short)
        return self._forms[staged]

    @override
    def plan(self, staged: Staged) -> Runnable:
        return _RoundPlan(self.rounds, self.forms(staged))

    @override
    def renews(self, plan: Runnable) -> bool:
        return True

    @override
    def launch(self, step: Launch) -> Step:
        long, short = (
            Launch(self._form(step.stage, i), None, step.numbers, step.versions) for i in (0, 1)
        )
        return self._either([long], [short]) if self.rounds.is_sequential else short

    def _form(self, stage: Callable[[], Staged], number: int) -> Callable[[], Staged]:
        return lambda: self.forms(stage())[number]

    @override
    def explain(self, staged: Staged, code: str | None) -> str:
        return self.context.executor.explain(programs.masked(staged, self.rounds), None, code)


def _launches(code: Sequence[Staged]) -> list[Step]:
    return [Launch(lambda staged=staged: staged) for staged in code]  # type: ignore[misc]


class _RoundPlan:
    """A `Runnable` that takes the form of its kernel that suits the present round."""

    epoch = -1

    def __init__(self, rounds: Rounds, forms: _Forms) -> None:
        self._rounds, self._forms, self.guards = rounds, forms, forms.long.guards
        self._plans = {form: rounds.context.executor.plan(form, None) for form in forms}

    def renew(self, ids: Ids | None) -> bool:
        return True

    def run(self, *numbers: Any) -> None:
        long, short = self._forms
        self._rounds.context.storage.flush()
        self._plans[short if long is short or self._rounds.is_listed() else long].run(*numbers)
