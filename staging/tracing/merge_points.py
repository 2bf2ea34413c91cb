"""Merges the values of names where paths of control flow meet, as phi nodes do in SSA.

That is after a branch, at the head or the end of a loop, and at a function's end.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import forms, stored
from relalg.staging.tracing.arrays import variable_for
from relalg.staging.tracing.bounds import keep_either
from relalg.staging.tracing.forms import Form
from relalg.staging.tracing.symbols import Truth, Weak, key_of
from relalg.staging.tracing.trace import Arrivals, Draft, Edge, Facts, Trace, current

_Keys: TypeAlias = Sequence[Sequence[Any]]  # each merged nullable key, and then its value by edge


class Carrier:
    """IR variables that carry Python values of known forms."""

    def __init__(self, shapes: Sequence[Form], *, twin: bool = False) -> None:
        self.forms, self._twin = list(shapes), twin
        self._leaves = [leaf for form in shapes for leaf in forms.leaves(form)]
        self._variables = [
            [variable_for(inner.type, shape) for inner, shape in stored.array_leaves(leaf)]
            + [ir.Variable(Scalar.F32)] * (twin and leaf == forms.WEAK_FLOAT)
            for leaf in self._leaves
        ]

    def split(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self.forms, values, strict=True)
        return [part for form, value in pairs for part in forms.split(form, value)]

    def assign(self, values: Sequence[Any]) -> None:
        trace, position = current(), here()
        for leaf, variables, part in zip(
            self._leaves, self._variables, self.split(values), strict=True
        ):
            nodes = stored.to_nodes(leaf, part, twin=self._twin)
            for variable, node in zip(variables, nodes, strict=True):
                trace.emit(ir.Assign(variable, args=(node,), position=position))

    def read(self) -> list[Any]:
        trace, position = current(), here()
        parts = (
            stored.from_nodes(
                leaf, [trace.emit(ir.Read(v.type, v, position=position)) for v in variables]
            )
            for leaf, variables in zip(self._leaves, self._variables, strict=True)
        )
        return [forms.assemble(form, parts) for form in self.forms]


class MergePoint(Arrivals):
    """A place where paths meet. It collects their values, and merges them in IR variables."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._home, self._start = trace.draft, len(trace.draft.items)

    def arrive(self, values: Sequence[Any], *, jump: bool = False) -> None:
        """End the current path here, if there is one, by a jump or by falling through."""
        trace = self._trace
        if not trace.alive:
            return
        direct = trace.draft is self._home and all(
            point.born <= self.born for point in trace.merge_points
        )
        edge = Edge(Draft(), values, trace.facts, jump, direct)
        self.edges.append(edge)
        trace.draft.items.append(edge.draft)
        trace.alive = False
        if jump:
            if not edge.direct:
                trace.objects.age(values)
            if self not in trace.merge_points:
                trace.merge_points.append(self)

    def close(self) -> list[Any] | None:
        """Go on from here. Return the merged values, or None if no path arrived."""
        trace, edges = self._trace, self.edges
        if self in trace.merge_points:
            trace.merge_points.remove(self)
        if not edges:
            return None
        trace.alive = True
        trace.facts = frozenset.intersection(*(edge.facts for edge in edges))
        if self.is_trivial:
            return list(edges[0].values)
        carrier = Carrier([self._form(i) for i in range(len(edges[0].values))], twin=True)
        label = ir.Label()
        for edge in edges:
            with trace.inside(edge.draft, edge.facts):
                carrier.assign(edge.values)
                if edge.jumps:
                    trace.emit(ir.Leave(label, position=here()))
        if any(edge.jumps for edge in edges):
            body = Draft(self._home.items[self._start :])
            del self._home.items[self._start :]
            trace.emit(ir.Scope(label, position=here()), body)
        merged = carrier.read()
        arrivals = [carrier.split(edge.values) for edge in edges]
        scalars = list(zip(carrier.split(merged), *arrivals, strict=True))
        keys = [each for each in scalars if (key := key_of(each[0])) and key.nullable]
        for result, *sources in scalars:
            self._inherit(result, sources, keys)
        return merged

    def _form(self, i: int) -> Form:
        each = (forms.form_of(edge.values[i], edge.facts) for edge in self.edges)
        return forms.loosen(functools.reduce(forms.unify, each), self.born)

    def _inherit(self, result: object, sources: Sequence[Any], keys: _Keys) -> None:
        """Keep what is known of a merged scalar on every path."""
        if isinstance(result, Truth):
            result.if_true = self._known_if(True, sources, keys)
            result.if_false = self._known_if(False, sources, keys)
        elif isinstance(result, Weak):
            if self._trace.rolling or len(sources) == 1:
                keep_either(result, sources)
            if len(sources) == 1 and isinstance(sources[0], Weak) and sources[0].single is None:
                result.single = None

    def _known_if(self, outcome: bool, sources: Sequence[Any], keys: _Keys) -> Facts:
        """What holds on every edge that can give a merged test this outcome."""
        known = []
        for i, (edge, source) in enumerate(zip(self.edges, sources, strict=True)):
            if source is not (not outcome):
                facts = edge.facts | getattr(source, "if_true" if outcome else "if_false", set())
                tested = (row.__row__.node for row, *each in keys if _is_row(each[i], facts))
                known.append(facts.union(tested))
        return frozenset.intersection(*known) if known else frozenset()


def _is_row(value: object, facts: Facts) -> bool:
    key = key_of(value)
    return key is not None and not key.may_be_none(facts)
