"""`try` and `with` statements."""

import contextlib
import math

import numpy as np
import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import StagingError

AGREE, REFUSED = Cases(), Cases()


class Tally:
    count = 0

    def __enter__(self):
        self.count += 1
        return self

    def __exit__(self, *error):
        return False


class Clamped:
    def __init__(self, y):
        self.y = y

    def __enter__(self):
        return self.y if self.y > 0 else 0.0

    def __exit__(self, *error):
        return False


@contextlib.contextmanager
def scaled(y):
    yield 2 * y


@AGREE
def plain_exception(x, n):
    try:
        y = {}["missing"]
    except KeyError:
        y = x / (n or 1)
    else:
        y = 0
    finally:
        x += 1
    return x + y


@AGREE
def exception_within_a_branch(x, n):
    if n > 0:
        try:
            raise KeyError("mine")
        except KeyError:
            x += 1
    return x


@AGREE
def managers(x, n):
    with Clamped(x) as a, scaled(x) as b, contextlib.suppress(KeyError):
        if n > 2:
            return a
    return a + b


@AGREE
def plain_return_through_finally(x, n):
    try:
        return x
    finally:
        x = 0


@REFUSED.saying(r"catches ZeroDivisionError")
def float_division(x, n):
    try:
        return 1 / x
    except ZeroDivisionError:
        return 0


@REFUSED.saying(r"catches ValueError")
def domain_error(x, n):
    try:
        return math.sqrt(x)
    except ValueError:
        return 0


@REFUSED.saying(r"catches IndexError")
def bad_index(x, n):
    try:
        return (1, 2)[n]
    except LookupError:
        return 0


@REFUSED.saying(r"catches ZeroDivisionError")
def suppressed_division(x, n):
    with contextlib.suppress(ArithmeticError):
        x = 1 / x
    return x


@REFUSED.saying(r"catches KeyError")
def raise_on_some_rows(x, n):
    try:
        if x > 0:
            raise KeyError
    except KeyError:
        return 1
    return 0


@REFUSED.saying(r"known only when the kernel runs")
def suppressed_refusal(x, n):
    with contextlib.suppress(Exception):
        x = len([0] * n)
    return x


@REFUSED.saying(r"sign.. fails on a value")
def caught_type_error(x, n):
    try:
        return np.sign(x)
    except TypeError:
        return 0


@REFUSED.saying(r"cannot pass through `finally`")
def return_through_finally(x, n):
    try:
        if x > 0:
            return 1
    finally:
        x = 0
    return x


@REFUSED.saying(r"a Python Tally is changed")
def manager_changes_itself(x, n):
    tally = Tally()
    if x > 0:
        with tally:
            pass
    return tally.count


@contextlib.contextmanager
def logged(log, y):
    log.append("in")
    yield y if y > 0 else 0.0
    log.append("out")


@AGREE
def plain_jumps_out_of_managers(x, n):
    log = []
    for k in range(3):
        with Clamped(x) as a, logged(log, -x) as b:
            if k == 1:
                break
        x += 1
    with Clamped(x) as c:
        if log:
            return a + b + c + len(log)
    return -1


@AGREE
def exception_leaves_a_closure(x, n):
    def fail(y):
        kept = 0

        def keep():
            nonlocal kept
            kept = y * 2

        keep()
        raise KeyError

    if n > 0:
        with contextlib.suppress(KeyError):
            fail(x)
    return sum(x for _ in range(n))


@REFUSED.saying(r"a Python list is changed")
def generator_manager_changes_a_list(x, n):
    log = []
    if x > 0:
        with logged(log, x):
            pass
    return len(log)


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)
