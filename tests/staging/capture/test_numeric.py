"""Conversions, `math` and NumPy's scalar functions."""

import math

import numpy as np
import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import Float32, StagingError

AGREE, REFUSED = Cases(), Cases()


@AGREE
def roundings(x, n):
    return round(x) + 10 * math.floor(x) + 100 * math.ceil(x) + 1000 * int(x) + float(n)


@AGREE
def elementary(x, n):
    return math.sin(x) + math.atan2(x, n) + math.hypot(x, n, 2) + math.log(abs(x) + 1, 3)


@AGREE
def angles(x, n):
    return math.radians(x) + math.degrees(n)


@AGREE
def classes(x, n):
    y = x * math.inf
    return math.isnan(y) + 2 * math.isinf(y) + 4 * math.isfinite(y) + 8 * math.isfinite(n)


@AGREE
def numpy_functions(x, n):
    return np.sqrt(np.abs(x)) + np.arctan2(x, 2) + np.maximum(n, 2) + np.floor(x)


@REFUSED.saying(r"known only when the kernel runs")
def round_to_digits(x, n):
    return round(x, 1)


@REFUSED.saying(r"sign.. fails on a value that depends on the row")
def other_ufunc(x, n):
    return np.sign(x)


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)


def test_a_typed_number_rounds_on_the_host():
    assert (round(Float32(2.5)), round(Float32(1.25), 1)) == (2, 1.2)
