"""NVRTC compiles all that the demos and the benchmarks run, with the layouts that they get."""

import ast
import importlib
import re
from pathlib import Path

import pytest
from support import cupy_standin
from support.cuda import ARCHITECTURES, need_nvrtc, standin_driver

from relalg import Store
from relalg.backends.cuda import nvrtc
from relalg.backends.gpu.device import GpuDevice
from relalg.cli import commands
from relalg.demos import DEMOS
from relalg.kernels.kernel import Kernel

ROOT = Path(__file__).resolve().parents[3]
SQUARE = """\
NDIME= 2
NELEM= 2
5 0 1 2
5 0 2 3
NPOIN= 4
0 0
1 0
1 1
0 1
NMARK= 2
MARKER_TAG= farfield
MARKER_ELEMS= 3
3 1 2
3 2 3
3 3 0
MARKER_TAG= floor
MARKER_ELEMS= 1
3 0 1
"""
TETS = """\
MeshVersionFormatted 1
Dimension 3
Vertices 5
0 0 0 0
0.01 0 0 0
0 0 0.01 0
0 0.03 0 0
0.01 0.03 0.01 0
Tetrahedra 2
1 3 2 4 0
2 4 3 5 0
End
"""
RUNS = {
    "springs": ["--steps 1"],
    "heat": ["--steps 1"],
    "fluids": [
        f"--size 8 --steps 1 --sweeps 2 --tracers 9 --solver {s}" for s in ("jacobi", "fft")
    ],
    "fem": [
        f"--steps 1 --mesh TETS --clamp 0.5 --material {material} {way}"
        for material in ("neo-hookean", "stvk")
        for way in ("", "--static", "--linear")
    ],
    "lulesh": ["--size 3 --cycles 2"],
    "euler": [
        f"{case} {viscosity}"
        for case in ("--cells 8 --time 0.01", "SQUARE --steps 2")
        for viscosity in ("", "--viscosity 0.01")
    ],
    "shallow-water": ["--level 1 --days 0.1"],
    "mpm": ["--size 32 --steps 1", "--size 32 --steps 1 --gravity"],
    "skinning": [""],
    "rain": ["--drops 9 --steps 1"],
    "intersections": [""],
    "granular": ["--grains 9 --steps 1"],
    "dam-break": ["--across 2 --time 0.01"],
    "enright": ["--edge 0.1 --steps 2"],
    "tower": ["--courses 2 --steps 2 --sweeps 2"],
    "drape": ["--size 3 --frames 1"],
    "cloth": ["--frames 1"],
    "level-set": ["--radius 4 --steps 2"],
    "tomography": ["--size 16 --iterations 1"],
    "walker": ["--time 0.01 --iterations 1"],
}
BENCHMARKS = ("springs", "heat", "jacobi", "fem", "mpm", "skinning", "cg", "launch", "snow")


class Collector:
    """Makes stores on the stand-in, and keeps each text that they compile."""

    def __init__(self):
        need_nvrtc()
        self.texts = {}
        self._driver = standin_driver(self._build)

    def _build(self, text, architecture):
        self.texts[text] = re.search(r"relalg_(\w*)\(", text)[1]
        return cupy_standin.build(text, architecture)

    def store(self, *, eager):
        """An eager store lays out a small table as it would a large one."""
        return Store(GpuDevice(self._driver, eager=eager))

    def has_run(self, kernel_name):
        """A fused kernel bears the names of its parts."""
        return any(f"_{kernel_name}_" in f"_{name}_" for name in self.texts.values())


def kernels_in(file):
    functions = (
        n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.FunctionDef)
    )
    return [f.name for f in functions if {"kernel", "join"} & {*map(ast.unparse, f.decorator_list)}]


@pytest.mark.slow
@pytest.mark.parametrize("name", DEMOS)
def test_a_demo_compiles(name, monkeypatch, tmp_path):
    collector, files = Collector(), {"SQUARE": tmp_path / "a.su2", "TETS": tmp_path / "a.mesh"}
    files["SQUARE"].write_text(SQUARE)
    files["TETS"].write_text(TETS)
    monkeypatch.setattr(commands, "Store", lambda *_, **__: collector.store(eager=True))
    for flags in RUNS[name]:
        assert commands.main(["demo", name, *(str(files.get(x, x)) for x in flags.split())]) == 0
    sources = (ROOT / "relalg" / "demos").glob(f"{DEMOS[name][0]}*.py")
    kernels = [kernel for source in sources for kernel in kernels_in(source)]
    assert kernels
    assert [kernel for kernel in kernels if not collector.has_run(kernel)] == []
    for text in collector.texts:
        for architecture in ARCHITECTURES:
            assert nvrtc.build(text, architecture).startswith(b"\x7fELF")


@pytest.mark.slow
def test_the_benchmarks_compile_without_spills(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    collector, workloads = Collector(), importlib.import_module("workloads")
    ours = importlib.import_module("impl_relalg")
    monkeypatch.setattr(ours, "Store", lambda *_, **__: collector.store(eager=False))
    # No choice of theirs depends on a result, so they keep their real sizes and nothing is run.
    monkeypatch.setattr(cupy_standin.kernels.Function, "__call__", lambda *_, **__: None)
    for name in BENCHMARKS:
        is_mesh = f"{name}-ordered" in workloads.CASES
        for sizes in [(workloads.SMALL, False), (workloads.SMALL, True)] if is_mesh else [()]:
            step, _ = getattr(ours, name)(getattr(workloads, f"make_{name}")(*sizes))
            step()
    kernels = [name for name, thing in vars(ours).items() if isinstance(thing, Kernel)]
    assert kernels
    assert [kernel for kernel in kernels if not collector.has_run(kernel)] == []
    spills = {
        (name, architecture): spilled
        for text, name in collector.texts.items()
        for architecture in ARCHITECTURES
        if (spilled := nvrtc.usage(text, architecture).spilled)
    }
    assert spills == {}
