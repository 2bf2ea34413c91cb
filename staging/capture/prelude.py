"""Built-ins that loop, in plain Python. Rewritten like a user's code, they work on queries."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from relalg.staging.tracing.forms import NOTHING


def total(items: Iterable[Any], start: Any) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Iterable[Any], start: Any) -> Any:
    for item in items:
        start = start * item
    return start


def counting(start: Any, step: Any) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def ordered(scores: list[Any], items: list[Any], reverse: bool) -> list[Any]:
    """A stable sort whose comparisons are the same for every input."""
    pairs = list(zip(scores, items, strict=True))
    for end in list(range(len(pairs) - 1, 0, -1)):  # lists, since a long range tries to roll
        for i in list(range(end)):
            a, b = pairs[i], pairs[i + 1]
            pairs[i], pairs[i + 1] = (b, a) if (a[0] < b[0] if reverse else b[0] < a[0]) else (a, b)
    return [item for _, item in pairs]


def count(items: Iterable[Any]) -> Any:
    found = 0
    for _ in items:
        found += 1
    return found


def find(items: Iterable[Any], wanted: bool) -> Any:
    """Whether the truth of any item is `wanted`. It stops at the first."""
    for item in items:  # noqa: SIM110 - this is what any() becomes
        if bool(item) == wanted:
            return True
    return False


def find_eagerly(items: Iterable[Any], wanted: bool) -> Any:
    found = False
    for item in items:
        found = found | (bool(item) == wanted)
    return found


def extreme(
    items: Iterable[Any], key: Callable[[Any], Any] | None, least: bool, default: Any
) -> Any:
    best = best_score = NOTHING
    found = False
    for item in items:
        score = item if key is None else key(item)
        if not found or (score < best_score if least else score > best_score):
            best, best_score = item, score
        found = True
    if default is NOTHING:
        if not found:
            raise ValueError("min() or max() of nothing. Give it a default")
        return best
    return best if found else default


def first(items: Iterable[Any], default: Any) -> Any:
    for item in items:
        return item
    assert default is not NOTHING, "next() of nothing. Give it a default"
    return default


def numbered(items: Iterable[Any], start: Any) -> Iterator[Any]:
    for item in items:
        yield start, item
        start += 1


def numbered_range(span: range, start: Any) -> Iterator[Any]:
    """`enumerate` of a range.

    With no counter of its own, the number has bounds, and a long range stays a real loop.
    """
    for item in span:
        yield start + (item - span.start) // span.step, item


def each_of(span: range) -> Iterator[Any]:
    for number in span:  # noqa: UP028, since only a loop can be rolled
        yield number


def picked(items: Any, span: range) -> Iterator[Any]:
    for k in span:
        yield items[k]


def zipped(sequences: tuple[Any, ...], count: int) -> Iterator[Any]:
    for k in range(count):
        yield tuple([items[k] for items in sequences])


def extended(starts: Iterable[tuple[Any, ...]], span: range) -> Iterator[tuple[Any, ...]]:
    """`itertools.product` with one more range."""
    for start in starts:
        for last in span:
            yield *start, last


def mapped(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield function(item)


def filtered(function: Callable[[Any], Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if item if function is None else function(item):
            yield item
