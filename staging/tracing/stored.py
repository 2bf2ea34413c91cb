"""Vectors, matrices and arrays whose parts lie in arrays of the IR, and not in scalars.

Any such value may be held either way. It moves into arrays when it is large, or when a computed
index reaches it. An array of structs is held as a struct of arrays, and one of vectors as one array
with a further axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from relalg.staging import ir
from relalg.staging.ir.array_values import Shape
from relalg.staging.tracing import arrays, forms
from relalg.staging.tracing.arrays import Indices
from relalg.staging.tracing.bounds import keep_either
from relalg.staging.tracing.forms import Form, Indexed, Leaf, Parts
from relalg.staging.tracing.promotion import varies
from relalg.staging.tracing.symbols import Composite, InArrays, Symbol, Weak
from relalg.staging.tracing.trace import current

FEW = 4  # a computed index selects among so many, since that is faster than any access
SMALL = 16  # so many scalars are read at once, and a kernel keeps them in registers
LARGE = 64  # work on more scalars than this is a loop


class Stored(InArrays):
    """The parts of a value that is held in arrays. Each is read when it is asked for."""

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, k: Any) -> Any:
        found = range(len(self))[k]
        if isinstance(found, range):
            return tuple(map(self.__getitem__, found))
        return self.at(arrays.unravelled(found, self.shape))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def at(self, indices: Indices) -> Any:
        return _read(self.item, iter(self.arrays), indices)

    def replaced(self, indices: Indices, value: Any) -> Stored:
        item = forms.unify(self.item, forms.Same(value, current().facts))
        new = _written(self.item, iter(self.arrays), indices, value)
        return Stored(self.shape, item, tuple(new))


class Both(tuple[Any, ...]):
    """The parts of a small value that was read from arrays, to which a computed index goes back."""

    stored: Stored


def both(parts: Sequence[Any], stored: Stored) -> Both:
    made = Both(parts)
    made.stored = stored
    return made


def array_leaves(form: Form, shape: Shape = ()) -> Iterator[tuple[Leaf, Shape]]:
    """The entries and the shape of each array that holds a form."""
    if isinstance(form, Leaf):
        yield form, shape
    elif isinstance(form, Indexed):
        yield from array_leaves(form.item, shape + form.shape)
    elif isinstance(form, Parts):
        for part in form.parts:
            yield from array_leaves(part, shape)


def _scalars(form: Form) -> int:
    return sum(math.prod(shape) for _, shape in array_leaves(form))


def is_small(value: object) -> bool:
    return _scalars(forms.every_leaf(forms.Same(value))) <= SMALL


def _in_arrays(form: Form) -> Form | None:
    """The form of an item in arrays, or None if it has a part of no known type."""
    form = forms.every_leaf(form)
    if not isinstance(form, Parts):
        return form if isinstance(form, Leaf | Indexed) else None
    shape = form.kind.__shape__() if issubclass(form.kind, Composite) else ()
    if shape:
        item = _in_arrays(functools.reduce(forms.unify, form.parts))
        return item and Indexed(form.kind, shape, item)
    parts = [part for part in map(_in_arrays, form.parts) if part is not None]
    return Parts(form.kind, tuple(parts)) if len(parts) == len(form.parts) else None


def stored(value: Composite, *others: Any) -> Stored | None:
    """A value's parts in arrays that can also hold the `others`. None if a table is unknown."""
    parts, shape = value.__parts__, value.__shape__()
    if isinstance(parts, Stored | Both):
        return parts if isinstance(parts, Stored) else parts.stored
    facts = current().facts
    item = _in_arrays(forms.Same(parts[0], facts))
    if item is None or forms.has_keys(item):
        every = (forms.form_of(part, facts) for part in (*parts, *others))  # some keys may be None
        item = _in_arrays(functools.reduce(forms.unify, every))
    if item is None:
        return None
    return Stored(shape, item, tuple(to_nodes(Indexed(type(value), shape, item), value)))


def unchecked(leaf: Leaf | Indexed) -> Leaf | Indexed:
    """The leaf for a value that may go unused. Its key is None on rows that a test left out."""
    return Leaf(leaf.type, leaf.weak, nullable=True) if isinstance(leaf, Leaf) else leaf


def _entries(form: Form, value: Any) -> list[ir.Value]:
    """What an item puts in each array."""
    if isinstance(form, Leaf | Indexed):
        return to_nodes(unchecked(form), value)
    leaves = zip(forms.leaves(form), forms.split(form, value), strict=True)
    return [node for leaf, part in leaves for node in _entries(leaf, part)]


def to_nodes(leaf: Leaf | Indexed, value: Any, *, twin: bool = False) -> list[ir.Value]:
    """As in `forms`, and for a value in arrays those arrays."""
    if isinstance(leaf, Leaf):
        return forms.to_nodes(leaf, value, twin=twin)
    parts = forms.parts_of(value) or [value] * math.prod(leaf.shape)  # zero and NOTHING fill it
    if isinstance(parts, Stored | Both):
        return list((parts if isinstance(parts, Stored) else parts.stored).arrays)
    distinct = {id(part): part for part in parts}
    entries = {key: _entries(leaf.item, part) for key, part in distinct.items()}
    columns = zip(*(entries[id(part)] for part in parts), strict=True)
    return [arrays.stacked(column, leaf.shape) for column in columns]


def from_nodes(leaf: Leaf | Indexed, nodes: Sequence[ir.Value]) -> Any:
    if isinstance(leaf, Leaf):
        return forms.from_nodes(leaf, nodes)
    return leaf.kind.__assemble__(Stored(leaf.shape, leaf.item, tuple(nodes)))


class Listing:
    """A list or a tuple of symbolic values, as arrays. A pass builds them outside the loops."""

    def __init__(self, items: Sequence[Any], form: Form) -> None:
        self.items, self._form = tuple(items), form
        self._columns = list(zip(*(forms.split(form, item) for item in items), strict=True))
        self._arrays = list(map(self._stacked, forms.leaves(form), self._columns))

    def _stacked(self, leaf: Leaf | Indexed, column: Sequence[Any]) -> list[ir.Value]:
        twin = any(isinstance(x, Symbol) and varies(x) for x in column)
        nodes = zip(*(to_nodes(unchecked(leaf), x, twin=twin) for x in column), strict=True)
        return [arrays.stacked(entries, (len(column),)) for entries in nodes]

    def at(self, position: ir.Value) -> Any:
        def part(leaf: Leaf | Indexed, column: Sequence[Any], held: Sequence[ir.Value]) -> Any:
            value = from_nodes(leaf, [arrays.part_of(array, [position]) for array in held])
            if isinstance(value, Weak) and current().rolling:
                keep_either(value, column)
            return value

        leaves = forms.leaves(self._form)
        return forms.assemble(self._form, map(part, leaves, self._columns, self._arrays))


def listing(items: Sequence[Any]) -> Listing | None:
    """The arrays of some items, or None if they have no one form."""
    trace, key = current(), tuple(map(id, items))
    if key in trace.listings:
        found: Listing = trace.listings[key]
        return found
    form = functools.reduce(forms.unify, (forms.form_of(x, trace.facts) for x in items))
    if isinstance(form, forms.Unset):
        return None
    size, made = trace.size, Listing(items, form)
    # It serves again unless it took code, or its items can change, or tests of keys count.
    is_fixed = all(isinstance(x, Symbol | Composite | float | int) for x in items)
    if is_fixed and trace.size == size and not forms.has_keys(form):
        trace.listings[key] = made
    return made


def _read(form: Form, sources: Iterator[ir.Value], indices: Indices) -> Any:
    if isinstance(form, Leaf):
        return forms.from_nodes(form, [arrays.part_of(next(sources), indices)])
    if not isinstance(form, Indexed):
        return forms.assemble(form, (_read(x, sources, indices) for x in forms.leaves(form)))
    own = [next(sources) for _ in array_leaves(form)]
    parts = Stored(form.shape, form.item, tuple(arrays.part_of(x, indices) for x in own))
    if _scalars(form) > SMALL:
        return form.kind.__assemble__(parts)
    inner = (arrays.unravelled(k, form.shape) for k in range(len(parts)))
    every = [_read(form.item, iter(own), [*indices, *at]) for at in inner]
    return form.kind.__assemble__(both(every, parts))


def _written(
    form: Form, sources: Iterator[ir.Value], indices: Indices, value: Any
) -> Iterator[ir.Value]:
    """The arrays, with an item replaced."""
    for leaf, part in zip(forms.leaves(form), forms.split(form, value), strict=True):
        if isinstance(leaf, Leaf) or _scalars(leaf) > LARGE or isinstance(part.__parts__, Stored):
            changes = [(indices, _entries(leaf, part))]
        else:  # entry by entry, so that those which have not changed are left out
            changes = [
                ([*indices, *arrays.unravelled(k, leaf.shape)], _entries(leaf.item, inner))
                for k, inner in enumerate(part.__parts__)
            ]
        for k, _ in enumerate(array_leaves(leaf)):
            yield arrays.updated(next(sources), *((at, new[k]) for at, new in changes))
