"""Kernels over large values compute what plain Python and NumPy do, on every device."""

import pytest
from support.devices import WIDTHS, eager_store
from support.large_values import Case
from support.seeds import seeds

from relalg.staging import stage
from relalg.staging.capture import rolling
from relalg.staging.tracing.trace import Hints


def never_plain(*, plain=None, **_):
    assert not plain, "staging fell back on scalars, which would hide a fault"
    return Hints()


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(20))
def test_a_kernel_equals_its_twin_in_numpy(seed, tmp_path, device, monkeypatch):
    monkeypatch.setattr(stage, "Hints", never_plain)
    if seed % 2:  # so that nearly every range is rolled, after a turn or two
        monkeypatch.setattr(rolling, "MOST_OPERATIONS", 40)
        monkeypatch.setattr(rolling, "MOST_UNLESS_SHORT", 0)
    case, store = Case(seed, tmp_path), eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 3)
    case.kernel(case.fill(store))
    case.check(store)
