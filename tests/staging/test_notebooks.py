"""Kernels under IPython's magics, and how errors look there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import relalg

DRIVER = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

shell, shown = InteractiveShell.instance(), []
for cell in json.loads(sys.argv[1]):
    with capture_output() as output:
        shell.run_cell(cell, store_history=True)
    shown.append(output.stdout)
print(json.dumps(shown))
"""
SETUP = """from relalg import *
class Items(Relation):
    n: "Field[Items, Int32]"
store = Store("python")
items = store.add(Items, 3)
"""
MARK = """@kernel
def mark(i):
    if row_id(i) > 0:
        i.n = {}
mark(items)
print(store[Items.n])
"""
CELLS = {
    "setup": SETUP,
    "timed": "%%time\n" + MARK.format(7),
    "timed again": "%%time\n\n" + MARK.format(8),
    "helper": "%%time\ndef positive(i):\n    return True if i.n > 0 else False",
    "line": "%timeit -n 1 -r1 print(items.where(lambda i: i.n > 0 and row_id(i) < 2).ids())",
    "earlier helper": "print(items.where(positive).ids())",
    "wrong": "@kernel\ndef wrong(i):\n    i.n = i.m\ndef step():\n    wrong(items)",
    "error": "step()",
}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    pytest.importorskip("IPython")
    folder = tmp_path_factory.mktemp("ipython")
    paths = {"PYTHONPATH": str(Path(relalg.__file__).parents[1]), "IPYTHONDIR": str(folder)}
    command = [sys.executable, "-c", DRIVER, json.dumps(list(CELLS.values()))]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(CELLS, json.loads(done.stdout), strict=True))


@pytest.mark.slow
def test_control_flow_is_staged_under_magics(shown):
    names = "timed", "timed again", "line", "earlier helper"
    assert [shown[name].splitlines()[0] for name in names] == ["[0 7 7]", "[0 8 8]", "[1]", "[1 2]"]


@pytest.mark.slow
def test_an_error_shows_only_the_cells_lines(shown):
    assert shown["error"].strip().splitlines() == [
        "Traceback (most recent call last):",
        "  In[8]:1   step()",
        "  In[7]:5   wrong(items)",
        "StagingError: in wrong: Items has no field 'm'. It has n",
        "  In[7]:3   i.n = i.m",
    ]
