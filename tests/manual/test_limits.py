"""Each row of docs/limits.md gives the code's own figure, and the error for going past it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual import excesses
from support import pages

import relalg
from relalg.frontend.arguments import MAX_DEPTH, MAX_ITEMS, MAX_NESTED_ITEMS
from relalg.graphs import graph
from relalg.runtime.devices import MAX_THREADS
from relalg.spatial import indexes
from relalg.staging.capture import rolling
from relalg.staging.tracing import indexing, trace
from relalg.storage.tables import MAX_POSITIONS
from relalg.typed.generic import MAX_SLOTS
from relalg.typed.grids import MAX_EXTENT

TEXT = pages.text_of("limits.md")
ROWS = re.findall(r"^\| (.*) \| ([\d,]+) \| `(\w+)` \|$", TEXT, re.MULTILINE)
LIMITS = {
    "Rows in": MAX_POSITIONS,
    "Cells along": MAX_EXTENT,
    "Pairs that": MAX_POSITIONS,  # it would take 8 GiB of keys to reach
    "Scalars in": MAX_SLOTS,
    "Items in one tuple": MAX_ITEMS,
    "Items in one argument": MAX_NESTED_ITEMS,
    "Bins of": indexes._MOST_BINS,
    "Threads of": MAX_THREADS,
    "Operations and": trace.MAX_NODES,
    "Constants in": indexing.MAX_LOOKUP,
    "Nested branches": trace.MAX_DEPTH,
    "Nested tuples": MAX_DEPTH,
    "Nested blocks": graph._MAX_DEPTH,
}


def stated(start):
    ((_, figure, error),) = (row for row in ROWS if row[0].startswith(start))
    return int(figure.replace(",", "")), error


def test_the_figures_are_those_of_the_code():
    assert len(ROWS) == len(LIMITS)
    assert {start: stated(start)[0] for start in LIMITS} == LIMITS
    for turns in rolling.LONG_RANGE, rolling.SHORT_RANGE:
        assert f"over {turns} turns" in TEXT
    for most in rolling.MOST_OPERATIONS, rolling.MOST_UNLESS_SHORT, rolling.MOST_WITH_CELLS:
        assert f"over {most:,} operations" in TEXT
    assert f"over {rolling._MANY_COPIES} copies" in TEXT


@pytest.mark.parametrize("start", [start for start in excesses.ASKS if start != "Operations and"])
def test_the_limit_can_be_reached_but_not_passed(start):
    most, error = stated(start)
    excesses.ASKS[start](most)
    with pytest.raises(getattr(relalg, error), match=f"{most}|{most:,}"):
        excesses.ASKS[start](most + 1)


def test_calls_count_as_operations(monkeypatch):
    def nothing(n):
        return n and (nothing(n - 1), nothing(n - 1))[0]

    monkeypatch.setattr(trace, "MAX_NODES", 1000)
    excesses.launch(lambda t: nothing(8) or None)
    with pytest.raises(relalg.StagingError, match="more than 1,000 operations and calls"):
        excesses.launch(lambda t: nothing(80) or None)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it needs Linux's /proc")
def test_far_past_each_limit_the_refusal_is_quick_and_needs_little_memory():
    environment = os.environ | {"PYTHONPATH": str(pages.ROOT)}
    command = [sys.executable, excesses.__file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found.pop("Memory")[0][:2] == ["DeviceError", "there is no memory for another 7.5 GiB"]
    assert set(found) == set(LIMITS) - {"Pairs that"}
    for start, outcomes in found.items():
        most, error = stated(start)
        for raised, message, seconds in outcomes:
            assert raised == error, (start, message)
            assert re.search(f"{most}|{most:,}", message), message
            assert seconds < (30 if start == "Operations and" else 3), start  # of processor time
