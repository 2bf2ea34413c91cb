"""The public `Graph` class, which records steps and blocks of control flow."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, ParamSpec, TypeVar

from relalg.algebra import keys
from relalg.algebra.sets import Set, as_set
from relalg.frontend.specialiser import Resolve, Specialiser, Tables
from relalg.graphs import drawing
from relalg.graphs.bindings import Bindings
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.context import Context, StepRecorder, context_of, on_host, recording
from relalg.runtime.steps import Launch, Step
from relalg.staging.capture import runtime
from relalg.staging.capture.convert import keep_source
from relalg.staging.errors import DataError, SchemaError, StagingError
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.staging.ir.unit import UNIT
from relalg.staging.source import Position, here, user_depth
from relalg.staging.stage import Staged, stage
from relalg.staging.tracing.symbols import describe
from relalg.store import Store
from relalg.typed.fields import Field, field_for
from relalg.typed.globals import Global, register_of
from relalg.typed.relations import Relation
from relalg.typed.scalars import Bool

_P = ParamSpec("_P")
_T = TypeVar("_T")
_R = TypeVar("_R", bound=Relation)
_MAX_DEPTH = 100


class _InBlock:
    """The recorder while a block is open. It refuses a launch that is made directly in
    the block."""

    def record(self, context: Context, step: Callable[[], list[Step]]) -> None:
        raise StagingError(
            f"this would run once, now, and not as part of the open block\n{here().quote()}\n"
            "Record it with graph.call or graph.swap"
        )


class _ScalarSpecialiser(Specialiser[None, Staged]):
    """Stages a scalar step, which runs once and touches only globals."""

    warns_of_restaging = False

    def stage(self, tables: Tables, key: None, resolve: Resolve) -> Staged:
        staged = stage(
            self.name, self.function, tables[0], lambda _: ([], {}), resolve, kind="scalar"
        )
        for access in staged.effects.accesses:
            if isinstance(access.target, Column):
                raise StagingError(
                    f"{self.name} touches {access.target}, and may touch only globals\n"
                    f"{access.position.quote()}\nUse a kernel, with graph.call"
                )
        return staged


class Graph:
    """Steps on one store, recorded once and run many times. It computes what they do one by one."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise SchemaError(f"a graph needs a store, not {describe(store)}")
        self._store, self._context = store, context_of(store)
        self._blocks: list[list[Step]] = [[]]  # the whole graph, and then each open block
        self._bindings = Bindings()
        self._runner: Runner | None = None
        self._open_when: steps.When | None = None  # if `otherwise` may follow
        self._unentered: dict[object, Position] = {}  # blocks that no `with` has taken

    def _add(self, *new: Step) -> None:
        self._blocks[-1] += new
        self._runner = self._open_when = None

    @contextlib.contextmanager
    def _collecting(self, recorder: StepRecorder) -> Iterator[list[Step]]:
        """Collect new steps aside, so that they join the graph only if all could be recorded."""
        on_host("recording a graph")
        if len(self._blocks) > _MAX_DEPTH:
            raise StagingError(f"a graph's blocks are nested more than {_MAX_DEPTH} deep")
        self._blocks.append([])
        outer, recording.recorder, self._open_when = recording.recorder, recorder, None
        try:
            yield self._blocks[-1]
        finally:
            recording.recorder = outer
            self._blocks.pop()
            self._open_when = None

    def call(self, k: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Call `k` once, and record the launches, joins, swaps, copies, loads and graphs it runs.

        Their arguments are frozen now, so keep what changes between runs in a `Global`. A run warns
        if something that `k` read from Python has changed.
        """
        if not callable(k):
            raise StagingError(f"a graph calls kernels, functions and graphs, not {describe(k)}")
        with self._collecting(_Into(self)) as found:
            if inspect.isgeneratorfunction(k) or inspect.iscoroutinefunction(k):
                raise StagingError(f"calling {describe(k)} runs none of it. Use a plain function")
            with self._bindings.calling(k, args, kwargs):
                k(*args, **kwargs)
            self._bindings.add()
        self._add(*found)

    def swap(self, a: Field[_R, _T], b: Field[_R, _T]) -> None:
        self.call(lambda: self._store.swap(a, b))

    def scalar(self, body: Callable[[], None]) -> None:
        """A step that runs once, and may read and write globals freely."""
        self._add(self._scalar(body, lambda: runtime.callee(body)()))

    def warn(
        self,
        test: Callable[[], Bool],
        message: str | Callable[[], str],
        category: type[Warning] = UserWarning,
    ) -> None:
        """A step that tests globals. If the test ever holds, the run warns once, when it has ended.

        A `message` that is a function is called then, on the host.
        """
        kind: object = category
        is_warning = isinstance(kind, type) and issubclass(kind, Warning)
        if not (is_warning and (callable(message) or isinstance(message, str))):
            raise StagingError(
                "graph.warn takes a test, a string or a function that gives one, and a class of "
                f"warning, not {describe(message)} and {describe(category)}"
            )
        step, flag = self._test(test, is_sticky=True)
        step.notice = steps.Notice(
            flag, message if callable(message) else message.__str__, category
        )
        self._add(step)

    def _scalar(self, function: object, body: Callable[[], None]) -> Launch:
        if not callable(function):
            raise StagingError(
                f"a graph needs a function of no arguments, not {describe(function)}"
            )
        on_host("recording a graph")
        keep_source(function)
        name, resolve = getattr(function, "__name__", "scalar"), self._context.storage.resolve
        code = _ScalarSpecialiser(lambda _: body(), name)
        launch = Launch(lambda: code.variant((UNIT,), None, resolve))
        self._bindings.add([launch])
        return launch

    def _test(
        self, test: Callable[[], Bool], *, is_sticky: bool = False
    ) -> tuple[Launch, Register]:
        """Stage a condition as a step that writes a flag. One that `is_sticky` stays set until the
        host clears it.
        """
        flag: Any = Global(bool)
        register_of(flag).name = "the condition"  # checkpoints leave out what has this name

        def decide() -> None:
            result = runtime.callee(test)()
            if result is None:
                raise StagingError("a graph's condition must return a Bool")
            holds = runtime.truth(result)
            flag.value = flag.value | holds if is_sticky else holds

        return self._scalar(test, decide), register_of(flag)

    @contextlib.contextmanager
    def _block(self, step: steps.Repeat | steps.When | steps.While) -> Iterator[None]:
        with self._collecting(_InBlock()) as step.body:
            yield
        self._add(step)
        self._open_when = step if isinstance(step, steps.When) else None

    def _must_be_entered(self, block: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Track a block until `with` enters it. Otherwise its steps would silently fall
        outside it."""

        @contextlib.contextmanager
        def entered() -> Iterator[None]:
            del self._unentered[block]
            with block:
                yield

        self._unentered[block], self._runner = here(), None
        return entered()

    def repeat(self, times: int) -> AbstractContextManager[None]:
        return self._must_be_entered(self._block(steps.Repeat(_count("times", times))))

    def when(self, test: Callable[[], Bool]) -> AbstractContextManager[None]:
        """A block that runs if `test()`, a function of globals, holds when it is reached."""
        return self._must_be_entered(self._block(steps.When(*self._test(test))))

    def otherwise(self) -> AbstractContextManager[None]:
        """A block that runs if the `when` block just before it does not."""
        return self._must_be_entered(self._otherwise())

    @contextlib.contextmanager
    def _otherwise(self) -> Iterator[None]:
        step = self._open_when
        if step is None:
            raise StagingError("graph.otherwise() must come straight after a graph.when() block")
        with self._collecting(_InBlock()) as body:
            yield
        step.otherwise, self._runner = body, None

    def loop_while(self, test: Callable[[], Bool], limit: int) -> AbstractContextManager[None]:
        """A block that repeats while `test()` holds. If it still does after `limit` turns, the
        run stops with a `KernelError`."""
        turns = _count("limit", limit)
        message = f"a loop's condition still holds after its limit of {turns} turns"
        message += f"\n{here().quote()}"
        return self._must_be_entered(self._block(steps.While(*self._test(test), turns, message)))

    def implicit(
        self,
        rows: Set[_R],
        x: Field[_R, _T],
        defect: Field[_R, _T],
        find_defect: Callable[[], None],
        adjoint: Callable[
            [Callable[[Set[_R], Field[_R, _T], Field[_R, _T]], None], Field[_R, _T], Field[_R, _T]],
            None,
        ],
        *,
        tolerance: float = 0.0,
    ) -> AbstractContextManager[None]:
        """A block that changes `x` on `rows` until `find_defect()` would leave `defect` zero there.

        It runs as its steps do. `gradient` ignores those, and records `adjoint(multiply, y, b)`,
        which must solve for `y` on `rows`. `multiply(rows, u, v)` applies the transpose of `A`,
        where `A` is minus the Jacobian of `defect` by `x`. `tolerance` is the relative error that
        the block may leave, which `Gradient.check` allows for.
        """
        store, context, data = self._store, self._context, as_set("graph.implicit", rows).__data__
        unknown, out = (keys.declared(context.storage, field) for field in (x, defect))
        is_real = all(isinstance(slot, Scalar) and slot.is_float for slot in unknown.slots)
        is_alike = out.table is unknown.table is data.rows.table and out.slots == unknown.slots
        if not (is_real and is_alike and out is not unknown and callable(adjoint)):
            raise SchemaError(
                f"graph.implicit takes a set, two of its table's fields of one type of floats, and "
                f"two functions, unlike {rows!r}, {x!r}, {defect!r} and {describe(adjoint)}"
            )
        if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < 1):
            raise DataError(f"tolerance is a number from 0 up to 1, not {tolerance!r}")

        def record(product: steps.Product, y: Column, b: Column) -> list[Step]:
            def multiply(_: Set[_R], u: Field[_R, _T], v: Field[_R, _T]) -> None:
                made = product(*(keys.declared(context.storage, field) for field in (u, v)))
                context.perform("a transposed product", _only_in_graphs, lambda: made)

            graph = Graph(store)
            graph.call(adjoint, multiply, field_for(y), field_for(b))
            return graph._steps()

        with self._collecting(_InBlock()) as found:
            self.call(find_defect)
        block = steps.Implicit(
            1,
            x=unknown,
            over=data.launch,
            defect=out,
            find_defect=found,
            adjoint=record,
            tolerance=float(tolerance),
        )
        return self._must_be_entered(self._block(block))

    def _steps(self) -> list[Step]:
        """What it runs."""
        return self._recorded()

    def _for_any_rows(self) -> Graph:
        """One that does the same, and stays right if its subsets are given other rows."""
        return self

    def _recorded(self) -> list[Step]:
        if len(self._blocks) > 1:
            raise StagingError("this graph is still being recorded. Leave its blocks first")
        for position in self._unentered.values():
            raise StagingError(
                f"this opens a block of a graph, so it needs `with`\n{position.quote()}\n"
                "Record the graph again, with the block's steps under it"
            )
        return self._blocks[0]

    def _ready(self) -> Runner:
        if self._runner is None or self._bindings.is_stale():
            self._runner = None  # even if what follows fails
            self._bindings.renew(steps.staged(self._recorded()))
            self._runner = Runner(self._context, self._steps())
        return self._runner

    def run(self) -> None:
        """Run every step. Inside `call`, it makes them part of that graph, as they are now."""
        due: list[steps.Notice] = []
        self._bindings.warn_of_changes()
        self._context.perform(
            "running a graph", lambda: self._ready().run(due), lambda: steps.copied(self._steps())
        )
        if isinstance(recording.recorder, _Into):
            recording.recorder.include(self)
        for notice in due:
            warnings.warn(notice.message(), notice.category, stacklevel=user_depth())

    __call__ = run

    def draw(self, form: Literal["text", "dot"] = "text") -> str:
        """The steps with their effects, as indented text or as source for Graphviz."""
        if form not in ("text", "dot"):
            raise DataError(f'a graph is drawn as "text" or "dot", not {form!r}')
        body = steps.inlined(self._steps())
        return "\n".join((drawing.dot if form == "dot" else drawing.text)(body))

    def explain(self) -> str:
        """The schedule of each native call: `+` is a fusion, and `|` a barrier that was dropped."""
        with self._context.access("explaining a graph"):
            calls = [segment.outline for segment in self._ready().segments if segment.ready()]
        lines = [line for outline in calls for line in ("one call", *("  " + x for x in outline))]
        return "\n".join(lines) or "every step is launched by itself"

    def __str__(self) -> str:
        return self.draw()


def store_of(graph: Graph) -> Store:
    return graph._store


def steps_of(graph: Graph) -> list[Step]:
    """What a finished graph has recorded."""
    return graph._steps()


def for_any_rows(graph: Graph) -> Graph:
    return graph._for_any_rows()


class _Into:
    """The recorder while a graph calls a function."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def include(self, inner: Graph) -> None:
        self._graph._bindings.include(inner._bindings)

    def record(self, context: Context, step: Callable[[], list[Step]]) -> None:
        if context is not self._graph._context:
            raise SchemaError("a graph can only touch the store that it was made for")
        new = step()
        self._graph._bindings.add(steps.staged(new))
        self._graph._add(*new)


def _only_in_graphs() -> None:
    raise StagingError("the transposed product is for the steps of `adjoint`, and cannot run alone")


def _count(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise DataError(f"{name} is a whole number from 0 up to 2**63, not {value!r}")
    return int(value)
