"""Kernels: functions of one row, staged at first use and run over sets."""

from __future__ import annotations

import contextlib
import functools
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal

from typing_extensions import ParamSpec, TypeVar

from relalg.algebra import accesses, keys
from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Map, Set, data_of, map_of
from relalg.algebra.symbolic import isl_map
from relalg.frontend.parameters import Signature
from relalg.frontend.restagings import Restagings
from relalg.frontend.static_arguments import ArgumentKey, is_gone, object_in, weakly_held
from relalg.runtime.context import recording
from relalg.runtime.executor import Runnable
from relalg.runtime.launch import stamps_among
from relalg.runtime.steps import Launch
from relalg.staging.capture.convert import keep_source
from relalg.staging.errors import EffectError, StagingError
from relalg.staging.ir.types import Column, Table
from relalg.staging.stage import Staged, stage
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import active
from relalg.storage.versions import check
from relalg.typed.fields import Field, column_of
from relalg.typed.relations import Relation, redefinition
from relalg.typed.schemas import check_settable

if TYPE_CHECKING:
    import islpy

_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)  # else mypy infers Never for a generic body
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)

_MOST_VARIANTS = 256


class Kernel(Generic[_R_contra, _P]):
    """Call it with a set, and the function's other arguments, to run it for every row."""

    def __init__(self, body: Callable[..., None]) -> None:
        if not callable(body) or isinstance(body, Kernel):
            raise StagingError(f"@kernel goes on a function, not on a {describe(body)}")
        self._body, self._name = body, getattr(body, "__name__", type(body).__name__)
        self._signature = Signature(self._name, body)
        self._variants: dict[tuple[Table, ArgumentKey], list[Staged]] = {}
        self._sets = weakref.WeakSet[SetData]()  # those that hold plans of this kernel
        self._restagings = Restagings(self._name)
        self._token = object()  # names this kernel's plans, without keeping it alive
        weakref.finalize(self, _forget_plans, self._sets, self._token).atexit = False
        # Where each argument is a number, a field or a global: how many, and which are which.
        self._count = -1
        self._handles: list[int] | None = None
        self._numbers: list[int] = []
        keep_source(body)
        functools.update_wrapper(self, body, updated=())

    def __repr__(self) -> str:
        return f"<kernel {self._name}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined, no-any-return]

    def __call__(self, over: Set[_R_contra], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        # A launch like an earlier one takes a microsecond, so this path spares even calls.
        if len(args) == self._count and not (kwargs or active.trace or recording.recorder):
            key: tuple[int, ...] = ()
            plain: Sequence[Any] = args
            if self._handles:
                key = tuple([id(args[i]) for i in self._handles])
                plain = [args[i] for i in self._numbers]
            try:
                rows = over.__data__  # `data_of`, without the call
                plan, context = rows.plans[self._token][key], rows.context
            except (AttributeError, KeyError):
                pass
            else:
                with context.lock:
                    if not (context.loans or plan.guards.broken()) and (
                        plan.epoch == context.storage.epoch or plan.renew(rows.ids)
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
        return data_of(over)

    def _step(self, over: SetData, shape: ArgumentKey, numbers: Sequence[Any]) -> Launch:
        def staged(_kept: object = weakly_held(shape)) -> Staged:
            return self._staged(over.rows.table, shape, over.context.storage.resolve)

        staged()  # a mistake should show now, and not at the first run
        check(over.stamps, "this set")
        return Launch(
            staged,
            over.subset,
            tuple(numbers),
            over.stamps + stamps_among(numbers),
        )

    def explain(
        self,
        over: Set[_R_contra],
        /,
        *args: Any,
        code: Literal["ir", "llvm", "assembly", "cuda", "wgsl"] | None = None,
        **kwargs: Any,
    ) -> str:
        """Its effects, stencil, layouts, scatter strategy and vector width; or else its `code`.

        Nothing is run. Arguments that are all plain numbers may be left out.
        """
        rows = self._data_of(over)
        with self._inspected(rows, args, kwargs) as staged:
            return rows.context.executor.explain(staged, rows.ids, code)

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
        context, plain = over.context, self._signature.plain()
        args = tuple(kind() for kind in plain) if plain and not args and not kwargs else args
        shape, _ = self._signature.split(context, args, kwargs)
        with context.access("inspecting a kernel") as storage:
            yield self._staged(over.rows.table, shape, storage.resolve)

    def _plan(self, over: SetData, shape: ArgumentKey) -> Runnable:
        context, plan = (
            over.context,
            over.plans.get(self._token, {}).get(shape),
        )
        if plan is None or plan.guards.broken() or not plan.renew(over.ids):
            staged = self._staged(over.rows.table, shape, context.storage.resolve)
            self._sets.add(over)
            self._drop_orphans(over)
            if plan is None and (kind := object_in(shape)) is not None:
                shapes = [key for key in over.plans[self._token] if isinstance(key, ArgumentKey)]
                self._restagings.note_objects(kind, sum(object_in(x) is kind for x in shapes) + 1)
            plan = over.plans[self._token][shape] = context.executor.plan(staged, over.ids)
        handles = self._signature.handles(shape)
        if handles is not None and self._handles in (None, handles):
            numbers = [i for i in range(len(shape.shapes)) if i not in handles]
            self._handles, self._numbers, self._count = handles, numbers, len(shape.shapes)
            over.plans[self._token][tuple(map(id, weakly_held(shape)))] = plan
        return plan

    def _drop_orphans(self, over: SetData) -> None:
        """Drop the plans whose variants have gone, since they hold memory."""
        plans = list(over.plans.get(self._token, {}).items())
        kept = [
            plan
            for key, plan in plans
            if over.context.executor.keeps_plan(
                is_cached=(over.rows.table, key) in self._variants,
                is_reachable=isinstance(key, ArgumentKey) and not is_gone(key),
            )
        ]
        over.plans[self._token] = {key: plan for key, plan in plans if plan in kept}

    def _staged(
        self, table: Table, shape: ArgumentKey, resolve: Callable[[Table], Table]
    ) -> Staged:
        known = self._variants.get((table, shape), [])
        for staged in known:
            if all(resolve(declared) is meant for declared, meant in staged.tables.items()):
                changed = staged.guards.broken()
                if changed is None:
                    return staged
                known = [other for other in known if other is not staged]
                self._restagings.note(changed)
        wanted = self._signature.relation()
        if wanted is not None and not issubclass(table.relation, wanted):
            raise StagingError(
                f"{self._name} runs over rows of {wanted.__name__}, not of {table}"
                + redefinition(wanted, table.relation)
            )
        build = functools.partial(self._signature.build, shape)
        staged = stage(self._name, self._body, table, build, resolve)
        check_primary_keys(staged)
        for thing in weakly_held(shape) if (table, shape) not in self._variants else ():
            weakref.finalize(thing, _forget_dropped, weakref.ref(self)).atexit = False
        kept = list(self._variants.items())[-_MOST_VARIANTS:]
        self._variants = dict(kept) | {(table, shape): [*known, staged]}
        return staged


def check_primary_keys(staged: Staged) -> None:
    for access in staged.effects.accesses:
        if access.changes and isinstance(column := access.target, Column):
            check_settable(column, f"\n{access.position.quote()}")
            relation = column.table.relation
            names = getattr(relation, "__primary_key__", ())
            if any(column_of(getattr(relation, name)) is column for name in names):
                raise EffectError(
                    f"{staged.program.name} writes {column}, which is part of a primary key\n"
                    f"{access.position.quote()}\nMerge finds a row by that key, so only the join "
                    "that makes the row, or a load, may set it. Write to another field"
                )


def _forget_plans(sets: Iterable[SetData], token: object) -> None:
    for over in list(sets):
        over.plans.pop(token, None)


def _forget_dropped(reference: weakref.ref[Kernel[Any, ...]]) -> None:
    """The collector may call this at any time, so it replaces dicts and changes none."""
    kernel = reference()
    if kernel is not None:
        variants = list(kernel._variants.items())
        kernel._variants = {key: known for key, known in variants if not is_gone(key[1])}
        for over in list(kernel._sets):
            kernel._drop_orphans(over)


def kernel(body: Callable[Concatenate[_Own, _Rest], None]) -> Kernel[_Own, _Rest]:
    """Make a kernel of a function whose first parameter is a row."""
    return Kernel(body)
