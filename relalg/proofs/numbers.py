"""Encodes numbers and arithmetic as terms.

Logic, comparisons, signs, minima, maxima and integer sums are exact. Any other operation is an
uninterpreted function. A float is the integer that numbers it in ascending order, with -0.0 at -1
and NaNs at both ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relalg.proofs import terms
from relalg.proofs.terms import (
    BOOL,
    INT,
    Term,
    Uninterpreted,
    and_,
    at_most,
    eq,
    ite,
    less,
    not_,
    number,
)
from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.types import Scalar


def sort_of(kind: Scalar) -> str:
    return BOOL if kind is Scalar.BOOL else INT


def encode(value: Any, kind: Scalar) -> Term:
    if kind is Scalar.BOOL:
        return terms.truth(value)
    if not kind.is_float:
        return number(int(value))
    value = kind.dtype.type(np.nan if np.isnan(value) else value)
    bits = int(abs(value).view(f"u{kind.dtype.itemsize}"))
    return number(-1 - bits if np.signbit(value) else bits)


def decode(term: Term, kind: Scalar) -> Any:
    if not kind.is_float:
        return kind.dtype.type(term.data if kind.lowest <= term.data <= kind.highest else 0)
    bits = max(term.data, -1 - term.data)
    if bits > encode(np.inf, kind).data:
        return kind.dtype.type(np.nan)
    value = np.dtype(f"u{kind.dtype.itemsize}").type(bits).view(kind.dtype)
    return -value if term.data < 0 else value


def in_range(term: Term, kind: Scalar) -> Term:
    """Make an unknown integer a value of this type, by taking it as zero if it does not fit."""
    if not kind.is_integer:
        return term
    fits = and_(at_most(number(kind.lowest), term), at_most(term, number(kind.highest)))
    return ite(fits, term, number(0))


def _compare_floats(name: str, a: Term, b: Term, kind: Scalar) -> Term:
    low, high = encode(-np.inf, kind), encode(np.inf, kind)
    ordered = and_(*(and_(at_most(low, x), at_most(x, high)) for x in (a, b)))
    a, b = (ite(eq(x, number(-1)), number(0), x) for x in (a, b))
    holds = and_(ordered, {"lt": less, "le": at_most, "eq": eq, "ne": eq}[name](a, b))
    return not_(holds) if name == "ne" else holds


def _of_floats(name: str, a: Term, b: Term, kind: Scalar) -> Term | None:
    match name:
        case "neg" | "abs":
            negated = terms.arithmetic("sub", number(-1), a)
            return negated if name == "neg" else ite(less(a, number(0)), negated, a)
        case "min" | "minimum" | "max" | "maximum":
            wins = _compare_floats("lt", *((b, a) if name.startswith("min") else (a, b)), kind)
            if name.endswith("imum"):
                wins = terms.or_(wins, _compare_floats("ne", b, b, kind))
            return ite(wins, b, a)
    return _compare_floats(name, a, b, kind) if name in operations.COMPARISONS else None


def _exactly(node: ir.Op, args: Sequence[Term]) -> Term | None:
    name, given, kind = node.name, node.args[-1].type, node.type
    if name == "select":
        return ite(*args)
    a, b = args[0], args[-1]
    if isinstance(given, Scalar) and given.is_float:
        return _of_floats(name, a, b, given)
    if name in ("eq", "ne"):
        return eq(a, b) if name == "eq" else terms.ne(a, b)
    if not (isinstance(given, Scalar) and isinstance(kind, Scalar)):
        return None
    if given is Scalar.BOOL:
        if name == "cast":
            return ite(a, encode(1, kind), encode(0, kind))
        logic = {"and": and_(a, b), "or": terms.or_(a, b), "xor": terms.ne(a, b), "not": not_(a)}
        return logic.get(name)
    match name:
        case "lt" | "le":
            return less(a, b) if name == "lt" else at_most(a, b)
        case "add" | "sub":
            return terms.arithmetic(name, a, b, kind)
        case "neg":
            return terms.arithmetic("sub", number(0), a, kind)
        case "abs":
            return ite(less(a, number(0)), terms.arithmetic("sub", number(0), a, kind), a)
        case "min" | "minimum":
            return ite(less(b, a), b, a)
        case "max" | "maximum":
            return ite(less(a, b), b, a)
        case "cast" if kind is Scalar.BOOL:
            return terms.ne(a, number(0))
        case "cast" if kind.is_integer:
            return a if kind.lowest <= given.lowest and given.highest <= kind.highest else None
    return None


class Arithmetic:
    """Translates `ir.Op`s, with one uninterpreted function for each inexact operation and type."""

    def __init__(self) -> None:
        self._symbols: dict[tuple[object, ...], Uninterpreted] = {}
        self._bounds: dict[Term, dict[Term, None]] = {}  # the constants compared with each term

    def compute(self, node: ir.Op, args: Sequence[Term]) -> Term:
        if node.name in operations.COMPARISONS:
            for term, bound in (args, args[::-1]):
                if bound.op == "const" and term.op != "const":
                    self._bounds.setdefault(term, {})[bound] = None
        if (exact := _exactly(node, args)) is not None:
            return exact
        kind, given = node.type, [x.type for x in node.args if isinstance(x.type, Scalar)]
        assert isinstance(kind, Scalar)

        def meaning(*values: Term) -> Term:
            with np.errstate(all="ignore"):
                return encode(operations.evaluate(node, list(map(decode, values, given))), kind)

        symbol = Uninterpreted(sort_of(kind), meaning=meaning if len(given) == len(args) else None)
        symbol = self._symbols.setdefault((node.name, kind, *given), symbol)
        if node.name == "cast" and kind.is_float and given[0].is_float:
            return self._rounded(args[0], symbol, given[0], kind)
        return in_range(symbol(*args), kind)

    def _rounded(self, term: Term, cast: Uninterpreted, given: Scalar, kind: Scalar) -> Term:
        """Cast between floats. Rounding keeps order, so a bound that was tested on a `float`
        argument still holds once it is stored."""
        result = cast(term)
        for bound in self._bounds.get(term, ()):
            for step in (1, -1):
                low, high = (term, bound)[::step]
                was = _compare_floats("le", low, high, given)
                low, high = (result, cast(bound))[::step]
                is_lost = and_(was, not_(_compare_floats("le", low, high, kind)))
                result = ite(is_lost, cast(bound), result)
        return result
