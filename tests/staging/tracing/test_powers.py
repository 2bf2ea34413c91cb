"""Powers by small multiples of a half, which become products, roots and quotients."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import Array, Field, Float32, Relation, Row, Store, kernel

EXPONENTS = -8, -6, -2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1.5, 3, 7.5


class Numbers(Relation):
    x: Field[Numbers, Float32]
    powers: Field[Numbers, Array[12, Float32]]


@kernel
def raise_to_each(n: Row[Numbers]) -> None:
    for i, exponent in enumerate(EXPONENTS):
        n.powers[i] = n.x**exponent


def test_they_agree_with_pow(device):
    sizes = 10 ** np.random.default_rng(0).uniform(-4, 4, 200)
    x = np.array([*sizes, *-sizes[:9], 0, -0.0, np.inf, -np.inf, np.nan, 1e30, 1e-30], np.float32)
    store = Store(device)
    numbers = store.add(Numbers, len(x))
    store[Numbers.x] = x
    raise_to_each(numbers)
    with np.errstate(all="ignore"):
        want = (x.astype(np.float64)[:, None] ** np.array(EXPONENTS)).astype(np.float32)
    found, is_number = store[Numbers.powers], ~np.isnan(want)
    np.testing.assert_allclose(found, want, rtol=6e-7, atol=3e-39)
    assert (np.signbit(found) == np.signbit(want))[is_number].all()


@pytest.mark.parametrize(("exponent", "is_general"), [(-1.5, False), (-6, False), (1.25, True)])
def test_only_other_powers_call_pow(exponent, is_general):
    @kernel
    def raise_to_one(n: Row[Numbers]) -> None:
        n.x = n.x**exponent

    assert ("pow" in raise_to_one.explain(Store().add(Numbers, 1), code="ir").split()) == is_general
