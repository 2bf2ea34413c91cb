"""Copy coalescing of the variables that loops assign.

Tracing gives a name one variable for the turns of a loop, and another for its exits. Only once
those are one can a sum in a `while`, or with a `break`, be seen to be a sum.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from relalg.staging import ir

_Live: TypeAlias = frozenset[ir.Variable]
_MOST_TERMS = 8  # of a sum, that are searched for the variable which it adds to


def coalesced(block: ir.Block) -> dict[ir.Variable, ir.Variable]:
    """For some variables, another that can take their place."""
    loops = (x for x in ir.walk(block) if isinstance(x, ir.Loop | ir.ForEach))
    inside = {node for loop in loops for node in ir.walk(loop.blocks[0])}
    if not any(isinstance(node, ir.Leave) for node in inside):
        return {}
    assignments = [node for node in ir.walk(block) if isinstance(node, ir.Assign)]
    variables = {node.variable for node in assignments if node in inside}
    copies = [
        (distance, node.variable, source)
        for node in assignments
        for distance, source in _sources(node.args[0])
        if node.variable in variables and source in variables
    ]
    interference = _Interference(block, variables).found
    groups = {variable: [variable] for variable in variables}
    for _, a, b in sorted(copies, key=lambda copy: copy[0]):
        first, second = groups[a], groups[b]
        if first is not second and not any(interference[x].intersection(second) for x in first):
            first += second
            groups |= dict.fromkeys(second, first)
    return {variable: group[0] for variable, group in groups.items()}


def _sources(value: ir.Value) -> Iterator[tuple[int, ir.Variable]]:
    """The variables that a value is a copy of, or adds to, with the nearest first."""
    terms = [value]
    for distance, term in enumerate(terms):
        if isinstance(term, ir.Read):
            yield distance, term.variable
        elif isinstance(term, ir.Op) and term.name in ("add", "sub") and distance < _MOST_TERMS:
            terms += term.args
        elif isinstance(term, ir.Op) and term.name == "fma" and distance < _MOST_TERMS:
            terms.append(term.args[2])


class _Interference:
    """Two variables interfere if one is assigned while the other may still be read."""

    def __init__(self, block: ir.Block, variables: set[ir.Variable]) -> None:
        self.found = defaultdict[ir.Variable, set[ir.Variable]](set)
        self._variables = variables
        self._live: dict[ir.Label | ir.Node, _Live] = {}  # after each scope; before each turn
        known = None
        while known != self._live:
            known = dict(self._live)
            self._before(block, frozenset())

    def _before(self, block: ir.Block, live: _Live) -> _Live:
        for node in reversed(block):
            match node:
                case ir.Read() if node.variable in self._variables:
                    live |= {node.variable}
                case ir.Assign() if node.variable in self._variables:
                    live -= {node.variable}
                    self.found[node.variable] |= live
                    for other in live:
                        self.found[other].add(node.variable)
                case ir.Leave():
                    live = self._live[node.label]
                case ir.Scope():
                    self._live[node.label] = live | self._live.get(node.label, live)
                    live = self._before(node.blocks[0], self._live[node.label])
                case ir.If():
                    live = self._before(node.blocks[0], live) | self._before(node.blocks[1], live)
                case ir.Loop() | ir.ForEach():
                    after = frozenset() if type(node) is ir.Loop else live
                    turn = self._before(node.blocks[0], after | self._live.get(node, after))
                    self._live[node] = live = after | turn | self._live.get(node, after)
        return live
