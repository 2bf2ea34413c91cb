"""Choosing between values, and indexing sequences, by symbolic scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.array_values import index as constant_index
from relalg.staging.ir.array_values import shape_of
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import arrays, forms, stored, symbolic_arrays
from relalg.staging.tracing.arithmetic import truth
from relalg.staging.tracing.bounds import is_exact, keep_either
from relalg.staging.tracing.promotion import convert, operand, scalar_of
from relalg.staging.tracing.symbols import (
    Composite,
    InArrays,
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
    uses_arrays,
)

_C = TypeVar("_C", bound=Composite)

MAX_LOOKUP = 2**18  # the items that an index chooses from, all of which become part of the code
_LONGEST_CHAIN = 64  # a longer list is better walked by unrolling the loop that indexes it
# Where the index differs by row, a gather costs about as much as so many selects. It costs twice
# that if the items must first be stored, or if the array is written too.
_MOST_SELECTS = 12
# The parts of a larger value are spilled. A loop that stores them in an array is then faster, so
# each part that is assigned counts as so many operations towards rolling it.
_MOST_IN_REGISTERS, _SPILL = 36, 24
_DEEPEST = 6  # how many operations back an index is followed
_MANY_SELECTS = 64  # `explain` names a longer chain


class Checked(Symbol):
    """An index that is known to be in range, so that an update checks it only once."""

    __slots__ = ("exact",)

    def __init__(self, node: ir.Value, *, exact: bool) -> None:
        self._node, self.exact = node, exact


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

    def either(p: ir.Value, q: ir.Value) -> ir.Value:
        if not (shape := shape_of(p)):
            return op("select", node_of(known), p, q)
        return arrays.tabulate(shape, lambda at: either(*(arrays.part_of(x, at) for x in (p, q))))

    def pick(leaf: forms.Leaf | forms.Indexed, x: Any, y: Any) -> Any:
        sides = (stored.to_nodes(stored.unchecked(leaf), part, twin=True) for part in (x, y))
        value = stored.from_nodes(leaf, list(map(either, *sides)))
        if isinstance(value, Weak) and trace.rolling:
            keep_either(value, (x, y))
        return value

    picked = map(pick, forms.leaves(form), forms.split(form, a), forms.split(form, b))
    return forms.assemble(form, picked)


def _adapted(value: Any, form: forms.Form) -> Any:
    """A value with the types that it would have met, had the test been symbolic."""
    if isinstance(form, forms.Unset) or isinstance(value, list):
        return value

    def adapt(leaf: forms.Leaf | forms.Indexed, part: Any) -> Any:
        if isinstance(leaf, forms.Indexed):
            is_zero = not isinstance(part, Composite)
            return stored.from_nodes(leaf, stored.to_nodes(leaf, part)) if is_zero else part
        if leaf.weak or not isinstance(leaf.type, Scalar):
            return part
        return forms.from_nodes(leaf, forms.to_nodes(leaf, part, twin=False))

    return forms.assemble(form, map(adapt, forms.leaves(form), forms.split(form, value)))


def checked(index: object, length: int) -> int | ir.Value:
    """A position in `range(length)`. As in Python, a negative index counts from the end."""
    if isinstance(index, Checked):
        return node_of(index)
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


def once(index: Any, shape: Sequence[int]) -> Any:
    """An index into a value of some shape, with its computed parts checked."""
    if len(shape) == 1 and isinstance(index, Symbol) and is_symbolic(index):
        position = checked(index, shape[0])
        assert not isinstance(position, int)
        return Checked(position, exact=_counts_a_loop(index))
    if isinstance(index, tuple) and len(index) == len(shape) > 1:
        return tuple(once(part, [length]) for part, length in zip(index, shape, strict=True))
    return index


def _counts_a_loop(index: Any) -> bool:
    """Whether an index follows from loops' numbers and parameters, and so is alike on all rows."""
    is_plain = index.exact if isinstance(index, Checked) else is_exact(index)
    return is_plain or (isinstance(index, Symbol) and _is_uniform(node_of(index), _DEEPEST))


def _is_uniform(node: ir.Value, depth: int) -> bool:
    if isinstance(node, ir.Op | ir.Lookup | ir.LoadGlobal):
        return depth > 0 and all(_is_uniform(arg, depth - 1) for arg in node.args)
    return isinstance(node, ir.Const | ir.Input) and isinstance(node.type, Scalar)


def _is_addressed(
    indices: Sequence[object], shape: Sequence[int], *, is_held: bool = False
) -> bool:
    """Whether an access to an array is cheaper than selecting among all that it may reach.

    If the items are held in an array already, none has to be stored.
    """
    computed = [(x, length) for x, length in zip(indices, shape, strict=False) if is_symbolic(x)]
    if all(_counts_a_loop(x) for x, _ in computed):
        most = 1 if is_held else stored.FEW
    else:
        most = _MOST_SELECTS * (1 if is_held else 2)
    return math.prod(length for _, length in computed) > most and uses_arrays()


def positions(indices: Sequence[object], shape: Sequence[int]) -> list[ir.Value]:
    """Each index, checked, as a node."""
    return [constant_index(x) if isinstance(x, int) else x for x in map(checked, indices, shape)]


def _flat(indices: Sequence[object], shape: Sequence[int]) -> int:
    flat = 0
    for position, length in zip(map(checked, indices, shape), shape, strict=True):
        assert isinstance(position, int)
        flat = flat * length + position
    return flat


def is_one_access(value: Composite, indices: Sequence[object]) -> bool:
    """Whether a part of a value is reached in its arrays, and not by selects."""
    parts = value.__parts__
    if isinstance(parts, InArrays):
        return True
    if not is_symbolic(indices) or not uses_arrays():
        return False
    trace, is_held = current(), isinstance(parts, stored.Both)
    if is_held and trace.hints.never_selects:
        return True
    if not stored.is_small(parts[0]):  # selects would go through the whole of each part
        return True
    is_addressed = _is_addressed(indices, value.__shape__(), is_held=is_held)
    trace.has_selected |= not is_addressed
    return is_addressed


def _in_arrays(value: Composite, indices: Sequence[object], *new: Any) -> stored.Stored | None:
    return stored.stored(value, *new) if is_one_access(value, indices) else None


def _rows(value: Composite) -> list[Sequence[Any]]:
    n, m = value.__shape__()
    return [value.__parts__[i * m : (i + 1) * m] for i in range(n)]


def part(value: Composite, *indices: object) -> Any:
    """The part of a vector, a matrix or an array at one index for each of its axes."""
    shape = value.__shape__()
    if not is_symbolic(indices):
        return value.__parts__[_flat(indices, shape)]
    if (parts := _in_arrays(value, indices)) is not None:
        return parts.at(positions(indices, shape))
    return functools.reduce(get, indices, _rows(value) if shape[1:] else value.__parts__)


def with_part(value: _C, indices: Sequence[object], new: Any) -> _C:
    """The value with one part replaced by another of the right type."""
    shape, old = value.__shape__(), value.__parts__
    if (parts := _in_arrays(value, indices, new)) is not None:
        return value.__assemble__(parts.replaced(positions(indices, shape), new))
    if not is_symbolic(indices):
        k = _flat(indices, shape)
        if len(old) > _MOST_IN_REGISTERS and active.trace and is_symbolic(new):
            active.trace.work += _SPILL
        return value.__assemble__((*old[:k], new, *old[k + 1 :]))
    if not shape[1:]:
        return value.__assemble__(replaced(old, indices[0], new))
    (i, j), rows = indices, _rows(value)
    row = tuple(replaced(get(rows, i), j, new))
    return value.__assemble__([x for line in replaced(rows, i, row) for x in line])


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
    return _at(items, position, _is_addressed([index], [len(items)]))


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
        found = _at(rows.tolist(), position, _is_addressed([kept[k] for k in axes], array.shape))
    return symbolic_arrays.chosen(found, shape, array) if shape else found[0]


def _at(items: Sequence[Any], position: ir.Value, addressed: bool) -> Any:
    is_constant = not any(map(is_symbolic, items))
    if len(items) > stored.FEW and is_constant:
        form = functools.reduce(forms.unify, (forms.form_of(x, frozenset()) for x in items))
        if not isinstance(form, forms.Unset):
            columns = zip(*(forms.split(form, item) for item in items), strict=True)
            tables = map(functools.partial(_lookup, position), forms.leaves(form), columns)
            return forms.assemble(form, tables)
    elif addressed and (listing := stored.listing(items)) is not None:
        return listing.at(position)
    if len(items) > _LONGEST_CHAIN and current().rolling:
        raise MustUnrollError("a long list of symbolic values is indexed")
    _note_selects(len(items))
    result = items[0]
    for k in range(1, len(items)):
        result = choose(_is_at(position, k), items[k], result)
    return result


def _note_selects(count: int) -> None:
    if count > _MANY_SELECTS:
        reason = f"a computed index selects among {count:,} items, one by one"
        current().slow.append((here(), f"{reason}. In a Vec, a Mat or an Array it is one access"))


def _lookup(position: ir.Value, leaf: forms.Leaf | forms.Indexed, column: Sequence[Any]) -> Any:
    assert isinstance(leaf, forms.Leaf)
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
    _note_selects(len(items))
    return [choose(_is_at(position, k), value, item) for k, item in enumerate(items)]
