"""The GPU benchmark, end to end on the stand-in for CuPy. Its times there mean nothing."""

import functools
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import cupy_standin

from relalg import DeviceError
from relalg.backends.cuda import nvrtc

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++")


def shrunk(make, case):
    d = make(case)
    if case == "jacobi":
        return d | {"u": d["u"][:36, :36].copy(), "sweeps": 4}
    if case == "mpm":
        # Some start beside a wall, and a long step makes the pressure count.
        return d | {"x": d["x"][:300] * 1.3 - 0.18, "v": d["v"][:300], "n_grid": 16, "dt": 1e-3}
    if case == "skinning":
        return d | {name: d[name][:300] for name in ("joint", "local", "bias")}
    return d | {"iterations": 4} if case == "cg" else d


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module, workloads = map(importlib.import_module, ("run_gpu", "workloads"))
    meshes = {"ordered": (7, False), "shuffled": (7, True), "small": (3, False)}
    monkeypatch.setattr(workloads, "_MESHES", meshes)
    monkeypatch.setattr(workloads, "SMALL", 5)
    monkeypatch.setattr(workloads, "inputs", functools.partial(shrunk, workloads.inputs))
    for name in ("ROUNDS", "WARM_UP", "MOST_STEPS"):
        monkeypatch.setattr(module, name, 1)
    return module


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_hand_written_kernels_compile_without_spills(architecture):
    try:
        nvrtc.version()
    except DeviceError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    usage = nvrtc.usage((ROOT / "benchmarks" / "kernels.cu").read_text(), architecture)
    assert usage.registers > 0
    assert usage.spilled == usage.stack == 0


@pytest.mark.slow
def test_every_case_equals_its_reference(bench, tmp_path, capfd):
    path = tmp_path / "results.json"
    status = bench.main(["--also", "", "--json", str(path)], cupy_standin.install)
    output = capfd.readouterr()
    assert status == 0, output
    cases = json.loads(path.read_text())["cases"]
    assert len(cases) == 13
    assert set(cases["heat-shuffled"]["cupy"]) == {"scatter", "gather"}
    for case, rows in cases.items():
        assert set(rows) == {"cuda", "cupy"}
        for variants in rows.values():
            assert all(row["error"] < 2e-4 and row["ms"] > 0 for row in variants.values())
        assert re.search(
            rf"^\| {case} \| .* \| \d+\.\d\d( \(over\))? \|$", output.out, re.MULTILINE
        )
    assert "cuda: CPU stand-in" in output.out
    assert "of 13 cases take at most 1.1 times" in output.out


@pytest.mark.slow
def test_a_wrong_result_is_not_timed_and_fails_the_run(bench, monkeypatch, capfd):
    monkeypatch.setattr(bench.workloads, "ref_launch", lambda d, steps: {"x": d["x"] + 2 * steps})
    assert bench.main(["--only", "launch", "--also", ""], cupy_standin.install) == 1
    assert "| launch | WRONG 5.0e-01 | WRONG 5.0e-01 | - |" in capfd.readouterr().out


@pytest.mark.slow
def test_others_are_left_out_when_absent_or_late(bench, monkeypatch, capfd):
    monkeypatch.setitem(bench.OPENERS, "warp", functools.partial(importlib.import_module, "absent"))
    monkeypatch.setitem(bench.OPENERS, "taichi", bench.OPENERS["cupy"])
    arguments = ["--only", "launch", "--also", "warp,taichi", "--minutes", "0"]
    assert bench.main(arguments, cupy_standin.install) == 0
    output = capfd.readouterr()
    assert "warp: left out. ModuleNotFoundError" in output.out
    assert "| case | cuda | cupy | taichi | cuda / cupy |" in output.out
    assert "Out of time: from launch on" in output.err


@pytest.mark.parametrize("impl", ["cuda", "cupy"])
def test_a_sample_includes_the_wait_for_all_its_steps(bench, monkeypatch, impl):
    was_installed, gpu = cupy_standin.installed(), cupy_standin.install()
    monkeypatch.setattr("impl_relalg.Store", None)  # so that it is put back
    try:
        runner, inputs = bench.Runner(), bench.workloads.inputs("launch")
        runner.open(bench.OPENERS[impl])
        runner.prepare("launch", inputs, bench.workloads.reference("launch", inputs))
        clock = type("Clock", (), {"perf_counter": lambda: gpu.counts.kernels_run})
        monkeypatch.setattr(bench, "time", clock)
        with gpu.counting() as counts:
            assert runner.time("", 50) == 1
        assert counts.synchronizations < 10
    finally:
        if not was_installed:
            cupy_standin.uninstall()


def test_ratios_are_judged_against_the_aim(bench):
    def rows(ours, *by_hand):
        times = {"cuda": [ours], "cupy": by_hand}
        return {i: {ms: {"ms": ms, "ok": True} for ms in each} for i, each in times.items()}

    results = {"a": rows(1, 2), "b": rows(8, 9, 1), "launch": rows(5, 1), "c": rows(1)}
    verdicts = [bench.verdict(bench.ratio(each)) for each in results.values()]
    assert verdicts == ["0.50", "8.00 (over)", "5.00 (over)", "-"]
    assert bench.summary(results).startswith("1 of 4 cases")
    assert bench.summary(results).endswith("of 2, without launch: 2.00")


@pytest.mark.slow
def test_without_a_gpu_it_says_so():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "benchmarks" / "run_gpu.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("This benchmark needs an NVIDIA GPU. DeviceError")
