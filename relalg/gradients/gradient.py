"""The public `gradient` function and `Gradient` class."""

from __future__ import annotations

import copy
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from typing_extensions import override

from relalg.algebra import keys
from relalg.graphs.graph import Graph
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.context import Context
from relalg.runtime.steps import Step
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.source import here, user_depth
from relalg.staging.tracing.symbols import describe
from relalg.store import Store
from relalg.typed.fields import Field, field_for
from relalg.typed.globals import Global, global_for, global_kind, register_of
from relalg.typed.kinds import ScalarKind
from relalg.typed.relations import Relation
from relalg.typed.scalars import Real

if TYPE_CHECKING:
    from relalg.gradients.tape import Tape

_T = TypeVar("_T")
_R = TypeVar("_R", bound=Relation)
_F = TypeVar("_F", bound=Real)


class Gradient(Graph):
    """A graph that does what another does, and differentiates a loss. `gradient` makes one."""

    def __init__(
        self,
        store: Store,
        run: Graph | Callable[[], None],
        loss: Global[_F],
        wrt: Sequence[Field[Any, Any] | Global[Any]],
        *,
        memory: int | None = None,
    ) -> None:
        from relalg.gradients import counters  # only now, for the sake of start-up time
        from relalg.gradients.rules import Derivation

        super().__init__(store)
        self._loss, self._memory = _checked_loss(loss), checked_memory(memory)
        inputs = inputs_of(self._context, wrt)
        self._bindings.is_followed = False
        self.call(run)
        self._length = len(self._recorded())
        self._derivation = derivation = Derivation(self._context)
        self._results: dict[Column | Register, Any] = {}
        for target, thing in inputs.items():
            shadow = derivation.shadow(target)
            if isinstance(shadow, Column):
                self._results[target] = field_for(shadow)
            elif isinstance(thing, Global):
                self._results[target] = global_for(shadow, global_kind(thing))
        self._seed = counters.assign(derivation.shadow(self._loss), 1)
        self._made: tuple[list[object], Tape] | None = None
        if names := ", ".join(x.name for x in self._tape().unreached):
            message = f"{self._loss} does not depend on the starting value of {names}"
            warnings.warn(f"{message}, so that derivative is zero", stacklevel=user_depth())

    def _tape(self) -> Tape:
        """The derivative of the steps as they are staged now, and for the tables' present sizes."""
        from relalg.gradients.tape import Tape

        body = self._recorded()[: self._length]
        codes: list[object] = [step.stage() for step in steps.staged(body)]
        if self._made is None or self._made[0] != codes:
            tape = Tape(self._derivation, body, list(self._results), [self._loss], self._memory)
            self._made, self._runner = (codes, tape), None
            self._bindings.renew(steps.staged(self._recorded()))
        elif self._made[1].is_outgrown():
            self._runner = None
            self._made[1].schedule()
        return self._made[1]

    @override
    def _steps(self) -> list[Step]:
        tape = self._tape()
        return [self._seed, *tape.forward, *tape.backward, *self._recorded()[self._length :]]

    @override
    def _for_any_rows(self) -> Graph:
        from relalg.gradients.rules import Derivation

        self._tape()  # the copy shares the bindings, so it must not be the first to renew them
        other = copy.copy(self)
        other._derivation, other._made = Derivation(self._context, self._derivation), None
        other._derivation.knows_subsets = False
        return other

    @override
    def _ready(self) -> Runner:
        if self._made is not None and self._made[1].is_outgrown():
            self._runner = None
        return super()._ready()

    @overload
    def __getitem__(self, of: Field[_R, _T]) -> Field[_R, _T]: ...
    @overload
    def __getitem__(self, of: Global[_T]) -> Global[_T]: ...
    def __getitem__(self, of: Any) -> Any:
        """Where a run leaves the derivative of the loss by the value that `of` had at its start."""
        target = _target_of(self._context, of)
        if target not in self._results:
            names = ", ".join(x.name for x in self._results)
            raise SchemaError(f"this gradient is by {names}. Add {target} to its `wrt`")
        return self._results[target]

    def check(self) -> None:
        """Compare with finite differences, and raise VerificationError. The store is unchanged."""
        from relalg.gradients.differences import compare

        self._bindings.warn_of_changes()
        with self._context.access("checking a gradient"):
            compare(self._derivation, self._tape(), self._seed, self._loss, list(self._results))

    @override
    def explain(self) -> str:
        """What is saved and recomputed, and the memory that this takes. `draw` shows each step."""
        with self._context.access("explaining a gradient"):
            tape, names = self._tape(), ", ".join(x.name for x in self._results)
            heading = (
                f"gradient of {self._loss} by {names}, with {tape.size():,} bytes of saved values"
            )
            return "\n".join([heading, *(f"  {note}" for note in tape.notes())])


def gradient(
    store: Store,
    run: Graph | Callable[[], None],
    loss: Global[_F],
    wrt: Sequence[Field[Any, Any] | Global[Any]],
    *,
    memory: int | None = None,
) -> Gradient:
    """A graph `d` that leaves the store as `run` would, and sets `d[x]`, for each `x` of `wrt`, to
    the derivative of the final `loss` by the value that `x` had at the start.

    `run` is recorded as by `graph.call`. `memory` is the most bytes to spend on saved values.
    """
    return Gradient(store, run, loss, wrt, memory=memory)


def _target_of(context: Context, thing: object) -> Column | Register:
    if isinstance(thing, Global):
        return register_of(thing)
    if not isinstance(thing, Field):
        raise SchemaError(
            f"a gradient is by fields and globals, not by {describe(thing)}\n{here().quote()}\n"
            "To differentiate by a number, keep it in a Global"
        )
    return keys.declared(context.storage, thing)


def inputs_of(context: Context, wrt: object, role: str = "wrt") -> dict[Column | Register, Any]:
    """The fields and globals to differentiate by, once they are checked."""
    if not isinstance(wrt, Sequence) or isinstance(wrt, str) or not wrt:
        raise SchemaError(
            f"{role} is a list of one or more fields and globals, not {describe(wrt)}\n"
            + here().quote()
        )
    inputs = {_target_of(context, thing): thing for thing in wrt}
    for target, thing in inputs.items():
        if any(isinstance(slot, Table) or not slot.is_float for slot in target.slots):
            kind = target.kind if isinstance(target, Column) else global_kind(thing)
            raise SchemaError(
                f"{target} holds {kind}, and only floats have derivatives\n{here().quote()}\n"
                f"Leave it out of {role}, or keep its floats in a field or a global of their own"
            )
    return inputs


def _checked_loss(loss: object) -> Register:
    kind = global_kind(loss) if isinstance(loss, Global) else None
    if not (isinstance(loss, Global) and isinstance(kind, ScalarKind) and kind.type.is_float):
        given = describe(loss) if kind is None else f"one of {kind}"
        raise SchemaError(
            f"a loss is a Global of Float32 or Float64, not {given}\n{here().quote()}\n"
            "Sum what you measure into one, in a kernel"
        )
    return register_of(loss)


def checked_memory(memory: object) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, numbers.Integral) or int(memory) < 0:
        raise DataError(f"memory is a whole number of bytes, not {memory!r}\n{here().quote()}")
    return int(memory)
