"""Both halves of a record of 32 bytes are gathered by one load a lane, wherever each is read."""

from typing import Literal

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import Field, Float32, Float64, Relation, Row, Vec, kernel


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(("scalar", "length"), [(Float32, 8), (Float64, 4), (Float64, 8)])
@pytest.mark.parametrize("is_stored", [True, False], ids=["stored key", "chosen key"])
@pytest.mark.sampled
def test_halves_that_are_read_in_different_branches(scalar, length, width, is_stored):
    vector, half = Vec[Literal[length], scalar], length // 2

    class Sources(Relation):
        value: "Field[Sources, vector]"

    class Readers(Relation):
        a: "Field[Readers, Row[Sources]]"
        b: "Field[Readers, Row[Sources]]"
        x: "Field[Readers, scalar]"

    @kernel
    def read(r: Row[Readers]) -> None:
        source = r.a if is_stored or r.x > 0 else r.b
        r.x = source.value[length - 1]
        if r.x > 2:
            r.x += sum(source.value[i] * (i + 1) for i in range(half))
        elif r.x > -2:
            r.x -= sum(source.value[i] * (i + 2) for i in range(length))

    rng, store = np.random.default_rng(length), cpu_store(width)
    store.add(Sources, 50)
    readers = store.add(Readers, 700)
    value, x = rng.integers(-5, 6, (50, length)), rng.integers(-1, 3, 700)
    a, b = rng.integers(0, 50, (2, 700))
    store[Sources.value], store[Readers.a], store[Readers.b], store[Readers.x] = value, a, b, x
    read(readers)
    seen, steps = value[np.where(is_stored | (x > 0), a, b)], np.arange(length)
    last = seen[:, -1]
    changes = [seen[:, :half] @ (steps[:half] + 1), -seen @ (steps + 2)]
    np.testing.assert_array_equal(
        store[Readers.x], last + np.select([last > 2, last > -2], changes)
    )
    wide = "load volatile <8 x float>" if scalar is Float32 else "load volatile <4 x double>"
    assert wide in read.explain(readers, code="llvm")
