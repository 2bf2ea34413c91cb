"""Forms: what is known, while staging, about a Python value that differs between paths.

Where paths meet, the forms of a name's values are unified. The leaves of the result are the scalars
that must travel in IR variables; all the rest stays ordinary Python.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import NO_ROW, Scalar, Table, Type
from relalg.staging.tracing.guards import same
from relalg.staging.tracing.promotion import convert, meet, operand, scalar_of, single
from relalg.staging.tracing.symbols import (
    Composite,
    InArrays,
    Key,
    Symbol,
    Typed,
    describe,
    key_of,
    node_of,
    typed,
)
from relalg.staging.tracing.symbols import Weak as WeakSymbol
from relalg.staging.tracing.trace import Facts, const, current

NOTHING: Any = object()
"""Stands for a value that is never read, and so unifies with any other."""


@dataclass(frozen=True, eq=False)
class Same:
    """One Python object on every path."""

    value: Any
    facts: Facts = frozenset()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and _identical(self.value, other.value)

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Leaf:
    """A scalar or a key that differs between paths, and so is held in an IR variable."""

    type: Type
    weak: bool = False
    nullable: bool = False

    def __str__(self) -> str:
        if isinstance(self.type, Table):
            return f"Row[{self.type}]"
        return ("float" if self.type.is_float else "int") if self.weak else str(self.type)


@dataclass(frozen=True)
class Parts:
    """A tuple, a list or a composite value, with a form for each part."""

    kind: type[Any]
    parts: tuple[Form, ...]


@dataclass(frozen=True)
class Indexed:
    """A vector, a matrix or an array that is held in arrays of the IR. It counts as one leaf."""

    kind: type[Any]
    shape: tuple[int, ...]
    item: Form


@dataclass(frozen=True)
class Unset:
    """No value that can be read. It is both a form and what an unbound name holds."""

    reason: str = field(
        default="is set on only some of the paths that lead here. Give it a value before them",
        compare=False,
    )


Form: TypeAlias = Same | Leaf | Parts | Indexed | Unset
WEAK_FLOAT = Leaf(Scalar.F64, weak=True)


def _identical(a: object, b: object) -> bool:
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        return type(a) is type(b) and node_of(a) is node_of(b)
    p, q = key_of(a), key_of(b)
    return p.node is q.node if p is not None and q is not None else same(a, b)


def parts_of(value: object) -> Sequence[Any] | None:
    if isinstance(value, Composite):
        return value.__parts__
    is_sequence = type(value) in (tuple, list) or (
        isinstance(value, tuple) and hasattr(value, "_make")
    )
    return value if is_sequence else None  # type: ignore[return-value]


def form_of(value: Any, facts: Facts) -> Form:
    return value if isinstance(value, Unset) else Same(value, facts)


def _opened(form: Form) -> Form:
    """One level of a value's structure, where it has any."""
    if not isinstance(form, Same):
        return form
    key, number, parts = key_of(form.value), operand(form.value), parts_of(form.value)
    if key is not None:
        return Leaf(key.table, nullable=key.may_be_none(form.facts))
    if number is not None:
        kind = scalar_of(number)
        return Leaf(kind, weak=not isinstance(number, Typed) and kind is not Scalar.BOOL)
    if isinstance(parts, InArrays):
        return Indexed(type(form.value), parts.shape, parts.item)
    if parts is not None:
        return Parts(type(form.value), tuple(Same(part, form.facts) for part in parts))
    return form


def loosen(form: Form, since: int = 0) -> Form:
    """Give a leaf to each symbolic scalar computed after `since`; to all typed ones, from 0."""
    opened = _opened(form)
    if isinstance(opened, Parts):
        parts = tuple(loosen(part, since) for part in opened.parts)
        return form if parts == opened.parts else Parts(opened.kind, parts)
    if isinstance(form, Same) and isinstance(opened, Indexed):
        return opened if any(x.born > since for x in form.value.__parts__.arrays) else form
    if isinstance(form, Same):
        key = key_of(form.value)
        node = key.node if key else node_of(form.value) if isinstance(form.value, Symbol) else None
        if node is not None and node.born > since and not (since and isinstance(node, ir.Const)):
            return opened
    return form


def every_leaf(form: Form) -> Form:
    """Give a leaf to every scalar, Python's own numbers included."""
    opened = _opened(form)
    if isinstance(opened, Parts):
        return Parts(opened.kind, tuple(map(every_leaf, opened.parts)))
    return opened


def _is(form: Form, *values: object) -> bool:
    return isinstance(form, Same) and any(same(form.value, value) for value in values)


def unify(a: Form, b: Form) -> Form:
    """The form that covers both, or `Unset` with the reason why there is none."""
    if isinstance(a, Unset) or isinstance(b, Unset):
        return a if isinstance(a, Unset) else b
    if isinstance(a, Same) and isinstance(b, Same) and a == b:
        return Same(a.value, a.facts & b.facts)
    for one, other in ((a, b), (b, a)):
        opened = _opened(other)
        if _is(one, NOTHING):
            return other
        if _is(one, None) and isinstance(opened, Leaf) and isinstance(opened.type, Table):
            return Leaf(opened.type, nullable=True)
        if _is(one, 0, 0.0) and hasattr(getattr(opened, "kind", None), "__radd__"):
            return unify(_filled(opened, one), opened)
    p, q = _opened(a), _opened(b)
    if isinstance(p, Parts) and isinstance(q, Parts):
        if p.kind is q.kind and len(p.parts) == len(q.parts):
            return _unify_parts(p, q)
    elif isinstance(p, Parts | Indexed) and isinstance(q, Parts | Indexed):
        if p.kind is q.kind:
            return _unify_items(p, q) if isinstance(p, Indexed) else _unify_items(q, p)
    elif isinstance(p, Leaf) and isinstance(q, Leaf):
        for x, y in ((p, q), (q, p)):
            if _covers(x, y):
                return Leaf(x.type, x.weak, x.nullable or y.nullable)
            if x == WEAK_FLOAT and isinstance(y.type, Scalar) and y.type.is_integer:
                return x  # as in `n + 0.5`
    first, second = _name(p), _name(q)
    if first == second:
        return Unset(
            f"is a different Python {first} on different paths. Only numbers, rows, vectors, "
            "matrices, structs, and tuples or lists of them can depend on the row"
        )
    return Unset(f"is {first} on one path and {second} on another. Give it one type")


def _filled(form: Form, zero: Form) -> Form:
    """The zero that a sum starts from, in the structure of its terms."""
    opened = _opened(form)
    if isinstance(opened, Parts):
        return Parts(opened.kind, tuple(_filled(part, zero) for part in opened.parts))
    return opened if isinstance(opened, Indexed) else zero


def _unify_parts(a: Parts, b: Parts) -> Form:
    parts = tuple(map(unify, a.parts, b.parts))
    return next((part for part in parts if isinstance(part, Unset)), Parts(a.kind, parts))


def _unify_items(a: Any, b: Parts | Indexed) -> Form:
    if not has_keys(a.item):  # the class then says all that there is to know
        return Indexed(a.kind, a.shape, a.item)
    item = functools.reduce(unify, [b.item] if isinstance(b, Indexed) else b.parts, a.item)
    return item if isinstance(item, Unset) else Indexed(a.kind, a.shape, item)


def has_keys(form: Form) -> bool:
    return any(
        has_keys(leaf.item) if isinstance(leaf, Indexed) else isinstance(leaf.type, Table)
        for leaf in leaves(form)
    )


def _covers(a: Leaf, b: Leaf) -> bool:
    if a.type is b.type:
        return b.weak or not a.weak
    if isinstance(a.type, Table) or isinstance(b.type, Table) or a.type is Scalar.BOOL:
        return False
    return b.type is Scalar.BOOL or (b.weak and (a.type.is_float or not b.type.is_float))


def _name(form: Form) -> str:
    if isinstance(form, Indexed):
        return form.kind.__name__
    if isinstance(form, Parts):
        sized = issubclass(form.kind, tuple | list)
        return form.kind.__name__ + (f" of {len(form.parts)}" if sized else "")
    return describe(form.value) if isinstance(form, Same) else str(form)


def leaves(form: Form) -> Iterator[Leaf | Indexed]:
    if isinstance(form, Leaf | Indexed):
        yield form
    elif isinstance(form, Parts):
        for part in form.parts:
            yield from leaves(part)


def split(form: Form, value: Any) -> Iterator[Any]:
    """The part of `value` at each leaf of a form that covers it."""
    if isinstance(form, Leaf | Indexed):
        yield value
    elif isinstance(form, Parts):
        if type(value) is list:  # its copy would miss a later change
            current().objects.freeze(value)
        parts = parts_of(value) or itertools.repeat(value)  # zero and NOTHING fill every part
        for inner, part in zip(form.parts, parts, strict=False):
            yield from split(inner, part)


def assemble(form: Form, values: Iterator[Any]) -> Any:
    """The inverse of `split`."""
    if isinstance(form, Leaf | Indexed):
        return next(values)
    if not isinstance(form, Parts):
        return form.value if isinstance(form, Same) else form
    parts = [assemble(part, values) for part in form.parts]
    if issubclass(form.kind, Composite):
        return form.kind.__assemble__(parts)
    if form.kind is list:
        return current().objects.freeze(parts)
    return getattr(form.kind, "_make", tuple)(parts)


def to_nodes(leaf: Leaf, value: Any, *, twin: bool) -> list[ir.Value]:
    """A leaf's node. With `twin`, a weak float has a second one, in single precision."""
    if isinstance(leaf.type, Table):
        key = key_of(value)
        if key is None:
            return [ir.Const(leaf.type, NO_ROW)]
        return [key.node if leaf.nullable else key.followed()]
    if leaf.weak and isinstance(value, Typed):
        node = convert(value, leaf.type)
    else:
        node = const(leaf.type, 0) if value is NOTHING else meet(value, leaf.type, "this variable")
    if twin and leaf.weak and leaf.type.is_float:
        number = operand(value)
        return [node, single(0.0 if number is None else number)]
    return [node]


def from_nodes(leaf: Leaf, nodes: Sequence[ir.Value]) -> Any:
    if isinstance(leaf.type, Table):
        return Key(nodes[0], leaf.nullable).row()
    return WeakSymbol(*nodes) if leaf.weak else typed(nodes[0])
