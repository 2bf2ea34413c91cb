"""Derivatives of functions of values: `grad`, `jvp` and `hessian`, and the user's own rules."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from relalg.backends.python.interpreter import evaluate
from relalg.staging import ir
from relalg.staging.capture.calls import callee
from relalg.staging.errors import StagingError
from relalg.staging.ir.dialects import Result
from relalg.staging.ir.markers import Tangents
from relalg.staging.ir.types import Scalar, stored_as
from relalg.staging.passes.substitute import substituted
from relalg.staging.passes.unmark import unmarked
from relalg.staging.source import Position, defined_at, here
from relalg.staging.tracing import derivatives
from relalg.staging.tracing.derivatives import Values, is_float, nodes_in, with_nodes
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.promotion import convert, meet, need_operand, operand, single
from relalg.staging.tracing.symbols import Composite, Symbol, Weak, describe, key_of, node_of
from relalg.staging.tracing.trace import active, cast, const, current, op
from relalg.typed.generic import CompositeValue
from relalg.typed.matrices import Mat
from relalg.typed.scalars import Real
from relalg.typed.symmetric import SymMat
from relalg.typed.tensors import Tensor, build, each
from relalg.typed.vectors import Vec

_P = ParamSpec("_P")
_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)
_T = TypeVar("_T")
_X = TypeVar("_X", bound="Real | float | CompositeValue | tuple[Any, ...]")
_Y = TypeVar("_Y", bound="Real | float | CompositeValue | tuple[Any, ...]")
_C = TypeVar("_C", bound=Callable[..., Any])


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A value with a function applied to each part of it."""
    kind, parts = type(value), [*map(function, parts_of(value) or ())]
    make = kind.__assemble__ if isinstance(value, Composite) else getattr(kind, "_make", kind)
    return make(parts)


def _in_symbols(value: Any) -> Any:
    """A value held in scalars, in which each Python float is a symbol."""
    if parts_of(value) is not None:
        return _mapped(_in_symbols, value)
    number = operand(value)
    if isinstance(number, float) or (isinstance(number, Weak) and is_float(node_of(number))):
        return Weak(convert(number, Scalar.F64), single(number))
    return value


def _floats(value: object) -> list[ir.Value]:
    return [*filter(is_float, nodes_in(value))]


def _with_floats(value: _T, floats: Sequence[ir.Value]) -> _T:
    new = iter(floats)
    return with_nodes(value, (next(new) if is_float(x) else x for x in nodes_in(value)))


def _tangent_like(value: Any, floats: Iterator[ir.Value]) -> Any:
    """A derivative in the shape of a value. Its integers are 0, and its keys are the value's."""
    if parts_of(value) is not None:
        return _mapped(lambda part: _tangent_like(part, floats), value)
    if not isinstance(value, Symbol):
        return type(value)(0) if isinstance(value, int | float) else value
    return with_nodes(
        value, (next(floats) if is_float(x) else const(x.type, 0) for x in nodes_in(value))
    )


def _need_values(value: object, user: str) -> None:
    """Any other object might hold numbers that would be passed over."""
    for part in () if isinstance(value, Tensor) else parts_of(value) or ():
        _need_values(part, user)
    is_leaf = value is None or operand(value) is not None or key_of(value) is not None
    if parts_of(value) is None and not is_leaf:
        raise StagingError(
            f"{user} works on numbers, vectors, matrices, structs, and tuples or lists of them, "
            f"not on a {describe(value)}\n{here().quote()}"
        )


def _point(x: Any, user: str) -> Any:
    _need_values(x, user)
    point = _in_symbols(float(x) if type(x) is int else x)
    if not _floats(point):
        raise StagingError(
            f"{user} differentiates by floats, or by a vector, a matrix, a struct or a tuple that "
            f"holds some, not by {describe(x)}\n{here().quote()}"
        )
    return point


def _aligned(like: Any, value: Any, what: str) -> Iterator[ir.Value]:
    """What a tangent holds for each of the floats of a value."""
    parts, given = parts_of(like), parts_of(value)
    if parts is not None:
        kinds = (type(x) if isinstance(x, Composite) else tuple for x in (like, value))
        if given is None or len(given) != len(parts) or len(set(kinds)) > 1:
            raise StagingError(f"{what} must be a {describe(like)}, not {describe(value)}")
        for pair in zip(parts, given, strict=True):
            yield from _aligned(*pair, what)
    elif isinstance(like, Weak) and _floats(like):
        number = need_operand(value, what)
        yield from [convert(number, Scalar.F64), single(number)][: len(_floats(like))]
    else:
        yield from (meet(value, stored_as(x.type), what) for x in _floats(like))


def _anywhere(compute: Callable[[], _T]) -> _T:
    """Trace a computation. On the host, trace it by itself and interpret that."""
    if active.trace is not None:
        return compute()
    results: list[_T] = []

    def trace() -> Values:
        results.append(compute())
        return [*nodes_in(results[-1])]

    block, nodes = derivatives.traced_apart(trace)
    _need_only_arguments(block, nodes, (), "on the host, a function that is differentiated")
    return with_nodes(results[-1], iter(evaluate(unmarked((*block, Result(args=tuple(nodes)))))))


def _need_only_arguments(block: ir.Block, results: Values, given: Values, what: str) -> None:
    nodes = [*ir.walk(block)]
    known = {*given, *nodes, *(x.number for x in nodes if isinstance(x, ir.For))}
    for node in (*nodes, Result(args=tuple(results), position=here())):
        is_stored = hasattr(node, "column") or hasattr(node, "register")
        if is_stored or any(x not in known and not isinstance(x, ir.Const) for x in node.args):
            raise StagingError(
                f"{what} can use only its arguments and Python's values. Pass the fields, globals "
                f"and other values of the kernel as arguments\n{node.position.quote()}"
            )


def _gradient(f: Callable[[Any], Any], x: Any, user: str) -> Any:
    def scalar(floats: Values) -> Values:
        y = _in_symbols(f(_with_floats(x, floats)))
        y = _in_symbols(float(y)) if type(y) is int else y
        if not isinstance(y, Symbol) or not _floats(y):
            raise StagingError(
                f"{user} needs a function that gives one float, not {describe(y)}. For a vector "
                f"or a matrix, use jvp\n{here().quote()}"
            )
        return [node_of(y)]

    found = derivatives.differentiate(scalar, _floats(x), None)
    return _dual(_tangent_like(x, iter(found)))


def _dual(slopes: Any) -> Any:
    """The gradient, given the derivative by each node."""
    if isinstance(slopes, Weak) and slopes.single is not None:  # either may have been used
        wide, narrow = node_of(slopes), slopes.single
        twin = op("add", narrow, cast(wide, Scalar.F32))
        return Weak(op("add", wide, cast(narrow, Scalar.F64)), twin)
    if isinstance(slopes, SymMat):  # a number off the diagonal stands for two entries
        n, parts = slopes.__arguments__[0], slopes.__parts__
        return slopes.__assemble__([*parts[:n], *(x * 0.5 for x in parts[n:])])
    return slopes if parts_of(slopes) is None else _mapped(_dual, slopes)


def _tangents(f: Callable[[Any], Any], x: Any, directions: Sequence[Values]) -> list[Any]:
    results = []

    def flat(floats: Values) -> Values:
        _need_values(y := f(_with_floats(x, floats)), "jvp")
        results.append(_in_symbols(float(y) if type(y) is int else y))
        if not _floats(results[0]):
            raise StagingError(
                f"jvp needs a function that gives floats, not {describe(y)}\n{here().quote()}"
            )
        return _floats(results[0])

    found = iter(derivatives.differentiate(flat, _floats(x), directions))
    return [_tangent_like(results[0], found) for _ in directions]


def _need_function(f: object, user: str) -> None:
    if not callable(f):
        raise StagingError(
            f"{user} needs a function, not {describe(f)}. Pass the function, and not its result"
        )


def grad(f: Callable[Concatenate[_X, _P], Real | float]) -> Callable[Concatenate[_X, _P], _X]:
    """The function that gives the gradient of `f` by its first argument, in that one's type."""
    _need_function(f, "grad")

    def gradient(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        def of(x: Any) -> Any:
            return callee(f)(x, *args, **kwargs)

        return _anywhere(lambda: _gradient(of, _point(x, "grad"), "grad"))

    return gradient


def jvp(f: Callable[[_X], _Y], x: _X, direction: _X) -> _Y:
    """The derivative of `f` at `x` along a direction, which is its Jacobian times that."""
    _need_function(f, "jvp")

    def compute() -> Any:
        point = _point(x, "jvp")
        return _tangents(callee(f), point, [[*_aligned(point, direction, "the direction")]])[0]

    result: _Y = _anywhere(compute)
    return result


@overload
def hessian(
    f: Callable[Concatenate[Vec[_N, _F], _P], _F],
) -> Callable[Concatenate[Vec[_N, _F], _P], Mat[_N, _N, _F]]: ...
@overload
def hessian(
    f: Callable[Concatenate[Mat[Any, Any, _F], _P], _F],
) -> Callable[Concatenate[Mat[Any, Any, _F], _P], Mat[Any, Any, _F]]: ...
@overload
def hessian(f: Callable[Concatenate[_F, _P], _F]) -> Callable[Concatenate[_F, _P], _F]: ...
def hessian(f: Any) -> Any:
    """The function that gives the second derivatives of `f` by its first argument.

    A matrix counts as the vector of its entries, row by row.
    """
    _need_function(f, "hessian")

    def second_derivatives(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        def slopes(x: Any) -> Any:
            return _gradient(lambda x: callee(f)(x, *args, **kwargs), x, "hessian")

        def compute() -> Any:
            point = _point(x, "hessian")
            floats = _floats(point)
            if isinstance(point, Symbol):
                return _tangents(slopes, point, [[const(y.type, 1) for y in floats]])[0]
            if not isinstance(point, Tensor):
                raise StagingError(
                    f"hessian needs a float, a Vec or a Mat, not {describe(x)}. Use jvp of grad"
                )
            n, kind = len(floats), floats[0].type
            axes = [[const(kind, i == j) for j in range(n)] for i in range(n)]
            rows = [row.__parts__ for row in _tangents(slopes, point, axes)]
            entries = (rows[min(i, j)][max(i, j)] for i in range(n) for j in range(n))
            return build(Mat, (n, n), entries)

        return _anywhere(compute)

    return second_derivatives


def stop_gradient(x: _T) -> _T:
    """A value that equals `x`, and that every derivative treats as a constant."""
    if key_of(x) is not None:
        raise StagingError("stop_gradient needs a value, not a row. Apply it to the row's fields")
    _need_values(x, "stop_gradient")
    result: _T = x if active.trace is None else _stopped(x)
    return result


def _stopped(x: Any) -> Any:
    if isinstance(x, Tensor):  # which is a loop, if it is large
        return each(_stopped, x)
    if parts_of(x) is not None:
        return _mapped(_stopped, x)
    return with_nodes(x, map(derivatives.stopped, nodes_in(x)))


@dataclasses.dataclass(frozen=True, eq=False)
class _CustomRule:
    """Its inputs are the arguments, and then the result, which varies only by some other way."""

    rule: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any
    position: Position

    def __call__(
        self, inputs: Values, outputs: Values, tangents: Tangents
    ) -> tuple[ir.Block, Tangents]:
        from relalg.staging.derivatives.linearity import checked_linear

        count = len(inputs) - len(outputs)
        if any(tangents[count:]):
            raise StagingError(
                "a function with a rule of its own depends on something that is being "
                f"differentiated, and that is not among its arguments\n{self.position.quote()}\n"
                "Pass it as an argument, or read it through stop_gradient"
            )
        # New inputs stand for the tangents, since those may be constants or arguments.
        own = [t and ir.Input(t.type) for t in tangents]
        pairs = zip(inputs[:count], derivatives.or_zeros(own, inputs), strict=False)
        floats = [t for x, t in pairs if is_float(x)]

        def trace() -> Values:
            args = with_nodes(self.args, iter(inputs))
            changes = _tangent_like(self.args, iter(floats))
            change = callee(self.rule)(args, changes, _with_floats(self.result, outputs))
            return [
                *_aligned(self.result, change, f"what the rule at {defined_at(self.rule)} gives")
            ]

        block, results = derivatives.traced_apart(trace)
        _need_only_arguments(block, results, [*inputs, *outputs, *floats], "a rule")
        zeros = checked_linear(block, [*filter(None, own)], results, defined_at(self.rule))
        given: dict[ir.Node, ir.Value] = {
            x: t for x, t in zip(own, tangents, strict=True) if x and t
        }

        def folded(node: ir.Node, _: ir.Node) -> ir.Value | None:  # or else 0 * NaN would be NaN
            return const(node.type, 0) if isinstance(node, ir.Op) and node in zeros else None

        *nodes, last = substituted((*block, Result(args=tuple(results))), folded, given)
        return tuple(nodes), last.args


def custom_jvp(rule: Callable[[Any, Any, Any], Any]) -> Callable[[_C], _C]:
    """Gives a function its own derivative, for `grad`, `jvp`, `hessian` and `gradient` alike.

    `rule(args, tangents, result)` gives the result's tangent, and must be linear in `tangents`.
    Those and `args` are tuples, with an item for each parameter of the function.
    """
    _need_function(rule, "custom_jvp")

    def decorate(f: Any) -> Any:
        signature = inspect.signature(f)

        @functools.wraps(f)
        def with_rule(*args: Any, **kwargs: Any) -> Any:
            if active.trace is None:
                return f(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = tuple(bound.arguments.values())
            inputs = [*nodes_in(given)]
            given = with_nodes(given, iter(inputs))
            stopped = with_nodes(given, map(derivatives.stopped, inputs))
            bound.arguments.update(zip(bound.arguments, stopped, strict=True))
            _need_values(result := callee(f)(*bound.args, **bound.kwargs), "custom_jvp")
            if not (outputs := _floats(result := _in_symbols(result))):
                return result
            current().reads.escape((rule,))
            custom = _CustomRule(rule, given, result, here())
            return _with_floats(result, derivatives.with_rule(custom, inputs + outputs, outputs))

        return with_rule

    return decorate
