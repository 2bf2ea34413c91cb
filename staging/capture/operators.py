"""Operators in staged code: those that Python cannot overload, and those that users overload."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator
from types import GeneratorType, ModuleType
from typing import Any, TypeVar

from relalg.staging.capture import effects
from relalg.staging.capture.calls import OVERRIDES, special
from relalg.staging.capture.frame import Frame, Names, Thunk, tested
from relalg.staging.capture.ranges import Range
from relalg.staging.errors import StagingError
from relalg.staging.tracing import symbolic_arrays
from relalg.staging.tracing.arithmetic import negate
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.objects import CONTAINERS
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.symbols import (
    Composite,
    Symbol,
    Truth,
    Weak,
    advice_on,
    describe,
    is_symbolic,
    key_of,
)
from relalg.staging.tracing.trace import MustUnrollError, current

_T = TypeVar("_T")
_DUNDERS = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "MatMult": "matmul",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
    "USub": "neg",
    "UAdd": "pos",
    "Invert": "invert",
    "Eq": "eq",
    "NotEq": "ne",
    "Lt": "lt",
    "LtE": "le",
    "Gt": "gt",
    "GtE": "ge",
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def truth(value: Any) -> Truth | bool:
    if isinstance(value, RowLoop) and (count := value.__count__(current())) is not None:
        return tested(count)
    if isinstance(value, RowLoop | Range):
        return truth(OVERRIDES[id(any)](_each_true(value)))
    method = special(value, "__bool__") or special(value, "__len__")
    return tested(method() if method else value)


def _each_true(rows: RowLoop | Range) -> Any:
    return OVERRIDES[id(map)](lambda _: True, rows)


def unary(name: str, value: Any) -> Any:
    dunder = f"__{_DUNDERS[name]}__"
    method = special(value, dunder)
    return method() if method else getattr(operator, dunder)(escaped(value))


def binary(name: str, left: Any, right: Any) -> Any:
    word = _DUNDERS[name]
    forward = special(left, f"__{word}__")
    backward = special(right, f"__{_MIRRORED.get(word, 'r' + word)}__")
    if forward or backward:
        plain = getattr(left, f"__{word}__", lambda _: NotImplemented)
        result = forward(right) if forward else plain(escaped((left, right))[1])
        if result is NotImplemented and backward:
            result = backward(left)
        if result is not NotImplemented:
            return result
    reads = current().reads
    for operand in (left, right):
        (reads.compared if word in ("eq", "ne") else reads.escape)(operand)
    try:
        result = getattr(operator, f"__{word}__")(*symbolic_arrays.operands(left, right))
    except TypeError:
        advice = advice_on(left, right)
        if not advice and not any(isinstance(x, Symbol) for x in (left, right)):
            raise
        spelled = getattr(operator, f"__{word}__").__doc__.removeprefix("Same as ").split()[1]
        missing = f"{describe(left)} {spelled} {describe(right)}"
        raise StagingError(f"there is no {missing}{advice}") from None
    return current().objects.made(result) if isinstance(result, CONTAINERS) else result


def inplace(name: str, left: Any, right: Any) -> Any:
    dunder = f"__i{_DUNDERS[name]}__"
    method = special(left, dunder)
    if method is not None:
        return method(right)
    if not hasattr(type(left), dunder):
        return binary(name, left, right)
    current().objects.change(left)
    if type(left) is list and type(right) in (list, tuple):
        left += unpacked(right)
        return left
    return getattr(operator, dunder)(*symbolic_arrays.operands(*escaped((left, right))))


def compare(name: str, left: Any, right: Any) -> Any:
    if name in ("Is", "IsNot"):
        test = _identical(left, right)
    elif name in ("In", "NotIn"):
        test = _contains(right, left)
    elif name in ("Eq", "NotEq") and _are_sequences(left, right):
        pairs = zip(left, right, strict=False)
        test = len(left) == len(right) and _all([compare("Eq", a, b) for a, b in pairs])
    elif name in ("Lt", "LtE", "Gt", "GtE") and _are_sequences(left, right):
        test = binary(name, len(left), len(right))
        for a, b in reversed(list(zip(left, right, strict=False))):
            test = choose(compare("Eq", a, b), test, truth(compare(name, a, b)))
    elif name in ("Eq", "NotEq") and (advice := _mistaken(left, right)):
        raise StagingError(f"{describe(left)} cannot be compared with {describe(right)}{advice}")
    elif name == "NotEq" and special(left, "__eq__") and not special(left, "__ne__"):
        test = truth(binary("Eq", left, right))
    else:
        return binary(name, left, right)
    return negate(test) if name in ("IsNot", "NotIn", "NotEq") else test


def _mistaken(*pair: object) -> str:
    """Advice, if `==` would find a field, a query or the like unequal to any value at all."""
    others = [x for x in pair if not isinstance(x, Symbol | Composite | numbers.Number | list)]
    return advice_on(*others) if len(others) == 1 and key_of(others[0]) is None else ""


def _are_sequences(a: object, b: object) -> bool:
    alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return alike and is_symbolic(escaped((a, b)))


def _all(tests: list[Any]) -> Any:
    result: Any = True
    for test in tests:
        result = result & truth(test)
    return result


def _identical(a: Any, b: Any) -> Any:
    for one, other in ((a, b), (b, a)):
        key = key_of(one)
        if key is not None and other is None:
            return key.is_none()
        if key is not None and key_of(other) is not None:
            return one == other
        if isinstance(one, Truth) and isinstance(other, Truth | bool):
            return one == other
    if all(isinstance(x, Symbol | Composite | int | float) for x in (a, b)) and is_symbolic((a, b)):
        if any(isinstance(x, Weak) and x.exact for x in (a, b)):
            raise MustUnrollError("`is` is used on a loop's index")
        raise StagingError(f"a {describe(a)} is a value with no identity. Compare it with ==")
    lists = isinstance(a, list) and isinstance(b, list)
    if lists and a is not b and all(map(current().objects.is_frozen, (a, b))):
        raise StagingError("which list this is depends on the row, so `is` cannot tell")
    if isinstance(a, tuple) and isinstance(b, tuple) and a is not b and is_symbolic((a, b)):
        raise StagingError("a tuple that depends on the row has no identity. Compare it with ==")
    return a is b


def _contains(container: Any, wanted: Any) -> Any:
    method = special(container, "__contains__")
    if method is not None:
        return truth(method(wanted))
    if isinstance(container, range) and isinstance(wanted, Symbol) and is_symbolic(wanted):
        if not container:
            return False
        low, high = sorted((container[0], container[-1]))
        number: Any = wanted
        step = abs(container.step)
        return (number >= low) & (number <= high) & (number % step == low % step)
    if isinstance(container, RowLoop) and (has := container.__has__(current(), wanted)) is not None:
        return has
    lazy = isinstance(container, RowLoop | Range | GeneratorType)
    if not (lazy or is_symbolic(wanted) or is_symbolic(container)):
        reads = current().reads
        if type(container) is dict:
            reads.item(container, wanted)
            return wanted in container
        reads.escape((container, wanted))
        return wanted in unpacked(container)
    equal = OVERRIDES[id(map)](lambda each: compare("Eq", wanted, each), container)
    return OVERRIDES[id(any)](equal)


def unpacked(items: Any) -> Any:
    """Something that Python's own syntax is about to iterate over."""
    method = special(items, "__iter__")
    items = method() if method else items
    current().reads.iterated(items)
    if isinstance(items, Iterator):
        effects.advance(items)
    return items


def keywords(mapping: Any) -> Any:
    """What follows `**`."""
    current().reads.iterated(mapping)
    return mapping


def escaped(thing: _T) -> _T:
    """Something that Python itself is about to use, in a way that is not watched."""
    current().reads.escape(thing)
    return thing


def chain(frame: Frame, names: Names, ops: Names, left: Any, *rest: Thunk) -> Any:
    """`a < b < c`, in which `b` is evaluated once and `c` perhaps not at all."""
    right = rest[0]()
    if len(ops) == 1:
        return compare(ops[0], left, right)
    return frame.and_(
        names,
        lambda: compare(ops[0], left, right),
        lambda: chain(frame, names, ops[1:], right, *rest[1:]),
    )


def chained_test(frame: Frame, names: Names, ops: Names, left: Any, *rest: Thunk) -> Any:
    """A `chain` of which only the truth matters, and which assigns `names`."""
    right = rest[0]()
    test = truth(compare(ops[0], left, right))
    if len(ops) == 1:
        return test
    return frame.decide(
        names, test, lambda: chained_test(frame, names, ops[1:], right, *rest[1:]), lambda: False
    )


def subject(value: Any, by_identity: bool) -> Any:
    """The subject of a `match` that takes it apart, whose patterns Python tests by itself."""
    pending, seen = [value], set()
    while pending:
        part = pending.pop()
        key = key_of(part)
        if (by_identity and is_symbolic(part)) or (key is not None and key.nullable):
            raise StagingError("this `match` tests a value that depends on the row. Use `if`")
        if id(part) not in seen and not isinstance(part, type | ModuleType):
            seen.add(id(part))
            members = part if isinstance(part, dict) else getattr(part, "__dict__", {})
            pending += parts_of(part) or members.values()
    return value
