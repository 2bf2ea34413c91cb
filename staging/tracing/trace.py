"""The trace: collects the nodes that symbolic values emit while a function is staged."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from relalg.staging import ir
from relalg.staging.analysis.effects import Access
from relalg.staging.errors import StagingError
from relalg.staging.ir import operations
from relalg.staging.ir.array_values import Entry, LoadSlot, StoreSlot, Tabulate
from relalg.staging.ir.markers import MARKERS
from relalg.staging.ir.types import NO_ROW, Register, Scalar, Table, Type
from relalg.staging.source import Position, here
from relalg.staging.tracing.objects import Objects
from relalg.staging.tracing.reads import PythonReads

MAX_NODES = 200_000
MAX_DEPTH = 120
_LOOP_WORK = 32  # what a counted loop adds to its body, once a back end has unrolled it in part

_LOADS = ir.LoadField, ir.LoadGlobal, ir.Require, ir.Read, ir.Assign, Entry, LoadSlot, Tabulate
_FREE = *_LOADS, *MARKERS
_N = TypeVar("_N", bound=ir.Node)
Facts: TypeAlias = frozenset[Hashable]
"""The access paths of the nullable keys that are known not to be None."""


class Restage(BaseException):
    """The hints have grown: stage the function again. No `except Exception` may stop this."""


class TooLargeError(StagingError):
    """A kernel passes a limit on its size."""


class MustUnrollError(StagingError):
    """A `range` was tried as a real loop, which would not compute what Python does."""


class Auxiliary(Protocol):
    """A structure that the library keeps beside a store's fields, and that kernels use."""

    @property
    def name(self) -> str: ...
    @property
    def tables(self) -> Sequence[Table]: ...

    @property
    def adapt(self) -> Callable[[ir.Program], ir.Program]:
        """The pass to run on the traced program, once that has passed the race check."""


@dataclass(eq=False)
class Draft:
    """A block still open to additions. A draft among the items is spliced in."""

    items: list[ir.Node | Draft | tuple[ir.Node, tuple[Draft, ...]]] = field(default_factory=list)
    born: int = field(default_factory=ir.tick)
    repeats: bool = False  # it is a loop's body

    def freeze(self) -> ir.Block:
        nodes: list[ir.Node] = []
        for item in self.items:
            if isinstance(item, Draft):
                nodes += item.freeze()
            elif isinstance(item, tuple):
                blocks = tuple(draft.freeze() for draft in item[1])
                nodes.append(dataclasses.replace(item[0], blocks=blocks))
            else:
                nodes.append(item)
        return tuple(nodes)


@dataclass
class Edge:
    """One way into a merge point. Its draft is filled when all the edges' forms are known."""

    draft: Draft
    values: Sequence[Any]
    facts: Facts
    jumps: bool
    direct: bool  # under no branch or loop that the merge point is not under


class Arrivals:
    """The paths that have reached a merge point so far. `MergePoint` merges their values."""

    def __init__(self) -> None:
        self.born = ir.tick()
        self.edges: list[Edge] = []

    @property
    def is_trivial(self) -> bool:
        """Whether every row comes the same way, so that there is nothing to merge."""
        return len(self.edges) == 1 and self.edges[0].direct


@dataclass
class Hints:
    """What earlier attempts to stage the same function have learnt."""

    unrolled: dict[Position, str] = field(default_factory=dict)  # why a range cannot be rolled
    suspects: dict[Position, set[Position]] = field(default_factory=dict)  # the ranges round those
    costly: set[Hashable] = field(default_factory=set)  # the sites of short ranges to roll
    forgetful: set[Position] = field(default_factory=set)  # builders' loops that undo a key's test
    variables: dict[tuple[int, Position], Any] = field(default_factory=dict)  # each Var's form
    never_selects: bool = False  # a computed index is one access, even into a small value
    # Where it turned out, and why, that values must stay in scalars and short ranges unrolled.
    plain: tuple[Position, str] | None = None
    printed: list[object] = field(default_factory=list)  # the lines that staging has printed


@dataclass
class Turn:
    """How far an open unrolled loop has got."""

    position: Position
    work: int  # the trace's, when the loop began
    number: int = 0  # of turns that have ended
    is_on_trial: bool = False  # its turns may yet be forgotten, so changes to Python must be seen
    copies: int = 1  # of its body, if it is a range that is sure to stay unrolled


class Trace:
    """The state of one attempt to stage a function: its open blocks, and what is known in them."""

    def __init__(self, resolve: Callable[[Table], Table], hints: Hints) -> None:
        self.resolve = resolve  # the table of the store that stands for a declared one
        self.hints = hints
        self.drafts = [Draft()]
        self.alive = True  # False between a jump and the next place that can be reached
        self.facts: Facts = frozenset()
        self.written: dict[object, int] = {}  # when each column or Var was last written
        self.merge_points: list[Arrivals] = []  # those still ahead that have been jumped to
        self.objects = Objects(self.barrier)
        self.reads = PythonReads(self.objects.is_local)
        self.unset: dict[int, tuple[str, Any]] = {}  # by cell: a name, and why it has no value
        self.enclosing: dict[object, Any] = {}  # by function: the type variables round it
        self.unbound: dict[tuple[object, Position], str] = {}  # why a type variable meant nothing
        self.rolling: list[Position] = []  # the open ranges being tried as real loops
        self.last_rolled = 0  # when the latest of those began
        self.rolled: dict[Position, int] = {}  # all that were tried, with their lengths
        self.oldest_used = 0  # the earliest `born` among operands, since it was last reset
        self.turns: dict[object, Turn] = {}  # by the open unrolled loops
        self.work = self.cells = 0  # the nodes so far that are likely to become code; the cells
        # By site, the forms that real loops have settled on, and those from forgotten turns.
        self.settled: list[tuple[Hashable, Any]] = []
        self.earlier: dict[Hashable, list[Any]] = {}
        self.has_guessed = False  # whether a loop began from such forms
        self.variables = self.prints = 0
        self.untested: tuple[Hashable, Position] | None = None  # a key that is_none must see next
        self.exposed: list[tuple[str, CellType]] = []  # the live names that closures assign
        self.hazards: dict[type[Exception], int] = {}  # when Python might last have raised each
        self.handlers = 0  # how many open statements may catch an exception
        self.assigning = 0  # when the open assignment to a component began
        self.in_numpy = 0  # how many of NumPy's functions that may take symbols are running
        self.last_when: Any = None
        self.unentered: dict[object, tuple[str, Position]] = {}  # builders that await a `with`
        self.consumer: Any = None  # the loop that is about to start a generator
        self.size = self._calls = 0
        self.role = "kernel"  # what is being staged, for the functions that belong to one kind
        self.last_stop: ir.Node | None = None  # a call that never returns
        self.indexes_fields = True  # whether a field's slot may be reached by a computed index
        self.has_selected = False  # whether a computed index into a value became selects
        self.has_arrays = False  # whether the passes over arrays are needed
        self.has_markers = False  # whether any value has a rule for its derivative
        self.has_derivatives = False  # whether any `Differentiate` is to be expanded
        self.listings: dict[tuple[int, ...], Any] = {}  # by the ids of their items
        self.slow: list[tuple[Position, str]] = []  # what `explain` is to say
        self.may_emit = False  # it is a kernel's
        self.pair: tuple[ir.Value, ...] = ()  # the two rows, in a join
        # With the accesses that their uses count as. None where the code may use none.
        self.auxiliaries: dict[Auxiliary, list[Access]] | None = None

    @property
    def draft(self) -> Draft:
        return self.drafts[-1]

    @property
    def copies(self) -> int:
        """How often the open unrolled ranges repeat the current code."""
        return math.prod(turn.copies for turn in self.turns.values())

    @property
    def uses_arrays(self) -> bool:
        """Whether values may be held in arrays. The prover and edits know only scalars."""
        return self.role == "kernel" and not self.hints.plain

    def emit(self, node: _N, *drafts: Draft) -> _N:
        self.check_tested()
        self.size += 1
        self._check_size()
        # Each mention of a field loads it all, but few of those loads are left in the end.
        self.work += _LOOP_WORK if isinstance(node, ir.For) else not isinstance(node, _FREE)
        self.cells += isinstance(node, ir.Cell)
        if isinstance(node, ir.LoadGlobal | ir.StoreGlobal | ir.Extent):
            self.oldest_used = 0
        elif isinstance(node, ir.StoreField):
            self.written[node.column] = node.born
        elif isinstance(node, LoadSlot | StoreSlot):
            if isinstance(node.place.owner, Register):
                self.oldest_used = 0
            elif isinstance(node, StoreSlot):
                self.written[node.place.owner] = node.born
        for value in node.args:
            if value.born < self.oldest_used and not isinstance(value, ir.Const):
                self.oldest_used = value.born
        self.draft.items.append((node, drafts) if drafts else node)
        return node

    def use(self, auxiliary: Auxiliary, counts_as: Iterable[Access] = ()) -> None:
        """Have a structure kept current for each launch. The race check sees `counts_as`."""
        if self.auxiliaries is None:
            raise StagingError(
                f"{auxiliary.name} works only in a kernel or a sweep, and not in a join, an "
                f"operation, a filter, a scalar step or the function of an index\n{here().quote()}"
            )
        self.auxiliaries.setdefault(auxiliary, []).extend(counts_as)

    def called(self) -> None:
        """Count a call towards the size limit, since it costs as much to stage as an operation."""
        self._calls += 1
        self._check_size()

    def _check_size(self) -> None:
        if self.size + self._calls > MAX_NODES:
            raise TooLargeError(
                f"the kernel unrolls to more than {MAX_NODES:,} operations and calls. Pass loop "
                "bounds as parameters, or split the kernel"
            )

    def check_tested(self) -> None:
        if self.untested is not None:
            position, self.untested = self.untested[1], None
            raise StagingError(
                f"{position} reads a nullable key in a function whose source text is not at hand, "
                "where `is None` cannot be seen. Test the key with is_none(), and read it again "
                "under that test"
            )

    def open(self, *, repeats: bool = False) -> None:
        if len(self.drafts) > MAX_DEPTH:
            raise TooLargeError(
                f"branches and loops are nested more than {MAX_DEPTH} deep. Recursion must end by "
                "a test on plain Python values; otherwise, write a loop"
            )
        self.drafts.append(Draft(repeats=repeats))

    def close(self) -> Draft:
        return self.drafts.pop()

    @contextmanager
    def inside(self, draft: Draft, facts: Facts) -> Iterator[None]:
        """Add to a draft that was left earlier."""
        outer, self.facts = self.facts, facts
        self.drafts.append(draft)
        yield
        self.drafts.pop()
        self.facts = outer

    def barrier(self) -> int:
        """The time since which all code runs on the same rows; 0 where that is every row, once."""
        opened = self.draft.born if len(self.drafts) > 1 else 0
        return max([opened, *(point.born for point in self.merge_points if not point.is_trivial)])

    def jumps_since(self, time: int) -> list[Arrivals]:
        """The merge points still ahead that have been jumped to since `time`."""
        return [point for point in self.merge_points if point.edges[-1].draft.born > time]

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets all that is emitted from now on."""
        depth, length, facts, now = len(self.drafts), len(self.draft.items), self.facts, ir.tick()
        variables, size, calls = self.variables, self.size, self._calls
        work, cells, settled, slow = self.work, self.cells, len(self.settled), len(self.slow)

        def rewind() -> None:
            del self.drafts[depth:], self.draft.items[length:]
            self.alive, self.facts, self.variables, self.size = True, facts, variables, size
            self._calls, self.work, self.cells = calls, work, cells
            self.earlier |= {site: [] for site, _ in self.settled[settled:]}
            for site, outlines in self.settled[settled:]:
                self.earlier[site].append(outlines)
            del self.settled[settled:], self.slow[slow:]
            for point in self.merge_points:
                point.edges = [edge for edge in point.edges if edge.draft.born < now]
            self.merge_points = [point for point in self.merge_points if point.edges]

        return rewind


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def current() -> Trace:
    if active.trace is None:
        raise StagingError(f"this works only inside a kernel\n{here().quote()}")
    return active.trace


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    outer, active.trace = active.trace, trace
    try:
        yield trace
    finally:
        active.trace = outer


def uses_arrays() -> bool:
    return active.trace is not None and active.trace.uses_arrays


def emit(node: _N, *drafts: Draft) -> _N:
    return current().emit(node, *drafts)


def const(kind: Type, value: Any) -> ir.Const:
    return ir.Const(kind, NO_ROW if isinstance(kind, Table) else kind.dtype.type(value))


def op(name: str, *args: ir.Value) -> ir.Value:
    """Emit an operation, or fold it. Folding needs no trace, so constants work on the host."""
    kind = Scalar.BOOL if name in operations.COMPARISONS else args[-1].type
    if name == "select" and isinstance(args[0], ir.Const):
        return args[1] if args[0].value else args[2]
    numbers = [value.value for value in args if isinstance(value, ir.Const)]
    if len(numbers) == len(args):
        with np.errstate(all="ignore"):
            return const(kind, operations.OPERATIONS[name](*numbers))
    return emit(ir.Op(kind, name, args=args, position=here()))


def cast(value: ir.Value, kind: Scalar) -> ir.Value:
    if value.type is kind:
        return value
    if isinstance(value, ir.Const):
        with np.errstate(all="ignore"):
            return ir.Const(kind, operations.cast(value.value, kind))
    return emit(ir.Op(kind, "cast", args=(value,), position=here()))


def may_raise(*kinds: type[Exception]) -> None:
    """Note what Python would raise here on some rows, so that a handler for it is refused."""
    if active.trace is not None:
        active.trace.hazards.update(dict.fromkeys(kinds, ir.tick()))


def fail_if(test: ir.Value, template: ir.Template, *shown: ir.Value) -> None:
    """Stop the launch with a `KernelError` on any row where `test` holds."""
    if isinstance(test, ir.Const) and not test.value:
        return
    failure = Draft([ir.Fail(template, args=shown, position=here())])
    emit(ir.If(args=(test,), position=here()), failure, Draft())
