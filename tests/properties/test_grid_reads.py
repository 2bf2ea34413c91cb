"""Reads at offsets, at strides and in coarser grids, on any shape, against NumPy."""

import pytest
from support.devices import WIDTHS, cpu_store, eager_store
from support.grid_reads import LENGTHS, GridReads
from support.seeds import seeds


@pytest.mark.sampled
@pytest.mark.parametrize("axes", [None, 1])
@pytest.mark.parametrize("seed", seeds(12))
def test_each_length_of_line_reads_the_right_cells(seed, axes):
    reads = GridReads(seed, axes)
    for length in LENGTHS:
        reads.check(cpu_store(WIDTHS[seed % 3]), reads.shapes(length))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(12))
def test_every_device_reads_the_right_cells(seed, device):
    reads = GridReads(1000 + seed, 1 if seed % 12 >= 8 else None)
    for length in (1, 3, 13, 17, None):
        reads.check(eager_store(device), reads.shapes(length))
