import operator
import pickle

import numpy as np
import pytest

from relalg import (
    Bool,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Real,
    StagingError,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
)

INTEGERS = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64]


def dtype(scalar):
    return np.dtype(scalar.__name__.lower())


def pairs(values, scalar):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype(scalar))] * 2)]


@pytest.mark.parametrize("scalar", INTEGERS)
def test_integers_compute_as_numpy_does(compute, scalar):
    limits = np.iinfo(dtype(scalar))
    values = [limits.min, -5, -1, 0, 3, limits.bits, limits.max]
    a, b = pairs([x for x in values if x >= limits.min], scalar)

    def every(x, y):
        safe = y | 1
        return (
            x + y,
            x - y,
            x * y,
            x // safe,
            x % safe,
            x & y,
            x ^ ~y,
            x << y,
            x >> y,
            abs(-x),
            x**3,
            x < y,
        )

    found = compute(every, (scalar,) * 11 + (Bool,), (scalar, a), (scalar, b))
    with np.errstate(all="ignore"):
        for actual, expected in zip(found, every(a, b), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("scalar", [Float32, Float64])
def test_floats_compute_as_numpy_does(compute, scalar):
    a, b = pairs([-np.inf, -7.5, -0.0, 0.0, 0.25, 3, np.inf, np.nan], scalar)
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "le", "ne"]

    def every(x, y):
        return [getattr(operator, name)(x, y) for name in names]

    found = compute(every, (scalar,) * 7 + (Bool,) * 2, (scalar, a), (scalar, b))
    with np.errstate(all="ignore"):
        for name, actual, expected in zip(names, found, every(a, b), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-6, err_msg=name)


@pytest.mark.parametrize("source", [Float32, Float64])
def test_casts_from_floats_truncate_and_saturate(compute, source):
    values = [-1e30, -200.5, -0.9, 2.9, 300, 2.0**31, 2.0**63, 1e30, np.nan]
    found = compute(lambda x: [kind(x) for kind in INTEGERS], tuple(INTEGERS), (source, values))
    for actual in found:
        limits = np.iinfo(actual.dtype)
        expected = [min(max(int(x), limits.min), limits.max) for x in values[:-1]]
        assert actual.tolist() == [*expected, 0]


@pytest.mark.parametrize("source", [Int8, UInt32, UInt64])
def test_casts_from_integers_wrap(compute, source):
    values, targets = (
        np.array([-1, 100, -(2**40) - 129]).astype(dtype(source)),
        (*INTEGERS, Float32, Float64),
    )
    for actual in compute(lambda x: [kind(x) for kind in targets], targets, (source, values)):
        assert actual.tolist() == values.astype(actual.dtype).tolist()


def test_python_numbers_keep_their_bits_until_they_meet_a_type(compute):
    found = compute(
        lambda i: (0.3, i * 0.1, Float32(1) + 1e-9), (Float64, Float64, Float32), (Int32, [3])
    )
    assert [x.item() for x in found] == [0.3, 3 * 0.1, 1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Float32(1) + Float64(1),
        lambda: Int32(1) + Int64(1),
        lambda: Int8(300),
        lambda: UInt8(1) + -1,
        lambda: Float32(1e300),
        lambda: Real(1),
        lambda: Float32("1"),
    ],
)
def test_precision_never_changes_silently(mistake):
    with pytest.raises(StagingError):
        mistake()


def test_scalars_are_numbers_on_the_host():
    assert (float(Float32(0.5)), [7, 8][Int8(1)], f"{Float64(0.25):.1%}") == (0.5, 8, "25.0%")
    assert repr(pickle.loads(pickle.dumps(UInt64(2**64 - 1)))) == f"UInt64({2**64 - 1})"
