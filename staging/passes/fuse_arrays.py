"""Loop fusion for immutable arrays: computes an entry where it is used, if that costs no more.

So a field is read in place, a transpose is never built, and `e.a = 2 * e.b + e.c` is one loop. An
array is built after all where it is used whole, where its entries would be computed many times, or
where what it reads may be written before they are used.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.array_values import (
    ArrayVariable,
    Entry,
    Listed,
    LoadSlot,
    Place,
    StoreSlot,
    Tabulate,
    Updated,
    flat_index,
    index,
    known,
    listed_entry,
    same_entries,
    shape_of,
)
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Differentiate
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Register

_Indices: TypeAlias = tuple[ir.Value | int, ...]
_UNKNOWN_TURNS = 8  # what a loop of unknown length is taken to make
_MOST_NODES = 256  # in the copies of one array's formula
_MOST_DEPTH = 32  # of formulas inside formulas


def fuse_arrays(body: ir.Block) -> ir.Block:
    body = without_dead_code(body)
    return without_dead_code(_Fusion(_Plan(body)).block(body))


class _Use(NamedTuple):
    """Where an entry is needed, once the arrays that need it have been fused in their turn."""

    time: int
    loops: tuple[ir.Node, ...]
    indices: _Indices
    depth: int = 0


def _repeats(node: ir.Node) -> bool:
    return isinstance(node, ir.Loop | ir.ForEach | Tabulate)


def _bound_by(node: ir.Node) -> Sequence[ir.Input]:
    if isinstance(node, ir.For | ir.ForEach):
        return [node.number if isinstance(node, ir.For) else node.row]
    if isinstance(node, ir.Descent | Differentiate):
        return node.inputs
    return node.numbers if isinstance(node, Tabulate) else ()


def _turns(loop: ir.Node) -> int:
    if isinstance(loop, Tabulate):
        return math.prod(loop.shape)
    if isinstance(loop, ir.For) and loop.numbers is not None:
        return len(loop.numbers[: 2**32])
    return _UNKNOWN_TURNS


class _Plan:
    """Decides which arrays are fused into their uses."""

    def __init__(self, body: ir.Block) -> None:
        self.fused: set[ir.Node] = set()
        self.early: dict[ir.Node, list[_Indices]] = {}  # entries to read before a write or a loop
        self._clock = itertools.count().__next__
        self._where: dict[ir.Node, _Use] = {}
        self._ends: dict[ir.Node, int] = {}
        self._entries = defaultdict[ir.Node, list[ir.Node]](list)
        self._whole: set[ir.Node] = set()
        self._parents: dict[object, object] = {}  # joins the versions of one array
        self._writes: list[tuple[object, int, ir.Node]] = []
        self._survey(body, ())
        self._written = defaultdict[object, list[tuple[int, ir.Node]]](list)
        for target, time, node in self._writes:
            self._written[self._family(target)].append((time, node))
        self._uses: dict[ir.Node, list[_Use]] = {}
        for node in reversed(self._where):  # an array's users come after it
            if isinstance(node, Tabulate) and node not in self._whole:
                self._decide(node)

    def _family(self, thing: object) -> object:
        root = thing
        while root in self._parents:
            root = self._parents[root]
        while thing is not root:
            self._parents[thing], thing = root, self._parents[thing]
        return root

    def _join(self, a: object, b: object) -> None:
        if (a := self._family(a)) is not (b := self._family(b)):
            self._parents[a] = b

    def _survey(self, nodes: ir.Block, loops: tuple[ir.Node, ...]) -> None:
        for node in nodes:
            time = self._clock()
            if isinstance(node, Entry):
                self._where[node] = _Use(time, loops, tuple(map(known, node.args[1:])))
                self._entries[node.args[0]].append(node)
            elif isinstance(node, Tabulate):
                self._where[node] = _Use(time, loops, ())
            elif isinstance(node, Updated | ir.Assign) and shape_of(node.args[0]):
                self._whole.update((node.args[0], node.args[-1]))
                self._join(node.args[0], node.variable if isinstance(node, ir.Assign) else node)
                self._writes.append((node.args[0], time, node))
            elif isinstance(node, ir.Read) and isinstance(node.variable, ArrayVariable):
                self._join(node, node.variable)
            elif isinstance(node, StoreSlot):
                self._writes.append((node.place.owner, time, node))
            elif isinstance(node, ir.StoreField | ir.StoreGlobal):
                owner = node.column if isinstance(node, ir.StoreField) else node.register
                self._writes.append((owner, time, node))
            for inner in node.blocks:
                self._survey(inner, (*loops, node) if _repeats(node) else loops)
            self._ends[node] = self._clock()

    def _uses_of(self, array: Tabulate) -> Iterator[_Use]:
        for entry in self._entries[array]:
            use = self._where[entry]
            user = use.loops[-1] if use.loops else None
            if not isinstance(user, Tabulate) or user not in self.fused:
                yield use
                continue
            for outer in self._uses[user]:
                numbers = dict[object, ir.Value | int](
                    zip(user.numbers, outer.indices, strict=True)
                )
                indices = tuple(numbers.get(x, x) for x in use.indices)
                yield _Use(outer.time, outer.loops, indices, outer.depth + 1)

    def _decide(self, array: Tabulate) -> None:
        (body,), depth = array.blocks, len(self._where[array].loops)
        if not all(isinstance(node, ir.Value) and not node.blocks for node in body):
            return
        latest = {(use.loops, use.indices): use for use in sorted(self._uses_of(array), key=_time)}
        uses = self._uses[array] = list(latest.values())
        loads = [node for node in body if isinstance(node, LoadSlot)]
        if loads:  # at constant indices, an entry is a plain load, which can come at any time
            late = (use for use in uses if use.loops[depth:] or self._is_stale(array, use))
            early = {use.indices: None for use in late if all(type(x) is int for x in use.indices)}
            self.early[array] = list(early)
            uses = [use for use in uses if use.indices not in early]
        if any(use.depth > _MOST_DEPTH or self._is_stale(array, use) for use in uses):
            return
        is_free = all(isinstance(load.place.owner, Register) for load in loads) and (
            len(body) <= 1 and not any(isinstance(node, ir.Op) for node in body)
        )
        demand = sum(math.prod(map(_turns, use.loops[depth:])) for use in uses)
        is_short = bool(loads) or len(uses) == 1 or len(uses) * len(body) <= _MOST_NODES
        # Copying a field costs a load and a store an entry, and then each use is a load too.
        if is_free or (is_short and demand <= _turns(array) * (2 if loads else 1)):
            self.fused.add(array)

    def _is_stale(self, array: Tabulate, use: _Use) -> bool:
        """Whether something that an array reads may be written between it and a use.

        An update of another array cannot change that one, but would then have to copy it.
        """
        start = self._where[array]
        crossed = use.loops[len(start.loops) :]
        stop = self._ends[crossed[0]] if crossed else use.time
        for node in array.blocks[0]:
            if isinstance(node, Entry | LoadSlot):
                source = node.place.owner if isinstance(node, LoadSlot) else node.args[0]
                writes = self._written.get(self._family(source), [])
                first, last = (bisect.bisect(writes, t, key=_time) for t in (start.time, stop))
                for time, write in writes[first:last]:
                    if isinstance(node, Entry):
                        return True
                    if _overlaps(node.place, write) and not (
                        time > use.time and _follows(node.place, write, use, crossed)
                    ):
                        return True
        return False


def _time(item: tuple[int, *tuple[object, ...]]) -> int:
    return item[0]


def _overlaps(place: Place, write: ir.Node) -> bool:
    if isinstance(write, ir.StoreField | ir.StoreGlobal):
        return write.slot in place.slots
    assert isinstance(write, StoreSlot)
    return not place.slots.isdisjoint(write.place.slots)


def _follows(place: Place, write: ir.Node, use: _Use, loops: Sequence[ir.Node]) -> bool:
    """Whether each turn of some loops writes only slots that no other turn reads."""
    if not isinstance(write, StoreSlot) or write.place != place:
        return False
    written = write.args[-1 - len(use.indices) : -1]
    shared = {x for x, y in zip(use.indices, written, strict=True) if x is y}
    return all(isinstance(loop, ir.For) and loop.number in shared for loop in loops)


@dataclasses.dataclass
class _Level:
    """A block that is being rewritten."""

    repeats: bool
    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    known: dict[Hashable, ir.Value] = dataclasses.field(default_factory=dict)
    arrays: set[ir.Node] = dataclasses.field(default_factory=set)


class _Fusion:
    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._levels: list[_Level] = []
        self._values: dict[ir.Node, ir.Value] = {}
        self._depths: dict[ir.Node, int] = {}  # the level of each new value

    def block(self, nodes: ir.Block, *, repeats: bool = False) -> ir.Block:
        self._levels.append(_Level(repeats))
        for node in nodes:
            self._node(node)
        return tuple(self._levels.pop().nodes)

    def _emit(self, node: ir.Node, depth: int | None = None) -> None:
        self._depths[node] = len(self._levels) - 1 if depth is None else depth
        self._levels[self._depths[node]].nodes.append(node)

    def _get(self, value: ir.Value) -> ir.Value:
        if isinstance(value, Listed):  # used whole, so it may be about to be updated in place
            self._emit(new := dataclasses.replace(value, args=tuple(map(self._get, value.args))))
            return new
        if shape_of(value):
            self._check_visible(value)
        return self._values.get(value, value)

    def _check_visible(self, array: ir.Value) -> None:
        if not any(array in level.arrays for level in self._levels):
            raise StagingError("a value is used outside the branch or loop that computed it")

    def _node(self, node: ir.Node) -> None:
        if isinstance(node, Entry):
            self._values[node] = self._entry(node, [*map(self._get, node.args[1:])])
            return
        if shape_of(node):
            self._levels[-1].arrays.add(node)
        for indices in self._plan.early.get(node, ()):
            assert isinstance(node, Tabulate)
            self._computed(node, [index(x) for x in indices if isinstance(x, int)])
        if node in self._plan.fused:
            return
        self._depths.update(dict.fromkeys(_bound_by(node), len(self._levels)))
        blocks = tuple(self.block(inner, repeats=_repeats(node)) for inner in node.blocks)
        self._emit(new := changed(node, tuple(map(self._get, node.args)), blocks))
        if isinstance(new, ir.Value):
            self._values[node] = new

    def _recall(self, key: Hashable) -> ir.Value | None:
        return next((level.known[key] for level in self._levels if key in level.known), None)

    def _entry(self, entry: Entry, indices: Sequence[ir.Value]) -> ir.Value:
        array = entry.args[0]
        if isinstance(array, Listed):
            if (item := listed_entry(array, indices)) is not None:
                return self._get(item)
            if len(set(same_entries(array.args))) == 1:
                return self._get(array.args[0])
            numbers = tuple(x.value for x in array.args if isinstance(x, ir.Const))
            if len(numbers) == len(array.args):
                flat = flat_index(indices, array.shape, entry.position, self._emit)
                self._emit(
                    new := ir.Lookup(entry.type, numbers, args=(flat,), position=entry.position)
                )
                return new
            source = self._hoisted(array)
        else:
            self._check_visible(array)
            if (found := self._recall((array, *map(known, indices)))) is not None:
                return found
            if isinstance(array, Tabulate) and array in self._plan.fused:
                return self._computed(array, indices)
            source = self._get(array)
        self._emit(read := dataclasses.replace(entry, args=(source, *indices)))
        return read

    def _computed(self, array: Tabulate, indices: Sequence[ir.Value]) -> ir.Value:
        """Emit an array's formula for one entry."""
        inner = dict[ir.Node, ir.Value](zip(array.numbers, indices, strict=True))
        for node in array.blocks[0]:
            assert isinstance(node, ir.Value)
            given = node.args[1:] if isinstance(node, Entry) else node.args
            args = tuple(inner.get(x) or self._get(x) for x in given)
            if isinstance(node, Entry):
                inner[node] = self._entry(node, args)
            else:
                self._emit(inner.setdefault(node, dataclasses.replace(node, args=args)))
        result = inner.get(array.args[0]) or self._get(array.args[0])
        self._levels[-1].known[array, *map(known, indices)] = result
        return result

    def _hoisted(self, array: Listed) -> ir.Value:
        """The array of some values, built once, before the loops in which they do not change."""
        args = tuple(map(self._get, array.args))
        key = array.shape, array.type, *same_entries(args)
        if (found := self._recall(key)) is not None:
            return found
        deepest = max(self._depths.get(x, 0) for x in args)
        loops = (k for k, level in enumerate(self._levels) if k > deepest and level.repeats)
        depth = next(loops, len(self._levels)) - 1
        self._emit(new := dataclasses.replace(array, args=args), depth)
        self._levels[depth].known[key] = new
        return new
