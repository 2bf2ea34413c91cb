"""Weak and typed numbers, against NumPy."""

import numpy as np
import pytest
from support.scalars import NS, XS, as_kernel, launched

from relalg import Float32, Float64, Int8, Int32, KernelError, StagingError, UInt32, Vec3d, kernel


def values(function, device):
    return launched(as_kernel(function), device)


def test_weak_numbers_keep_64_bits_until_they_meet_a_type(device):
    @kernel
    def apply(r, dt: float):
        r.out = Float64(Float32(r.x) * ((1 + dt) - 1))

    assert launched(apply, device, 1e-9) == (np.float32(XS) * np.float32((1 + 1e-9) - 1)).tolist()
    assert values(lambda x, n: 0.3, device)[0] == 0.3


def test_a_weak_value_that_varies_is_computed_in_the_type_that_it_meets(device):
    single = values(lambda x, n: Float32(1) * (n * 0.1), device)
    assert single == (np.float32(NS) * np.float32(0.1)).tolist()
    assert values(lambda x, n: Float64(1) * (n * 0.1), device) == [n * 0.1 for n in NS]


def test_a_weak_variable_takes_its_type_from_the_start(device):
    def function(x, n):
        total = 0.1
        for _ in range(n):
            total = total + Float32(x)
        assert type(total) is Float32
        return total

    expected = [sum([np.float32(x)] * n, np.float32(0.1)) for x, n in zip(XS, NS, strict=True)]
    assert values(function, device) == expected


def test_integers_wrap_and_casts_saturate(device):
    assert values(lambda x, n: Int8(n) * 100, device) == (np.int8(NS) * np.int8(100)).tolist()
    assert (
        values(lambda x, n: Int8(x * 60), device)
        == np.trunc(np.clip(np.multiply(XS, 60), -128, 127)).tolist()
    )


def test_a_parameter_is_compared_by_its_value(device):
    @kernel
    def apply(r, high: int, low: int):
        r.out = (Int32(r.n) < high) + (UInt32(r.n) > low)

    assert launched(apply, device, 2**40, -1) == [2] * len(NS)


def test_a_parameter_that_does_not_fit_stops_the_launch(device):
    @kernel
    def apply(r, k: int):
        r.out = Float64(Int8(r.n) + k)

    with pytest.raises(KernelError, match="300 does not fit in Int8"):
        launched(apply, device, 300)


def test_vectors_are_values(device):
    def function(x, n):
        a = Vec3d(x, 1, 2)
        b = a
        for _ in range(n):
            b.x += 1
        return a.x + 10 * b.x

    assert values(function, device) == [
        x + 10 * (x + max(n, 0)) for x, n in zip(XS, NS, strict=True)
    ]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x + Float32(1), "Float64 and Float32 do not mix"),
        (lambda x, n: Int8(n) + 300, "300 does not fit in Int8"),
        (lambda x, n: Float32(x) * 1e40, "does not fit in Float32"),
        (lambda x, n: x if n else Float32(0), "Float64 on one path and Float32"),
    ],
)
def test_precision_never_changes_silently(device, function, message):
    with pytest.raises(StagingError, match=message):
        values(function, device)
