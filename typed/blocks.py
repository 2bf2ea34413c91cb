"""Slices of a vector and blocks of a matrix: reading them, and replacing them."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.array_values import index as constant
from relalg.staging.tracing import arrays, indexing
from relalg.staging.tracing.promotion import operand, scalar_of
from relalg.staging.tracing.symbols import InArrays, describe, is_symbolic, node_of, typed
from relalg.staging.tracing.trace import fail_if, op, uses_arrays
from relalg.typed.tensors import (
    Tensor,
    array_of,
    build,
    component,
    from_array,
    is_looped,
    is_scalar,
    scalar_type,
    shape_of,
)

_T = TypeVar("_T", bound=Tensor)
_DEEPEST = 8  # how many operations back the ends of a slice are compared


@dataclass(frozen=True)
class Span:
    """Positions along one axis, all in range. With no `count` it is one index, and no axis."""

    first: int | indexing.Checked
    count: int | None = None
    step: int = 1

    def __iter__(self) -> Iterator[int | indexing.Checked]:
        for offset in range(0, (self.count or 1) * self.step, self.step):
            if isinstance(self.first, int):
                yield self.first + offset
            else:
                yield indexing.Checked(self._moved(constant(offset)), exact=self.first.exact)

    def _moved(self, offset: ir.Value) -> ir.Value:
        is_zero = isinstance(offset, ir.Const) and not offset.value
        if isinstance(self.first, int):
            return op("add", constant(self.first), offset) if self.first else offset
        return node_of(self.first) if is_zero else op("add", node_of(self.first), offset)

    def node(self, numbers: Iterator[ir.Value]) -> ir.Value:
        """The position at the next of some loops' numbers, which one index leaves untaken."""
        k = constant(0) if self.count is None else next(numbers)
        return self._moved(k if self.step == 1 else op("mul", k, constant(self.step)))


def is_block(indices: Sequence[object]) -> bool:
    return any(isinstance(index, slice) for index in indices)


def spans(tensor: Tensor, indices: Sequence[object]) -> list[Span]:
    """What an index or a slice on each axis selects."""
    return [
        _sliced(index, length) if isinstance(index, slice) else Span(_position(index, length))
        for index, length in zip(indices, shape_of(tensor), strict=True)
    ]


def spans_of_kind(tensor: Tensor, kind: Any, firsts: Sequence[object]) -> list[Span]:
    """What a value of some type covers, from a position on each axis."""
    generic = getattr(kind, "__origin__", kind)
    if not isinstance(generic, type) or not issubclass(generic, tensor.__generic__):
        example = "block(Mat2f, 0, 0)" if firsts[1:] else "segment(Vec2f, 0)"
        raise StagingError(f"name the type of the result first, as in {example}")
    like = kind(0) if getattr(kind, "__arguments__", ()) else kind(scalar_type(tensor)(0))
    if scalar_type(like) is not scalar_type(tensor):
        raise StagingError(f"a {describe(tensor)} holds no {describe(like)}. Use astype")
    return list(map(_stretch, firsts, shape_of(like), shape_of(tensor)))


def _position(index: object, length: int) -> int | indexing.Checked:
    checked = indexing.once(index, [length]) if is_symbolic(index) else None
    position = checked if isinstance(checked, indexing.Checked) else indexing.checked(index, length)
    assert isinstance(position, int | indexing.Checked)
    return position


def _stretch(start: object, count: int, length: int) -> Span:
    first = _position(start, length)
    before, after = f"{count} entries from index ", f" are out of range for length {length}"
    if count + (first if isinstance(first, int) else 0) > length:
        raise StagingError(f"{before}{first if isinstance(first, int) else 0}{after}")
    if not isinstance(first, int):
        is_past = op("lt", constant(length - count), node_of(first))
        fail_if(is_past, (before, ("", int), after), node_of(first))
    return Span(first, count)


def _sliced(given: slice, length: int) -> Span:
    ends = [None if end is None else operand(end) for end in (given.start, given.stop, given.step)]
    for end, number in zip((given.start, given.stop, given.step), ends, strict=True):
        if end is not None and (number is None or scalar_of(number).is_float):
            raise StagingError(f"a slice is made of integers, not {describe(end)}")
    if is_symbolic(ends):
        return _computed(*ends, length=length)
    start, stop, step = (None if end is None else operator.index(end) for end in ends)  # type: ignore[arg-type]
    text = ":".join("" if x is None else str(x) for x in (start, stop, step)).removesuffix(":")
    if any(abs(end or 0) > length for end in (start, stop)):
        raise StagingError(f"the slice {text} is out of range for length {length}")
    found = range(length)[start:stop:step] if step != 0 else range(0)
    if not found:
        raise StagingError(f"the slice {text} is empty for length {length}")
    return Span(found.start, len(found), found.step)


def _computed(*ends: Any, length: int) -> Span:
    """A slice such as `3 * i : 3 * i + 3`, which has the same length wherever it starts."""
    start, stop, step = ends
    terms = Counter[Hashable]()
    if is_symbolic(start) and is_symbolic(stop) and step is None:
        _add_terms(terms, node_of(stop), 1, _DEEPEST)
        _add_terms(terms, node_of(start), -1, _DEEPEST)
    count = terms.pop(None, 0)
    if count <= 0 or any(terms.values()):
        raise StagingError(
            "the length of a slice must be known when the kernel is compiled. Write it as in "
            "v[i : i + 3], or use v.segment(Vec3f, i) or m.block(Mat3f, i, j)"
        )
    span = _stretch(start, count, length)
    differs = (stop == 0) | (stop - start != count)  # v[-2:0] is empty, and a field may change
    fail_if(node_of(differs), (f"this slice does not have {count} entries",))
    return span


def _add_terms(terms: Counter[Hashable], node: ir.Value, factor: int, depth: int) -> None:
    """Add a multiple of an integer to a linear form, whose constant term has the key None."""
    name, args = (node.name, node.args) if isinstance(node, ir.Op) and depth else ("", ())
    constants = [arg for arg in args if isinstance(arg, ir.Const)]
    if isinstance(node, ir.Const):
        terms[None] += factor * int(node.value)
    elif name in ("add", "sub"):
        _add_terms(terms, args[0], factor, depth - 1)
        _add_terms(terms, args[1], factor if name == "add" else -factor, depth - 1)
    elif name == "mul" and constants:
        other = args[args[0] is constants[0]]
        _add_terms(terms, other, factor * int(constants[0].value), depth - 1)
    else:
        terms[_formula(node, _DEEPEST)] += factor


def _formula(node: ir.Value, depth: int) -> Hashable:
    """A key that is equal for two nodes which compute the same from the same fields."""
    if isinstance(node, ir.Op | ir.LoadField | ir.LoadGlobal | ir.Require) and depth:
        names = (getattr(node, name, None) for name in ("name", "column", "register", "slot"))
        return node.type, *names, *(_formula(arg, depth - 1) for arg in node.args)
    return (node.type, node.value.tobytes()) if isinstance(node, ir.Const) else node


def _shape(where: Sequence[Span]) -> tuple[int, ...]:
    return tuple(span.count for span in where if span.count is not None)


def _nodes(where: Sequence[Span], numbers: arrays.Indices) -> list[ir.Value]:
    remaining = iter(numbers)
    return [span.node(remaining) for span in where]


def block(generic: type[_T], tensor: Tensor, where: Sequence[Span]) -> _T:
    """The vector or the matrix of the entries that some spans select."""
    if indexing.is_one_access(tensor, [span.first for span in where]):
        array = array_of(tensor)
        entries = arrays.tabulate(_shape(where), lambda k: arrays.part_of(array, _nodes(where, k)))
        return from_array(generic, entries)
    parts, width = tensor.__parts__, shape_of(tensor)[-1]
    rows = [parts[k : k + width] for k in range(0, len(parts), width)]
    rows = [indexing.get(rows, i) for i in where[0]] if where[1:] else rows
    columns = list(zip(*rows, strict=True))
    columns = [indexing.get(columns, j) for j in where[-1]]
    return build(generic, _shape(where), itertools.chain(*zip(*columns, strict=True)))


def line(generic: type[_T], matrix: Tensor, axis: int, index: object) -> _T:
    """A row, or for axis 1 a column."""
    where = [Span(0, length) for length in shape_of(matrix)]
    where[axis] = Span(_position(index, shape_of(matrix)[axis]))
    return block(generic, matrix, where)


def fitted(tensor: Tensor, shape: tuple[int, ...], value: Any) -> Any:
    """A value to assign to some entries of a tensor: a tensor of their shape, or one number."""
    if is_scalar(value):
        return component(tensor, value)
    if not isinstance(value, Tensor) or value.__arguments__ != (*shape, scalar_type(tensor)):
        raise StagingError(
            f"{' x '.join(map(str, shape))} entries of a {describe(tensor)} cannot be assigned a "
            f"{describe(value)}. Give a {'Mat' if shape[1:] else 'Vec'} of that size and of "
            f"{scalar_type(tensor).__name__}, or one number"
        )
    return value


def _parts(value: Any, count: int) -> list[Any]:
    return list(value.__parts__) if isinstance(value, Tensor) else [value] * count


def with_block(tensor: _T, where: Sequence[Span], value: Any) -> _T:
    """The tensor, with the entries that some spans select replaced."""
    shape = _shape(where)
    value, count = fitted(tensor, shape, value), math.prod(shape)
    if is_looped(count, tensor, value, [span.first for span in where]):
        source = array_of(value) if isinstance(value, Tensor) else None
        result = arrays.Variable(array_of(tensor))
        with arrays.each_index(shape) as k:
            entry = arrays.part_of(source, k) if source else node_of(value)
            result.set(arrays.updated(result.get(), (_nodes(where, k), entry)))
        return tensor.__assemble__(from_array(tensor.__generic__, result.get()).__parts__)
    for indices, part in zip(itertools.product(*where), _parts(value, count), strict=True):
        tensor = indexing.with_part(tensor, indices, part)
    return tensor


@dataclass(frozen=True)
class AddressedBlock:
    """A block that lies in arrays or at a computed position, as the target of an assignment."""

    tensor: Tensor
    where: Sequence[Span]

    @classmethod
    def of(cls, tensor: Tensor, indices: Sequence[object]) -> AddressedBlock | None:
        if not is_block(indices) or not uses_arrays():  # an operation may write a field only once
            return None
        ends = [(x.start, x.stop) if isinstance(x, slice) else x for x in indices]
        is_addressed = isinstance(tensor.__parts__, InArrays) or is_symbolic(ends)
        return cls(tensor, spans(tensor, indices)) if is_addressed else None

    def check(self, value: Any) -> Any:
        return fitted(self.tensor, _shape(self.where), value)

    def entries(self, value: Any) -> Iterator[tuple[Any, Any]]:
        """Each entry's index, with its part of a value. For a large block this is a real loop."""
        shape = _shape(self.where)
        count = math.prod(shape)
        if not isinstance(self.tensor.__parts__, InArrays) or not is_looped(count, self.tensor):
            for at, part in zip(itertools.product(*self.where), _parts(value, count), strict=True):
                yield at if at[1:] else at[0], part
            return
        source = array_of(value) if isinstance(value, Tensor) else None
        with arrays.each_index(shape) as k:
            at = tuple(indexing.Checked(node, exact=False) for node in _nodes(self.where, k))
            yield at if at[1:] else at[0], typed(arrays.part_of(source, k)) if source else value
