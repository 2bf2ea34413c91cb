"""The interface through which each kind of step is differentiated."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, overload

from relalg.runtime import moves
from relalg.runtime.context import Context
from relalg.runtime.steps import Launch, Step
from relalg.staging.ir.types import Column, Register, Scalar, Table, stored_as
from relalg.typed.kinds import KeyKind, Kind, Product, kind_of
from relalg.typed.scalars import Int32

_T = TypeVar("_T")


class HostState(ABC):
    """State outside fields and globals that steps read and change, such as a table's rows.

    It has no derivative. It is saved and restored as a field is, but by the host. Rules that mean
    the same state must name the same object: see `Derivation.once`.
    """

    name: str

    @abstractmethod
    def save(self) -> Callable[[], None]:
        """Copy it, and give the function that puts the copy back."""

    @abstractmethod
    def size(self) -> int:
        """About how many bytes a copy takes now."""

    def in_place_of(self, target: Target, saved: Targets) -> Target | None:
        """For a table's rows: what to save for a target, if anything beyond the other `saved`."""
        return target


Data: TypeAlias = Column | Register
Target: TypeAlias = Data | HostState
Targets: TypeAlias = frozenset[Target]


@dataclass(frozen=True)
class Adjoint:
    """The steps that turn the adjoints of a step's results into those of its inputs.

    They change only shadows, and scratch of the rule's own.
    """

    steps: Sequence[Step] = ()
    before: Targets = frozenset()  # what `steps` read, as it was before the step
    first: Sequence[Step] = ()  # these run earlier, before the step's changes are undone
    after: Targets = frozenset()  # what `first` reads, as the step left it


class Rule(ABC):
    """What differentiation knows of one step. That may be a whole block, such as a solve."""

    name: str
    reads: Targets
    """All that running it depends on, other than a value that it only reduces into or keeps."""
    changes: Targets
    overwrites: Targets = frozenset()
    """Those of `changes` that it writes in every slot of every row of their table."""
    rows: Targets = frozenset()
    """The rows of the changing tables that it uses. They are restored for any adjoint."""
    sources: Mapping[Target, Targets]
    """For a target that it changes, those on whose earlier values the new one depends
    differentiably. A target is its own source if any of its old value may survive."""

    @abstractmethod
    def forward(self, *, again: bool) -> list[Step]:
        """The step itself. When it is run `again`, it gives the same bits and prints nothing."""

    @abstractmethod
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        """Make the adjoint, or raise an error that quotes the user's line.

        The shadows of `useful`, which are among `changes`, hold the adjoints of the new values.
        Afterwards those of `wanted` must hold the adjoints of the old values, on every row. The
        shadow of a wanted target that the step only reads is added to. Those of `fresh`, which are
        among `wanted`, hold garbage that stands for zero: see `Derivation.zeros`. Any other shadow
        of a changed target may be left with garbage.
        """

    def can_redirect(self, column: Column) -> bool:
        """Whether `redirected` can write this field's new values elsewhere."""
        return False

    def redirected(self, instead: Mapping[Column, Column], *, again: bool) -> list[Step]:
        """Like `forward`, but it leaves some fields alone, and writes others in their place."""
        return self.forward(again=again)

    def subset_for(self, column: Column) -> Launch | None:
        """The launch on whose subset alone the step reads and changes a field, if there is one."""
        return None


class Derivation:
    """What the rules of one gradient share: the store, the shadows, and the code made so far.

    A target's shadow is a hidden field or global with the same slots, which holds its adjoint.
    """

    def __init__(self, context: Context, outer: Derivation | None = None) -> None:
        """That of a tape inside another may share the `outer` one's shadows, and nothing else."""
        self.context = context
        self.knows_subsets: bool = outer.knows_subsets if outer else True  # an export does not
        self.noise = 0.0  # the relative error that solves may leave in the results
        self.is_backward = Register.zeros("going backwards", Scalar.BOOL)  # set if it undoes any
        self.preparations: list[Step] = []  # they fill hidden fields, before a run's other steps
        self._made: dict[Hashable, Any] = {}
        self._order: dict[Target, int] = {}
        self._shadows: dict[Target, Data] = outer._shadows if outer else {}
        self.changing: Mapping[Table, HostState] = {}  # the tables whose rows the steps change

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """`make()`, which is kept, so that equal steps share their compiled code."""
        if key not in self._made:
            self._made[key] = make()
        found: _T = self._made[key]
        return found

    def meet(self, targets: Iterable[Target]) -> None:
        """Give targets their places in `ordered`, which otherwise goes by their names."""
        for target in targets:
            self._order.setdefault(target, len(self._order))

    def ordered(self, targets: Collection[Target]) -> list[Target]:
        """In an order that is the same in every process, as a set's is not."""
        self.meet(sorted((x for x in targets if x not in self._order), key=lambda x: x.name))
        return sorted(targets, key=self._order.__getitem__)

    def to_save(self, targets: Collection[Target]) -> list[Target]:
        """What to save so as to restore some targets, in order."""
        found, every = self.ordered(targets), frozenset(targets)
        for rows in self.changing.values():
            found = [y for x in found if (y := rows.in_place_of(x, every))]
        return found

    def is_shadow(self, target: Target) -> bool:
        return target in self._shadows.values()

    @overload
    def shadow(self, target: Column) -> Column: ...
    @overload
    def shadow(self, target: Register) -> Register: ...
    @overload
    def shadow(self, target: Target) -> Data: ...
    def shadow(self, target: Target) -> Data:
        assert not isinstance(target, HostState)
        if target not in self._shadows:
            self._shadows[target] = twin(target, f"d[{target}]")
        return self._shadows[target]

    def spare(self, column: Column) -> Column:
        """A field for a program to write in another's place, before the two are swapped."""
        return self.once(("spare", column), lambda: replace(column, name=f"spare {column}"))

    def zeros(self, targets: Collection[Target]) -> list[Step]:
        """The steps that set the shadows of some targets to zero."""
        return [self._zero(self.shadow(target)) for target in self.ordered(targets)]

    def _zero(self, shadow: Data) -> Step:
        return self.once(("zero", shadow), lambda: moves.clear(shadow))


def twin(target: Data, name: str) -> Data:
    """A hidden field or global like another. It has integers in place of keys."""
    if isinstance(target, Register):
        return Register(name, target.slots, tuple(x.dtype.type(0) for x in target.slots))
    slots = tuple(map(stored_as, target.slots))
    return Column(name, target.table, slots, _without_keys(target.kind))


def _without_keys(kind: Kind) -> Kind:
    if isinstance(kind, Product) and any(isinstance(leaf, KeyKind) for leaf in kind.leaves):
        return Product(tuple, tuple(map(_without_keys, kind.parts)), (len(kind.parts),))
    return kind_of(Int32) if isinstance(kind, KeyKind) else kind


def has_keys(target: Target) -> bool:
    return isinstance(target, Column) and any(isinstance(x, Table) for x in target.slots)


def has_floats(target: Target) -> bool:
    return not isinstance(target, HostState) and any(stored_as(x).is_float for x in target.slots)
