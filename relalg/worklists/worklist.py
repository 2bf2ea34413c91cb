"""The public `Worklist` class, and the launches over one."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from relalg.algebra.set_data import SetData
from relalg.algebra.set_loops import key_in
from relalg.algebra.sets import Map, Set, as_set, data_of
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.context import recording
from relalg.runtime.executor import Ids, Runnable
from relalg.runtime.moves import launch_of
from relalg.runtime.steps import Launch, Step, When
from relalg.staging import ir
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import NO_ROW, Register, Scalar
from relalg.staging.source import NOWHERE, here
from relalg.staging.stage import Staged
from relalg.staging.tracing.library_code import TraceBuilder
from relalg.staging.tracing.symbols import Truth, Weak, describe, key_of
from relalg.staging.tracing.trace import Trace, active, const
from relalg.typed import slots
from relalg.typed.globals import Global, register_of
from relalg.typed.relations import Relation, handle_of
from relalg.typed.scalars import Bool, Int64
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
        """The number of rows in this round, as a global that can only be read."""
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
        if not trace.may_emit:  # a sweep, whose colours leave no room for a reduction into rows
            raise StagingError(
                f"a sweep cannot add to {rounds.name}\n{at.quote()}\n"
                "Mark the row in a field, and add it from a kernel"
            )
        args = key.followed(), const(Scalar.I32, UNLISTED)
        trace.emit(ir.StoreField(rounds.next_marks, 0, "or", args=args, position=at))
        true = const(Scalar.BOOL, True)
        trace.emit(ir.StoreGlobal(rounds.has_unlisted, 0, "or", args=(true,), position=at))

    @override
    def __visit__(self, trace: Trace) -> AbstractContextManager[Any]:
        raise StagingError(
            f"a kernel cannot loop over {self.__data__.rounds.name}, whose rows are kept in no "
            f"order\n{here().quote()}\nLoop over its table, and test each row with `in`"
        )

    @override
    def __count__(self, trace: Trace) -> Weak:
        rounds = self.__data__.rounds
        # A graph's test may read `size` as any global. In an edit phase it is not kept up to date.
        if trace.auxiliaries is not None or trace.role != "kernel":
            trace.use(rounds)
        size = ir.LoadGlobal(Scalar.I64, register_of(rounds.size), 0, position=here())
        return Weak(trace.emit(size))

    @override
    def __has__(self, trace: Trace, item: object) -> Truth | bool:
        rounds = self.__data__.rounds
        if (key := key_in(rounds.rows.table, item)) is None:
            return False
        trace.use(rounds)
        c = TraceBuilder(trace)
        is_member = c.var(False, Scalar.BOOL)
        with c.when(c.op("ne", key.node, const(key.table, NO_ROW))):
            is_member.set(c.load(rounds.marks, Expr(c, key.node)).ne(0))
        return Truth(is_member.get().node)

    def advance(self) -> None:
        """Make the rows that were added the set, and start an empty next round."""
        data = self.__data__
        data.context.perform("advancing a worklist", data.advance, lambda: steps.copied(data.steps))

    if TYPE_CHECKING:  # these give plain sets, of the present round

        def __or__(self, other: Set[_R]) -> Set[_R]: ...  # type: ignore[override]
        def __and__(self, other: Set[_R]) -> Set[_R]: ...  # type: ignore[override]
        def __sub__(self, other: Set[_R]) -> Set[_R]: ...  # type: ignore[override]
        @overload  # type: ignore[override]
        def where(self, keep: Callable[[_R], Bool] | NDArray[np.bool_]) -> Set[_R]: ...
        @overload
        def where(
            self, keep: Callable[Concatenate[_R, ...], Bool], first: Any, /, *more: Any
        ) -> Set[_R]: ...
        def where(self, keep: Any, *args: Any) -> Any: ...
        def grow(  # type: ignore[override]
            self, stencil: Map[_R, _R] | Sequence[Sequence[int]], steps: int = 1
        ) -> Set[_R]: ...


class _Forms(NamedTuple):
    """A kernel for long rounds, and for short ones. The two may be the same."""

    long: Staged
    short: Staged
    test: Staged  # the step that chooses, on the CPU
    weight: int


class _WorklistData(SetData):
    """Runs kernels over the present round. All else gets a snapshot of it, from `frozen`."""

    __slots__ = ("_flag", "_forms", "_runner", "rounds", "steps")

    def __init__(self, rounds: Rounds) -> None:
        self.context, self.space, self.plans, self.rounds = rounds.context, rounds.rows, {}, rounds
        self._flag = Register.zeros("the round is long", Scalar.BOOL)
        self._forms = weakref.WeakKeyDictionary[Staged, _Forms]()
        self._runner: Runner | None = None
        self.steps: list[Step] = [*map(launch_of, programs.advance_lists(rounds))]  # of `advance`
        if rounds.is_sequential:
            long: list[Step] = [*map(launch_of, programs.advance_marks(rounds))]
            test = launch_of(programs.needs_marks(rounds, self._flag, to_advance=True))
            self.steps = [When(test, self._flag, long, self.steps)]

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
        self._refuse()

    def _refuse(self) -> NoReturn:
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
            self._refuse()
        return SetData(self.context, self.space, self.ids)

    def forms(self, staged: Staged) -> _Forms:
        if staged not in self._forms:
            rounds = self.rounds
            long = short = programs.masked(staged, rounds)
            # Emits are counted and ordered by row id, which takes a pass over the table anyway.
            if self.context.device.optimises and not staged.effects.resized:
                short = programs.listed(staged, rounds)
            weight = programs.weight(staged, rounds)
            test = programs.needs_marks(rounds, self._flag, weight)
            self._forms[staged] = _Forms(
                long if rounds.is_sequential else short, short, test, weight
            )
        return self._forms[staged]

    @override
    def plan(self, staged: Staged) -> Runnable:
        return _RoundPlan(self.rounds, self.forms(staged))

    @override
    def renews(self, plan: Runnable) -> bool:
        return True

    @override
    def launch(self, step: Launch) -> Step:
        long = dataclasses.replace(step, stage=lambda: self.forms(step.stage()).long)
        short = dataclasses.replace(step, stage=lambda: self.forms(step.stage()).short)
        test = Launch(lambda: self.forms(step.stage()).test)
        return When(test, self._flag, [long], [short]) if self.rounds.is_sequential else short

    @override
    def explain(self, staged: Staged, code: str | None) -> str:
        rounds, (long, short, _, weight) = self.rounds, self.forms(staged)
        if long is not short:
            why = f"a round of up to one row in {rounds.share * weight:,} runs from its list, "
            why += "in scalar code on one thread"
            long = dataclasses.replace(long, slow=(*long.slow, (NOWHERE, why)))
        if long.listing:  # a report needs the kernel's own table
            long = programs.masked(staged, rounds)
        return self.context.executor.explain(long, None, code)


def over_round(rounds: Rounds) -> Callable[[Launch], Step]:
    """The function that has a kernel's step run over the present round."""
    return _WorklistData(rounds).launch


class _RoundPlan:
    """A `Runnable` that takes the form of its kernel that suits the present round."""

    epoch = -1

    def __init__(self, rounds: Rounds, forms: _Forms) -> None:
        self._rounds, self._forms, self.guards = rounds, forms, forms.long.guards
        plan = rounds.context.executor.plan
        self._plans = {form: plan(form, None) for form in (forms.long, forms.short)}

    def renew(self, ids: Ids | None) -> bool:
        return True

    def run(self, *numbers: Any) -> None:
        long, short, _, weight = self._forms
        self._rounds.context.storage.flush()
        is_short = long is short or self._rounds.is_listed(weight)
        self._plans[short if is_short else long].run(*numbers)
