"""Loops of every kind, the jumps out of them, and generators."""
# ruff: noqa: PERF401 - the odd forms are what is tested

import itertools

import numpy as np
import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import KernelError, StagingError

AGREE, REFUSED, FAILS = Cases(), Cases(), Cases()


WEIGHTS = [0.5 * k for k in range(40)]
POINTS = np.arange(60.0).reshape(20, 3)


def below(limit):
    k = 0
    while k < limit:
        if k != 2:
            yield k
        k += 1


def both(n):
    yield from below(n)
    if n > 4:
        return
    yield 100


def naturals():
    k = 0
    while True:
        yield k
        k += 1


@AGREE
def collatz(x, n):
    n, steps = abs(n) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@AGREE
def loop_else(x, n):
    for i in range(n):
        if i > x:
            break
    else:
        i = -5
    while x < 3:
        x += 1
        if x == n:
            break
    else:
        x += 100
    return i + x


@AGREE
def else_jumps_in_the_outer_loop(x, n):
    total = 0
    for i in range(n):
        for j in range(3):
            if i + j > x:
                break
        else:
            continue
        total += i
        if total > 5:
            return -total
    return total


@AGREE
def set_only_in_an_endless_loop(x, n):
    while True:
        y = x * 2
        x += 1
        if y > 5:
            break
    return y


@AGREE
def weak_start(x, n):
    total = 0
    for _ in range(n):
        total = total / 2 + x
    return total


@AGREE
def ranges_as_values(x, n):
    total = len(range(1, n, 2)) + 10 * len(range(n, -3, -2)) + (100 if range(n) else 0)
    for i in reversed(range(1, n, 2)):
        total = 2 * total + i
    return total


@AGREE
def step_from_the_row(x, n):
    return sum(range(-4, 9, n or -1)) + sum(range(9, -4, n or 3))


@AGREE
def generators(x, n):
    total = 0
    for i, k in enumerate(both(n)):
        if k > x + 99:
            break
        total += i * k
    return total


@AGREE
def endless_generator(x, n):
    for k in naturals():
        if k > x:
            return k
    return -1


@AGREE
def endless_count(x, n):
    for k in itertools.count(1, 2):
        if k * k > x + n:
            break
    return k


@AGREE
def nested_comprehension(x, n):
    return sum(i * j + x for i in range(n) if i != 1 for j in range(i) if j < 3)


@AGREE
def generator_in_two_steps(x, n):
    items = iter([x, 2 * x, 3 * x])
    for first in items:
        if first is not None:
            break
    return first + 10 * sum(items)


@AGREE
def long_range_with_tables(x, n):
    total = 0
    for i in range(20):
        total += WEIGHTS[2 * i] * x + (POINTS[i] * 2)[1] + (POINTS[i] + POINTS[19 - i])[2]
    return total + i


@AGREE
def long_range_with_big_ints(x, n):
    total, big = x, 1
    for i in range(70):
        big *= 3
        total += ((2**62 if i % 2 else 1) * 8) % 7 + 2**i % 5
    return total + big % 1000


@AGREE
def long_range_with_big_choice(x, n):
    for i in range(30):
        x += ((2**62 if i % 2 else 1) * 8) % 7
    return x


@AGREE
def long_range_builds_a_list(x, n):
    terms = []
    for i in range(20):
        terms.append(x * i)
    return terms[7] + len(terms)


@AGREE
def long_range_keys_a_dict(x, n):
    names = {str(i): i for i in range(20)}
    for i in range(20):
        x += names[str(i)] + len(f"{i}")
    return x


@AGREE
def long_range_catches(x, n):
    for i in range(20):
        try:
            x += 1 / (i - 5) + WEIGHTS[3 * i]
        except (ZeroDivisionError, IndexError):
            x += 100
    return x


@AGREE
def long_range_counts_for_python(x, n):
    count = 0
    for _ in range(20):
        count += 1
        x += 1
    return x + len([0] * count)


@REFUSED.saying(r"y cannot be read here: it is set only inside a loop")
def set_only_inside(x, n):
    for _ in range(n):
        y = x
    return y


@REFUSED.saying(r"how many items there are depends on the row")
def list_of_unknown_length(x, n):
    items = [k for k in range(3) if k > x]
    return len(items)


@REFUSED.saying(r"used again after a loop")
def iterator_after_break(x, n):
    items = iter([1, 2, 3])
    for k in items:
        if k > x:
            break
    return sum(items)


@REFUSED.saying(r"used again after a loop")
def generator_after_any(x, n):
    items = (k > x for k in range(4))
    return any(items) + sum(items)


@REFUSED.saying(r"used again after a loop")
def zipped_iterator_after_break(x, n):
    items = iter([1, 2, 3])
    for k, _ in zip(items, "abc", strict=True):
        if k > x:
            break
    return max(items, default=0)


@REFUSED.saying(r"range.. needs integers")
def float_bound(x, n):
    return sum(range(x))


@FAILS.saying(r"step of zero")
def zero_step(x, n):
    return sum(range(0, 5, n))


@AGREE
def long_range_over_mixed_numbers(x, n):
    table = [1, 2.5] * 10
    for i in range(20):
        x += table[i] + isinstance(table[i], int)
    return x


@pytest.mark.sampled
@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)


@pytest.mark.parametrize("function", FAILS)
def test_stops_the_launch(function, device):
    with pytest.raises(KernelError, match=function.message):
        launched(as_kernel(function), device)
