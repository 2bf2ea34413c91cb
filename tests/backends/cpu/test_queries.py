"""Query loops at any distribution of degrees, against the oracle."""

from __future__ import annotations

import functools

import numpy as np
import pytest
from support import degrees
from support.degrees import KERNELS, SHAPES, Arcs, graph, load, results
from support.devices import EACH_WIDTH, GPUS, eager_store

from relalg import Store
from relalg.typed.fields import column_of


@functools.cache
def expected(step, shape):
    store = Store("python")
    step(load(store, graph(shape)))
    return results(store)


def form_of(store):
    slicings = list(store._context.storage.slicings.values())
    return slicings[0].slices.form if slicings else None


def unsteady(store):
    store._context.storage.expect_changes([column_of(Arcs.tail), column_of(Arcs.head)])


def arrange(store, sites, order):
    """Leave the arcs in some order, with no result changed."""
    if order == "csr":
        unsteady(store)
    elif order == "grouped":
        degrees.frontier(sites.where(np.zeros(len(sites), bool)))


@pytest.mark.slow
@pytest.mark.devices(*EACH_WIDTH, *GPUS)
@pytest.mark.parametrize("order", ["sliced", "csr"])
@pytest.mark.parametrize("step", KERNELS, ids=lambda step: step.__name__)
def test_every_kind_of_loop_at_every_distribution(device, step, order):
    for shape in SHAPES:
        store = eager_store(device)
        sites = load(store, graph(shape))
        arrange(store, sites, order)
        step(sites)
        assert results(store) == expected(step, shape), shape
