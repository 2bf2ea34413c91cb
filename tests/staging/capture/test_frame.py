"""Branches, short circuits, closures, recursion, asserts and `match`."""
# ruff: noqa: RET503, RET504 - the odd forms are what is tested

import enum

import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import KernelError, StagingError

AGREE, REFUSED, FAILS = Cases(), Cases(), Cases()


class Mode(enum.IntEnum):
    OFF = 0
    ON = 1


def power(x, k):
    return 1 if k == 0 else x * power(x, k - 1)


def endless(n):
    if n <= 0:
        return 0
    return 1 + endless(n - 1)


def only_if(test, action):
    if test:
        action()


@AGREE
def elif_chain(x, n):
    if x < 0:
        y = 1
    elif n > 3:
        return 7
    elif x == 1:
        y = x
    else:
        y = n * 0.5
    return y


@AGREE
def short_circuits(x, n):
    return (n != 0 and 10 // n > 1) + 2 * (n == 0 or 10 % n == 0) + 4 * (0 < n < 10 // n)


@AGREE
def and_or_give_values(x, n):
    return (x and x + 1) + (n or 9) + (not x)


@AGREE
def integer_or_weak_float(x, n):
    return n if x > 0 else 0.5


@AGREE
def walrus(x, n):
    y = 0.0
    if n > 1 and (y := x * 2) > 1:
        y += 1
    return y


@AGREE
def walrus_in_generator(x, n):
    last = -1.0
    hit = any((last := x * k) > 2 for k in range(n))
    return last + 100 * hit


@AGREE
def walrus_in_comprehension(x, n):
    return sum([y for k in range(3) if (y := x - k) > 0]) + y


@AGREE
def bounded_recursion(x, n):
    return power(x, 5)


@AGREE
def closure_assigns_under_branch(x, n):
    total = 0.0

    def add(y):
        nonlocal total
        if y > 3:
            return
        total += y

    if n > 0:
        add(x)
    for i in range(n):
        add(x * i)
    only_if(x > 1, lambda: add(0.25))
    return total


@AGREE
def closure_sees_later_values(x, n):
    def get():
        return y

    y = x
    if n > 1:
        y = 2 * x
    return get()


@AGREE
def counter_outlives_its_maker(x, n):
    def make():
        count = 0

        def step():
            nonlocal count
            count += 1
            return count

        return step

    step = make()
    return step() * x + step()


@AGREE
def defaults_are_rewritten(x, n):
    def f(a=x if n > 1 else -x):
        return a

    return f() + (lambda b=n > 0 and x: b)()


@AGREE
def tuples_merge(x, n):
    a, (b, c) = (x, (1, n)) if x > 0 else (2.0, (n, 3))
    return a + 10 * b + 100 * c


@AGREE
def tuples_compare(x, n):
    return ((n, x) < (3, 1.0)) + 2 * ((n,) >= (3, 0)) + 4 * ((x, n) == (1.0, 1)) + 8 * ([n] <= [2])


@AGREE
def membership(x, n):
    return (
        (n in (1, 3)) + 2 * (x not in {0.5, 2.0}) + 4 * (n in range(0, 6, 2)) + 8 * (2 in range(n))
    )


@AGREE
def match_on_constants(x, n):
    match n:
        case Mode.OFF:
            return -1
        case 1 | 2:
            y = x
        case other if other > 4:
            y = other * 2.0
        case _:
            y = 0.5
    return y


@AGREE
def match_on_structure(x, n):
    match (x, "twice"):
        case (y, "once"):
            return y
        case (y, "twice"):
            return 2 * y
    return 0


@AGREE
def deleted_name(x, n):
    y = x
    if n > 0:
        del y
        y = 3.0
    return y


@AGREE
def raise_that_no_row_reaches(x, n):
    if n > 100:
        raise ValueError("too large")
    y = x
    return y


@REFUSED.saying(r"y cannot be read here.*only some of the paths(?s:.*)return y")
def set_on_some_paths(x, n):
    if x > 0:
        y = 1
    return y


@REFUSED.saying(r"y cannot be read here: it is Float64 on one path and None")
def two_types(x, n):
    y = None
    if x > 0:
        y = x
    return y


@REFUSED.saying(r"what this function returns is")
def returns_on_some_paths(x, n):
    if x > 0:
        return x


@REFUSED.saying(r"recursion must end")
def recursion_on_the_row(x, n):
    return endless(n)


@REFUSED.saying(r"`match` tests a value")
def match_by_identity(x, n):
    match {"flag": x > 0}:
        case {"flag": True}:
            return 1
    return 0


@REFUSED.saying(r"count, which belongs to another function")
def escaped_closure_under_branch(x, n):
    def make():
        count = 0

        def step():
            nonlocal count
            count += 1
            return count

        return step

    step = make()
    if x > 0:
        step()
    return step()


@REFUSED.saying(r"ValueError: always")
def raise_on_every_row(x, n):
    raise ValueError(f"always {x}")


@FAILS.saying(r"(?s)(?=.*assert failed: n is 6)(?=.*test_frame.py)(?=.*10)")
def failed_assert(x, n):
    assert n < 6, f"n is {n}"
    return x


@FAILS.saying(r"ValueError: x is 7.0")
def raise_on_one_row(x, n):
    if x > 5:
        raise ValueError(f"x is {x}")
    return x


@AGREE
def function_that_never_returns(x, n):
    def fail():
        raise ValueError("too large")

    return x if x < 100 else fail()


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.sampled
@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)


@pytest.mark.parametrize("function", FAILS)
def test_stops_the_launch(function, device):
    with pytest.raises(KernelError, match=function.message):
        launched(as_kernel(function), device)
