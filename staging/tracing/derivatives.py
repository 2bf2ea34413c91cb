"""Traces requests for derivatives, and the markers that give values their rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.dialects import Result
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Differentiate, Output, Rule, Ruled, Stopped
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.allocate_arrays import allocate_arrays
from relalg.staging.passes.fuse_arrays import fuse_arrays
from relalg.staging.passes.unmark import with_marked_entries
from relalg.staging.source import here
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.promotion import weak
from relalg.staging.tracing.symbols import Composite, Symbol, Weak, node_of, typed
from relalg.staging.tracing.trace import Hints, Restage, Trace, const, current, emit, tracing

_T = TypeVar("_T")
Values = Sequence[ir.Value]


def nodes_in(value: object) -> Iterator[ir.Value]:
    """The nodes of a value's symbols. A weak float may have a second, in single precision."""
    if isinstance(value, Symbol):
        yield node_of(value)
        if isinstance(value, Weak) and value.single is not None:
            yield value.single
    for part in parts_of(value) or ():
        yield from nodes_in(part)


def with_nodes(value: _T, nodes: Iterator[ir.Value]) -> _T:
    """The inverse of `nodes_in`: a value like this one, with other nodes."""
    like: Any = value
    if isinstance(like, Weak):
        like = weak(next(nodes), like.single and next(nodes))
    elif isinstance(like, Symbol):
        like = typed(next(nodes))
    elif (parts := parts_of(like)) is not None:
        kind = type(like)
        make = kind.__assemble__ if isinstance(like, Composite) else getattr(kind, "_make", kind)
        like = make([with_nodes(part, nodes) for part in parts])
    result: _T = like
    return result


def is_float(node: ir.Value) -> bool:
    return isinstance(node.type, Scalar) and node.type.is_float


def stopped(node: ir.Value) -> ir.Value:
    if isinstance(node, ir.Const) or not is_float(node):
        return node
    current().has_markers = True
    return emit(Stopped(node.type, args=(node,), position=here()))


def with_rule(rule: Rule, inputs: Values, outputs: Values) -> list[ir.Value]:
    """Nodes that equal the outputs, and have the derivatives that a rule gives."""
    if all(isinstance(x, ir.Const) for x in inputs):
        return list(outputs)
    return outputs_of(rule_marker(rule, inputs, outputs), outputs)


def rule_marker(rule: Rule, inputs: Values, outputs: Values) -> Ruled:
    current().has_markers = True
    return emit(Ruled(Scalar.BOOL, rule, len(inputs), args=(*inputs, *outputs), position=here()))


def outputs_of(ruled: Ruled, values: Values, first: int = 0) -> list[ir.Value]:
    return [
        emit(Output(x.type, k, args=(x, ruled), position=ruled.position)) if is_float(x) else x
        for k, x in enumerate(values, first)
    ]


def differentiate(
    function: Callable[[Values], Values], point: Values, directions: Sequence[Values] | None
) -> list[ir.Value]:
    """The tangents of a function's results in each direction, or with None its gradient."""
    trace, at = current(), here()
    trace.has_derivatives = trace.has_markers = True
    inputs = tuple(ir.Input(x.type, position=at) for x in point)
    trace.open()
    outputs = function(inputs)
    emit(Result(args=tuple(outputs), position=at))
    like = point if directions is None else [*outputs] * len(directions)
    results = tuple(ir.Variable(x.type) for x in like)
    args = *point, *itertools.chain(*directions or ())
    emit(Differentiate(inputs, results, directions is None, args=args, position=at), trace.close())
    return [emit(ir.Read(x.type, x, position=at)) for x in results]


def tangent_of(function: Callable[[_T], Any], x: _T, direction: _T) -> Any:
    """`jvp`, for the library's own functions of typed floats."""
    results = []

    def flat(nodes: Values) -> Values:
        results.append(function(with_nodes(x, iter(nodes))))
        return [*nodes_in(results[0])]

    found = differentiate(flat, [*nodes_in(x)], [[*nodes_in(direction)]])
    return with_nodes(results[0], iter(found))


def or_zeros(tangents: Sequence[ir.Value | None], like: Values) -> Iterator[ir.Value]:
    return (t or const(x.type, 0) for t, x in zip(tangents, like, strict=True))


def traced_apart(function: Callable[[], Values]) -> tuple[ir.Block, Values]:
    """The code that a function emits into a trace of its own, and its results after that code."""
    hints = Hints()
    while True:
        trace = Trace(lambda table: table, hints)
        try:
            with tracing(trace):
                emit(Result(args=tuple(function())))
            break
        except Restage:
            trace.objects.undo()
        except StagingError:
            trace.objects.undo()
            if hints.plain or not (trace.rolled or trace.has_arrays):
                raise
            hints = Hints(plain=(here(), ""), unrolled=dict.fromkeys(trace.rolled, ""))
    *nodes, result = without_dead_code(finished(trace))
    return tuple(nodes), result.args


def finished(trace: Trace) -> ir.Block:
    """A trace's code, with no immutable array or request for a derivative left in it."""
    body = trace.draft.freeze()
    if trace.has_arrays:
        body = allocate_arrays(fuse_arrays(with_marked_entries(body)))
    if trace.has_derivatives:
        from relalg.staging.derivatives.requests import expand_requests

        body = expand_requests(body)
    return body
