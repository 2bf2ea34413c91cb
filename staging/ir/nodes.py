"""The nodes of the IR: scalar values in SSA form, and structured control flow.

A block is a sequence of nodes. A value is computed where it stands, and can be used by the nodes
after it in that block and in their blocks. What must outlive a block goes through a `Variable`.
Every node keeps its operands in `args` and its blocks in `blocks`, so passes need few cases.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from relalg.staging.errors import RelalgError
from relalg.staging.ir.types import Column, Inverse, Register, Table, Type
from relalg.staging.source import NOWHERE, Position

tick = itertools.count(1).__next__  # the clock that orders nodes, blocks and Python objects

Block: TypeAlias = tuple["Node", ...]
Reduction: TypeAlias = Literal["add", "mul", "minimum", "maximum", "and", "or", "xor"]
ProgramKind: TypeAlias = Literal["rows", "items", "task", "scalar"]
"""What a program runs for.

- rows: each row of a relation. Kernels, operations and definitions are staged as this kind.
- items: each number below a count, side by side. The library's parallel programs, and joins.
- task: each number below a count, as a long sequential job for one thread of the CPU. It may read
  back what it writes.
- scalar: one run, on globals alone.
"""
Axes: TypeAlias = tuple[tuple[int, int], ...]
"""For each computed index of an access, its length and its stride in slots.

The indices are `Int32`s in range, so the access must stay behind whatever checks them.
"""
Template: TypeAlias = tuple[str | tuple[str, type[Any] | None], ...]
"""Literal text, and for each argument in turn a format spec with the Python type to show it as."""


@dataclass(frozen=True, eq=False)
class Variable:
    """Mutable state of one row's run. It is assigned before it is read."""

    type: Type
    values: range | None = None  # all that a read can give, where the variable counts a loop


@dataclass(frozen=True, eq=False)
class LocalArray:
    """Mutable state of one row's run, with an `Int32` index. An element is stored before it is
    loaded.
    """

    type: Type
    length: int


@dataclass(frozen=True, eq=False)
class Label:
    """Names a `Scope`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """The base of all nodes. `born` is the `tick` at which the node was made."""

    args: tuple[Value, ...] = ()
    blocks: tuple[Block, ...] = ()
    position: Position = NOWHERE
    born: int = field(default_factory=tick)


@dataclass(frozen=True, eq=False)
class Value(Node):
    """A node with a result and no effect. One that nothing uses may be dropped."""

    type: Type


@dataclass(frozen=True, eq=False)
class Const(Value):
    """A NumPy scalar, or `NO_ROW` for a key. It stands in no block."""

    value: Any


@dataclass(frozen=True, eq=False)
class Input(Value):
    """A value bound by a program or a loop. It stands in no block."""

    name: str = ""  # of a library program's parameter, by which an exported library passes it


@dataclass(frozen=True, eq=False)
class Op(Value):
    """Arithmetic on `args`. `operations` defines each name."""

    name: str


@dataclass(frozen=True, eq=False)
class Lookup(Value):
    """`numbers[index]`, for `args = (index,)` in range."""

    numbers: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Read(Value):
    """What a variable holds now."""

    variable: Variable


@dataclass(frozen=True, eq=False)
class LoadField(Value):
    """One slot of a field, on the row in `args`."""

    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class LoadFieldAt(Value):
    """The slot `slots[index]` of a field, for `args = (row, index)` with the index in range.

    The slots, a range or a tuple, all have one type.
    """

    column: Column
    slots: Sequence[int]


@dataclass(frozen=True, eq=False)
class LoadElement(Value):
    """What `array[index]` holds now, for `args = (index,)` in range."""

    array: LocalArray


@dataclass(frozen=True, eq=False)
class LoadGlobal(Value):
    """One slot of a global: `slot`, plus each index in `args` times the stride of its axis."""

    register: Register
    slot: int
    axes: Axes = ()


@dataclass(frozen=True, eq=False)
class Require(Value):
    """The key in `args`, which stops the launch if it is `NO_ROW`."""

    error: type[RelalgError]
    message: str


@dataclass(frozen=True, eq=False)
class RowId(Value):
    """The id of the row in `args`, which is its index in `store[field]`."""


@dataclass(frozen=True, eq=False)
class Extent(Value):
    """The size of a table along one axis."""

    table: Table
    axis: int


@dataclass(frozen=True, eq=False)
class Coordinate(Value):
    """One coordinate of the grid cell in `args`."""

    axis: int


@dataclass(frozen=True, eq=False)
class Cell(Value):
    """The grid cell at the coordinates in `args`: clamped, or wrapped on a periodic axis."""


@dataclass(frozen=True, eq=False)
class Assign(Node):
    """Sets a variable. `args = (value,)`."""

    variable: Variable


@dataclass(frozen=True, eq=False)
class StoreField(Node):
    """Writes one slot of a field, or with a `reduction` combines with it. `args = (row, value)`.

    Only the library's own programs write another row with no reduction. No other row then touches
    that value, and this one does not read it afterwards.
    """

    column: Column
    slot: int
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class StoreFieldAt(Node):
    """A `StoreField` to the slot `slots[index]`. `args = (row, index, value)`."""

    column: Column
    slots: Sequence[int]
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class StoreElement(Node):
    """Sets `array[index]`, for `args = (index, value)` with the index in range."""

    array: LocalArray


@dataclass(frozen=True, eq=False)
class Claim(Node):
    """Fetch-and-increment: adds one to an `Int32` of the row in `args`, and assigns what it was to
    `variable`.
    """

    column: Column
    slot: int
    variable: Variable


@dataclass(frozen=True, eq=False)
class Prefetch(Node):
    """A hint that the program will soon touch a slot at the position in `args`, if there is one."""

    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Append(Node):
    """Adds an item of `Int32`s to a column with a buffer a slot. `args = (room, limit, *item)`.

    Items land in any order, among holes that have `NO_ROW` in the first slot. `counter` is a
    `UInt32` that counts both. If it ends above `room`, which is at least `LEAST_ROOM`, they are
    lost. Once it passes `limit`, rows may stop early. Those two are parameters.
    """

    column: Column
    counter: Register


LEAST_ROOM = 512


@dataclass(frozen=True, eq=False)
class StoreGlobal(Node):
    """Writes one slot of a global, or with a `reduction` combines with it.

    `args = (*indices, value)`, with indices as for `LoadGlobal`.
    """

    register: Register
    slot: int
    reduction: Reduction | None = None
    axes: Axes = ()


@dataclass(frozen=True, eq=False)
class If(Node):
    """A branch. `args = (test,)`, `blocks = (then, otherwise)`."""


@dataclass(frozen=True, eq=False)
class Scope(Node):
    """Runs its block, which a `Leave` with the same label may end early."""

    label: Label


@dataclass(frozen=True, eq=False)
class Leave(Node):
    """Jumps to the end of the `Scope` with this label."""

    label: Label


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """Repeats its block until a `Leave`."""


@dataclass(frozen=True, eq=False)
class For(Loop):
    """A counted loop, which also ends after the last `number` of `range(*args, step)`.

    The number and both bounds are `Int32`s or `Int64`s, and a step past the last does not wrap.
    """

    number: Input
    step: int = 1
    usual_turns: int = 64  # for estimates of cost, where the bounds are not constants
    is_filtered: bool = False  # its block is a test and an `If`, and a search will skip most misses

    @property
    def numbers(self) -> range | None:
        """All the numbers, if the bounds are constants."""
        first, stop = self.args
        if isinstance(first, Const) and isinstance(stop, Const):
            return range(int(first.value), int(stop.value), self.step)
        return None


@dataclass(frozen=True, eq=False)
class Descent(Loop):
    """A branch-and-bound search of an implicit tree. `args = (first_leaf, entries)`.

    The children of node `k` start at `(k + 1) * arity`, and the root is -1. The nodes from
    `first_leaf` on hold `arity` entries each. A turn for a `child` assigns its `bound`, which is
    not below zero, and the child is entered unless that is above `limit`. A turn that `is_entry`
    may replace `least` and `rank` by a lesser pair, and if so lower `limit`. Turns may run side by
    side, have no other effect, and leave by no outer label.
    """

    arity: int
    is_entry: Input
    child: Input
    entry: Input
    bound: Variable
    limit: Variable
    least: Variable
    rank: Variable

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.is_entry, self.child, self.entry

    def turn(self, *, is_entry: bool) -> Block:
        """The block for one kind of turn. Only branches at its top level test which it is."""
        parts = (
            node.blocks[not is_entry] if node.args == (self.is_entry,) else (node,)
            for node in self.blocks[0]
        )
        return tuple(itertools.chain(*parts))


@dataclass(frozen=True, eq=False)
class ForEach(Node):
    """Runs its block for each `row` that points at `args[0]`, in ascending row id."""

    inverse: Inverse
    row: Input


@dataclass(frozen=True, eq=False)
class Spread(Node):
    """Runs its block for each `number` in some ranges, perhaps side by side.

    `args` has each first number and the one to stop at. The block leaves by no
    outer label, and touches no outer variable, except to reduce into `sums`, or to keep in each of
    `argmins` the least pair of a value, which is no NaN, and a rank that breaks its ties.

    One that `is_ordered` is a plain loop, with no such limits, but its order is the device's. Its
    block is a test and an `If`. The test reads nothing that the loop changes, and the `If` uses
    none of the values that lead to it.
    """

    number: Input
    sums: tuple[tuple[Variable, Reduction], ...]
    argmins: tuple[tuple[Variable, Variable], ...] = ()
    is_ordered: bool = False


@dataclass(frozen=True, eq=False)
class Pause(Node):
    """The only kind of place at which Ctrl-C stops one of the library's tasks."""


@dataclass(frozen=True, eq=False)
class Print(Node):
    """Prints `args` by a template."""

    template: Template


@dataclass(frozen=True, eq=False)
class Fail(Node):
    """Stops the launch with a `KernelError`."""

    template: Template


@dataclass(frozen=True, eq=False)
class Program:
    """What is done for one `row`."""

    name: str
    row: Input
    parameters: tuple[Input, ...]
    body: Block
    kind: ProgramKind
    contracts: bool = True  # whether `passes/fma.py` may add a product without rounding it first
    # It reads and writes any row as it goes. A launch's rows have one colour, or run in turn.
    is_sweep: bool = False
    activates: bool = True  # or else the sparse cells that it reduces into are active already

    @property
    def table(self) -> Table:
        return table_of(self.row)


_N = TypeVar("_N", bound=Node)


def changed(node: _N, args: tuple[Value, ...], blocks: tuple[Block, ...]) -> _N:
    """A node like this one, with these operands and blocks."""
    if args == node.args and blocks == node.blocks:
        return node
    new = object.__new__(type(node))  # several times quicker than dataclasses.replace
    vars(new).update(vars(node), args=args, blocks=blocks)
    return new


@functools.lru_cache(256)
def slots_reached(slot: int, axes: Axes) -> frozenset[int]:
    """Every slot that an access may touch."""
    found = [slot]
    for length, stride in axes:
        found = [x for first in found for x in range(first, first + length * stride, stride)]
    return frozenset(found)


def table_of(key: Value) -> Table:
    assert isinstance(key.type, Table)
    return key.type


def walk(block: Block) -> Iterator[Node]:
    """Every node of a block and of the blocks in it, in program order."""
    pending = list(reversed(block))
    while pending:
        node = pending.pop()
        yield node
        if node.blocks:
            for inner in reversed(node.blocks):
                pending.extend(reversed(inner))
