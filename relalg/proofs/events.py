"""The effects that symbolic execution records, each with the condition under which it happens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from relalg.proofs.terms import Term, exists, or_, substitute, variable
from relalg.staging import ir
from relalg.staging.ir.types import Column, Register

Place: TypeAlias = tuple[Column | Register, int]


class UndecidedError(Exception):
    """The prover gives up. The text says why."""


class GuardedRows(NamedTuple):
    """A set of rows: `row`, for all values of the `variables` that meet the `guard`."""

    variables: tuple[Term, ...]
    guard: Term
    row: Term


@dataclass(eq=False)
class Event:
    """An effect of one IR node. It happens once for all values of the `variables`, those of the
    enclosing loops, that meet the `guard`."""

    node: ir.Node
    variables: tuple[Term, ...]
    guard: Term
    args: tuple[Term, ...]
    turn: object = None  # one for each pass through a loop's body

    def at(self, values: Mapping[Term, Term]) -> Event:
        guard, *args = (substitute(term, values) for term in (self.guard, *self.args))
        variables = tuple(values.get(each, each) for each in self.variables)
        return Event(self.node, variables, guard, tuple(args), self.turn)

    def again(self) -> Event:
        """Copy the event with fresh variables, to stand for another turn of its loops."""
        return self.at({old: variable(old.sort, old.may_be) for old in self.variables})


@dataclass(eq=False)
class Creation:
    """A `Create`, whose one argument is the new row, and that row's values in the end."""

    event: Event
    values: dict[Place, Term] = field(default_factory=dict)


@dataclass
class Events:
    creations: list[Creation] = field(default_factory=list)
    deletes: list[Event] = field(default_factory=list)
    writes: dict[Place, list[Event]] = field(default_factory=dict)  # to old rows and globals
    yields: list[Event] = field(default_factory=list)
    stops: list[Event] = field(default_factory=list)  # aborts and failures
    overruns: list[Event] = field(default_factory=list)  # loops with more turns than were unrolled
    strays: list[Event] = field(default_factory=list)  # writes to rows of other turns of a loop


def any_of(events: Iterable[Event], test: Callable[[Event], Term] = lambda e: e.guard) -> Term:
    """Whether `test` holds for some event, at some values of its variables."""
    groups: dict[tuple[Term, ...], list[Term]] = {}
    for event in events:
        groups.setdefault(event.variables, []).append(test(event))
    return or_(*(exists(variables, or_(*tests)) for variables, tests in groups.items()))


def place_of(node: ir.LoadField | ir.StoreField | ir.LoadGlobal | ir.StoreGlobal) -> Place:
    return node.column if isinstance(
        node, ir.LoadField | ir.StoreField
    ) else node.register, node.slot
