"""Kernels compile for other processors, to real vector code with no atomics."""

from __future__ import annotations

import re

import pytest
from support.devices import X86_TARGETS, target
from support.worlds import World

from relalg import Field, Float32, Global, Query, Relation, Row, Store, Vec3f, kernel, length, sin
from relalg.backends.cpu.device import CpuDevice
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import Target

LINUX_ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4)
APPLE_ARM = Target("arm64-apple-darwin", "apple-m1", "", 4)
ATOMICS = re.compile(
    r"^\s+(lock|xchg\w*|cmpxchg\w*|mfence|lda?xr\w*|ldadd\w*|cas\w*)\s", re.MULTILINE
)


class Points(Relation):
    pos: Field[Points, Vec3f]
    force: Field[Points, Vec3f]
    height: Field[Points, Float32]
    springs: Query[Points, Springs] = Query(lambda s: s.tail)


class Springs(Relation):
    head: Field[Springs, Row[Points]]
    tail: Field[Springs, Row[Points]]


energy = Global(Float32)


@kernel
def branching(p):
    if p.height > 0:
        p.height = length(p.pos) * sin(p.height)


@kernel
def gathering(p):
    for s in p.springs:
        p.force += length(s.head.pos - p.pos) * p.pos


@kernel
def scattering(s):
    d = s.head.pos - s.tail.pos
    s.head.force += length(d) * d
    energy.value += length(d)


@pytest.fixture
def texts(monkeypatch):
    """The LLVM modules of the kernels that are launched."""
    found, load = {}, jit.load

    def record(text, machine, names, *level):
        if "rows" in names:
            found[text] = None
        return load(text, machine, names, *level)

    monkeypatch.setattr(jit, "load", record)
    return found


def launch(body, width):
    store = Store(CpuDevice(2, target(width), grain=1))
    sets = {"p": store.add(Points, 40), "s": store.add(Springs, 80)}
    store[Springs.head] = store[Springs.tail] = [*range(40)] * 2
    # A new kernel, since a known one would not be compiled again.
    kernel(body.__wrapped__)(sets["s" if body is scattering else "p"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_generated_kernels_compile_for_aarch64(seed, tmp_path, texts):
    world = World(seed, tmp_path)
    store = world.fill(Store(CpuDevice(2, target(4), grain=1)))
    for each in world.kernels:
        world.launch(each)(store)
    assert len(texts) >= len(world.kernels)
    for text in texts:
        assert not re.search(r"\b(atomic\w*|cmpxchg|fence)\b|llvm\.x86", text)
        if seed % 2:
            assert jit.emit_object(text, APPLE_ARM)[:8].hex() == "cffaedfe0c000001"
        else:
            image = jit.emit_object(text, LINUX_ARM)
            assert (image[:4], image[18]) == (b"\x7fELF", 183)


@pytest.mark.parametrize("body", [branching, gathering, scattering], ids=lambda k: k.__name__)
@pytest.mark.parametrize(("width", "register"), [(4, "xmm"), (8, "ymm"), (16, "zmm")])
def test_x86_code_is_vector_code_without_atomics(body, width, register, texts):
    launch(body, width)
    (text,) = texts
    code = jit.assembly(text, X86_TARGETS[width])
    assert re.search(rf"sqrtps\s.*%{register}", code)
    assert re.search(rf"mulps\s.*%{register}", code)
    assert not re.search(r"(sqrt|mul|div)ss\s", code)
    assert not ATOMICS.search(code)


@pytest.mark.parametrize("body", [branching, gathering, scattering], ids=lambda k: k.__name__)
def test_aarch64_code_is_vector_code_without_atomics(body, texts):
    launch(body, 4)
    (text,) = texts
    code = jit.assembly(text, LINUX_ARM)
    assert re.search(r"fsqrt\s+v\d+\.4s", code)
    assert not re.search(r"f(sqrt|mul|div)\s+s\d", code)
    assert not ATOMICS.search(code)


@pytest.mark.parametrize("machine", [X86_TARGETS[4], LINUX_ARM], ids=["x86", "aarch64"])
def test_an_atomic_would_be_seen(machine):
    text = "define void @f(ptr %p) {\n %x = atomicrmw add ptr %p, i32 1 seq_cst\n ret void\n}"
    assert ATOMICS.search(jit.assembly(text, machine))
