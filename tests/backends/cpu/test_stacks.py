"""Code with a large frame runs on any thread. Each case has a process, which a fault would kill."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Literal

import numpy as np
import pytest

from relalg import (
    Field,
    Float64,
    Graph,
    Int32,
    KernelError,
    Mat,
    Relation,
    Store,
    export,
    join,
    kernel,
    operation,
)
from relalg.backends.cpu import stacks
from relalg.backends.cpu.device import CpuDevice
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmModule
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import Target

SMALL = 64 << 10
NEEDS_CC = pytest.mark.skipif(
    not (shutil.which("cc") or os.environ.get("CI")), reason="exporting needs a C compiler"
)
SIDE = 24
START = np.arange(SIDE * SIDE, dtype=float).reshape(SIDE, SIDE)


class Plates(Relation):
    turns: Field[Plates, Int32]
    stiffness: Field[Plates, Mat[Literal[24], Literal[24], Float64]]
    corner: Field[Plates, Float64]


def halved(plate):
    m = plate.stiffness
    for _ in range(plate.turns):
        m = m.T * 0.5
    return m


@kernel
def soften(p):
    assert p.turns >= 0
    p.stiffness = halved(p)


def plates(threads=1, count=40):
    store = Store(CpuDevice(threads, grain=1))
    rows = store.add(Plates, count)
    store[Plates.turns], store[Plates.stiffness] = 3, START
    return store, rows


def on_a_small_stack(function):
    threading.stack_size(SMALL)
    ended = []
    thread = threading.Thread(target=lambda: ended.append(function()))
    thread.start()
    thread.join()
    assert ended


def kernels_and_graphs():
    def run():
        for threads in (1, 3):
            store, rows = plates(threads)
            graph = Graph(store)
            graph.call(soften, rows)
            soften(rows)
            graph.run()
            assert (store[Plates.stiffness] == START / 64).all()
        store[Plates.turns] = -1
        with pytest.raises(KernelError):
            soften(rows)

    on_a_small_stack(run)

    store, rows = plates()
    store[Plates.turns] = 2**31 - 1
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        soften(rows)


def joins_and_operations():
    @join
    def meet(a, b):
        m = halved(a)
        b.corner += sum(m[i, j] for i in range(SIDE) for j in range(SIDE))

    @operation
    def edit(p):
        p.stiffness = halved(p)

    def run():
        store, rows = plates(count=3)
        meet(rows, rows)
        assert store[Plates.corner].tolist() == [k * START.sum() / 8 for k in (1, 2, 3)]
        assert edit(rows[1])
        assert (store[Plates.stiffness][1] == START.T / 8).all()

    on_a_small_stack(run)


def an_exported_library():
    store, rows = plates()
    module = export.Module("plates", store)
    module.kernel("soften", soften, rows)
    with tempfile.TemporaryDirectory() as folder:
        exported = export.load(module.write(folder)).store({"Plates": 40}, threads=1)
    exported["Plates.turns"], exported["Plates.stiffness"] = [3] * 40, [START] * 40
    on_a_small_stack(lambda: exported.run("soften"))
    assert (exported["Plates.stiffness"] == START.T / 8).all()


def compiling_a_long_chain():
    @kernel
    def chain(p):
        x = p.corner
        for _ in [None] * 3000:
            x = abs(x - 1)
        p.corner = x

    def run():
        store, rows = plates()
        store[Plates.corner] = 3007
        chain(rows)
        assert (store[Plates.corner] == 7).all()

    on_a_small_stack(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        kernels_and_graphs,
        pytest.param(joins_and_operations, marks=pytest.mark.slow),
        pytest.param(an_exported_library, marks=[pytest.mark.slow, NEEDS_CC]),
        pytest.param(compiling_a_long_chain, marks=pytest.mark.slow),
    ],
)
def test_a_small_stack_is_enough(case):
    environment = os.environ | {"RELALG_CACHE_DIR": ""}  # so that LLVM runs on that stack too
    command = [sys.executable, __file__, case.__name__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_on_aarch64_the_old_stack_is_found_again_by_the_frame_pointer():
    fn = LlvmModule().function("rows", I32, [PTR, I64, I64, PTR])
    fn.variable(I64, 1 << 20)
    fn.do("ret i32 0")
    stacks.protect(fn)
    code = jit.assembly(str(fn.module), Target("aarch64-unknown-linux-gnu", "generic", "", 4))
    switch = code.partition("rows.switch:")[2].partition("\tret")[0]
    assert re.search(r"mov\s+sp, x5\s.*blr\s+x4.*mov\s+sp, x29", switch, re.DOTALL), switch


if __name__ == "__main__":
    globals()[sys.argv[1]]()
