"""Choosing between values, and indexing sequences, by symbolic scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import forms, symbolic_arrays
from relalg.staging.tracing.arithmetic import truth
from relalg.staging.tracing.bounds import keep_either
from relalg.staging.tracing.promotion import convert, operand, scalar_of
from relalg.staging.tracing.symbols import (
    Symbol,
    Truth,
    Weak,
    advice_on,
    describe,
    is_symbolic,
    node_of,
)
from relalg.staging.tracing.trace import (
    MustUnrollError,
    active,
    cast,
    const,
    current,
    emit,
    fail_if,
    may_raise,
    op,
)

MAX_LOOKUP = 2**18  # the items that an index chooses from, all of which become part of the code
_LONGEST_CHAIN = 64  # a longer list is better walked by unrolling the loop that indexes it


def choose(test: object, a: Any, b: Any) -> Any:
    """`a` where `test` holds and `b` elsewhere, with no branch."""
    known = truth(test)
    if not isinstance(known, Truth):
        facts = active.trace.facts if active.trace else frozenset()
        return _adapted(a if known else b, forms.unify(*(forms.form_of(x, facts) for x in (a, b))))
    trace = current()
    sides = (a, trace.facts | known.if_true), (b, trace.facts | known.if_false)
    form = forms.unify(*(forms.form_of(value, facts) for value, facts in sides))
    if isinstance(form, forms.Unset):
        raise StagingError(f"the chosen value {form.reason}")

    def pick(leaf: forms.Leaf, x: Any, y: Any) -> Any:
        # A key that only the test rules out as None must not be checked on the other rows.
        loose = forms.Leaf(leaf.type, leaf.weak, nullable=True)
        pairs = zip(*(forms.to_nodes(loose, part, twin=True) for part in (x, y)), strict=True)
        value = forms.from_nodes(leaf, [op("select", node_of(known), p, q) for p, q in pairs])
        if isinstance(value, Weak) and trace.rolling:
            keep_either(value, (x, y))
        return value

    picked = map(pick, forms.leaves(form), forms.split(form, a), forms.split(form, b))
    return forms.assemble(form, picked)


def _adapted(value: Any, form: forms.Form) -> Any:
    """A value with the types that it would have met, had the test been symbolic."""
    if isinstance(form, forms.Unset) or isinstance(value, list):
        return value

    def adapt(leaf: forms.Leaf, part: Any) -> Any:
        if leaf.weak or not isinstance(leaf.type, Scalar):
            return part
        return forms.from_nodes(leaf, forms.to_nodes(leaf, part, twin=False))

    return forms.assemble(form, map(adapt, forms.leaves(form), forms.split(form, value)))


def checked(index: object, length: int) -> int | ir.Value:
    """A position in `range(length)`. As in Python, a negative index counts from the end."""
    number = operand(index)
    if number is None or scalar_of(number).is_float:
        raise StagingError(f"an index must be an integer, not {describe(index)}")
    if not is_symbolic(number):
        position = operator.index(number)  # type: ignore[arg-type]
        if not -length <= position < length:
            error = StagingError if active.trace else IndexError
            raise error(f"index {position} is out of range for length {length}")
        return position % length
    assert isinstance(number, Symbol)
    bounds = number.bounds if isinstance(number, Weak) else None
    if bounds is not None and bounds[0] >= 0 and bounds[1] < length:
        return cast(node_of(number), Scalar.I32)
    kind = scalar_of(number)
    if kind is not Scalar.U64:
        kind = Scalar.I32 if kind is Scalar.I32 or kind.bits < 32 else Scalar.I64
    node, size = cast(node_of(number), kind), const(kind, length)
    moved = op("select", op("lt", node, const(kind, 0)), op("add", node, size), node)
    outside = op("or", op("lt", moved, const(kind, 0)), op("le", size, moved))
    may_raise(IndexError)
    fail_if(outside, ("index ", ("", int), f" is out of range for length {length}"), node)
    return cast(moved, Scalar.I32)


def _is_at(position: ir.Value, k: int) -> Truth:
    return Truth(op("eq", position, const(Scalar.I32, k)))


def _check_lookup(count: int) -> None:
    if count > MAX_LOOKUP:
        raise StagingError(
            f"an index that depends on the row may choose from {MAX_LOOKUP:,} constants, and here "
            f"are {count:,}. Load them into a field, and reach it by a key or with locate"
        )


def get(items: Sequence[Any], index: object) -> Any:
    if is_symbolic(index):
        _check_lookup(len(items))
    position = checked(index, len(items))
    if isinstance(position, int):
        return items[position]
    if not len(items):
        raise StagingError("an empty sequence is indexed")
    return _at(items, position)


def from_array(array: NDArray[Any], index: Any) -> Any:
    """`array[index]`. A part with axes left is still an array, though it cannot be written."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, slice) or operand(part) is not None for part in parts):
        raise StagingError(
            "beside an index that depends on the row, use only integers and slices"
            + advice_on(*parts)
        )
    kept = [part for part in parts if isinstance(part, slice) or is_symbolic(part)]
    axes = [axis for axis, part in enumerate(kept) if is_symbolic(part)]
    array = array[tuple(slice(None) if is_symbolic(part) else part for part in parts)]
    _check_lookup(array.size)
    array = np.moveaxis(array, axes, range(len(axes)))
    position: ir.Value = const(Scalar.I32, 0)
    for axis, length in zip(axes, array.shape, strict=False):
        step = checked(kept[axis], length)
        assert not isinstance(step, int)
        position = op("add", op("mul", position, const(Scalar.I32, length)), step)
    if not array.size:
        raise StagingError("an empty array is indexed")
    shape = array.shape[len(axes) :]
    rows = array.reshape(-1, math.prod(shape))
    if len(rows) > _LONGEST_CHAIN and array.dtype.kind in "fi":  # their one type is known
        leaf = forms.Leaf(kind := Scalar.F64 if array.dtype.kind == "f" else Scalar.I64, weak=True)
        found = [_table(position, leaf, tuple(column)) for column in rows.T.astype(kind.dtype)]
    else:
        found = _at(rows.tolist(), position)
    return symbolic_arrays.chosen(found, shape, array) if shape else found[0]


def _at(items: Sequence[Any], position: ir.Value) -> Any:
    if not any(map(is_symbolic, items)) and len(items) > 4:
        form = functools.reduce(forms.unify, (forms.form_of(x, frozenset()) for x in items))
        if not isinstance(form, forms.Unset):
            columns = zip(*(forms.split(form, item) for item in items), strict=True)
            tables = map(functools.partial(_lookup, position), forms.leaves(form), columns)
            return forms.assemble(form, tables)
    if len(items) > _LONGEST_CHAIN and current().rolling:
        raise MustUnrollError("a long list of symbolic values is indexed")
    result = items[0]
    for k in range(1, len(items)):
        result = choose(_is_at(position, k), items[k], result)
    return result


def _lookup(position: ir.Value, leaf: forms.Leaf, column: Sequence[Any]) -> Any:
    assert isinstance(leaf.type, Scalar)
    nodes = [convert(number, leaf.type) for number in map(operand, column) if number is not None]
    return _table(position, leaf, tuple(node.value for node in nodes if isinstance(node, ir.Const)))


def _table(position: ir.Value, leaf: forms.Leaf, numbers: tuple[Any, ...]) -> Any:
    assert isinstance(leaf.type, Scalar)
    node = emit(ir.Lookup(leaf.type, numbers, args=(position,), position=here()))
    value = forms.from_nodes(leaf, [node])
    if isinstance(value, Weak) and leaf.type.is_integer and current().rolling:
        value.exact, value.bounds = True, (int(min(numbers)), int(max(numbers)))
    return value


def replaced(items: Sequence[Any], index: object, value: Any) -> list[Any]:
    """The items, with the one at `index` replaced."""
    position = checked(index, len(items))
    if isinstance(position, int):
        return [value if k == position else item for k, item in enumerate(items)]
    return [choose(_is_at(position, k), value, item) for k, item in enumerate(items)]
