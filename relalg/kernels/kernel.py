"""The public `Kernel` class and the `@kernel` decorator.

A kernel is a function of one row, which is staged at first use and run over sets. `__call__` is the
fast path, which reuses a cached plan. `_launch` is the general one.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, TypeAlias

from typing_extensions import ParamSpec, TypeVar

from relalg.algebra import accesses, keys
from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Map, Set, map_of
from relalg.algebra.symbolic import isl_map
from relalg.frontend.specialiser import Decorated, specialiser_of
from relalg.frontend.static_arguments import ArgumentKey, object_in, weakly_held
from relalg.kernels.variants import DerivedSpecialiser, KernelPass, KernelSpecialiser
from relalg.runtime.context import recording
from relalg.runtime.executor import Runnable
from relalg.runtime.launch import versions_among
from relalg.runtime.steps import Launch, Step
from relalg.staging.errors import StagingError
from relalg.staging.stage import Staged
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import active
from relalg.storage.versions import check
from relalg.typed.fields import Field
from relalg.typed.relations import Relation

if TYPE_CHECKING:
    import islpy

_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)  # else mypy infers Never for a generic body
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
Code: TypeAlias = Literal["ir", "llvm", "assembly", "cuda", "wgsl"]


class Kernel(Decorated[KernelSpecialiser], Generic[_R_contra, _P]):
    """Call it with a set, and the function's other arguments, to run it for every row."""

    _decorator, _new_specialiser = "kernel", KernelSpecialiser

    def __init__(self, body: Callable[..., None]) -> None:
        if not callable(body) or isinstance(body, Kernel):
            raise StagingError(f"@{self._decorator} goes on a function, not on a {describe(body)}")
        self._adopt(self._new_specialiser(body))

    def _adopt(self, specialiser: KernelSpecialiser) -> None:
        super().__init__(specialiser)
        self._name, self._token = specialiser.name, specialiser.token
        self._signature = specialiser.signature
        # Where each argument is a number, a field or a global: how many, and which are which.
        self._count = -1
        self._handles: list[int] | None = None
        self._numbers: list[int] = []

    def __repr__(self) -> str:
        return f"<{self._decorator} {self._name}>"

    def __call__(self, over: Set[_R_contra], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        # A launch like an earlier one takes a microsecond, so this path avoids even function calls.
        if len(args) == self._count and not (kwargs or active.trace or recording.recorder):
            key: tuple[int, ...] = ()
            plain: Sequence[Any] = args
            if self._handles:
                key = tuple([id(args[i]) for i in self._handles])
                plain = [args[i] for i in self._numbers]
            try:
                rows = over.__data__
                plan, context = rows.plans[self._token][key], rows.context
            except (AttributeError, KeyError):
                pass
            else:
                with context.lock:
                    if not (context.loans or plan.guards.broken()) and (
                        plan.epoch == context.storage.epoch or rows.renews(plan)
                    ):
                        try:
                            return plan.run(*plain)
                        except (struct.error, TypeError):  # a bad number; nothing has run
                            pass
        return self._launch(self._data_of(over), args, kwargs)

    def _launch(self, over: SetData, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        context = over.context
        shape, numbers = self._signature.split(context, args, kwargs)
        context.perform(
            "a launch",
            lambda: self._plan(over, shape).run(*numbers),
            lambda: [self._step(over, shape, numbers)],
        )

    def _data_of(self, over: object) -> SetData:
        if active.trace is not None:
            raise StagingError(
                f"the kernel {self._name} is launched inside a kernel. Make what they share a "
                "plain function, with no decorator"
            )
        if not isinstance(over, Set):
            given = (
                f"a class. Use store.all({over.__name__})"
                if isinstance(over, type)
                else describe(over)
            )
            raise StagingError(f"{self._name} runs over a set of rows, not over {given}")
        return over.__data__

    def _step(self, over: SetData, shape: ArgumentKey, numbers: Sequence[Any]) -> Step:
        """Make the step that a graph records for this launch."""

        def staged(_kept: object = weakly_held(shape)) -> Staged:
            return self._staged(over, shape)

        staged()  # a mistake should show now, and not at the first run
        check(over.versions, "this set")
        return over.launch(Launch(staged, None, tuple(numbers), versions_among(numbers)))

    def explain(
        self,
        over: Set[_R_contra],
        /,
        *args: Any,
        code: Code | None = None,
        **kwargs: Any,
    ) -> str:
        """Its effects, stencil, layouts, scatter strategy and vector width; or else its `code`.

        Nothing is run. Arguments that are all plain numbers may be left out.
        """
        rows = self._data_of(over)
        with self._inspected(rows, args, kwargs) as staged:
            return rows.explain(staged, code)

    def reads(
        self: Kernel[_A, ...], over: Set[_A], field: Field[_B, Any], /, *args: Any, **kwargs: Any
    ) -> Map[_A, _B]:
        """Each row of `over`, paired with the rows at which it may read or reduce `field`.

        Nothing is run, and every branch counts as taken. Further arguments are as for `explain`.
        """
        return self._map("reads", self._data_of(over), field, args, kwargs)

    def writes(
        self: Kernel[_A, ...], over: Set[_A], field: Field[_B, Any], /, *args: Any, **kwargs: Any
    ) -> Map[_A, _B]:
        """Like `reads`, for the rows at which it may write or reduce `field`."""
        return self._map("writes", self._data_of(over), field, args, kwargs)

    def isl_reads(
        self, over: Set[_R_contra], field: Field[Any, Any], /, *args: Any, **kwargs: Any
    ) -> islpy.Map:
        """`reads` on grids, as constraints on the cells' coordinates. It needs the extra `isl`."""
        return self._isl_map("reads", self._data_of(over), field, args, kwargs)

    def isl_writes(
        self, over: Set[_R_contra], field: Field[Any, Any], /, *args: Any, **kwargs: Any
    ) -> islpy.Map:
        """`writes` on grids, as constraints on the cells' coordinates. It needs the extra `isl`."""
        return self._isl_map("writes", self._data_of(over), field, args, kwargs)

    def _map(
        self, verb: accesses.Verb, over: SetData, field: object, args: Any, kwargs: Any
    ) -> Map[Any, Any]:
        with self._inspected(over, args, kwargs) as staged:
            storage = over.context.storage
            column = keys.declared(storage, field)
            paths = accesses.paths_of(staged, column, verb)
            held = accesses.reached(storage, over.rows, over.listed(), paths)
            return map_of(
                over.context,
                over.rows,
                storage.rows(column.table),
                held,
            )

    def _isl_map(
        self, verb: accesses.Verb, over: SetData, field: object, args: Any, kwargs: Any
    ) -> islpy.Map:
        with self._inspected(over, args, kwargs) as staged:
            storage = over.context.storage
            column = keys.declared(storage, field)
            paths = accesses.paths_of(staged, column, verb)
            return isl_map(
                storage,
                over.rows,
                over.ids,
                paths,
                storage.rows(column.table),
            )

    @contextlib.contextmanager
    def _inspected(
        self, over: SetData, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[Staged]:
        """Stage the kernel for a report, and hold the store while that is made."""
        context, plain = over.context, self._signature.plain()
        args = tuple(kind() for kind in plain) if plain and not args and not kwargs else args
        shape, _ = self._signature.split(context, args, kwargs)
        with context.access("inspecting a kernel"):
            yield self._staged(over, shape)

    def _staged(self, over: SetData, shape: ArgumentKey) -> Staged:
        return self._specialiser.variant((over.rows.table,), shape, over.context.storage.resolve)

    def _plan(self, over: SetData, shape: ArgumentKey) -> Runnable:
        """Find or make the plan for these arguments, and register it for the fast path if
        possible."""
        plan = over.plans.get(self._token, {}).get(shape)
        if plan is None or plan.guards.broken() or not over.renews(plan):
            staged = self._staged(over, shape)
            self._specialiser.sets.add(over)
            self._specialiser.drop_orphans(over)
            if plan is None and (kind := object_in(shape)) is not None:
                shapes = [key for key in over.plans[self._token] if isinstance(key, ArgumentKey)]
                count = sum(object_in(x) is kind for x in shapes) + 1
                self._specialiser.restagings.note_objects(kind, count)
            plan = over.plans[self._token][shape] = over.plan(staged)
        handles = self._signature.handles(shape)
        if handles is not None and self._handles in (None, handles):
            numbers = [i for i in range(len(shape.shapes)) if i not in handles]
            self._handles, self._numbers, self._count = handles, numbers, len(shape.shapes)
            over.plans[self._token][tuple(map(id, weakly_held(shape)))] = plan
        return plan


def kernel(body: Callable[Concatenate[_Own, _Rest], None]) -> Kernel[_Own, _Rest]:
    """Make a kernel of a function whose first parameter is a row."""
    return Kernel(body)


def derived_kernel(source: Kernel[_A, _P], name: str, transform: KernelPass) -> Kernel[_A, _P]:
    """A kernel with the same arguments, which runs what a pass makes of the source's program."""
    new: Kernel[_A, _P] = object.__new__(Kernel)
    new._adopt(DerivedSpecialiser(specialiser_of(source), name, transform))
    return new
