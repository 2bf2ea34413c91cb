"""What vectors and matrices share: scalar parts of one type, and arithmetic on each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.staging import ir
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir import array_values
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing import arrays, forms, stored
from relalg.staging.tracing.promotion import (
    explicit,
    meet,
    mismatch,
    need_operand,
    operand,
    scalar_of,
)
from relalg.staging.tracing.symbols import (
    CLASSES,
    InArrays,
    Truth,
    describe,
    is_symbolic,
    known_value,
    node_of,
    typed,
)
from relalg.staging.tracing.trace import const, uses_arrays
from relalg.typed.generic import MAX_SLOTS, CompositeValue, is_open, size_of, specialised
from relalg.typed.scalars import SCALARS, Float32, Float64, Int32, Integer, Number, Real

_LETTERS: dict[type[Any], str] = {Float32: "f", Float64: "d", Int32: "i"}
_T = TypeVar("_T", bound="Tensor")


class Tensor(CompositeValue):
    __slots__ = ()

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        *sizes, scalar = arguments
        if len(arguments) != len(cls.__parameters__):  # type: ignore[attr-defined]
            raise SchemaError("write Vec[size, scalar] or Mat[rows, columns, scalar]")
        if scalar not in SCALARS or scalar is bool:
            raise SchemaError(f"{cls.__name__} holds numbers such as Float32, not {scalar!r}")
        shape = tuple(map(size_of, sizes))
        if math.prod(shape) > MAX_SLOTS:
            raise SchemaError(f"a value holds at most {MAX_SLOTS} scalars")
        name = f"{cls.__name__}[{', '.join(map(str, shape))}, {scalar.__name__}]"
        if scalar in _LETTERS and len(set(shape)) == 1 and 2 <= shape[0] <= 4:
            name = f"{cls.__name__}{shape[0]}{_LETTERS[scalar]}"
        return name, (*shape, scalar)

    @classmethod
    def __completed__(cls, arguments: tuple[Any, ...], given: Sequence[Any]) -> Any:
        sizes = arguments[:-1]
        return cls if any(map(is_open, sizes)) else specialised(cls, *sizes, _stated_scalar(given))

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        return cls.__arguments__[:-1]

    def __equals__(self, other: Any) -> Any:
        return folded(operator.and_, operator.eq, self, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        numbers = [known_value(part) for part in self.__parts__]
        return np.asarray(np.array(numbers, SCALARS[scalar_type(self)].dtype), dtype).reshape(
            shape_of(self)
        )

    def __bool__(self) -> bool:
        raise StagingError(f"a {describe(self)} is neither true nor false. Compare it first")

    def __advice__(self) -> str:
        return (
            "Use its components, or functions such as length, normalize, dot, minimum, det and sum"
        )

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return self._map(operator.neg)

    def __abs__(self) -> Self:
        return self._map(abs)

    def _map(self, function: Callable[..., Any], *others: Any) -> Self:
        result: Self = each(function, self, *others)
        return result


def shape_of(tensor: CompositeValue) -> tuple[int, ...]:
    return tensor.__arguments__[:-1]


def scalar_type(tensor: CompositeValue) -> Any:
    return tensor.__arguments__[-1]


def build(generic: type[_T], shape: Sequence[int], parts: Iterable[Any]) -> _T:
    """The tensor with these typed parts."""
    parts = tuple(parts)
    made: type[_T] = specialised(generic, *shape, type(parts[0]))
    return made.__assemble__(parts)


def is_looped(count: int, *operands: object) -> bool:
    """Whether work on so many entries is a loop. On constants it is done while staging."""
    return count > stored.LARGE and uses_arrays() and is_symbolic(operands)


def array_of(tensor: CompositeValue) -> ir.Value:
    """A tensor as an array of the IR."""
    form = forms.Indexed(type(tensor), shape_of(tensor), forms.Leaf(SCALARS[scalar_type(tensor)]))
    return stored.to_nodes(form, tensor)[0]


def _parts_in(array: ir.Value) -> stored.Stored:
    return stored.Stored(array_values.shape_of(array), forms.Leaf(array.type), (array,))


def from_array(generic: type[_T], array: ir.Value) -> _T:
    assert isinstance(array.type, Scalar)
    made: type[_T] = specialised(generic, *array_values.shape_of(array), CLASSES[array.type])
    return made.__assemble__(_parts_in(array))


def mapped(function: Callable[..., Any], *values: Any) -> Sequence[Any]:
    """The parts that a function of scalars gives at each component of some tensors or masks."""
    first = next(value for value in values if isinstance(value, CompositeValue))
    count = len(first.__parts__)
    if not is_looped(count, *values):
        return list(map(function, *(getattr(x, "__parts__", (x,) * count) for x in values)))
    sources = [array_of(value) if isinstance(value, CompositeValue) else None for value in values]

    def entry(at: arrays.Indices) -> ir.Value:
        pairs = zip(sources, values, strict=True)
        result = function(*(typed(arrays.part_of(x, at)) if x else value for x, value in pairs))
        if not isinstance(result, Number | Truth | bool):
            raise _needs_floats(first)
        return node_for(result)

    return _parts_in(arrays.tabulate(shape_of(first), entry))


def node_for(scalar: Any) -> ir.Value:
    """The node of a typed number or a Bool."""
    return const(Scalar.BOOL, scalar) if isinstance(scalar, bool) else node_of(scalar)


def folded(join: Callable[..., Any], term: Callable[..., Any], *tensors: CompositeValue) -> Any:
    """Joins a function of the tensors' components, from the first to the last."""
    shape = shape_of(tensors[0])
    if not is_looped(math.prod(shape), *tensors):
        return functools.reduce(join, map(term, *(tensor.__parts__ for tensor in tensors)))
    sources = [array_of(tensor) for tensor in tensors]

    def at(indices: arrays.Indices) -> Any:
        return term(*(typed(arrays.part_of(source, indices)) for source in sources))

    total = arrays.Variable(node_for(at(arrays.unravelled(0, shape))))
    for axis in reversed(range(len(shape))):  # the rest of the first row, and then the other rows
        with arrays.counting(1, shape[axis]) as k, arrays.each_index(shape[axis + 1 :]) as inner:
            indices = [*arrays.unravelled(0, shape[:axis]), k, *inner]
            total.set(node_for(join(typed(total.get()), at(indices))))
    return typed(total.get())


def _stated_scalar(given: Iterable[Any]) -> type[Number]:
    """The type that the typed numbers among some parts, or rows of parts, have in common."""

    def stated(part: Any) -> Iterator[type[Number]]:
        if isinstance(part, Number):
            yield type(part)
        elif isinstance(part, Tensor):
            yield scalar_type(part)
        elif isinstance(part, list | tuple):
            for inner in part:
                yield from stated(inner)

    kinds = list(dict.fromkeys(stated(list(given))))
    kinds = [kind for kind in kinds if issubclass(kind, Real)] or kinds
    if not kinds:
        raise StagingError("these numbers have no precision. Name a type such as Vec3f or Mat3f")
    if len(kinds) > 1:
        raise mismatch(kinds[0].__name__, kinds[1].__name__)
    return kinds[0]


def converted(tensor: Tensor, scalar: Any) -> Any:
    """What `astype` gives."""
    made = specialised(tensor.__generic__, *shape_of(tensor), scalar)
    return made.__assemble__(mapped(scalar, tensor))


def become(tensor: Tensor, shape: Sequence[int], given: Sequence[Any]) -> None:
    """Fill a new tensor. One whose class has no arguments takes its type from the parts."""
    if not tensor.__arguments__:
        made = specialised(type(tensor), *shape, _stated_scalar(given))
        object.__setattr__(tensor, "__class__", made)
    distinct = {id(part): part for part in given}  # one number may fill thousands of entries
    parts = {key: _admitted(tensor, part) for key, part in distinct.items()}
    object.__setattr__(tensor, "__parts__", tuple(parts[id(part)] for part in given))


def _took(tensor: Tensor, array: ir.Value, arguments: tuple[Any, ...]) -> bool:
    if not tensor.__arguments__:
        object.__setattr__(tensor, "__class__", specialised(type(tensor), *arguments))
    object.__setattr__(tensor, "__parts__", _parts_in(array))
    return True


def became(tensor: Tensor, other: Tensor) -> bool:
    """Give a new tensor the array of another, if that has one, and is of the same type."""
    fits = isinstance(other.__parts__, InArrays) and tensor.__arguments__ in (
        (),
        other.__arguments__,
    )
    return fits and _took(tensor, array_of(other), other.__arguments__)


def became_rows(matrix: Tensor, rows: Sequence[Any]) -> bool:
    """Fill a new matrix by loops, if it is large and its rows are vectors in arrays."""
    if not isinstance(rows, tuple | list) or not rows:
        return False
    first: tuple[Any, ...] = getattr(rows[0], "__arguments__", ())
    arguments = len(rows), *first
    are_alike = all(isinstance(row, Tensor) and row.__arguments__ == first for row in rows)
    if not are_alike or len(first) != 2 or matrix.__arguments__ not in ((), arguments):
        return False
    is_held = any(isinstance(row.__parts__, InArrays) for row in rows)
    if not is_held or not is_looped(len(rows) * first[0], *rows):
        return False
    return _took(matrix, arrays.stacked([*map(array_of, rows)], (len(rows),)), arguments)


def _admitted(tensor: Tensor, part: object) -> Any:
    if isinstance(part, Integer):
        return typed(explicit(part, SCALARS[scalar_type(tensor)]))
    return component(tensor, part)


def component(tensor: Tensor, value: object) -> Any:
    return typed(meet(value, SCALARS[scalar_type(tensor)], f"a {describe(tensor)}"))


def each(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function of scalars to each component. A scalar stands for all of them."""
    if not any(isinstance(value, Tensor) for value in values):
        return function(*values)
    first = need_alike(*values)
    parts, scalar = mapped(function, *values), scalar_type(first)
    if isinstance(parts, InArrays):
        keeps_type = parts.item.type is SCALARS[scalar]
    else:
        keeps_type = all(type(part) is scalar for part in parts)
    if not keeps_type:
        raise _needs_floats(first)
    return first.__assemble__(parts)


def need_alike(*values: Any) -> Tensor:
    """The first tensor among some operands, which must be tensors of its type, or scalars."""
    first = next(value for value in values if isinstance(value, Tensor))
    for value in values:
        if not isinstance(value, Tensor):
            _check_scalar(first, value)
        elif value.__arguments__ != first.__arguments__:
            same_shape = shape_of(value) == shape_of(first)
            advice = ". Precision never changes silently: use astype" if same_shape else ""
            raise StagingError(f"{describe(first)} and {describe(value)} do not mix{advice}")
    return first


def _check_scalar(tensor: Tensor, value: object) -> None:
    if isinstance(value, np.ndarray | list | tuple) and not is_scalar(value):
        name = describe(tensor)
        raise StagingError(
            f"{name} and {describe(value)} do not mix. Convert it first, as in {name}(*values)"
        )
    number = need_operand(value, f"arithmetic on a {describe(tensor)}")
    if scalar_of(number).is_float and issubclass(scalar_type(tensor), Integer):
        raise _needs_floats(tensor)


def _needs_floats(tensor: CompositeValue) -> StagingError:
    return StagingError(f"a {describe(tensor)} holds integers. Convert it first: astype(Float32)")


def need_floats(tensor: Tensor, user: str) -> None:
    if not issubclass(scalar_type(tensor), Real):
        raise StagingError(f"{user} needs floats, not a {describe(tensor)}. Use astype")


def is_scalar(value: object) -> bool:
    return operand(value) is not None
