"""The steps that a graph records: launches, joins, swaps, host calls and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Reserve
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.stage import Staged
from relalg.storage import versions as versioning
from relalg.storage.versions import Snapshot, Versioned


@dataclass(eq=False)
class Notice:
    """A warning that the host gives after a run in which a step has set the flag."""

    flag: Register
    message: Callable[[], str]
    category: type[Warning]


@dataclass(eq=False)
class Launch:
    """A kernel, a scalar step, a copy or a fill."""

    stage: Callable[[], Staged]  # the same result, until a name that the function read is rebound
    subset: Snapshot | None = None
    numbers: tuple[Any, ...] = ()
    versions: tuple[Versioned, ...] = ()  # of the rows that are frozen in it
    notice: Notice | None = None
    reserve: Reserve | None = None  # comes first, in a native call
    may_fuse: bool = True
    has_box: bool = False  # its code tests for the cells of a subset, in place of `subset`
    recover: Callable[[BaseException], None] | None = None  # called if its graph's run is stopped

    @property
    def ids(self) -> NDArray[np.int64] | None:
        return None if self.subset is None else self.subset.ids()


class JoinCode(Protocol):
    """A join and its indexes, staged for two sets."""

    @property
    def parts(self) -> Sequence[Staged]: ...
    @property
    def outputs(self) -> Sequence[tuple[str, Table]]:
        """Each table whose rows it replaces, after the verb that does so."""

    def run(self, numbers: Sequence[Any]) -> None: ...


@dataclass(eq=False)
class JoinStep:
    """A join. The host drives it."""

    name: str
    stage: Callable[[], JoinCode]  # as for a launch
    numbers: tuple[Any, ...]
    versions: tuple[Versioned, ...]


@dataclass(eq=False)
class Swap:
    a: Column
    b: Column


@dataclass(eq=False)
class OnHost:
    """Work for the host, such as a load or a copy of keys, which storage has to follow."""

    name: str
    run: Callable[[], None]
    target: Column | None = None
    source: Column | None = None
    versions: tuple[Versioned, ...] = ()


@dataclass(eq=False)
class Deactivate(OnHost):
    """Deletes all the cells of a sparse grid."""

    table: Table = field(kw_only=True)


@dataclass(eq=False)
class Repeat:
    times: int
    body: list[Step] = field(default_factory=list)


Product: TypeAlias = "Callable[[Column, Column], list[Step]]"
"""Makes the steps that set the second field to a matrix times the first."""


@dataclass(eq=False, kw_only=True)
class Implicit(Repeat):
    """A block that runs once, and solves for `x`. Only derivatives use the rest of it."""

    x: Column
    over: Callable[[Launch], Step]  # restricts a launch to the rows that are solved for
    defect: Column
    find_defect: list[Step]
    adjoint: Callable[[Product, Column, Column], list[Step]]
    tolerance: float


@dataclass(eq=False)
class When:
    test: Launch
    flag: Register
    body: list[Step] = field(default_factory=list)
    otherwise: list[Step] = field(default_factory=list)


@dataclass(eq=False)
class While:
    test: Launch
    flag: Register
    limit: int
    message: str
    body: list[Step] = field(default_factory=list)


Step: TypeAlias = Launch | JoinStep | Swap | OnHost | Repeat | When | While


def leaves(steps: list[Step]) -> Iterator[Launch | JoinStep | Swap | OnHost]:
    for step in steps:
        if isinstance(step, Implicit):
            yield from leaves(step.find_defect)
        if isinstance(step, When | While):
            yield step.test
        if isinstance(step, Repeat | When | While):
            yield from leaves(step.body + step.otherwise if isinstance(step, When) else step.body)
        else:
            yield step


def runs(steps: list[Step], times: int = 1) -> Iterator[tuple[Launch, int]]:
    """Each launch, and how often it runs. One that depends on a test counts once."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from runs(step.body, times * step.times)
        else:
            count = times if isinstance(step, Launch) else min(times, 1)
            yield from ((leaf, count) for leaf in leaves([step]) if isinstance(leaf, Launch))


def certain(steps: list[Step]) -> Iterator[Launch | JoinStep | Swap | OnHost]:
    """The leaves that every run reaches, in order. Those that it reaches again come twice."""
    for step in steps:
        if isinstance(step, Repeat):
            once = list(certain(step.body))
            yield from once + list(dict.fromkeys(once)) * (step.times > 1) if step.times else ()
        else:
            yield step.test if isinstance(step, When | While) else step


def staged(steps: list[Step]) -> list[Launch | JoinStep]:
    """The steps that have code."""
    return [step for step in leaves(steps) if isinstance(step, Launch | JoinStep)]


FROZEN = "a subset, a row or an array that is frozen in this graph"


def check(frozen: Sequence[Versioned]) -> None:
    versioning.check(frozen, FROZEN, "Record the graph again")


def copied(steps: list[Step]) -> list[Step]:
    """Steps that another graph can make its own."""
    copies = [replace(step) for step in steps]
    for step in copies:
        if isinstance(step, Repeat | When | While):
            step.body = copied(step.body)
        if isinstance(step, When | While):
            step.test = replace(step.test)
        if isinstance(step, When):
            step.otherwise = copied(step.otherwise)
        if isinstance(step, Implicit):
            step.find_defect = copied(step.find_defect)
    return copies


def inlined(steps: list[Step]) -> list[Step]:
    """The same leaves, with each implicit block replaced by its body."""
    made: list[Step] = []
    for step in steps:
        if isinstance(step, Implicit):
            made += inlined(step.body)
        elif isinstance(step, When):
            made.append(replace(step, body=inlined(step.body), otherwise=inlined(step.otherwise)))
        elif isinstance(step, Repeat | While):
            made.append(replace(step, body=inlined(step.body)))
        else:
            made.append(step)
    return made
