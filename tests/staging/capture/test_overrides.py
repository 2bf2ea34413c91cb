"""Built-ins on symbolic values."""
# ruff: noqa: FURB192 - the odd forms are what is tested

import functools
import itertools
import math
import operator

import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import KernelError, StagingError

AGREE, REFUSED, FAILS = Cases(), Cases(), Cases()


@AGREE
def folds(x, n):
    items = [x, n * 1.0, 1.5]
    return sum(items) + 10 * min(items) + 100 * max(x, 2) + any(y > 3 for y in items) + all(items)


@AGREE
def extremes_with_keys(x, n):
    return min(range(5), key=lambda k: abs(k - x)) + 10 * max(range(n), default=-1)


@AGREE
def least_pair(x, n):
    distance, k = min((abs(x - k), k) for k in range(4))
    return distance + 10 * k


@AGREE
def sorts(x, n):
    a, b, c = sorted([x, n * 1.0, 1.5])
    first = sorted(range(4), key=lambda k: abs(k - x), reverse=True)[0]
    return a + 10 * b + 100 * c + 1000 * first + sorted([3, 1], key=lambda k: -k)[0]


@AGREE
def first_match(x, n):
    return next((k for k in range(n) if k > x), -1)


@AGREE
def counts(x, n):
    return len([k for k in range(n) if k > x])


@AGREE
def maps_and_filters(x, n):
    return sum(map(abs, filter(lambda k: k != 1, range(-2, n)))) + math.prod(range(1, n))


@AGREE
def callbacks(x, n):
    larger = functools.reduce(lambda a, b: max(b, a), [x, 1.0, 2 * x])
    return larger + sum(itertools.starmap(lambda a, b: a if a > 0 else b, [(x, 1), (-x, 2)]))


@AGREE
def operator_module(x, n):
    return operator.not_(n) + 2 * operator.is_(x > 0, True) + operator.getitem((4, 8), n % 2)


@AGREE
def python_types(x, n):
    return isinstance(x > 0, bool) + 2 * isinstance(int(x), int) + 4 * (type(n * 0.5) is float)


@REFUSED.saying(r"known only when the kernel runs")
def dict_key(x, n):
    return {0: 1}.get(n, 2)


@REFUSED.saying(r"cannot be compared with complex")
def foreign_number(x, n):
    return x == 1 + 0j


@FAILS.saying(r"min.. or max.. of nothing")
def least_of_nothing(x, n):
    return min(range(n))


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
