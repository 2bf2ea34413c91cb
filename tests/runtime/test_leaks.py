"""Stores and kernels that are dropped leave nothing behind."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
from __future__ import annotations
import gc, json, re
from pathlib import Path
from relalg import Field, Float32, Float64, Global, Graph, Relation, Row, Store, kernel

def once(number):
    class Beads(Relation):
        x: Field[Beads, Float32]
        y: Field[Beads, Float32]
        other: Field[Beads, Row[Beads]]

    total = Global(Float64)

    @kernel
    def give(b: Row[Beads], share: float) -> None:
        b.other.y += share * b.x + number % 50
        total.value += Float64(b.x)

    store = Store(threads=2)
    beads = store.add(Beads, 30_000)
    store[Beads.other], store[Beads.x] = 0, 1
    graph = Graph(store)
    graph.call(give, beads, 2.0)
    graph.run() if number % 2 else give(beads, 1.0)
    assert store[total] == 30_000

def census(stores):
    for number in range(stores):
        once(number)
    gc.collect()
    status = Path("/proc/self/status").read_text()
    found = {x: int(re.search(x + r":\\s*(\\d+)", status)[1]) for x in ("VmRSS", "Threads")}
    return found | {"objects": len(gc.get_objects())}

print(json.dumps([census(200), census(1000)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_thousand_stores_and_kernels(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-c",
        f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r})",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after["Threads"] == before["Threads"]
    assert after["objects"] - before["objects"] < 500
    assert after["VmRSS"] - before["VmRSS"] < 15_000  # kB. One store's fields take 360
