"""Random control flow gives what plain Python gives."""

import pytest
from support.chains import over_nodes, plain_nodes
from support.control_flow import random_key_source, random_source
from support.scalars import agree
from support.sources import import_source

from relalg.staging.capture import rolling


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(24))
def test_a_random_function(seed, device, tmp_path):
    agree(import_source(tmp_path / "random_flow.py", random_source(seed)).function, device)


@pytest.mark.sampled
@pytest.mark.devices("python")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_function_whose_short_ranges_are_rolled(seed, device, tmp_path, monkeypatch):
    monkeypatch.setattr(rolling, "MOST_OPERATIONS", 0)
    agree(import_source(tmp_path / "random_flow.py", random_source(seed)).function, device)


@pytest.mark.parametrize("seed", range(16))
def test_random_writes_and_tests_of_a_key(seed, device, tmp_path):
    function = import_source(tmp_path / "random_keys.py", random_key_source(seed)).function
    assert over_nodes(function, device) == [function(node) for node in plain_nodes()]
