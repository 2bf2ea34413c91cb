from __future__ import annotations

import itertools
from typing import Literal

import numpy as np
import pytest

from relalg import Field, Int32, Relation, Row, Store, Vec, kernel
from relalg.demos.wide import BITS, Wide

MOST = 2**31 - 1
BOUNDS = (MOST, MOST, 2**BITS, 2**BITS - 1, 1)


class Cases(Relation):
    x: Field[Cases, Vec[Literal[5], Int32]]
    limbs: Field[Cases, Vec[Literal[10], Int32]]
    sign: Field[Cases, Int32]


def formula(a, b, c, d, e):
    return (a * a - b * b) * (a * b + c * d) + e * (c - d) - e


def value(limbs):
    return sum(int(limb) << BITS * i for i, limb in enumerate(limbs))


@kernel
def evaluate(c: Row[Cases]) -> None:
    found = formula(*(Wide([x], bound) for x, bound in zip(c.x, BOUNDS, strict=True)))
    c.limbs, c.sign = Vec(*found.limbs), found.sign()


def test_it_agrees_with_pythons_integers(device):
    extremes = list(itertools.product(*[(-bound, 0, bound) for bound in BOUNDS]))
    others = np.random.default_rng(0).integers(np.negative(BOUNDS), BOUNDS, (200, 5))
    store, x = Store(device), np.vstack([extremes, others])
    cases = store.add(Cases, len(x))
    store[Cases.x] = x
    evaluate(cases)
    expected = [formula(*row) for row in x.tolist()]
    assert max(expected).bit_length() > 120
    assert [value(limbs) for limbs in store[Cases.limbs]] == expected
    assert store[Cases.sign].tolist() == [(n > 0) - (n < 0) for n in expected]


@pytest.mark.parametrize(("bound", "limbs"), [(0, 1), (2**BITS - 1, 1), (2**BITS, 2), (2**93, 8)])
def test_the_bound_decides_the_limbs(bound, limbs):
    assert len(Wide([Int32(0)], bound).limbs) == limbs


def test_the_widest_product_is_right_and_a_wider_is_refused():
    def all_ones(limbs):
        return Wide([Int32(2**BITS - 1)] * limbs, 2 ** (BITS * limbs) - 1)

    assert value((all_ones(31) * all_ones(31)).limbs) == all_ones(31).bound ** 2
    with pytest.raises(OverflowError, match="403 bits"):
        all_ones(32) * all_ones(32)
