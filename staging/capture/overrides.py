"""What the built-ins that loop, or that look at an object, do with symbolic values."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, GeneratorType
from typing import Any

from relalg.staging.capture import prelude, rolling
from relalg.staging.capture.access import AssignmentTarget, attribute, item
from relalg.staging.capture.calls import (
    OVERRIDES,
    REPORTS_READS,
    callee,
    overriding,
    rewritten_call,
    special,
    watched,
)
from relalg.staging.capture.convert import convert
from relalg.staging.capture.loops import is_long_vector
from relalg.staging.capture.operators import compare, truth
from relalg.staging.capture.ranges import Range, make_range
from relalg.staging.errors import StagingError
from relalg.staging.tracing import arithmetic
from relalg.staging.tracing.forms import NOTHING
from relalg.staging.tracing.promotion import operand
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.symbols import Symbol, Truth, Weak, is_symbolic, key_of, python_type
from relalg.staging.tracing.trace import MustUnrollError, current, uses_arrays


@dataclass
class Listed:
    """A comprehension written directly in a built-in's call, which is its only consumer."""

    items: Iterator[Any]


def listed(function: object, items: Iterator[Any]) -> Any:
    if any(function is fold for fold in (sum, min, max, any, all, len)):
        return Listed(items)
    return current().objects.made(list(items))


def once(function: object, items: Iterator[Any]) -> Any:
    """A generator expression written directly in `next`, so that nothing resumes it."""
    return Listed(items) if function is next else items


def _staged(function: Any) -> Callable[..., Any]:
    assert isinstance(function, FunctionType)
    converted = convert(function)
    if converted is None:
        raise StagingError("relalg is installed without its source text, which this needs")
    return rewritten_call(converted)


def _is_lazy(items: object) -> bool:
    """Whether the items should be taken by a loop, since their number is large or not known."""
    lazy = isinstance(items, RowLoop | Range | GeneratorType | Listed)
    return lazy or is_long_vector(items) or special(items, "__iter__") is not None


def _opened(items: Any) -> Any:
    return items.items if isinstance(items, Listed) else items


@overriding(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    return _staged(prelude.total)(_opened(items), start)


@overriding(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    return _staged(prelude.product)(items, start)


@overriding(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Any:
    return _staged(prelude.counting)(start, step)


@overriding(sorted)
def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    items = watched(list, items)
    scores = items if key is None else list(map(callee(key), items))
    current().reads.escape(scores)
    if is_symbolic(scores):
        return _staged(prelude.ordered)(scores, items, reverse)
    order = sorted(range(len(items)), key=scores.__getitem__, reverse=reverse)
    return current().objects.made([items[i] for i in order])


def _find(items: Any, wanted: bool) -> Any:
    lazy = _is_lazy(items) and not isinstance(items, Listed)
    plain = isinstance(items, Iterator)
    return _staged(prelude.find if lazy or plain else prelude.find_eagerly)(_opened(items), wanted)


OVERRIDES[id(any)] = lambda items, /: _find(items, True)
OVERRIDES[id(all)] = lambda items, /: arithmetic.negate(_find(items, False))


def _extreme(name: str, /, *args: Any, key: Any = None, default: Any = NOTHING) -> Any:
    items = args[0] if len(args) == 1 else args
    if not _is_lazy(items):
        items = watched(list, items)
        if items and key is None and all(operand(x) is not None for x in items):
            if not any(isinstance(x, Symbol) for x in items):
                return getattr(builtins, name)(items)
            return functools.reduce(functools.partial(arithmetic.binary, name), items)
    return _staged(prelude.extreme)(_opened(items), key, name == "min", default)


OVERRIDES[id(min)] = functools.partial(_extreme, "min")
OVERRIDES[id(max)] = functools.partial(_extreme, "max")
OVERRIDES[id(range)] = make_range
OVERRIDES[id(bool)] = lambda value=False, /: truth(value)
OVERRIDES[id(operator.truth)] = truth
OVERRIDES[id(operator.not_)] = lambda value, /: arithmetic.negate(truth(value))
OVERRIDES[id(operator.is_)] = functools.partial(compare, "Is")
OVERRIDES[id(operator.is_not)] = functools.partial(compare, "IsNot")
OVERRIDES[id(operator.getitem)] = item


@overriding(len)
def _len(items: Any, /) -> Any:
    if isinstance(items, Range):
        return items.length()
    if isinstance(items, RowLoop) and (count := items.__count__(current())) is not None:
        return count
    if isinstance(items, RowLoop | Listed):
        return _staged(prelude.count)(_opened(items))
    if method := special(items, "__len__"):
        return method()
    current().reads.call(len, (items,), {})
    return len(items)


@overriding(abs)
def _abs(value: Any, /) -> Any:
    return (special(value, "__abs__") or functools.partial(abs, value))()


@overriding(enumerate)
def _enumerate(iterable: Iterable[Any], start: Any = 0) -> Any:
    counts = prelude.numbered_range if isinstance(iterable, range) else prelude.numbered
    return _staged(counts)(iterable, start)


def _is_countable(items: object) -> bool:
    """Whether a loop over the items may as well index them."""
    return is_long_vector(items) and not special(items, "__getitem__")


@overriding(reversed)
def _reversed(items: Any, /) -> Any:
    if isinstance(items, range) and uses_arrays():
        return _staged(prelude.each_of)(items[::-1])
    if _is_countable(items) and not special(items, "__reversed__"):
        return _staged(prelude.picked)(items, range(len(items))[::-1])
    return current().objects.made(watched(reversed, items))


@overriding(zip)
def _zip(*sequences: Any, **options: Any) -> Any:
    lengths = set(map(len, sequences)) if all(map(_is_countable, sequences)) else set()
    if len(lengths) == 1 and options.keys() <= {"strict"}:
        return _staged(prelude.zipped)(sequences, *lengths)
    return current().objects.made(watched(zip, *sequences, **options))


@overriding(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Any:
    if all(isinstance(x, range) for x in iterables) and uses_arrays():
        spans = iterables * operator.index(repeat)
        if math.prod(map(rolling.length, spans)) > rolling.LONG_RANGE:
            return functools.reduce(_staged(prelude.extended), spans, ((),))
    return current().objects.made(watched(itertools.product, *iterables, repeat=repeat))


@overriding(map)
def _map(function: Any, /, *iterables: Any) -> Any:
    if len(iterables) == 1:
        return _staged(prelude.mapped)(function, *iterables)
    return current().objects.made(watched(map, function, *iterables))


OVERRIDES[id(filter)] = lambda function, items, /: _staged(prelude.filtered)(function, items)


@overriding(next)
def _next(items: Any, /, *default: Any) -> Any:
    if isinstance(items, Listed):
        return _staged(prelude.first)(items.items, *default or [NOTHING])
    return watched(next, items, *default)


@overriding(getattr)
def _getattr(thing: Any, name: str, /, *default: Any) -> Any:
    try:
        return attribute(thing, name)
    except AttributeError:
        if default:
            return default[0]
        raise


@overriding(hasattr)
def _hasattr(thing: Any, name: str, /) -> bool:
    if isinstance(thing, Weak | Truth):
        return hasattr(python_type(thing), name)
    return _getattr(thing, name, NOTHING) is not NOTHING


@overriding(setattr)
def _setattr(thing: Any, name: str, value: Any, /) -> None:
    AssignmentTarget(thing, False, (".", name)).assign(value)


def _python_type(value: object) -> type[Any]:
    if isinstance(value, Weak) and current().rolling:
        raise MustUnrollError("a Python number may have another type at each turn")
    key = key_of(value)
    if key is not None and key.may_be_none(current().facts):
        raise StagingError("this key may be None, so its type is unknown. Test it first")
    return python_type(value)


@overriding(type)
def _type(*args: Any) -> Any:
    return _python_type(args[0]) if len(args) == 1 else type(*args)


@overriding(isinstance)
def _isinstance(value: Any, kinds: Any, /) -> Any:
    key = key_of(value)
    if key is not None and key.nullable and isinstance(value, kinds) != isinstance(None, kinds):
        return key.is_none() if isinstance(None, kinds) else truth(value)
    if isinstance(value, Truth | Weak):
        return issubclass(_python_type(value), kinds)
    return isinstance(value, kinds)


REPORTS_READS.update(
    map(id, (sum, math.prod, sorted, any, all, min, max, bool, len, enumerate, map, filter, next))
)
REPORTS_READS.update(map(id, (getattr, hasattr, setattr, isinstance, type, operator.getitem)))
REPORTS_READS.update(map(id, (reversed, zip, itertools.product)))
