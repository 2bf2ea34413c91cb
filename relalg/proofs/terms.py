"""Terms of first-order logic. They are hash-consed, so equal terms are one object, and are
simplified as they are made."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relalg.staging.ir.types import NO_ROW, Scalar, Table

Sort: TypeAlias = Table | str
BOOL, INT = "Bool", "Int"

# What a key may be, as bits. It need only be true where the term's value is used.
NONE, OLD, NEW = 1, 2, 4
ANY = NONE | OLD | NEW


@dataclass(eq=False)
class Uninterpreted:
    """An unknown function. Its `axioms` are true of it, and matter only where it is used."""

    sort: Sort
    may_be: int = ANY
    meaning: Callable[..., Term] | None = None  # its value at constants
    axioms: list[Term] = field(default_factory=list)
    details: list[Term] = field(default_factory=list)  # axioms that are costly and seldom needed

    def __call__(self, *args: Term) -> Term:
        args = tuple(part for arg in args for part in parts(arg))
        if self.meaning and all(arg.op == "const" for arg in args):
            return self.meaning(*args)
        return _term("apply", self.sort, args, self, self.may_be)


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Term:
    op: str
    sort: Sort
    args: tuple[Term, ...]
    data: Any
    may_be: int
    free: frozenset[Term]


_known = weakref.WeakValueDictionary[tuple[object, ...], Term]()
_lock = threading.Lock()
_CLOSED = frozenset[Term]()


def _term(op: str, sort: Sort, args: tuple[Term, ...], data: Any = None, may: int = ANY) -> Term:
    # A key that held a symbol would keep its axioms alive, and so its own term.
    own = data if op == "const" else tuple(map(id, data)) if op == "exists" else id(data)
    key = op, sort, own, may, *map(id, args)
    if (found := _known.get(key)) is not None:
        return found
    free = _CLOSED
    for arg in args:
        if not arg.free <= free:
            free = free | arg.free
    if op == "exists":
        free = free.difference(data)
    with _lock:
        return _known.setdefault(key, Term(op, sort, args, data, may, free))


def const(sort: Sort, value: int, may_be: int = ANY) -> Term:
    """Make a constant. Those of one sort with different values differ."""
    return _term("const", sort, (), value, may_be)


TRUE, FALSE = const(BOOL, 1), const(BOOL, 0)


def truth(value: object) -> Term:
    return TRUE if value else FALSE


def number(value: int) -> Term:
    return const(INT, value)


def none(table: Sort) -> Term:
    return const(table, NO_ROW, NONE)


def variable(sort: Sort, may_be: int = ANY) -> Term:
    made = Term("variable", sort, (), None, may_be, _CLOSED)
    made.free = frozenset([made])
    return made


def bundle(view: Sort, keys: Iterable[Term]) -> Term:
    """A view's row, which is nothing but its keys."""
    return _term("bundle", view, tuple(keys))


def parts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "bundle" else (term,)


def unknown(like: Term, *args: Term) -> Term:
    """A new function of `args`, with the sort of `like`."""
    if like.op == "bundle":
        return bundle(like.sort, (unknown(part, *args) for part in like.args))
    return Uninterpreted(like.sort)(*args)


def not_(a: Term) -> Term:
    if a.op == "const":
        return truth(a is FALSE)
    return a.args[0] if a.op == "not" else _term("not", BOOL, (a,))


def _junction(op: str, unit: Term, zero: Term, terms: Iterable[Term]) -> Term:
    kept = dict.fromkeys(terms)
    kept.pop(unit, None)
    if zero in kept or any(term.op == "not" and term.args[0] in kept for term in kept):
        return zero
    return _term(op, BOOL, tuple(kept)) if len(kept) > 1 else next(iter(kept), unit)


def and_(*terms: Term) -> Term:
    return _junction("and", TRUE, FALSE, terms)


def or_(*terms: Term) -> Term:
    return _junction("or", FALSE, TRUE, terms)


def implies(a: Term, b: Term) -> Term:
    return or_(not_(a), b)


def ite(test: Term, a: Term, b: Term) -> Term:
    if test is TRUE or a is b:
        return a
    if test is FALSE:
        return b
    if a.op == "bundle":
        return bundle(a.sort, (ite(test, x, y) for x, y in zip(a.args, b.args, strict=True)))
    if a.sort == BOOL and a.op == "const":
        return or_(test, b) if a is TRUE else and_(not_(test), b)
    if a.sort == BOOL and b.op == "const":
        return implies(test, a) if b is TRUE else and_(test, a)
    return _term("ite", a.sort, (test, a, b), None, a.may_be | b.may_be)


def eq(a: Term, b: Term) -> Term:
    if a is b:
        return TRUE
    if a.op == "bundle":
        return and_(*map(eq, a.args, b.args))
    if a.op == b.op == "const":
        return truth(a.data == b.data)
    return _term("eq", BOOL, (a, b)) if a.may_be & b.may_be else FALSE


def ne(a: Term, b: Term) -> Term:
    return not_(eq(a, b))


def less(a: Term, b: Term) -> Term:
    if a is b or a.op == b.op == "const":
        return truth(a is not b and a.data < b.data)
    return _term("less", BOOL, (a, b))


def at_most(a: Term, b: Term) -> Term:
    return not_(less(b, a))


def arithmetic(op: str, a: Term, b: Term, kind: Scalar | None = None) -> Term:
    """Add or subtract, as `op` is "add" or "sub". The result wraps if a `kind` is given."""
    if a.op == b.op == "const":
        value = a.data + b.data if op == "add" else a.data - b.data
        return number((value - kind.lowest) % (1 << kind.bits) + kind.lowest if kind else value)
    return _term(op, INT, (a, b), kind)


def exists(variables: Sequence[Term], body: Term) -> Term:
    used = tuple(each for each in variables if each in body.free)
    for part in _conjuncts(body) if used else ():
        for a, b in (part.args, part.args[::-1]) if part.op == "eq" else ():
            if a in used and a not in b.free:
                return exists([x for x in used if x is not a], substitute(body, {a: b}))
    return _term("exists", BOOL, (body,), used) if used else body


def _conjuncts(term: Term) -> Iterator[Term]:
    return (part for part in below([term], lambda t: t.op == "and") if part.op != "and")


def forall(variables: Sequence[Term], body: Term) -> Term:
    return not_(exists(variables, not_(body)))


def below(roots: Iterable[Term], enters: Callable[[Term], bool] = lambda _: True) -> Iterator[Term]:
    """Yield each subterm once, after its arguments, going into only those that `enters` accepts."""
    seen: set[Term] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            yield term
        elif term not in seen:
            seen.add(term)
            pending.append((term, True))
            if term.args and enters(term):
                pending += [(arg, False) for arg in reversed(term.args) if arg not in seen]


_MAKERS: dict[str, Callable[..., Term]] = {
    "not": not_,
    "and": and_,
    "or": or_,
    "ite": ite,
    "eq": eq,
    "less": less,
}


def remade(term: Term, args: Sequence[Term]) -> Term:
    """The same operation on other arguments. Not for quantifiers."""
    if tuple(args) == term.args:
        return term
    if term.op == "apply":
        symbol: Uninterpreted = term.data
        return symbol(*args)
    if term.op == "bundle":
        return bundle(term.sort, args)
    if term.op in ("add", "sub"):
        return arithmetic(term.op, args[0], args[1], term.data)
    return _MAKERS[term.op](*args)


def substitute(root: Term, values: Mapping[Term, Term]) -> Term:
    """Replace free variables, all at once."""
    done = dict(values)

    def enters(term: Term) -> bool:
        return term.op != "exists" and not term.free.isdisjoint(values)

    for term in below([root], enters):
        if term in values or term.free.isdisjoint(values):
            continue
        if term.op == "exists":
            inner = {old: new for old, new in values.items() if old in term.free}
            bound = term.data
            if any(not new.free.isdisjoint(bound) for new in inner.values()):
                bound = [variable(old.sort, old.may_be) for old in bound]
                inner |= zip(term.data, bound, strict=True)
            done[term] = exists(bound, substitute(term.args[0], inner))
        else:
            done[term] = remade(term, [done.get(arg, arg) for arg in term.args])
    return done.get(root, root)


def evaluate(roots: Sequence[Term], value_of: Callable[[Term], Term]) -> list[Term]:
    """Simplify terms with no quantifier, given values for some applications of symbols."""
    done: dict[Term, Term] = {}
    for term in below(roots):
        made = remade(term, [done[arg] for arg in term.args])
        done[term] = value_of(made) if term.op == made.op == "apply" else made
    return [done[root] for root in roots]
