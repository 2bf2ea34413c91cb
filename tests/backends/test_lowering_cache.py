"""A cached lowering is used when it is right, and never when it may be stale."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relalg
from relalg import Field, Float32, KernelError, Relation, Row, Store, kernel
from relalg.backends import lowering_cache
from relalg.backends.cpu import device, flow, llvm
from relalg.backends.lowering_cache import cached
from relalg.staging import cache, code_version, ir
from relalg.staging.ir.types import Column, Inverse, Scalar, Table
from relalg.staging.passes.pipeline import PipelineError
from relalg.staging.source import Position


@pytest.fixture(autouse=True)
def lowerings(tmp_path, monkeypatch):
    """The entries that lowerings have saved, with the cache used as it is outside the tests."""
    monkeypatch.setenv("RELALG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RELALG_VERIFY_IR", "0")
    monkeypatch.setattr(code_version, "_files", lambda: "files")  # they may just have been edited
    saved, save = [], cache.save

    def record(key, data):
        if data.startswith(b"\x80"):  # a pickle
            saved.append(key)
        save(key, data)

    monkeypatch.setattr(cache, "save", record)
    return saved


def scaled(factor=2.0, layout=None, values=(1, 2, 3)):
    """Run a new kernel, on a new schema."""

    class Items(Relation):
        x: Field["Items", Float32]
        y: Field["Items", Float32]

    @kernel
    def scale(item: Row[Items]) -> None:
        assert item.x < 9, f"{item.x} is too large"
        item.y = item.x * factor

    store = Store()
    items = store.add(Items, len(values))
    store[Items.x] = values
    if layout:
        store.pin_layout(Items, layout)
    scale(items)
    return store[Items.y].tolist()


def test_an_equal_program_is_not_lowered_again(lowerings):
    scaled()
    del lowerings[:]
    assert scaled() == [2, 4, 6]
    assert not lowerings


def test_another_constant_or_layout_is_lowered(lowerings):
    scaled()
    del lowerings[:]
    assert scaled(3.0) == [3, 6, 9]
    assert scaled(layout="aos") == [2, 4, 6]
    assert [np.signbit(scaled(zero)[0]) for zero in (0.0, -0.0)] == [False, True]
    assert len(lowerings) == 4


def test_a_cached_kernel_reports_its_failure(lowerings):
    scaled()
    del lowerings[:]
    with pytest.raises(KernelError, match=r"(?s)10.0 is too large.*assert item.x < 9"):
        scaled(values=(1, 10))
    assert not lowerings


def schema(line=1):
    table = Table("Edges", Relation)
    tail, head = (Column(name, table, (table,), None) for name in ("tail", "head"))
    row = ir.Input(table)
    load = ir.LoadField(table, tail, 0, args=(row,), position=Position("a.py", line))
    store = ir.StoreField(head, 0, args=(row, load), position=Position("a.py", line + 1))
    program = ir.Program("copy", row, (), (load, store), "rows")
    return program, frozenset(Inverse(((column, 0),)) for column in (tail, head))


def parts(program, inverses):
    return program.table, program.body[1], program.body[0].position, {*inverses}, Scalar.F32


def test_a_result_refers_to_the_objects_and_lines_of_its_own_call(lowerings):
    for line in range(1, 20):
        given = schema(line)
        assert cached(parts, *given) == parts(*given)
    assert len(lowerings) == 1


@dataclasses.dataclass(frozen=True)
class Holder:
    held: object


def test_arguments_that_differ_have_different_keys():
    large = np.zeros(5000)
    other = large.copy()
    other[2500] = 1
    a, b = ir.Variable(Scalar.F32), ir.Variable(Scalar.F32)
    first, second = ir.Pause(), ir.Pause()
    things = [
        0, 1, 1.0, True, "1", None, 0.0, -0.0, np.float32(1), np.float64(1), large, other,
        (1, 2), [1, 2], {1: 2}, {1, 2}, ((1,), 2), (1, (2,)), range(2), range(3), int, float,
        Holder(1), Holder(True), Scalar.I8, Scalar.U8, (a, a), (a, b),
        ir.If(blocks=((first,), (second,))), ir.If(blocks=((first, second), ())),
    ]  # fmt: skip
    for _ in range(2):
        assert [cached(repr, thing) for thing in things] == [*map(repr, things)]
    assert len({lowering_cache._Key((thing,)).text() for thing in things}) == len(things)


@pytest.mark.parametrize(
    ("lower", "argument"), [(id, object()), (lambda _: lambda: 0, 1), (lambda _: schema(), 1)]
)
def test_what_is_not_plain_data_is_not_cached(lower, argument, lowerings, monkeypatch):
    assert cached(lower, argument)
    assert not lowerings
    monkeypatch.setenv("RELALG_VERIFY_IR", "1")
    with pytest.raises(PipelineError, match="cannot be cached"):
        cached(lower, argument)


def test_an_entry_that_does_not_load_is_replaced(lowerings):
    cached(abs, -1)
    cache.save(lowerings[0], b"no pickle")
    assert [cached(abs, -1), cached(abs, -1)] == [1, 1]
    assert len(lowerings) == 2


def test_the_tests_notice_a_lowering_that_depends_on_more_than_its_arguments(monkeypatch):
    monkeypatch.setenv("RELALG_VERIFY_IR", "1")
    texts = iter("ab")

    def lower():
        return Text(next(texts))

    cached(lower)
    with pytest.raises(PipelineError, match="different code"):
        cached(lower)


@dataclasses.dataclass
class Text:
    text: str


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setattr(flow, "cost", len),
        lambda patch: patch.setattr(device, "GRAIN", np.ones(3)),
        lambda patch: patch.setattr(llvm.Function, "select", len),
        lambda patch: patch.setattr(llvm.Function, "__eq__", lambda *_: True),
        lambda patch: patch.setitem(llvm._BITS, "i1", 8),
        lambda patch: patch.setenv("RELALG_SOME_SWITCH", "1"),
    ],
)
def test_patched_code_shares_no_entry(patch, monkeypatch):
    calls = iter(range(9))

    def lower():
        return next(calls)

    assert cached(lower) == 0
    with monkeypatch.context() as inside:
        patch(inside)
        assert cached(lower) == 1
    assert cached(lower) == 0


SCRIPT = """
import sys
from relalg import *
from relalg.staging import cache, code_version

code_version.IMPORTED_NS += 10**10  # the library may just have been edited
cache.save = lambda *entry, save=cache.save: (print("saved"), save(*entry))

class Verts(Relation):
    x: Field["Verts", Float32]
    edges: Query["Verts", "Edges"] = Query(lambda e: e.tail)

class Edges(Relation):
    tail: Field["Edges", Row[Verts]]

@kernel
def count(v):
    for _ in v.edges:
        v.x += exp(0 * v.x)

store = Store()
verts, _ = store.add(Verts, 2), store.add(Edges, 3)
store[Edges.tail] = [1, 0, 1]
count(verts)
print(store[Verts.x], "numpy.ma" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_process_derives_nothing(tmp_path):
    def run(seed):
        root = Path(relalg.__file__).parents[1]
        environment = os.environ | {"PYTHONPATH": str(root), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, script], env=environment, text=True)

    (script := tmp_path / "count.py").write_text(SCRIPT)
    assert run("1").endswith("saved\n[1. 2.] False\n")
    assert run("2") == "[1. 2.] False\n"
    script.write_text(SCRIPT.replace("+= exp", "-= exp"))
    assert run("3").endswith("saved\n[-1. -2.] False\n")


def test_no_lowering_looks_at_what_the_key_leaves_out():
    root = Path(relalg.__file__).parent
    unseen = re.compile(r"\.(relation|initial|blank|born)\b|column\.kind\b")
    for folder in ("backends/cpu", "backends/elementary", "staging/passes", "staging/analysis"):
        for path in (root / folder).rglob("*.py"):
            assert not unseen.search(path.read_text(encoding="utf-8")), path
