"""An element's updates of its corners are made a vector late, and equal NumPy's."""

import re
from typing import Literal

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store

from relalg import Field, Float32, Float64, Int32, Relation, Row, Vec, kernel


def assembled(scalar, length, width):
    """Check a kernel on small whole numbers, which sum alike in any order. Return its code."""
    vector = Vec[Literal[length], scalar]

    class Nodes(Relation):
        value: "Field[Nodes, vector]"
        total: "Field[Nodes, vector]"

    class Elements(Relation):
        corners: "Field[Elements, tuple[Row[Nodes], Row[Nodes], Row[Nodes], Row[Nodes]]]"
        weight: "Field[Elements, scalar]"

    @kernel
    def assemble(e: Row[Elements]) -> None:
        if e.weight != 2:
            for k, node in enumerate(e.corners):
                node.total += e.weight * e.corners[k - 1].value * node.value

    rng, store = np.random.default_rng(length), cpu_store(width)
    store.add(Nodes, 37)
    elements = store.add(Elements, 203)
    value, weight = rng.integers(-5, 6, (37, length)), rng.integers(-3, 4, 203)
    corners, total = rng.integers(0, 37, (203, 4)), np.zeros((37, length))
    store[Nodes.value], store[Elements.corners], store[Elements.weight] = value, corners, weight
    products = (weight * (weight != 2))[:, None, None] * value[np.roll(corners, 1, 1)]
    for _ in range(2):
        assemble(elements)
        np.add.at(total, corners, products * value[corners])
    np.testing.assert_array_equal(store[Nodes.total], total)
    return assemble.explain(elements, code="llvm")


@pytest.mark.sampled
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("scalar", "length"),
    [(Float32, 3), (Float64, 3), (Float64, 2), (Float32, 2), (Float32, 7), (Int32, 4), (Int32, 9)],
)
def test_records_of_each_size(scalar, length, width):
    assembled(scalar, length, width)


def test_the_updates_lie_among_the_products():
    steps = re.findall(r"fmul <16|fadd <4", assembled(Float32, 3, 16))
    assert "".join(steps).count("fmul <16fadd <4") > 16
