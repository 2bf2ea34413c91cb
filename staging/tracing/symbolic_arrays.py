"""NumPy arrays of symbolic values.

NumPy can hold symbols only in an array of objects, and many of its functions mean something else
for those: `nan_to_num` does nothing, and integers never become floats. So such an array has a class
of its own, which keeps its items all of one kind, as an array of numbers would. It passes only
through the functions that are known to give Python's answer, and the others are refused.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import is_users
from relalg.staging.tracing.guards import ArrayCopy
from relalg.staging.tracing.promotion import explicit, operand, scalar_of, single, varies
from relalg.staging.tracing.symbols import Symbol, Typed, Weak, is_symbolic, node_of
from relalg.staging.tracing.trace import active

_REARRANGE = frozenset("""
    append array array_split asanyarray asarray ascontiguousarray atleast_1d atleast_2d atleast_3d
    block broadcast_to column_stack concatenate copy delete diag diagflat diagonal dstack
    expand_dims flatten flip fliplr flipud full hsplit hstack item matrix_transpose
    moveaxis ndim ones_like ravel repeat reshape roll rot90 shape size split squeeze stack swapaxes
    take tile tolist transpose tril triu vsplit vstack where zeros_like
""".split())  # fmt: skip  # noqa: SIM905
_ACCUMULATE = frozenset(("cumprod", "cumsum", "mean", "prod", "sum", "trace"))
_COMBINE = frozenset("""
    average convolve cross diff dot einsum inner kron matmul matrix_power multi_dot outer polyval
    tensordot trapezoid
""".split())  # fmt: skip  # noqa: SIM905
_ON_FLOATS = frozenset(("imag", "insert", "meshgrid", "pad", "real"))  # these keep the type given
_EVALUATORS = (np.poly1d, np.vectorize)
_LOGICAL = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_UFUNCS = (
    np.absolute, np.add, np.divide, np.floor_divide, np.left_shift, np.matmul, np.multiply,
    np.negative, np.positive, np.power, np.remainder, np.right_shift, np.square, np.subtract,
    *_LOGICAL,
)  # fmt: skip
ATTRIBUTES = frozenset(("T", "flat", "mT", "ndim", "real", "shape", "size"))
ATTRIBUTES |= _REARRANGE | _ACCUMULATE | _COMBINE


class _Kind(enum.IntEnum):
    BOOL = 0
    NARROW = 1  # integers that are all of one stated type
    INTEGER = 2
    FLOAT = 3


class SymbolicArray(np.ndarray[Any, np.dtype[np.object_]]):
    """Stands for an array of numbers, some of which are known only when the kernel runs."""

    source: ArrayCopy | None = None  # in NumPy, a part that a row chose is a view of this

    def __array_finalize__(self, parent: Any) -> None:
        self.source = None if self.flags.owndata else getattr(parent, "source", None)

    def plain(self) -> NDArray[Any]:
        if self.source is not None and not self.flags.writeable and not self.source.matches():
            raise StagingError(
                "this is a part of an array that has since been changed, and an index that depends "
                "on the row chose it. Index the array again, or copy the part first"
            )
        return self.view(np.ndarray)

    def __getitem__(self, index: Any) -> Any:
        self.plain()
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.flags.writeable:
            raise StagingError(
                "this array cannot be written. If an index that depends on the row chose it, the "
                "write would be lost: for scratch, use a Vec, a Mat or an Array"
            )
        kind = _kind(self)
        if _kind(value) > (_Kind.INTEGER if kind is _Kind.NARROW else kind):
            raise StagingError(
                f"this array holds {'integers' if kind else 'bools'}, so NumPy would convert the "
                "value in silence. Convert it yourself, or make the array of floats"
            )
        items = _converted(_plain(value), kind)
        if kind is _Kind.NARROW:  # the items keep their one width
            given, convert = np.asarray(items, object), cast(Any, type(self.flat[0]))
            items = np.fromiter(map(convert, given.flat), object).reshape(given.shape)
        self.plain()[index] = items[()] if isinstance(items, np.ndarray) else items

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        (target,) = kwargs.pop("out", (None,))
        result = call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)
        if target is None:
            return result
        if not isinstance(target, SymbolicArray):
            raise not_writable()
        target[...] = result
        return target


def not_writable() -> StagingError:
    return StagingError(
        "a NumPy array cannot be written with values that depend on the row. For results, use a "
        "field; for scratch, a list, a Vec or an Array"
    )


def refusal(name: str) -> StagingError:
    return StagingError(
        f"NumPy's {name} fails on a value that depends on the row. Use relalg's vectors, matrices "
        "and functions (Vec3f, length, dot, sqrt, minimum ...), or Python's sum"
    )


def chosen(items: Sequence[Any], shape: tuple[int, ...], source: NDArray[Any]) -> NDArray[Any]:
    """The part of `source` that an index which depends on the row has picked."""
    part = np.fromiter(items, object, len(items)).reshape(shape)
    if all(operand(item) is not None for item in items):
        numbers = part.view(SymbolicArray)
        numbers.source, part = ArrayCopy(source), numbers
    part.flags.writeable = False
    return part


def holds_symbols(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_symbols, value))
    return isinstance(value, Symbol | SymbolicArray)


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function or a method of NumPy's or SciPy's, on arguments that hold symbols."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "function")
    if function is np.empty_like:  # its items would be None, which has no kind
        function, name = np.zeros_like, "zeros_like"
    if isinstance(owner, np.ndarray):
        function, args = getattr(np.ndarray, name), (owner, *args)
    given = (*args, *kwargs.values())
    if not any(map(is_symbolic, _items(given))) and not any(
        map(_is_symbolic_array, _arrays(given))
    ):
        return function(*_numbers(args), **{key: _numbers(x) for key, x in kwargs.items()})
    kind = _working_kind(function, owner, name, given)
    if kind is None or kwargs.get("out") is not None:
        raise refusal(f"{name}()")
    args = [_converted(_plain(x), kind) if holds_symbols(x) else x for x in args]
    kwargs = {
        key: _converted(_plain(x), kind) if holds_symbols(x) else x for key, x in kwargs.items()
    }
    try:
        result = _undispatched(function, args, kwargs)
    except (TypeError, AttributeError, StagingError):
        raise refusal(f"{name}()") from None
    if name == "imag":  # which is the integer 0 for any object
        result = _converted(result, kind)
    if any(x is object or (isinstance(x, np.dtype) and x.hasobject) for x in given):
        return result  # Python would have an array of objects too
    return _wrapped(result, kind, [x for x in _arrays(given) if _is_symbolic_array(x)])


def operands(left: Any, right: Any) -> Sequence[Any]:
    """The operands of an operator.

    Beside an array, a list of symbols becomes one too, as in NumPy.
    """
    pair = left, right
    if not isinstance(left, np.ndarray) and not isinstance(right, np.ndarray):
        return pair
    is_list = [isinstance(x, list | tuple) and holds_symbols(x) for x in pair]
    return [call(np.asarray, [x], {}) if is_list[i] else x for i, x in enumerate(pair)]


def _working_kind(function: Any, owner: object, name: str, given: Sequence[Any]) -> _Kind | None:
    """The least kind of number that a call computes in; None if the call is not allowed."""
    own = _kind([x for x in given if holds_symbols(x)])
    is_numpys = any(function is getattr(x, name, None) for x in (np, np.linalg, np.ndarray))
    if owner is np.add or owner is np.multiply:
        name, is_numpys = "sum", name in ("reduce", "accumulate")
    elif name == "outer" and any(owner is ufunc for ufunc in _UFUNCS):
        is_numpys = True
    elif _evaluates(function, name) or (is_numpys and name in _ON_FLOATS):
        kinds = {_kind(x) for x in given if holds_symbols(x)}
        return own if kinds == {_Kind.FLOAT} else None
    if not is_numpys or (name.startswith("atleast_") and len(given) > 1):
        return None
    if name in _REARRANGE:
        return own
    if name in _ACCUMULATE:
        return max(own, _Kind.INTEGER)
    others = [x for x in given if isinstance(x, np.ndarray | list | tuple) and not holds_symbols(x)]
    kind = max(own, _kind(others)) if others else own
    if kind is not _Kind.FLOAT and any(_wraps_early(x) for x in _arrays(others)):
        return None
    if name in _COMBINE:
        return kind if own or kind is _Kind.FLOAT else None
    if any(function is ufunc for ufunc in _UFUNCS):
        kind = kind or _kind(given)
        return kind if kind or function in _LOGICAL else None
    return None


def _evaluates(function: Any, name: str) -> bool:
    """Whether this evaluates a polynomial, or a function of the user's, by plain arithmetic."""
    if type(function).__module__.startswith("numpy.polynomial."):
        return True
    is_polynomial = str(getattr(function, "__module__", "")).startswith("numpy.polynomial.")
    is_value = name.endswith(("val", "val2d", "val3d"))
    return isinstance(function, _EVALUATORS) or (is_polynomial and is_value)


def _wraps_early(array: NDArray[Any]) -> bool:
    """As objects, its integers would lose their width."""
    return array.dtype.kind in "iu" and array.itemsize < 4


def _undispatched(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    trace = active.trace
    assert trace is not None
    trace.in_numpy += 1
    try:
        return function(*args, **kwargs)
    finally:
        trace.in_numpy -= 1


def _dispatch(symbol: Symbol, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's hook, for a symbol that reaches it from code that is not rewritten."""
    if active.trace is None:
        args, kwargs = _numbers(args), {key: _numbers(x) for key, x in kwargs.items()}
    caller = sys._getframe(1).f_globals.get("__name__")  # `vectorize` calls back the user's code
    if active.trace is None or (active.trace.in_numpy and not is_users(caller)):
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
    return call(function, args, kwargs)


Symbol.__array_function__ = _dispatch  # type: ignore[attr-defined]


def _is_symbolic_array(array: NDArray[Any]) -> bool:
    return isinstance(array, SymbolicArray)


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _arrays(part)


def _items(value: Any) -> Iterator[Any]:
    """The scalars in nested lists and arrays. One item stands for a whole array of numbers."""
    if isinstance(value, np.ndarray):
        yield from value.flat if value.dtype == object else value.flat[:1]
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _items(part)
    else:
        yield value


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(change, part) for part in value)
    return change(value)


def _plain(value: Any) -> Any:
    return _each(lambda x: x.plain() if isinstance(x, SymbolicArray) else x, value)


def _numbers(value: Any) -> Any:
    """The value with constants such as `Float32(2)` as plain numbers, for NumPy."""
    return _each(lambda x: getattr(node_of(x), "value", x) if isinstance(x, Symbol) else x, value)


def _kind(value: Any) -> _Kind:
    numbers = [x for x in map(operand, _items(value)) if x is not None]
    types = set(map(scalar_of, numbers))
    if any(scalar.is_float for scalar in types):
        return _Kind.FLOAT
    if types <= {Scalar.BOOL}:
        return _Kind.BOOL
    is_narrow = len(types) == 1 and all(isinstance(x, Typed) for x in numbers)
    return _Kind.NARROW if is_narrow else _Kind.INTEGER


def as_float(value: Symbol) -> Weak:
    return Weak(explicit(value, Scalar.F64), single(value) if varies(value) else None)


def _converted(value: Any, kind: _Kind) -> Any:
    """Numbers, with none of a lower kind than this. An array that has none is not copied."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            if item.dtype != object:
                return item.astype(float) if kind is _Kind.FLOAT else item
            items = list(map(convert, item.flat))
            if all(map(operator.is_, items, item.flat)):
                return item
            return np.fromiter(items, object, item.size).reshape(item.shape)
        number = operand(item)
        if number is None or kind is _Kind.BOOL or (scalar := scalar_of(number)).is_float:
            return item
        if kind is _Kind.FLOAT:
            return as_float(number) if isinstance(number, Symbol) else float(number)
        stays = scalar.bits == 64 or (kind is _Kind.NARROW and scalar is not Scalar.BOOL)
        if stays:
            return item
        return Weak(explicit(number, Scalar.I64)) if isinstance(number, Symbol) else int(number)

    return _each(convert, value)


def _wrapped(result: Any, least: _Kind, inputs: Sequence[Any]) -> Any:
    def wrap(part: Any) -> Any:
        if not isinstance(part, np.ndarray) or part.dtype != object:
            return part
        if any(operand(item) is None for item in part.flat):
            return part
        kind = _kind(part)
        kind = least if least is _Kind.NARROW and kind is _Kind.INTEGER else max(kind, least)
        array = _converted(part, kind).view(SymbolicArray)
        shared = (x.source for x in inputs if np.may_share_memory(x.view(np.ndarray), part))
        array.source = next(shared, None)
        return array

    return _each(wrap, result)
