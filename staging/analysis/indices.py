"""Range analysis of integers, and their affine forms, such as `24 * i + j + 3`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Scalar, stored_as

Bounds: TypeAlias = tuple[int, int]  # the least and the most
_MOST_TERMS = 8
_MOST_LISTED = 1 << 16


class Form(NamedTuple):
    """A constant plus multiples of some values. It is exact: nothing in it wraps."""

    terms: Mapping[ir.Value, int]
    constant: int

    def plus(self, other: Form, factor: int = 1) -> Form:
        terms = dict(self.terms)
        for value, size in other.terms.items():
            terms[value] = terms.get(value, 0) + factor * size
        kept = {value: size for value, size in terms.items() if size}
        return Form(kept, self.constant + factor * other.constant)

    @property
    def varying(self) -> frozenset[tuple[ir.Value, int]]:
        """Two forms that agree in this are a constant apart."""
        return frozenset(self.terms.items())


_ZERO = Form({}, 0)


def reached(form: Form, loops: Iterable[ir.For]) -> set[int] | None:
    """Every value of a form, if it depends only on some loops' numbers, and those are few."""
    numbers: dict[ir.Value, range | None] = {loop.number: loop.numbers for loop in loops}
    found = {form.constant}
    for value, size in form.terms.items():
        span = numbers.get(value)
        if not span or len(span[:_MOST_LISTED]) * len(found) >= _MOST_LISTED:
            return None
        found = {x + size * number for x in found for number in span}
    return found


class Indices:
    """What is known of a program's integers, whichever branches are taken.

    It must `see` each node before it is asked about it, or else knows only the node's type.
    """

    def __init__(self, block: ir.Block = ()) -> None:
        self._forms: dict[ir.Value, Form] = {}
        self._bounds: dict[ir.Value, Bounds] = {}
        for node in ir.walk(block):
            self.see(node)

    def form(self, value: ir.Value) -> Form:
        if isinstance(value, ir.Const):
            return Form({}, int(value.value))
        return self._forms.get(value) or Form({value: 1}, 0)

    def bounds(self, value: ir.Value) -> Bounds:
        if isinstance(value, ir.Const):
            return int(value.value), int(value.value)
        kind = stored_as(value.type)
        whole = (0, 1) if kind is Scalar.BOOL else (kind.lowest, kind.highest)
        return self._bounds.get(value, whole)

    def span(self, form: Form) -> Bounds:
        low = high = form.constant
        for value, size in form.terms.items():
            a, b = sorted(size * end for end in self.bounds(value))
            low, high = low + a, high + b
        return low, high

    def is_below(self, index: ir.Value, count: int) -> bool:
        """Whether an index is always in `range(count)`."""
        low, high = self.bounds(index)
        return low >= 0 and high < count

    def see(self, node: ir.Node) -> None:
        if isinstance(node, ir.For):
            (a, b), (c, d) = map(self.bounds, node.args)
            ends = sorted((n[0], n[-1])) if (n := node.numbers) else None
            low, high = ends or ((a, d - 1) if node.step > 0 else (c + 1, b))
            if low <= high:
                self._bounds[node.number] = low, high
        elif isinstance(node, ir.Lookup) and _is_integer(node):  # a lane that is off gets one too
            self._bounds[node] = int(min(node.numbers)), int(max(node.numbers))
        elif isinstance(node, ir.Op) and _is_integer(node) and _is_integer(node.args[-1]):
            form = self._affine(node)
            found = self._range(node) if form is None else self.span(form)
            kind = stored_as(node.type)
            if found is not None and kind.lowest <= found[0] and found[1] <= kind.highest:
                self._bounds[node] = found
                if form is not None and len(form.terms) <= _MOST_TERMS:
                    self._forms[node] = form

    def _affine(self, op: ir.Op) -> Form | None:
        a, b = self.form(op.args[0]), self.form(op.args[-1])
        match op.name:
            case "cast":
                return a
            case "neg":
                return _ZERO.plus(a, -1)
            case "add" | "sub":
                return a.plus(b, 1 if op.name == "add" else -1)
            case "mul" if not (a.terms and b.terms):
                return _ZERO.plus(a, b.constant) if a.terms else _ZERO.plus(b, a.constant)
        return None

    def _range(self, op: ir.Op) -> Bounds | None:
        if len(op.args) < 2:
            return None
        (a, b), (c, d) = map(self.bounds, op.args[-2:])
        match op.name:
            case "select" if (length := self._from_end(op)) is not None and c < 0 <= d:
                return min(c + length, 0), max(length - 1, d)
            case "select":
                return min(a, c), max(b, d)
            case "min" | "minimum":
                return min(a, c), min(b, d)
            case "max" | "maximum":
                return max(a, c), max(b, d)
            case "mul":
                products = a * c, a * d, b * c, b * d
                return min(products), max(products)
            case "mod" if c > 0:
                return 0, d - 1
            case "floordiv" if c > 0:
                return min(a // c, a // d), max(b // c, b // d)
            case "and" if c >= 0:
                return 0, d
            case "shr" if c == d >= 0:
                return a >> min(c, 64), b >> min(c, 64)
        return None

    def _from_end(self, select: ir.Op) -> int | None:
        """The length, if this is `index + length if index < 0 else index`."""
        match select.args:
            case ir.Op(name="lt", args=(tested, ir.Const(value=0))), moved, index if (
                tested is index
            ):
                terms, length = self.form(moved).plus(self.form(index), -1)
                return None if terms else length
        return None

    def decide(self, test: ir.Op) -> bool | None:
        """The outcome of a comparison, if it is always the same."""
        if test.name not in ("lt", "le", "eq", "ne") or not _is_integer(test.args[0]):
            return None
        low, high = self.span(self.form(test.args[0]).plus(self.form(test.args[1]), -1))
        if test.name in ("lt", "le"):
            limit = 0 if test.name == "lt" else 1
            return True if high < limit else False if low >= limit else None
        is_equal = True if low == high == 0 else False if low > 0 or high < 0 else None
        return None if is_equal is None else is_equal == (test.name == "eq")


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, Scalar) and value.type.is_integer
