"""Ranks find the rows and slots that counted loops and computed indices reach."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import loops
from support.devices import cpu_store
from support.large_values import Case
from support.seeds import seeds


@pytest.mark.parametrize("seed", seeds(6))
def test_ranks_agree_with_one_process(comm, seed):
    kernel, found = loops.random_kernel(seed), []
    for store in cpu_store(), cpu_store(comm=comm):
        kernel(*loops.fill(store, seed))
        found.append([store[field] for field in loops.RESULTS])
    for pair in zip(*found, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", seeds(3))
def test_ranks_compute_large_values(comm, seed):
    with tempfile.TemporaryDirectory() as folder:
        case, store = Case(seed, Path(folder)), cpu_store(comm=comm)
        case.kernel(case.fill(store))
        case.check(store)
