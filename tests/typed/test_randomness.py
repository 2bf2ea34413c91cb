import numpy as np
import pytest
from scipy import stats
from support.devices import COMPILED

from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Mat2d,
    Relation,
    StagingError,
    Store,
    UInt32,
    Vec,
    Vec3f,
    Vec3i,
    kernel,
    random_normal,
    random_uniform,
)
from relalg.typed.randomness import philox


class Points(Relation):
    pass


def sample(store, function, kind, seed, draw=0):
    out = Field(Points, kind)

    @kernel
    def fill(p, seed: int, draw: int):
        out[p] = function(kind, p, seed, draw)

    fill(store.all(Points), seed, draw)
    return store[out]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_generator_is_philox(given, expected):
    words = [UInt32(int(word, 16)) for word in given.split()]
    assert " ".join(f"{word:08x}" for word in philox(words[:4], words[4:])) == expected


def test_the_stream_is_fixed():
    row = Store("python").add(Points, 1)[0]
    expected = [(word >> 8) / 2**24 for word in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C)]
    assert random_uniform(Vec3f, row, 0) == Vec3f(expected)


@pytest.mark.parametrize("kind", [Float32, Mat2d])
@pytest.mark.parametrize("seed", [-1, 2**40])
def test_kernels_draw_what_the_host_does(store, kind, seed):
    points = store.add(Points, 5)
    for function, tolerance in ((random_uniform, 0), (random_normal, 1e-6)):
        expected = [function(kind, p, seed, Int32(-3)) for p in points]
        found = sample(store, function, kind, seed, -3)
        np.testing.assert_allclose(found, np.array(expected, float), 0, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("scalar", [Float32, Float64])
@pytest.mark.devices(*COMPILED)
def test_numbers_are_well_spread_and_independent(scalar, device):
    store, count, kind = Store(device), 50_000, Vec[5, scalar]
    store.add(Points, count)
    calls = [(0, 0), (1, 0), (0, 1), (2**32, 0), (0, 2**32)]
    uniform = np.hstack([sample(store, random_uniform, kind, *call) for call in calls])
    normal = np.hstack([sample(store, random_normal, kind, *call) for call in calls])
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    columns = np.hstack([uniform, normal, normal**2, np.roll(uniform, 1, 0)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(100)).max() < 0.04


@pytest.mark.slow
def test_a_loop_draws_afresh_at_each_turn(store):
    total = Field(Points, Float64)

    @kernel
    def add_up(p):
        for i in range(-50, 50):
            total[p] += random_uniform(Float64, p, 7, i)

    points = store.add(Points, 2)
    add_up(points)
    expected = sum(random_uniform(Float64, points[1], 7, i) for i in range(-50, 50))
    assert store[total][1] == pytest.approx(float(expected), 1e-14)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(Int32, 0), (Vec3i, 0), (Vec, 0), (float, 0), (Float32, 0.5), (Float32, 2**64)],
)
def test_wrong_arguments_are_refused(kind, seed):
    with pytest.raises(StagingError):
        random_uniform(kind, Store("python").add(Points, 1)[0], seed)
