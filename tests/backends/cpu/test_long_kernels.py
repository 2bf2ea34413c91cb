"""Long kernels give right answers, in a form on which LLVM's time stays linear."""

import re

import numpy as np
import pytest
from support.sources import import_source

from relalg import KernelError, Store
from relalg.backends.cpu import llvm

SOURCE = """
from relalg import *

class Points(Relation):
    x: Field["Points", Float64]
    y: Field["Points", Float64]
    other: Field["Points", Row["Points"]]

def compute(x, other):
    {lines}
    return x

@kernel
def run(p):
    p.y = compute(p.x, p.other.x)
"""


def llvm_of(lines, path):
    """Check a kernel against plain Python, and return its code."""
    module = import_source(path, SOURCE.format(lines="\n    ".join(lines)))
    store, x = Store(), np.arange(37.0)
    points = store.add(module.Points, len(x))
    store[module.Points.x], store[module.Points.other] = x, np.arange(len(x))[::-1]
    module.run(points)
    wanted = [*map(module.compute, x, x[::-1])]
    np.testing.assert_allclose(store[module.Points.y], wanted, rtol=1e-12)
    return module.run.explain(points, code="llvm")


@pytest.mark.slow
def test_no_basic_block_is_long(tmp_path):
    lines = [f"x = min(x + other, {k} + x / 2)" for k in range(700)]
    text = llvm_of(lines, tmp_path / "long_block.py")
    assert "callbr" in text
    assert max(block.count("\n") for block in re.split(r"\n\w+:", text)) <= llvm._LONGEST_BLOCK


def test_code_in_cut_blocks_is_right(tmp_path, monkeypatch):
    monkeypatch.setattr(llvm, "_LONGEST_BLOCK", 4)
    lines = ["if x > 20: return other", "while x < 30: x += other + 1"]
    assert llvm_of(lines, tmp_path / "cut_blocks.py").count("callbr") > 10


def test_many_returns_make_few_branches(tmp_path):
    lines = [f"if x == {2 * k}: return {k} * other" for k in range(100)]
    assert 5 < llvm_of(lines, tmp_path / "many_returns.py").count("br i1") < 40


def test_a_line_far_into_a_function_is_reported(tmp_path):
    lines = [*["x += other"] * 150, "assert x < 0, 'the last'", "x += 1"]
    with pytest.raises(KernelError, match=r"far_line.py:160   assert x < 0"):
        llvm_of(lines, tmp_path / "far_line.py")
