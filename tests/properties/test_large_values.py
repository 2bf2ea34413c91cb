"""Kernels over large values compute what plain Python and NumPy do, on every device."""

import numpy as np
import pytest
from support.devices import GPUS, WIDTHS, eager_store
from support.large_values import Case
from support.seeds import seeds

from relalg.staging import stage
from relalg.staging.capture import rolling
from relalg.staging.tracing.trace import Hints


def never_plain(*, plain=False):
    assert not plain, "staging fell back on scalars, which would hide a fault"
    return Hints()


@pytest.fixture
def check(seed, tmp_path, device, monkeypatch):
    def run(*sizes):
        case = Case(seed, tmp_path, sizes)
        found = case.run(eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 3))
        for name, expected in case.expected().items():
            assert np.array_equal(found[name], expected), f"{name} differs in\n{case.text}"

    monkeypatch.setattr(stage, "Hints", never_plain)
    if seed % 2:  # so that nearly every range is rolled, after a turn or two
        monkeypatch.setattr(rolling, "MOST_OPERATIONS", 40)
        monkeypatch.setattr(rolling, "MOST_UNLESS_SHORT", 0)
    return run


@pytest.mark.sampled
@pytest.mark.devices("python", "cpu")
@pytest.mark.parametrize("seed", seeds(20))
def test_a_kernel_equals_its_twin_in_numpy(check, device):
    check(3, 5, 7, 9, 11, 18)


@pytest.mark.devices(*GPUS)
@pytest.mark.parametrize("seed", seeds(4))
def test_a_kernel_on_a_gpu_equals_its_twin_in_numpy(check, device):
    check(5, 9)  # a software adapter is slow to compile larger arrays
