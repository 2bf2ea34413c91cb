"""Activity analysis of a structured block: which values carry a derivative from a source to a sink.

It also finds the loops whose turns are tied only by sums.
"""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.derivatives.partials import differentiable_operands, is_real
from relalg.staging.errors import StagingError
from relalg.staging.ir.markers import Output, Ruled, Stopped
from relalg.staging.ir.regions import Branch, Carried, Repeat

Load: TypeAlias = ir.LoadField | ir.LoadFieldAt | ir.LoadGlobal
Store: TypeAlias = ir.StoreField | ir.StoreFieldAt | ir.StoreGlobal
Side: TypeAlias = tuple[ir.Node, int]  # one block of a branch or a loop
Edges: TypeAlias = Mapping[Hashable, Sequence[Hashable]]

_CONSTANT = (
    *(ir.LoadField, ir.LoadFieldAt, ir.LoadGlobal, ir.Read, ir.Lookup, Stopped),
    *(ir.Require, ir.RowId, ir.Extent, ir.Coordinate, ir.Cell, ir.Print, ir.Fail, ir.Prefetch),
)
_SUMMANDS = {"add": (0, 1), "sub": (0,), "fma": (2,)}
LINEAR = "add", "sub", "neg", "cast"
EXTREMES = "min", "max", "minimum", "maximum"


def reached(edges: Edges, starts: Iterable[Hashable]) -> set[Hashable]:
    found, pending = set[Hashable](), list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += edges.get(item, ())
    return found


def divisor_of(op: ir.Op) -> ir.Value | None:
    """What the partial derivatives of an operation are a multiple of the reciprocal of."""
    return op if op.name == "sqrt" else op.args[-1] if op.name in ("div", "log") else None


class Dependences:
    """The data flow of a block. A local array counts as one value."""

    def __init__(self, block: ir.Block) -> None:
        self.slopes = defaultdict[Hashable, list[Hashable]](list)  # what each has a derivative by
        self.operands = defaultdict[Hashable, list[Hashable]](list)  # what it is computed from
        self.choices: dict[Hashable, Sequence[ir.Value]] = {}  # what a merged value may be
        self.sides: dict[ir.Node, tuple[Side, ...]] = {}  # the blocks round each node
        self.spans: dict[ir.Node | None, range] = {}  # in program order; None is the whole block
        self.homes: dict[ir.LocalArray, tuple[Side, ...]] = {}  # the blocks round all its uses
        self.stores = defaultdict[ir.LocalArray, list[int]](list)
        self.indices = Indices()
        self._count = 0
        self._block(block, ())
        self.spans[None] = range(self._count)

    def depth(self, value: ir.Node) -> int:
        return len(self.sides.get(value, ()))

    def _block(self, block: ir.Block, sides: tuple[Side, ...]) -> None:
        for node in block:
            first, self._count = self._count, self._count + 1
            self.sides[node] = sides
            self.operands[node] += node.args
            self.indices.see(node.head if isinstance(node, Repeat) else node)
            self._node(node, sides)
            for k, inner in enumerate(node.blocks):
                self._block(inner, (*sides, (node, k)))
            self.spans[node] = range(first, self._count)

    def _node(self, node: ir.Node, sides: tuple[Side, ...]) -> None:
        match node:
            case ir.Op():
                self.slopes[node] += [node.args[k] for k in differentiable_operands(node)]
            case Branch():
                for result, *choices in zip(node.results, *node.yields, strict=True):
                    self._merge(result, choices, sides)
            case Repeat():
                inside = *sides, (node, 0)
                self.sides |= {node.item: inside} if node.item else {}
                for initial, start, end, result in node.carried:
                    self._merge(start, (initial, end), inside)
                    self._merge(result, (initial, end), sides)
            case ir.LoadElement() | ir.StoreElement():
                self._element(node, sides)
            case ir.StoreField() | ir.StoreFieldAt() | ir.StoreGlobal():
                self.slopes[node] += node.args[-1:] if is_real(node.args[-1].type) else ()
            case Ruled():
                self.slopes[node] += [x for x in node.args[: node.inputs] if is_real(x.type)]
            case Output():
                self.slopes[node] += node.args[1:] if is_real(node.type) else ()
            case _ if type(node) not in _CONSTANT:
                raise StagingError(
                    f"the derivative of this line cannot be taken in reverse, since it needs a "
                    f"{type(node).__name__}\n{node.position.quote()}"
                )

    def _merge(self, value: ir.Value, choices: Sequence[ir.Value], sides: tuple[Side, ...]) -> None:
        self.sides[value], self.choices[value] = sides, choices
        self.operands[value] += choices
        self.slopes[value] += choices if is_real(value.type) else ()

    def _element(self, node: ir.LoadElement | ir.StoreElement, sides: tuple[Side, ...]) -> None:
        array, home = node.array, self.homes.get(node.array, sides)
        while home != sides[: len(home)]:
            home = home[:-1]
        self.homes[array] = home
        is_store = isinstance(node, ir.StoreElement)
        self.stores[array] += [self._count - 1] * is_store
        user, used = (array, node.args[1]) if is_store else (node, array)
        self.operands[user].append(used)
        self.slopes[user] += [used] if is_real(array.type) else ()


class Activity:
    """`sources` and `sinks` are values, loads or stores. Those in `keep` are computed anyway."""

    def __init__(
        self,
        block: ir.Block,
        sources: Iterable[ir.Node],
        sinks: Iterable[ir.Node],
        keep: Iterable[ir.Value] = (),
    ) -> None:
        self.flow = flow = Dependences(block)
        self._users = defaultdict[Hashable, list[Hashable]](list)
        useful = reached(flow.slopes, sinks := list(sinks))
        for user in useful:
            for used in flow.slopes.get(user, ()):
                self._users[used].append(user)
        self.active = reached(self._users, useful.intersection(sources))
        for sink in sinks:  # it has a use outside the block
            self._users[sink].append(None)
        self.updates: dict[ir.Node, ir.Node] = {}  # each `array[i] += x`, and its load
        self.divisors = defaultdict[ir.Value, int](int)
        self._block, self._keep = block, keep
        self._needed: dict[ir.Node | None, set[Hashable]] = {}
        self._visit(block)
        self.arrays = defaultdict[Side | None, list[ir.LocalArray]](list)  # by their home
        for array, home in flow.homes.items():
            if flow.stores[array]:  # the others belong to the code round the block
                self.arrays[home[-1] if home else None].append(array)

    def _visit(self, block: ir.Block) -> bool:
        """Mark the active statements, and say whether there is any active node."""
        active, fresh = self.active, defaultdict[ir.LocalArray, set[ir.Node]](set)
        for node in block:
            merged: Sequence[ir.Value] = ()
            if isinstance(node, Branch | Repeat):
                fresh.clear()
                merged = node.results if isinstance(node, Branch) else [x[3] for x in node.carried]
            elif isinstance(node, ir.LoadElement):
                fresh[node.array].add(node)
            elif isinstance(node, ir.StoreElement) and node.array in active:
                active.add(node)
                self._find_update(node, fresh.pop(node.array, set()))
            if sum(map(self._visit, node.blocks)) or not active.isdisjoint(merged):
                active.add(node)
            if node in active and isinstance(node, ir.Op) and (divisor := divisor_of(node)):
                self.divisors[divisor] += 1
        return not active.isdisjoint(block)

    def _needed_by(self, node: ir.Node) -> Sequence[ir.Value]:
        match node:
            case ir.Op(name="mul" | "fma", args=(a, b, *_)):
                return [x for x, other in ((a, b), (b, a)) if other in self.active]
            case ir.Op(name="select"):
                return node.args[:1]
            case ir.Op() if node.name in LINEAR:
                return ()
            case ir.StoreElement() | ir.StoreField() | ir.StoreFieldAt() | ir.StoreGlobal():
                return node.args[:-1]
        return node.args

    def _find_update(self, store: ir.StoreElement, loads: set[ir.Node]) -> None:
        index, value = store.args
        if isinstance(value, ir.Op) and len(self._users[value]) == 1:
            for load in (value.args[k] for k in _SUMMANDS.get(value.name, ())):
                if load in loads and load.args == (index,) and len(self._users[load]) == 1:
                    self.updates[store] = load
                    return

    def is_recomputed(self, branch: Branch, region: ir.Node | None) -> bool:
        """Whether its adjoint runs a branch itself, as the rest of a region needs no result of it.

        Otherwise the branch runs once, and saves what the adjoint needs.
        """
        if any(isinstance(x, ir.LoadElement | ir.StoreElement) for x in ir.walk((branch,))):
            return False
        if region not in self._needed:
            inside = ir.walk(tuple(itertools.chain(*region.blocks)) if region else self._block)
            needs = [x for node in inside if node in self.active for x in self._needed_by(node)]
            operands: dict[Hashable, list[Hashable]] = {}
            if region is None:
                needs += self._keep
            elif isinstance(region, Repeat):  # a turn may have to lead to the next
                is_in_order = self.is_unordered(region)
                needs += [region.stop] if is_in_order and region.stop else []
                operands = {x.start: [x.end] if is_in_order else [] for x in region.carried}
            edges = ChainMap[Hashable, list[Hashable]](operands, self.flow.operands)
            self._needed[region] = reached(edges, needs)
        return self._needed[region].isdisjoint(branch.results)

    def is_sum(self, loop: Repeat, carried: Carried) -> bool:
        """Whether each turn only adds to a carried value, so that its adjoint never changes."""
        others = {x for each in loop.carried for x in (each.start, each.result)}
        running, pending = set[Hashable](), list[Hashable]([carried.start])
        while pending:
            if (item := pending.pop()) not in running:
                running.add(item)
                pending += () if item in others and item is not carried.start else self._users[item]
        for item in running - {carried.start, carried.result}:
            if isinstance(item, ir.Op) and item.name != "select":
                places = [k for k, x in enumerate(item.args) if x in running]
                if len(places) > 1 or places[0] not in _SUMMANDS.get(item.name, ()):
                    return False
            else:
                choices = item.args[1:] if isinstance(item, ir.Op) else self.flow.choices.get(item)
                if item in others or not choices or not running.issuperset(choices):
                    return False
        return carried.end in running

    def always_uses(self, carried: Carried) -> bool:
        """Whether the end of every turn depends on its start."""
        return carried.start in reached(self._arithmetic, [carried.end])

    @functools.cached_property
    def _arithmetic(self) -> Edges:
        return {
            node: slopes
            for node, slopes in self.flow.slopes.items()
            if isinstance(node, ir.Op) and node.name not in ("select", *EXTREMES)
        }

    def is_unordered(self, loop: Repeat) -> bool:
        """Whether the adjoints of a loop's turns may run in any order."""
        carried = (x for x in loop.carried if x.start in self.active or x.result in self.active)
        if not all(self.is_sum(loop, x) for x in carried):
            return False
        accesses = [x for x in self.outer_accesses(loop) if x in self.active]
        stored = {x.array for x in accesses if isinstance(x, ir.StoreElement)}
        updates = {*self.updates, *self.updates.values()}
        return all(x in updates for x in accesses if x.array in stored)

    def outer_accesses(self, loop: Repeat) -> list[ir.LoadElement | ir.StoreElement]:
        """A loop's loads and stores of the arrays that outlive its turns."""
        nodes = (x for x in ir.walk((loop,)) if isinstance(x, ir.LoadElement | ir.StoreElement))
        return [x for x in nodes if (loop, 0) not in self.flow.homes[x.array]]

    def most_turns(self, loop: Repeat) -> int | None:
        if not isinstance(loop.head, ir.For):
            return None
        if loop.head.numbers is not None:
            return len(loop.head.numbers)
        low, high = self.flow.indices.bounds(loop.head.number)
        return (high - low) // abs(loop.head.step) + 1
