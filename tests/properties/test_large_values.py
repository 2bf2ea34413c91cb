"""Kernels over large values compute what plain Python and NumPy do, on every device."""

import numpy as np
import pytest
from support.devices import WIDTHS, eager_store
from support.large_values import Case
from support.seeds import seeds

from relalg.staging import stage
from relalg.staging.capture import rolling
from relalg.staging.tracing.trace import Hints


def never_plain(*, plain=False):
    assert not plain, "staging fell back on scalars, which would hide a fault"
    return Hints()


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(24))
def test_a_kernel_equals_its_twin_in_numpy(seed, tmp_path, device, monkeypatch):
    monkeypatch.setattr(stage, "Hints", never_plain)
    if seed % 2:  # so that nearly every range is rolled, after a turn or two
        monkeypatch.setattr(rolling, "MOST_OPERATIONS", 40)
        monkeypatch.setattr(rolling, "MOST_UNLESS_SHORT", 0)
    case = Case(seed, tmp_path)
    found = case.run(eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 3))
    for name, expected in case.expected().items():
        assert np.array_equal(found[name], np.array(expected)), f"{name} differs in\n{case.text}"
