"""Faults that users of similar libraries have met, each with the right result.

One needs MPI, and is in ranks/test_partitions.py: two sets counted into one global.
"""

from __future__ import annotations

import html
import math
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.devices import GPUS, cpu_store, eager_store

import relalg
from relalg import (
    BVH,
    Bool,
    Box3,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Grid2,
    Int32,
    Mat2f,
    Mat4d,
    Query,
    Relation,
    Row,
    SpatialHash,
    StagingError,
    Store,
    Vec2f,
    Vec2i,
    Vec3f,
    emit,
    floor,
    join,
    kernel,
    length,
    locate,
    maximum,
    row_id,
    svd,
)

SCALE = 1


class Items(Relation):
    n: Field[Items, Int32]
    m: Field[Items, Int32]
    x: Field[Items, Float32]
    wide: Field[Items, Float64]
    flag: Field[Items, Bool]
    pos: Field[Items, Vec3f]
    force: Field[Items, Vec3f]
    other: Field[Items, Row[Items] | None]
    springs: Query[Items, Springs] = Query(lambda s: s.tail)


class Springs(Relation):
    head: Field[Springs, Row[Items]]
    tail: Field[Springs, Row[Items]]


@pytest.fixture
def store(device):
    return eager_store(device)


def test_integer_division_floors(store):
    @kernel
    def divide(i):
        i.n, i.m = i.n % 3, i.m // 3

    items = store.add(Items, 19)
    store[Items.n], store[Items.m] = -5, -10
    divide(items)
    assert (store[Items.n].tolist(), store[Items.m].tolist()) == ([1] * 19, [-4] * 19)


def test_a_double_keeps_every_bit(store):
    @kernel
    def fill(i, value: float):
        if row_id(i) == 1:
            i.wide = 0.3
        elif row_id(i) == 2:
            i.wide = value
        elif row_id(i) == 3:
            i.wide = 0.3 if i.n == 0 else 0.0

    items = store.add(Items, 4)
    store[Items.wide] = [0.3, 0, 0, 0]
    fill(items, 0.3)
    assert store[Items.wide].tolist() == [0.3] * 4


def test_three_billion_rows_are_refused_by_name(store):
    class Cells(Grid2):
        pass

    for relation, size in ((Items, 3_000_000_000), (Cells, (60_000, 50_000))):
        with pytest.raises(DataError, match=r"limited to 2,147,48\d,\d{3}"):
            store.add(relation, size)
    assert len(store.add(Items, 3)) == 3


@pytest.mark.slow
@pytest.mark.devices("python", "cpu", "cuda")  # wgpu has no buffer this large
def test_byte_offsets_may_pass_two_to_the_31(store):
    class Cells(Grid2):
        big: Field[Cells, Mat4d]

    def far_cell(i):
        return locate(Cells, Vec2i(4199, 4095 - row_id(i)))

    @kernel
    def deposit(i):
        far_cell(i).big[3, 3] += Float64(row_id(i)) + 0.5

    @kernel
    def collect(i):
        i.wide = far_cell(i).big[3, 3]

    store.add(Cells, (4200, 4096))  # 2.2 GB, of which only a few pages are ever touched
    items = store.add(Items, 20)
    deposit(items)
    collect(items)
    assert store[Items.wide].tolist() == [k + 0.5 for k in range(20)]
    with store.borrow(Cells.big) as big:
        assert big[4199, 4090, 3, 3] == 5.5


def test_a_name_set_under_a_condition_is_refused_at_its_use(store):
    def body(i):
        if i.n > 0:
            maybe = i.n
        i.m = maybe

    line = body.__code__.co_firstlineno + 3
    with pytest.raises(StagingError, match=rf"test_pitfalls\.py:{line}\b") as caught:
        kernel(body)(store.add(Items, 2))
    assert "maybe" in str(caught.value)


def test_a_rebound_module_global_is_seen(store, monkeypatch):
    @kernel
    def scale(i):
        i.n = SCALE

    items = store.add(Items, 2)
    scale(items)
    scale(items)
    assert store[Items.n].tolist() == [1, 1]
    monkeypatch.setitem(globals(), "SCALE", 2)
    scale(items)
    assert store[Items.n].tolist() == [2, 2]


def test_the_right_side_of_and_is_not_evaluated(store):
    @kernel
    def guarded(i):
        i.flag = i.other is not None and i.other.x > 0
        i.m = 1 if i.n != 0 and 10 // i.n > 1 else 0

    items = store.add(Items, 4)
    store[Items.other], store[Items.x] = [-1, 0, 1, -1], [1, -1, 1, 1]
    store[Items.n] = [0, 5, 6, 0]
    guarded(items)
    assert store[Items.flag].tolist() == [False, True, False, False]
    assert store[Items.m].tolist() == [0, 1, 0, 0]


def test_a_maximum_of_negative_numbers_is_negative(store):
    highest = Global(Float32, -math.inf)

    @kernel
    def find(i):
        highest.value = maximum(highest.value, i.x)

    items = store.add(Items, 2)
    store[Items.x] = [-3, -2]
    find(items)
    assert store[highest] == -2


def test_a_long_single_precision_sum_does_not_drift(device):
    count, expected = (50_000, 196.08) if device == "python" else (1_000_000, 3921.57)
    total = Global(Float32)

    @kernel
    def add_up(i):
        total.value += i.x

    store = Store(device)
    items = store.add(Items, count)
    store[Items.x] = 1 / 255
    add_up(items)
    assert round(store[total], 2) == expected


def test_a_simulation_gives_the_same_bits_twice():
    energy = Global(Float32)

    @kernel
    def pull(s):
        d = s.head.pos - s.tail.pos
        s.head.force -= length(d) * d
        energy.value += length(d)

    @kernel
    def gather(i):
        for s in i.springs:
            i.force += length(s.head.pos - i.pos) * (s.head.pos - i.pos)

    @kernel
    def move(i):
        i.pos += 1e-3 * i.force
        i.force = Vec3f(0)

    def simulate():
        store, rng = cpu_store(threads=4), np.random.default_rng(0)
        items, springs = store.add(Items, 2001), store.add(Springs, 15_003)
        store[Items.pos] = rng.random((2001, 3))
        store[Springs.head], store[Springs.tail] = rng.integers(0, 2001, (2, 15_003))
        for _ in range(20):
            pull(springs)
            gather(items)
            move(items)
        return store[Items.pos].tobytes(), store[energy]

    first = simulate()
    assert 0 < first[1] < 20 * 15_003
    assert simulate() == first
    assert simulate() == first


def test_an_empty_table_does_nothing_and_breaks_nothing(store):
    count = Global(Int32, 5)

    @kernel
    def pull(s):
        s.head.n += 1
        count.value += 1

    @kernel
    def degree(i):
        i.m = 7 + sum(1 for _ in i.springs)

    items, springs = store.add(Items, 3), store.add(Springs, 0)
    pull(springs)
    pull(springs.where(lambda s: s.head.n > 0))
    degree(items)
    assert (store[count], store[Items.n].tolist()) == (5, [0, 0, 0])
    assert store[Items.m].tolist() == [7, 7, 7]
    assert (store[Springs.head].shape, list(springs), list(items[0].springs)) == ((0,), [], [])
    with pytest.raises(IndexError):
        springs[0]


@join
def link_near(a: Row[Items], b: Row[Items]) -> None:
    if a != b and abs(a.x - b.x) < 0.6:
        s = emit(Springs)
        s.tail, s.head = a, b


def test_an_empty_table_is_joined_indexed_and_saved(store, tmp_path):
    tree = BVH(lambda i: Box3.around(Vec3f(i.x), margin=0.3))
    items, springs = store.add(Items, 0), store.add(Springs)
    link_near(items, items)
    link_near.using(tree, tree)(items, items)
    store.save(tmp_path / "empty")
    store.load(tmp_path / "empty")
    assert (len(items), len(springs)) == (0, 0)

    store.append(Items, 3, {Items.x: [0, 5, 0.5]})
    link_near.using(tree, tree)(items, items)
    assert (store[Springs.tail].tolist(), store[Springs.head].tolist()) == ([0], [2])


def test_hash_cells_meet_across_zero(store):
    reach = SpatialHash(lambda i: (Int32(floor(i.x - 0.6)), Int32(floor(i.x + 0.6))))
    items, _ = store.add(Items, 2), store.add(Springs)
    store[Items.x] = [-0.3, 0.2]
    link_near.using(reach, SpatialHash(lambda i: Int32(floor(i.x))))(items, items)
    assert (store[Springs.tail].tolist(), store[Springs.head].tolist()) == ([0], [1])


def test_svd_of_rotations_mirrors_and_zero(store):
    class Factors(Relation):
        m: Field[Factors, Mat2f]
        u: Field[Factors, Mat2f]
        s: Field[Factors, Vec2f]
        vh: Field[Factors, Mat2f]

    @kernel
    def factorise(f):
        f.u, f.s, f.vh = svd(f.m)

    eye = np.eye(2)
    given = np.array([[[0, -1], [1, 0]], -eye, np.diag([1, -1]), 2 * eye, 0 * eye])
    rows = store.add(Factors, len(given))
    store[Factors.m] = given
    factorise(rows)
    u, s, vh = store[Factors.u], store[Factors.s], store[Factors.vh]
    np.testing.assert_allclose(s, [[1, 1], [1, 1], [1, 1], [2, 2], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(u * s[:, None] @ vh, given, atol=1e-6)


@pytest.mark.parametrize("form", ["transposed", "strided", "reversed", "read-only", "big-endian"])
def test_any_array_loads_its_values(store, form):
    values = np.arange(57, dtype=np.float32).reshape(19, 3)
    data = {
        "transposed": values.T.copy().T,
        "strided": np.repeat(np.repeat(values, 2, 0), 3, 1)[::2, ::3],
        "reversed": values[::-1, ::-1].copy()[::-1, ::-1],
        "read-only": np.frombuffer(values.tobytes(), np.float32).reshape(19, 3),
        "big-endian": values.astype(">f8"),
    }[form]

    @kernel
    def fetch(i):
        if i.other is not None:
            i.force = i.other.pos

    items = store.add(Items, 19)
    store[Items.pos], store[Items.other] = data, np.arange(19, dtype=">i4")[::-1]
    fetch(items)
    assert store[Items.pos].tolist() == values.tolist()
    assert store[Items.force].tolist() == values[::-1].tolist()


def test_a_long_range_makes_about_as_much_code_as_a_short_one(tmp_path, monkeypatch):
    def code_size(turns):
        @kernel
        def add_up(i):
            for k in range(turns):
                i.n = i.n * 3 + k

        folder, store = tmp_path / str(turns), Store("cpu")
        monkeypatch.setenv("RELALG_CACHE_DIR", str(folder))
        add_up(store.add(Items, 1))
        exact = sum(k * pow(3, turns - 1 - k, 2**32) for k in range(turns))
        assert int(store[Items.n][0]) % 2**32 == exact % 2**32
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    code_size(2)  # the thread pool may be compiled with the first kernel
    assert 0 < code_size(4000) < 2 * code_size(40)


def test_field_names_stay_names(store):
    class Names(Relation):
        float: Field[Names, Int32]
        class_: Field[Names, Int32]
        größe: Field[Names, Int32]
        __x: Field[Names, Int32]

        def hide(self):
            if self.float > 0:
                self.__x = self.class_ + 1
            return self.__x

    @kernel
    def größer(r):
        r.class_ = r.float + 1
        r.größe = r.hide() * 10

    rows = store.add(Names, 2)
    store[Names.float] = [0, 5]
    größer(rows)
    assert (store[Names.class_].tolist(), store[Names.größe].tolist()) == ([1, 6], [0, 70])
    for shown in (store._repr_html_(), rows._repr_html_()):
        words = set(re.findall(r"\w+", html.unescape(re.sub("<[^>]*>", " ", shown))))
        assert {"float", "class_", "größe", "_Names__x"} <= words


@pytest.mark.parametrize("shared", [False, True], ids=["two stores", "one store"])
def test_one_kernel_from_two_threads(device, shared):
    total = Global(Int32)

    @kernel
    def spread(s, amount: int):
        s.head.n += amount
        total.value += amount

    def make():
        store = eager_store(device, synchronous=False)
        store.add(Items, 10), store.add(Springs, 50)
        store[Springs.head] = np.arange(50) % 10
        return store

    def work(store, amount):
        for _ in range(100):
            spread(store.all(Springs), amount)

    stores = [make()] * 2 if shared else [make(), make()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, stores, (1, 1000)))
    for store, amount in zip(stores, (1001, 1001) if shared else (1, 1000), strict=True):
        assert (store[Items.n].tolist(), store[total]) == ([500 * amount] * 10, 5000 * amount)


# The rest need a process of their own.

PREAMBLE = """\
from relalg import *
from relalg.backends.cpu.device import CpuDevice

class Items(Relation):
    n: "Field[Items, Int64]"

def make(device="cpu", count=3):
    store = Store(CpuDevice(3, grain=1) if device == "cpu" else device)
    return store, store.add(Items, count)
"""
BRANCHING = """\
@kernel
def mark(i):
    if row_id(i) > 0:
        i.n = 7

store, items = make()
mark(items)
print(store[Items.n].tolist())
"""


def python(folder, *arguments):
    paths = [str(Path(relalg.__file__).parents[1]), str(Path(__file__).parents[1]), str(folder)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "RELALG_CACHE_DIR": str(folder / "cache"),
        "IPYTHONDIR": str(folder / "ipython"),
    }
    # The timeout only turns a hang into a failure.
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def script(folder, text, *arguments):
    (folder / "main.py").write_text(PREAMBLE + textwrap.dedent(text))
    result = python(folder, "main.py", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_an_edit_in_another_module_is_not_hidden_by_the_cache(tmp_path):
    main = """
        import formulas

        @kernel
        def apply(i):
            i.n = formulas.grow(Int64(row_id(i)))

        store, items = make()
        apply(items)
        print(store[Items.n].tolist())
    """
    for factor in (2, 30):
        (tmp_path / "formulas.py").write_text(f"def grow(x):\n    return x * {factor} if x else -1")
        assert script(tmp_path, main) == [str([-1, factor, 2 * factor])]
        assert any((tmp_path / "cache").iterdir())


@pytest.mark.slow
def test_a_kernel_runs_in_ipython(tmp_path):
    pytest.importorskip("IPython")
    main = f"""
        from IPython.core.interactiveshell import InteractiveShell

        for cell in {[PREAMBLE, BRANCHING, BRANCHING.replace("7", "8")]!r}:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    assert script(tmp_path, main) == ["[0, 7, 7]", "[0, 8, 8]"]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["{}", "exec({!r})"], ids=["python -c", "exec"])
def test_a_kernel_with_no_file_runs_or_says_what_to_do(tmp_path, wrap):
    builders = BRANCHING.replace("if row_id(i) > 0:", "with when(row_id(i) > 0):")
    result = python(tmp_path, "-c", wrap.format(PREAMBLE + builders + BRANCHING))
    if result.returncode:
        assert wrap != "{}", result.stderr
        assert result.stdout == "[0, 7, 7]\n"
        message = result.stderr.partition("StagingError: ")[2]
        assert "source" in message
        assert "when" in message
    else:
        assert result.stdout == "[0, 7, 7]\n" * 2


@pytest.mark.slow
@pytest.mark.devices("python", "cpu")
def test_ctrl_c_stops_an_endless_loop_and_a_long_graph(tmp_path, device):
    main = """
        import os, signal, sys, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)
        turns = Global(Int64)

        @kernel
        def spin(i, first: int, limit: int):
            i.n = 0
            while row_id(i) >= first and i.n != limit:
                i.n += 1
                turns.value += 1

        store, items = make(sys.argv[1], 48)
        spin(items, 0, 1)
        graph = Graph(store)
        for _ in range(5000):
            graph.call(spin, items, 0, 10**8)
        # With only the last rows spinning, the calling thread has nothing to do but wait.
        for run in (lambda: spin(items, 0, -1), lambda: spin(items, 47, -1), graph.run):
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                run()
            except KeyboardInterrupt:
                store[turns] = 0
                spin(items, 0, 2)
                print(set(store[Items.n].tolist()), store[turns])
    """
    assert script(tmp_path, main, device) == ["{2} 96"] * 3


@pytest.mark.slow
@pytest.mark.devices("python", "cpu")
def test_a_forked_pool_launches_after_its_parent(tmp_path, device):
    main = """
        import multiprocessing, sys

        @kernel
        def add(i, amount: int):
            i.n += amount

        @kernel
        def double(i):
            i.n *= 2

        def work(amount):
            store[Items.n] = 1
            add(items, amount)
            double(items)  # first compiled in the child
            return int(store[Items.n].sum())

        store, items = make(sys.argv[1], 100)
        add(items, 5)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, [1, 2, 3, 4]))
        add(items, 5)
        print(store[Items.n].sum())
    """
    assert script(tmp_path, main, device) == ["[400, 600, 800, 1000]", "1000"]


@pytest.mark.devices(*GPUS)
def test_a_forked_child_is_refused_the_gpu_and_may_use_the_cpu(tmp_path, device):
    main = """
        import multiprocessing, sys
        from support.gpus import prepare

        @kernel
        def add(i, amount: int):
            i.n += amount

        def work(amount):
            refused = 0
            for use in (lambda: add(items, 1), lambda: store[Items.n], lambda: Store(sys.argv[1])):
                try:
                    use()
                except DeviceError as error:
                    refused += "spawn" in str(error)
            own, rows = make("cpu", 100)
            add(rows, amount)
            return refused, int(own[Items.n].sum())

        prepare(sys.argv[1])
        store, items = make(sys.argv[1], 100)
        add(items, 5)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, [1, 2]))
        add(items, 5)
        print(store[Items.n].sum())
    """
    assert script(tmp_path, main, device) == ["[(3, 100), (3, 200)]", "1000"]
