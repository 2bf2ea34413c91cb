"""An error on one rank is raised on all, or ends the job. None hangs it."""

from __future__ import annotations

import contextlib
import gc
import weakref

import numpy as np
import pytest
from support import crew
from support.sheets import Links, Nodes, sheet, spread

from relalg import (
    DataError,
    DeviceError,
    Field,
    Float32,
    Global,
    Graph,
    Grid3,
    Int32,
    KernelError,
    Relation,
    Row,
    Store,
    Tree,
    View,
    Worklist,
    emit,
    export,
    join,
    kernel,
    operation,
    row_id,
    sweep,
)
from relalg.solvers import PrecisionWarning, conjugate_gradients

pytestmark = pytest.mark.ranks(3)
total = Global(Int32, 5)


@kernel
def insist(n: Row[Nodes], a: int, b: int) -> None:
    total.value += 1
    assert row_id(n) != a and row_id(n) != b, f"not {n.x}"  # noqa: PT018


@kernel
def scale(n: Row[Nodes], by: float) -> None:
    n.x *= by


@pytest.mark.ranks(1, 3)
@pytest.mark.devices("python", "cpu")
def test_a_kernels_error_names_the_first_row_on_all_ranks(comm, device):
    store = Store(device, comm=comm)
    nodes, _ = sheet(store)
    for a, b in (143, 200), (100, 37), (7, 8):
        first = min(a, b)
        with pytest.raises(KernelError, match=rf"on row {first} of Nodes: .*not {first}\.0"):
            insist(nodes, a, b)
        assert len(set(comm.allgather(store[total]))) == 1
    store[total] = 0
    insist(nodes, -1, -1)
    assert store[total] == 144


def test_an_unset_key_on_one_rank_leaves_all_as_they_were(comm):
    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    friend = Field(Nodes, Row[Nodes])

    @kernel
    def visit(n: Row[Nodes]) -> None:
        n.y = friend[n].x
        total.value += 1

    store.load_part(friend, np.arange(143), np.arange(143)[::-1])
    with pytest.raises(DataError, match="row 143"):
        visit(nodes)
    assert not store[Nodes.y].any()
    assert store[total] == 5
    store.load_part(friend, *(([143], [9]) if comm.rank == 1 else ([], [])))
    visit(nodes)
    assert store[Nodes.y].tolist() == [*range(142, -1, -1), 9]


def test_a_graph_that_meets_an_unset_key_leaves_all_as_they_were(comm):
    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    friend, graph = Field(Nodes, Row[Nodes]), Graph(store)

    @kernel
    def befriend(n: Row[Nodes]) -> None:
        if row_id(n) < 143:
            friend[n] = n

    @kernel
    def visit(n: Row[Nodes]) -> None:
        n.y = friend[n].x

    graph.call(lambda: (scale(nodes, 2), insist(nodes, -1, -1), befriend(nodes), visit(nodes)))
    with pytest.raises(DataError, match="row 143"):
        graph.run()
    assert (store[Nodes.x].tolist(), store[total]) == (list(range(144)), 5)
    assert (store[friend] == -1).all()
    store.load_part(friend, [143], [9])
    graph.run()
    assert store[Nodes.y].tolist() == [*range(0, 286, 2), 18]


def test_a_solver_warns_and_names_a_bad_row_on_all_ranks(comm):
    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    x, b, diagonal = (Field(Nodes, Float32) for _ in range(3))

    @kernel
    def multiply(n: Row[Nodes], u, v) -> None:
        v[n] = Float32(row_id(n) + 3) * u[n]

    store[b], store[diagonal] = np.linspace(1, 2, 144), np.arange(144) + 3
    solver = conjugate_gradients(store, nodes, multiply, x, b, diagonal=diagonal, tolerance=1e-12)
    with pytest.warns(PrecisionWarning):
        solver.run()
    assert 1e-9 < store[solver.residual] < 1e-6
    store.load_part(diagonal, [100], 0)
    with pytest.raises(KernelError, match="the diagonal is zero or singular on row 100"):
        solver.run()


def test_inverting_a_key_that_one_rank_lacks(comm):
    store = Store("python", comm=comm)
    nodes, _ = store.add(Nodes, 9), store.add(Links, 9)
    store[Links.head], store[Nodes.x] = 0, 1
    store.load_part(Links.tail, range(8), range(8))
    for _ in range(2):
        with pytest.raises(DataError, match=r"Links\.tail is inverted"):
            spread(nodes, Nodes.x, Nodes.y)
    store.load_part(Links.tail, [8], [7])
    spread(nodes, Nodes.x, Nodes.y)
    assert store[Nodes.y].tolist() == [1] * 7 + [2, 0]


def test_ranks_that_give_different_data_are_told(comm):
    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    odd, told = int(comm.rank == 2), "ranks 0 and 2 have different data"
    different = np.arange(144.0)
    different[77] += odd
    for attempt in (
        lambda: store.__setitem__(Nodes.x, different),
        lambda: store.__setitem__(Nodes.y, odd),
        lambda: store.__setitem__(total, odd),
        lambda: store.partition(Nodes, np.full(144, odd)),
        lambda: nodes[odd].x,
        lambda: scale(nodes.where(different > 77), 2.0),
        lambda: scale(nodes, 2.0 + odd),
        lambda: Store("python", comm=comm).add(Nodes, 5 + odd),
    ):
        with pytest.raises(DataError, match=told):
            attempt()
    np.testing.assert_array_equal(store[Nodes.x], np.arange(144))
    assert store[total] == 5


def test_bad_data_on_one_rank_is_refused_on_all(comm):
    store = Store("python", comm=comm)
    sheet(store)
    is_bad = comm.rank == 1
    with pytest.raises(DataError, match=r"(?s)has shape \(144,\).*on rank 1"):
        store[Nodes.x] = np.ones(144 + is_bad)
    with pytest.raises(DataError, match=r"row 5 of Links\.head would be 144"):
        store.load_part(Links.head, [4 + comm.rank], [143 + is_bad])
    with pytest.raises(DataError, match="the ids include 144"):
        store.read_part(Nodes.x, [143 + is_bad])
    with pytest.raises(DataError, match=r"row 3 of Nodes\.x is given two different values"):
        store.load_part(Nodes.x, [3], [is_bad])
    with pytest.raises(DataError, match="include 3, but the store has 3 ranks"):
        store.partition(Nodes, [2 + is_bad], ids=[comm.rank])
    with pytest.raises(DeviceError, match="no device 'gpu'"):
        Store("gpu" if is_bad else "cpu", comm=comm)
    np.testing.assert_array_equal(store[Nodes.x], np.arange(144))


def test_ranks_that_make_different_calls_are_told(comm):
    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    spread(nodes, Nodes.x, Nodes.y)
    with pytest.raises(
        DataError, match=r"rank 0 is reading Nodes\.y, but rank 1 is reading Nodes\.x"
    ):
        store[Nodes.x if comm.rank else Nodes.y]
    scale(nodes, 2.0)
    with pytest.raises(DataError, match=r"rank 0 is reading Nodes\.y, but rank 1 is launching spr"):
        spread(nodes, Nodes.x, Nodes.y) if comm.rank else store[Nodes.y]
    with pytest.raises(DataError, match="can no longer be used"):
        store[Nodes.y]
    # The messages that were abandoned must not reach another store.
    other = Store("python", comm=comm)
    spread(sheet(other)[0], Nodes.x, Nodes.y)
    np.testing.assert_array_equal(other[Nodes.y], np.bincount(other[Links.tail], other[Links.head]))


@pytest.mark.parametrize("way", ["argument", "skipped", "swap", "fill"])
def test_a_difference_that_sends_nothing_shows_before_data_is_read(comm, way):
    store, is_odd = Store("python", comm=comm), comm.rank == 1
    nodes, _ = sheet(store)
    scale(nodes, 1.0)
    if way == "argument":
        scale(nodes, 1.0 + is_odd)
    elif way == "fill":
        (graph := Graph(store)).call(store.__setitem__, total, comm.rank)
        graph.run()
    elif is_odd:
        scale(nodes, 2.0) if way == "skipped" else store.swap(Nodes.x, Nodes.y)
    with pytest.raises(DataError, match="ranks 0 and 1 have run different launches"):
        store[Nodes.x]


@pytest.mark.ranks(1, 2)
def test_what_runs_on_one_rank_says_so(comm):
    @join
    def meet(a: Row[Nodes], b: Row[Nodes]) -> None:
        a.count += 1

    @operation
    def orphan(n: Row[Nodes]) -> None:
        n.parent = None

    @kernel
    def climb(n: Row[Nodes]) -> None:
        at = n
        while (above := at.parent) is not None:
            at = above
        n.y = at.x

    @sweep
    def tally(n: Row[Nodes]) -> None:
        n.count += 1

    class Pairs(View):
        node: Field[Pairs, Row[Nodes]]

    class Notes(Relation): ...

    @kernel
    def note(n: Row[Nodes]) -> None:
        emit(Notes)

    store = Store("python", comm=comm)
    nodes, _ = sheet(store)
    store.add(Notes)
    graph = Graph(store)
    graph.call(tally, nodes)
    for attempt in (
        lambda: meet(nodes, nodes),
        lambda: Graph(store).call(meet, nodes, nodes),
        lambda: orphan(nodes[0]),
        lambda: orphan.each(nodes),
        lambda: climb(nodes),
        lambda: tally(nodes),
        lambda: Tree(nodes, lambda n: n.x),
        lambda: tally.order(nodes),
        lambda: note(nodes),
        lambda: Worklist(nodes),
        graph.run,
        lambda: store.add(Pairs),
        lambda: store.add(type("Cells", (Grid3,), {}, sparse=True), (8, 8, 8)),
    ):
        with pytest.raises(DeviceError, match="on one rank for now"):
            attempt()
    assert not store[Nodes.count].any()


@pytest.mark.ranks(1, 2)
def test_a_distributed_store_is_not_exported(comm):
    with pytest.raises(DeviceError, match="with no `comm`, can be exported"):
        export.Module("m", Store("cpu", comm=comm))


def test_what_is_no_communicator_is_refused():
    with pytest.raises(DeviceError, match="comm is a communicator of mpi4py"):
        Store(comm="world")


SCRIPT = """
import sys
from mpi4py import MPI
from relalg import Store
from support.sheets import Nodes, sheet, spread

store = Store("python", comm=MPI.COMM_WORLD)
nodes, _ = sheet(store)
for step in range(4):
    if step == 2 and MPI.COMM_WORLD.rank == 1:
        {}
    spread(nodes, Nodes.x, Nodes.y)
    store.swap(Nodes.x, Nodes.y)
print("finished")
"""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit()", "rank 1 is exiting"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    ],
)
def test_a_rank_that_stops_ends_the_job(tmp_path, line, said):
    (tmp_path / "script.py").write_text(SCRIPT.format(line))
    status, printed = crew.run_script(2, tmp_path / "script.py")
    assert status != 0
    assert said in printed
    assert "finished" not in printed


@pytest.mark.slow
def test_a_job_ends_cleanly(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format("pass"))
    status, printed = crew.run_script(2, tmp_path / "script.py")
    assert (status, printed.count("finished")) == (0, 2), printed


@pytest.mark.ranks(1, 3)
def test_a_dropped_store_is_freed_at_once_even_after_errors(comm):
    gc.disable()
    try:
        store = Store(comm=comm)
        nodes, links = sheet(store)
        scale(nodes, 2), spread(nodes, Nodes.x, Nodes.y)
        with contextlib.suppress(KernelError):
            insist(nodes, 7, 100)
        with contextlib.suppress(DataError):
            store[Nodes.x] = [1, 2]
        buffer = weakref.ref(
            store._context.executor._tables.storage.places(Nodes.x._column)[0].buffer
        )
        del store, nodes, links
        assert buffer() is None
    finally:
        gc.enable()
