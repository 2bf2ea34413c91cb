"""Operators on symbolic scalars."""

import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import KernelError, StagingError

AGREE, REFUSED, FAILS = Cases(), Cases(), Cases()


@AGREE
def floors(x, n):
    return n % 3 + 10 * (n // 3) + 100 * (n % -4) + 1000 * (-10 // (n or 3))


@AGREE
def float_floors(x, n):
    return x % 0.75 + 10 * (x // -0.75) + sum(divmod(x, 2))


@AGREE
def bits(x, n):
    return (n << 3) + (n >> 1) + (n & 6) + (n | 8) + (n ^ 5) + ~n


@AGREE
def powers(x, n):
    return x**3 + abs(x) ** 0.5 + 2.0**n + n**2 + (n or 1) ** -2


@AGREE
def integer_powers(x, n):
    return 3 ** abs(n) + (-1) ** abs(n) + n ** abs(n)


@AGREE
def bools_count(x, n):
    return (x > 0) + (n > 0) - (x > 1) * 3 + -(n > 2) + ((x > 0) ^ (n > 0))


@REFUSED.saying(r"bit operations need integers")
def bits_of_a_float(x, n):
    return x & 1


@REFUSED.saying(r"does not fit in Int64")
def huge_literal(x, n):
    return n + 2**70


@REFUSED.saying(r"there is no Float64 . None")
def nonsense(x, n):
    return x + None


@FAILS.saying(r"integer division by zero")
def division_by_zero(x, n):
    return 10 // n


@FAILS.saying(r"negative exponent")
def negative_exponent(x, n):
    return 2**n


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
