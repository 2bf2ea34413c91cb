"""The adjoint of a launch: programs that start from the state before it, and change only shadows.

A read of another row becomes `+=` into its shadow, and a `+=` becomes a read of the shadow. The
shadow of what a row writes for itself is replaced. So the adjoint races no more than the launch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.analysis.effects import check_races, effects_of
from relalg.staging.analysis.sparse import is_sparse
from relalg.staging.derivatives.activity import Activity, Load, Store
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.flows import (
    Target,
    load_like,
    store_like,
    target_of,
    with_local_state,
)
from relalg.staging.derivatives.loops import Sweep
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.primal import Copy
from relalg.staging.derivatives.reductions import Reduced
from relalg.staging.derivatives.reverse import Reversal
from relalg.staging.derivatives.rounding import with_fixed_rounding
from relalg.staging.derivatives.structured import zero
from relalg.staging.derivatives.terms import Term
from relalg.staging.errors import StagingError
from relalg.staging.ir.liveness import without_dead_loops
from relalg.staging.ir.types import Table
from relalg.staging.passes.activation import within_active_cells
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.unmark import unmarked


class Pass(NamedTuple):
    """A program for the launch's own rows and parameters, or else for the whole table `over`."""

    program: ir.Program
    over: Table | None = None


class Adjoint(NamedTuple):
    passes: tuple[Pass, ...]
    reads: frozenset[Target]  # what must be as it was before the launch
    scratch: tuple[Target, ...]  # what the passes fill for each other


def adjoint_of(
    program: ir.Program,
    shadows: Mapping[Target, Target],
    varied: Collection[Target],
    useful: Collection[Target],
    *,
    keeps_markers: bool = False,
) -> Adjoint:
    """Given adjoints in the shadows of the `useful` targets, leave them in those of the `varied`.

    The former are of values after the launch, and the latter of values before it. The shadow of a
    varied target that the launch only reads or reduces must be valid, if only as zeros. That of a
    target which is not varied is never written. Only with `keeps_markers` can the passes be
    differentiated in their turn, and only without can a device run them.
    """
    body, state = with_local_state(with_fixed_rounding(program))
    nodes = list(ir.walk(body))
    loads = [x for x in nodes if isinstance(x, Load) and target_of(x) in varied and is_real(x.type)]
    stores = [x for x in nodes if isinstance(x, Store) and is_real(x.args[-1].type)]
    stores = [x for x in stores if target_of(x) in useful]
    activity = Activity(body, loads, stores)
    reduced: dict[Target, Reduced] = {}
    for store in stores:
        target, is_wanted = target_of(store), store in activity.active or target_of(store) in varied
        if store.reduction not in (None, "add") and is_wanted and target not in reduced:
            _refuse_activation(program, store)
            reduced[target] = Reduced(store, shadows[target], is_varied=target in varied)

    (sweep := Sweep(activity, code := Draft())).write(body, None)
    memory = _Shadows(program, shadows, state, reduced, loads)
    Reversal(sweep, memory).run(body, (), ())
    ignored = {x for x in loads if target_of(x) in state} - memory.replaced
    _clear(code, body, ignored, shadows)

    main = dataclasses.replace(program, name=f"adjoint of {program.name}", body=code.finished())
    passes = [Pass(main)]
    if reduced:
        # Each pass must round alike, to find the same values among the extremes.
        main = dataclasses.replace(main, contracts=False)
        passes = [*_before(main, activity, body, reduced), Pass(main)]
    passes = [Pass(_tidied(x.program, keeps_markers=keeps_markers), x.over) for x in passes]
    passes = [x for x in passes if x.program.body]
    scratch = tuple(x for each in reduced.values() for x in each.scratch)
    read = {a.target for x in passes for a in effects_of(_runnable(x.program)).accesses}
    return Adjoint(tuple(passes), frozenset(read - {*shadows.values(), *scratch}), scratch)


def _refuse_activation(program: ir.Program, store: Store) -> None:
    if is_sparse(store.args[0].type) and store.args[0] is not program.row:
        raise StagingError(
            f"{program.name} cannot be differentiated, since it reduces into a sparse grid with "
            f"{store.reduction}\n{store.position.quote()}\nOnly += has a derivative there"
        )


class _Shadows:
    def __init__(
        self,
        program: ir.Program,
        shadows: Mapping[Target, Target],
        state: Collection[Target],
        reduced: Mapping[Target, Reduced],
        loads: Sequence[Load],
    ) -> None:
        self._shadows, self._state, self._reduced = shadows, state, reduced
        far = (x for x in loads if x.args[:1] != (program.row,) and program.kind != "scalar")
        self._shared = {target_of(x) for x in far}
        self.replaced: set[Load] = set()

    def seed(self, copy: Copy, store: Store, place: Sequence[ir.Value]) -> Term:
        target = target_of(store)
        if target in self._reduced:
            return self._reduced[target].share(copy.code, store, place, copy.get(store.args[-1]))
        return Term(copy.code.emit(load_like(store, self._shadows[target], place)))

    def deposit(self, code: Draft, load: Load, place: Sequence[ir.Value], value: ir.Value) -> None:
        target, shadow = target_of(load), self._shadows[target_of(load)]
        if target in self._shared:
            code.emit(store_like(load, shadow, (*place, value), "add"))
            return
        old = load_like(load, shadow, place)
        if target in self._state:
            self.replaced.add(load)
            if isinstance(value, Load) and _slot(value) == _slot(old):  # as after `x += y`
                return
        else:
            value = code.op("add", code.emit(old), value)
        code.emit(store_like(load, shadow, (*place, value)))


def _slot(load: Load) -> object:
    return type(load), target_of(load), getattr(load, "slot", load), load.args


def _clear(
    code: Draft, body: ir.Block, loads: Collection[Load], shadows: Mapping[Target, Target]
) -> None:
    """Zero the shadows of the slots that a row overwrites, and whose old values do not count."""
    for node in body:
        inside = [x for x in ir.walk((node,)) if isinstance(x, Load) and x in loads]
        for load in inside:
            shadow = shadows[target_of(load)]
            if load is node:
                code.emit(store_like(load, shadow, (*load.args, zero(load.type))))
                continue
            with code.each(node.args[0], node.args[1]) as (inner, index):
                inner.emit(store_like(load, shadow, (*load.args[:-1], index, zero(load.type))))


def _before(
    main: ir.Program, activity: Activity, body: ir.Block, reduced: Mapping[Target, Reduced]
) -> list[Pass]:
    """The passes that find what each term of a product, a minimum or a maximum counts for."""

    def survey(name: str, *, is_second: bool) -> Pass:
        def on_store(code: Draft, store: Store, args: Sequence[ir.Value]) -> None:
            if (found := reduced.get(target_of(store))) and is_real(args[-1].type):
                found.survey(code, store, args, is_second=is_second)

        (copy := Copy(activity, Draft())).on_store = on_store
        copy.write(body, None)
        name = f"{name} for the {main.name}"
        return Pass(dataclasses.replace(main, name=name, body=copy.code.finished()))

    starts, ends = zip(*((x.start(), x.finish()) for x in reduced.values()), strict=True)
    surveys = survey("reductions", is_second=False), survey("counts", is_second=True)
    return [*(Pass(x, x.table) for x in starts), *surveys, *(Pass(x, x.table) for x in ends)]


@ir_pass
def _runnable(program: ir.Program) -> ir.Program:
    return dataclasses.replace(program, body=without_dead_loops(unmarked(program.body)))


@ir_pass
def _tidied(program: ir.Program, *, keeps_markers: bool) -> ir.Program:
    live = dataclasses.replace(program, body=without_dead_loops(program.body))
    program = eliminate_common_values(live if keeps_markers else _runnable(live))
    program = within_active_cells(
        dataclasses.replace(program, body=without_dead_loops(program.body))
    )
    if program.kind != "scalar":
        check_races(program.name, effects_of(_runnable(program)))
    return program
