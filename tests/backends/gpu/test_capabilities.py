"""An adapter without 64-bit numbers refuses them by name, and runs all that needs none."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import pytest
from support.devices import GPUS, driver_of

from relalg import (
    DeviceError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int32,
    Int64,
    Relation,
    Store,
    kernel,
    row_id,
    sqrt,
)
from relalg.backends.gpu.device import GpuDevice
from relalg.staging.capture import rolling

pytestmark = pytest.mark.devices(*GPUS)


class Points(Relation):
    x: Field[Points, Float32]
    n: Field[Points, Int32]
    wide: Field[Points, Float64]
    spare: Field[Points, Float64]
    long: Field[Points, Int64]


def lacking(device, *features):
    driver = copy.copy(driver_of(device))
    missing = dict.fromkeys(features, False)
    driver.capabilities = replace(driver.capabilities, adapter="Modest 9", **missing)
    return filled(Store(GpuDevice(driver)))


def filled(store):
    points = store.add(Points, 21)
    store[Points.x] = store[Points.n] = np.arange(21)
    return store, points


def write_double(p):
    p.wide = 0.3


def compute_in_double(p):
    p.x = Float32(Float64(p.x) / 3)


def write_long(p):
    p.long = Int64(p.n) << 40


@pytest.mark.parametrize(
    ("feature", "body"),
    [("float64", write_double), ("float64", compute_in_double), ("int64", write_long)],
)
def test_the_error_names_the_adapter_the_type_and_the_line(device, feature, body):
    store, points = lacking(device, feature)
    with pytest.raises(DeviceError) as caught:
        kernel(body)(points)
    line = body.__code__.co_firstlineno + 1
    for part in ("modest 9", feature, f"test_capabilities.py:{line}"):
        assert part in str(caught.value).lower()
    assert store[Points.x].tolist() == list(range(21))


@pytest.mark.parametrize("features", [["float64"], ["float64", "int64"]])
def test_plain_numbers_keep_their_precision_without_them(device, features):
    total, turns = Global(Float32), Global(Int32)

    @kernel
    def step(p, a: float, b: int):
        p.x = p.x * (a / 2) + ((a + 1e9) - 1e9) + sqrt(a)
        p.n += b - 2**40 + row_id(p) // 3
        total.value += Float32(p.n)

    def tick():
        turns.value += 1

    def run(store, points):
        step(points, 0.3, 2**40 + 5)
        graph = Graph(store)
        with graph.loop_while(lambda: turns.value < 3, limit=5):
            graph.scalar(tick)
            graph.call(step, points, 1.7, 2**40 - 1)
        graph.run()
        return store[Points.x], store[Points.n].tolist(), store[total]

    store, points = lacking(device, *features)
    found, expected = run(store, points), run(*filled(Store("python")))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6)
    assert found[1:] == expected[1:]
    if device == "wgpu":
        assert "f64" not in step.explain(points, 0.3, 5, code="wgsl")


def test_doubles_may_still_be_kept_copied_and_swapped(device):
    store, _ = lacking(device, "float64", "int64")
    store[Points.wide] = values = np.arange(21) / 3
    store.copy(Points.wide, Points.spare)
    store[Points.wide] = 0.1
    store.swap(Points.wide, Points.spare)
    assert store[Points.wide].tolist() == values.tolist()
    assert store[Points.spare].tolist() == [0.1] * 21


def test_plain_numbers_that_a_rolled_range_carries_need_no_64_bits(device, monkeypatch):
    monkeypatch.setattr(rolling, "MOST_OPERATIONS", 0)

    @kernel
    def octaves(p):
        weight, count = 1.0, 0
        for i in range(4):
            for _ in range(i + 1):
                count += 2
                p.x += weight * sqrt(p.x + count)
            weight *= 0.5

    found = []
    for store, points in lacking(device, "float64", "int64"), filled(Store("python")):
        octaves(points)
        found.append(store[Points.x])
    np.testing.assert_allclose(*found, 1e-6)
