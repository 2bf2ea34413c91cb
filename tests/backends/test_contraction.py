"""The IR alone says which products are added unrounded, whatever the processor or its compiler."""

from __future__ import annotations

import re

import numpy as np
import pytest

from relalg import (
    BVH,
    Bool,
    Box2,
    DataError,
    Field,
    Float32,
    Relation,
    Row,
    Store,
    Vec2f,
    abort,
    floor,
    invariant,
    join,
    kernel,
    operation,
)
from relalg.backends.cpu.device import CpuDevice
from relalg.backends.cpu.lowering import lower
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import Target
from relalg.backends.cuda import nvrtc
from relalg.backends.layout import Layout

X86 = "x86_64-unknown-linux-gnu"
TARGETS = [
    Target(X86, "znver4", "", 16),
    Target(X86, "skylake-avx512", "", 16),
    Target(X86, "haswell", "", 8),
    Target(X86, "x86-64", "", 4),
    Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4),
]
FUSED = re.compile(r"^\s+(vfn?m(add|sub)\w+|fn?m(add|sub)|fml[as])\s", re.MULTILINE)
A, C = np.float32(1 + 2**-12), np.float32(-(1 + 2**-11))  # A * A + C is zero only if it is rounded


class Terms(Relation):
    a: Field[Terms, Float32]
    c: Field[Terms, Float32]
    out: Field[Terms, Float32]
    on: Field[Terms, Bool]


@pytest.fixture
def compiled(monkeypatch):
    """Each program that the CPU device is given, with its layout."""
    found, compile_ = {}, CpuDevice.compile

    def record(self, program, data, *rest):
        found[program] = Layout.of(program, data)
        return compile_(self, program, data, *rest)

    monkeypatch.setattr(CpuDevice, "compile", record)
    return found


def listings(compiled, name, target):
    """What the JIT, or an export, would make of the programs of that name."""
    texts = [
        lower(p, layout, target.width).text for p, layout in compiled.items() if p.name == name
    ]
    assert texts
    return [jit.assembly(text, target) for text in texts]


def terms(device, relation=Terms):
    store = Store(device)
    rows = store.add(relation, 3)
    store[relation.a], store[relation.c] = A, C
    return store, rows


def guarded(device):
    class Guarded(Terms):
        pass

    @invariant
    def positive(t: Row[Guarded]):
        assert not t.on or t.a * t.a + t.c > 0

    @operation
    def switch_on(t: Row[Guarded]):
        if not t.a * t.a + t.c > 0:
            abort()
        t.on = True

    store, rows = terms(device, Guarded)
    assert not switch_on(rows[0])
    store[Guarded.on] = True
    with pytest.raises(DataError, match="positive"):
        store.check()


def test_operations_and_invariants_round_every_product(device):
    guarded(device)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_no_processor_fuses_in_an_operation_or_an_invariant(target, compiled):
    guarded("cpu")
    for code in listings(compiled, "switch_on", target) + listings(compiled, "positive", target):
        assert re.search(r"mul[sp]s|fmul", code)
        assert not FUSED.search(code)


def sums(t):
    a, c = t.a, t.c
    t.out = (a * a + c) + (c - a * c) * (-(c * c) + a)  # four, each in another form


def shared(t):
    scaled = t.a * t.c
    t.out = scaled - floor(scaled)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_every_processor_with_the_instruction_fuses_the_same_sums(target, compiled):
    _, rows = terms("cpu")
    kernel(sums)(rows)
    kernel(shared)(rows)
    (code,), (other,) = (listings(compiled, name, target) for name in ("sums", "shared"))
    assert len(FUSED.findall(code)) == (0 if target.cpu == "x86-64" else 4)
    assert not FUSED.search(other)


def test_llvm_is_given_no_leave_to_round_otherwise(compiled):
    @join
    def meet(s, t):
        s.out += s.a * t.a + t.c

    _, rows = terms("cpu")
    kernel(sums)(rows)
    tree = BVH(lambda t: Box2.around(Vec2f(t.a * t.a + t.c, 0), margin=1))
    meet.using(tree, tree)(rows, rows)
    guarded("cpu")
    for program, layout in compiled.items():
        text = lower(program, layout, 8).text
        assert not re.search(r"\b(contract|fast|reassoc|arcp|afn|nnan|ninf|nsz)\b", text)


def test_signs_survive_contraction(device):
    store, rows = terms(device)
    store[Terms.a], store[Terms.c] = a, c = np.array([[2, -3, 5], [7, 11, -13]], np.float32)
    kernel(sums)(rows)
    assert store[Terms.out].tolist() == ((a * a + c) + (c - a * c) * (-(c * c) + a)).tolist()


def test_a_product_that_is_used_again_is_rounded_once_for_all(device):
    @kernel
    def twice(t):
        square = t.a * t.a
        t.out, t.a = square + t.c, square

    store, rows = terms(device)
    twice(rows)
    assert store[Terms.out].tolist() == [0, 0, 0]


@pytest.mark.devices("cuda")
def test_nvrtc_fuses_only_what_the_ir_does(device, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    store, rows = terms(device)
    driver, texts = type(store._context.device.driver), {}
    compile_ = driver.compile

    def record(self, shader, block_size):
        texts[shader.name] = self.source(shader)
        return compile_(self, shader, block_size)

    monkeypatch.setattr(driver, "compile", record)
    kernel(sums)(rows)
    kernel(shared)(rows)
    guarded(device)
    for name, count in {"sums": 4, "shared": 0, "positive": 0}.items():
        code = nvrtc.ptx(texts[name], nvrtc.architectures()[0])
        assert code.count("fma.rn.f32") == count, name
        assert not re.search(r"(mul|add|sub)\.f32", code)  # without `.rn`, ptxas may fuse them
