"""The derivatives of the functions whose own code would give wrong ones.

A rule is traced only when a derivative is taken, so other kernels pay for its marker alone.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from relalg.staging import ir
from relalg.staging.ir.array_values import MarkedArray, shape_of
from relalg.staging.ir.markers import Rule, Tangents
from relalg.staging.source import here
from relalg.staging.tracing.derivatives import (
    Values,
    nodes_in,
    or_zeros,
    outputs_of,
    rule_marker,
    tangent_of,
    traced_apart,
)
from relalg.staging.tracing.symbols import InArrays, is_symbolic, typed
from relalg.staging.tracing.trace import emit
from relalg.typed.tensors import Tensor, array_of, from_array

_Classes: TypeAlias = tuple[type[Any], ...]


def _values(classes: _Classes, nodes: Iterator[ir.Value]) -> list[Any]:
    def value(cls: Any) -> Any:
        if not issubclass(cls, Tensor):
            return typed(next(nodes))
        return cls.__assemble__([typed(next(nodes)) for _ in range(math.prod(cls.__shape__()))])

    return [*map(value, classes)]


@dataclasses.dataclass(frozen=True)
class MatrixRule:
    """For a function of one matrix. `change(m, dm, *results)` gives the results' tangents."""

    change: Callable[..., Sequence[Any]]
    classes: _Classes  # of the matrix, and then of each result

    def __call__(
        self, inputs: Values, outputs: Values, tangents: Tangents
    ) -> tuple[ir.Block, Tangents]:
        def trace() -> Values:
            m, *results = _values(self.classes, iter([*inputs, *outputs]))
            (dm,) = _values(self.classes[:1], or_zeros(tangents, inputs))
            return [*nodes_in(tuple(self.change(m, dm, *results)))]

        block, results = traced_apart(trace)
        return block, [None if isinstance(x, ir.Const) and not x.value else x for x in results]


def ruled(
    change: Callable[..., Sequence[Any]],
    m: Any,
    *results: Any,
    rule: Callable[[Any, _Classes], Rule] = MatrixRule,
    private: int = 0,
) -> Sequence[Any]:
    """The results of a function of a matrix, with the derivatives that `change` gives.

    The first few may be `private` to the rule, and are left out. What is in arrays stays there, so
    that code with no derivative does not grow with it.
    """
    if not is_symbolic(m) or all(isinstance(x, ir.Const) for x in _operands(m)):
        return results[private:]
    classes, at = (type(m), *map(type, results)), here()
    inputs, outputs = _operands(m), [*map(_operands, results)]
    token = rule_marker(rule(change, classes), inputs, [x for each in outputs for x in each])
    sizes = (sum(math.prod(shape_of(x)) for x in each) for each in outputs)
    starts = [*itertools.accumulate(sizes, initial=0)]

    def marked(result: Any, nodes: Values, start: int) -> Any:
        if shape := shape_of(plain := nodes[0]):
            array = emit(MarkedArray(plain.type, shape, start, args=(plain, token), position=at))
            return result.__assemble__(from_array(result.__generic__, array).__parts__)
        return _values((type(result),), iter(outputs_of(token, nodes, start)))[0]

    return [*map(marked, results[private:], outputs[private:], starts[private:])]


def _operands(value: Any) -> list[ir.Value]:
    is_in_arrays = isinstance(getattr(value, "__parts__", None), InArrays)
    return [array_of(value)] if is_in_arrays else [*nodes_in(value)]


def differentiated_as(equivalent: Callable[[Any], Any], m: Any, result: Any) -> Any:
    """A function's result, with the derivatives of another way to compute it."""
    return ruled(lambda m, dm, _: [tangent_of(equivalent, m, dm)], m, result)[0]
