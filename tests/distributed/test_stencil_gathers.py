"""Scatters at fixed offsets, and the adjoints of stencils, equal NumPy on several ranks."""

import pytest
from support.devices import cpu_store
from support.stencils import Leapfrog, Scatters


@pytest.mark.slow
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("case", [Scatters, Leapfrog], ids=lambda case: case.__name__)
def test_random_stencils(comm, case):
    for seed in range(6):
        case(seed).check(cpu_store(threads=1, comm=comm))
