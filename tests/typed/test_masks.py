"""Comparison and selection by component, against NumPy."""

import operator
from typing import Literal

import numpy as np
import pytest

from relalg import (
    Field,
    Float32,
    Int32,
    Mask,
    Mat,
    Mat2f,
    Relation,
    SchemaError,
    StagingError,
    Store,
    Vec,
    Vec2f,
    Vec3d,
    Vec3f,
    Vec3i,
    equal,
    select,
)

KINDS = [Vec3f, Vec[Literal[70], Float32], Mat2f, Mat[Literal[9], Literal[8], Float32]]


def samples(kind, seed):
    return np.random.default_rng(seed).choice([-1, 0, 1, np.nan], (6, *kind.__shape__()))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_masks_select_as_numpy_does(compute, kind):
    def masks(a, b, x, equal):
        orders = [test(a, b) for test in (operator.lt, operator.le, operator.gt, operator.ge)]
        return *orders, equal(a, b), ~(x < a) & (b >= 0) | equal(0, b) ^ (x > 0), (x < 0) & (a < 1)

    def selected(a, b, x):
        chosen = [select(mask, a * 5, b) for mask in masks(a, b, x, equal)]
        return *chosen, select(a < b, x, 2), select(a < b, 3, b)

    a, b, x = samples(kind, 0), samples(kind, 1), np.linspace(-1, 1, 6, dtype=np.float32)
    found = compute(selected, (kind,) * 9, (kind, a), (kind, b), (Float32, x))
    x = x.reshape(-1, *[1] * (a.ndim - 1))
    expected = [np.where(mask, a * 5, b) for mask in masks(a, b, x, np.equal)]
    np.testing.assert_array_equal(found, [*expected, np.where(a < b, x, 2), np.where(a < b, 3, b)])


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_any_and_all(compute, kind):
    is_vector = issubclass(kind, Vec)

    def tests(a, i):
        mask = a > 0
        if is_vector:
            return mask.any(), mask.all(), mask[i], any(mask), all(mask), mask == (a >= 0)
        return mask.any(), mask.all(), mask[i, -1], mask.any(), mask.all(), mask == (a >= 0)

    a, at = samples(kind, 2), [0, 1, 1, 0, 1, 0]
    a[0], a[1], a[2] = 1, -1, -1
    a[2].flat[-1] = 1
    found = compute(tests, (bool,) * 6, (kind, a), (Int32, at))
    mask = (a > 0).reshape(6, -1)
    picked = (a if is_vector else a[..., -1])[range(6), at] > 0
    same = (mask == (a >= 0).reshape(6, -1)).all(1)
    expected = mask.any(1), mask.all(1), picked, mask.any(1), mask.all(1), same
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("n", [3, 70])
def test_a_mask_passes_through_branches_and_loops(compute, n):
    kind = Vec[Literal[n], Int32]

    def marked(v, count):
        mask = v < 0
        for k in range(count):
            if k != 1:
                mask |= equal(v, k)
        return select(mask, 0 * v, 1)

    v, counts = np.random.default_rng(0).integers(-1, 5, (4, n)), np.array([0, 1, 3, 5])
    expected = (v >= counts[:, None]) | (v == 1)
    np.testing.assert_array_equal(compute(marked, kind, (kind, v), (Int32, counts)), expected)


def test_a_mask_on_the_host():
    mask = Vec3f(1, 2, 3) > 1.5
    assert type(mask) is Mask[Literal[3]]
    assert repr(mask) == "Mask[3](False, True, True)"
    assert np.array(Mat2f([[1, 0], [0, 0]]) > 0).tolist() == [[True, False], [False, False]]
    assert (Vec3f(1, 2, 3) == Vec3f(1, 2, 4)) is False


def branches(v):
    if v < 1:
        return v
    return -v


@pytest.mark.devices("host", "python")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"Mask\[3\] is neither true nor false.*mask.any\(\) or mask.all\(\)"),
        (lambda v: 0 < v < 1, "neither true nor false"),
        (lambda v: not v < 1, "neither true nor false"),
        (lambda v: max(v, -v), "neither true nor false"),
        (lambda v: v < Vec3d(0), "Vec3f and Vec3d do not mix"),
        (lambda v: v < Vec2f(0), "Vec3f and Vec2f do not mix"),
        (lambda v: Vec3i(0) < 0.5, "holds integers"),
        (lambda v: (v < 0) & (v.xy < 0), r"Mask\[3\] and Mask\[2\] do not mix"),
        (lambda v: (v < 0) & 1, "do not mix"),
        (lambda v: v * (v < 0), "Mask"),
        (lambda v: select(v < 0, 1.0, 0.0), "a number with a precision"),
        (lambda v: select(v.xy < 0, v, v), "cannot select from a Vec3f"),
        (lambda v: select(v < 0, v, Vec3d(0)), "do not mix"),
        (lambda v: any(Mat2f(v.x) < 0), "cannot be iterated"),
        (lambda v: equal(v.x, 1), "Use =="),
        (lambda v: Mask(True, False), "comes from a comparison"),
    ],
)
def test_mistakes_are_refused(compute, function, message):
    with pytest.raises(StagingError, match=message):
        compute(function, Vec3f, (Vec3f, np.ones((2, 3))))


def test_a_mask_cannot_be_stored():
    class Flags(Relation):
        on: "Field[Flags, Mask[Literal[3]]]"

    with pytest.raises(SchemaError, match="cannot be stored"):
        Store("python").add(Flags, 1)
