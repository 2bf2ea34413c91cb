"""Uniformity analysis: what is the same for all the rows that run side by side.

Rows part company at a branch on a value that varies, and in the loops and scopes that they leave at
different times. Such a node is divergent. A variable varies if it is given a value that does, or is
assigned under a divergent node while other rows keep an older value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable
from typing import TypeAlias

from relalg.staging import ir

_Path: TypeAlias = tuple[tuple[ir.Node, int], ...]  # the nodes round a place, and which block
_State: TypeAlias = ir.Variable | ir.LocalArray
_FROM_OPERANDS = (
    *(ir.Op, ir.Lookup, ir.Read, ir.Extent, ir.Cell, ir.Coordinate, ir.RowId, ir.Require),
    *(ir.LoadField, ir.LoadFieldAt, ir.LoadGlobal),
)
_FOLLOWED = {*_FROM_OPERANDS, ir.If, ir.For, ir.Loop, ir.Scope, ir.Leave, ir.Assign}


class Uniformity:
    """Whatever can be reached from something that varies, in a graph of causes, varies too."""

    def __init__(self, program: ir.Program, given: Container[ir.Node] = ()) -> None:
        """The values that are `given` are uniform, whatever their operands are."""
        self._given = given
        self._leads_to = defaultdict[Hashable, list[Hashable]](list)
        self._sources: list[Hashable] = [program.row]
        self._uses = defaultdict[_State, list[tuple[ir.Node, _Path]]](list)
        self._depths: dict[ir.Label, int] = {}
        self._first: set[ir.Node] = set()
        self._block(program.body, ())
        for state, uses in self._uses.items():
            self._connect(state, uses)
        self._varying: set[Hashable] = set()
        while self._sources:
            if (thing := self._sources.pop()) not in self._varying:
                self._varying.add(thing)
                self._sources += self._leads_to.pop(thing, ())

    def is_uniform(self, thing: ir.Node | ir.Variable) -> bool:
        """Of a value or a variable: whether it is the same in all rows. Of any other node: whether
        the rows that reach it all go the same way."""
        return thing not in self._varying

    def needs_mask(self, write: ir.Node) -> bool:
        """Whether rows that skip an `Assign` or a `StoreElement` may read the older value."""
        return ("mask", write) in self._varying and write not in self._first

    def loses_rows(self, node: ir.Node) -> bool:
        """Whether some of the rows that enter a node may leave it by a jump, while others stay."""
        return ("loses", node) in self._varying

    def _block(self, nodes: ir.Block, path: _Path) -> None:
        leads_to = self._leads_to
        for node in nodes:
            for value in () if node in self._given else node.args:
                leads_to[value].append(node)
            if type(node) not in _FOLLOWED:
                self._sources += node, *(x for x in vars(node).values() if isinstance(x, ir.Input))
            match node:
                case ir.Op():
                    continue
                case ir.Read() | ir.Assign() | ir.Claim():
                    self._uses[node.variable].append((node, path))
                case ir.LoadElement() | ir.StoreElement():
                    self._uses[node.array].append((node, path))
                case ir.For():  # the rows that have not stopped agree on the number
                    leads_to[node.args[0]].append(node.number)
                case ir.Spread():
                    self._sources += (variable for variable, *_ in node.sums)
                case ir.Scope():
                    self._depths[node.label] = len(path)
                case ir.Leave():
                    (scope, _), *crossed = path[self._depths[node.label] :]
                    leads_to[node].append(scope)
                    for outer, _ in crossed:
                        leads_to[outer].append(node)
                        leads_to[node].append(("loses", outer))
            for i, inner in enumerate(node.blocks):
                self._block(inner, (*path, (node, i)))

    def _connect(self, state: _State, uses: list[tuple[ir.Node, _Path]]) -> None:
        """A value never comes from before the innermost block that holds all of its uses."""
        leads_to, home = self._leads_to, _shared([path for _, path in uses])
        reads = [path for node, path in uses if isinstance(node, ir.Value)]
        first, start = uses[0]
        if isinstance(first, ir.Assign) and not any(_repeats(n) for n, _ in start[home:]):
            self._first.add(first)
        harmless = _left_for_good(reads[0][home : _shared(reads)]) if reads else set()
        for node, path in uses:
            if isinstance(node, ir.Value):
                leads_to[state].append(node)
                continue
            leads_to[node].append(state)
            leads_to["mask", node].append(state)
            for outer, _ in path[home:]:
                if outer not in harmless:
                    leads_to[outer].append(("mask", node))


def _left_for_good(round_reads: _Path) -> set[ir.Node]:
    """Of the nodes round all the reads, those that a row leaves never to come back."""
    found = set[ir.Node]()
    for node, _ in round_reads:
        if isinstance(node, ir.Scope | ir.For):
            found.add(node)
        if _repeats(node):
            break
    return found


def _repeats(node: ir.Node) -> bool:
    return not isinstance(node, ir.If | ir.Scope)


def _shared(paths: list[_Path]) -> int:
    """How many steps some paths have in common. They are in program order."""
    pairs = enumerate(zip(paths[0], paths[-1], strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(paths[0]), len(paths[-1])))
