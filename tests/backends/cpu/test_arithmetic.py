"""Integers are divided through doubles, exactly, on both sides of where that stops."""

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import Field, Int32, Int64, Relation, Row, UInt32, kernel


@pytest.mark.parametrize(
    ("scalar", "dtype", "bits"),
    [(Int32, np.int32, [5, 31]), (UInt32, np.uint32, [32]), (Int64, np.int64, [9, 50, 51, 52, 63])],
)
def test_quotients_of_numbers_of_each_size(scalar, dtype, bits):
    class Pairs(Relation):
        a: "Field[Pairs, scalar]"
        b: "Field[Pairs, scalar]"

    @kernel
    def divide(p: Row[Pairs]) -> None:
        p.a, p.b = p.a // p.b, p.a % p.b

    rng, store = np.random.default_rng(0), cpu_store(8)
    pairs = store.add(Pairs, 512)
    for size in bits:
        lowest = max(1 - 2**size, np.iinfo(dtype).min)
        a, b = rng.integers(lowest, 2**size, (2, 512), dtype)
        b = b >> rng.integers(0, size, 512, dtype) | 1
        store[Pairs.a], store[Pairs.b] = a, b
        divide(pairs)
        np.testing.assert_array_equal((store[Pairs.a], store[Pairs.b]), np.divmod(a, b))
