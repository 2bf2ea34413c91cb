"""What a library's user sees: its header, its errors, and what cannot be exported."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.sheets import Links, Nodes, links_of, sheet, spread

from relalg import (
    Bool,
    DataError,
    DeviceError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int8,
    Int32,
    KernelError,
    Relation,
    Row,
    SchemaError,
    SpatialHash,
    Store,
    Struct,
    Vec2d,
    Vec3f,
    export,
    join,
    kernel,
    operation,
)

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") or os.environ.get("CI")), reason="exporting needs a C compiler"
)


class Label(Struct):
    default: Int8
    größe: Vec2d
    on: Bool


class Things(Relation):
    label: Field[Things, Label]
    unused: Field[Things, tuple[Int8, Float32]]


turns, wind = Global(Int32, 3), Global(Vec3f)


@kernel
def insist(n: Row[Nodes], limit: float) -> None:
    """Ends a comment */ and starts /* one, with a trigraph??/"""
    for link in n.links:
        link.head.count += 1
    assert n.x < limit, f'"%s\\" ??/ é {n.x} at {n} under {n.parent}'


@kernel
def measure(n: Row[Nodes], store: Row[Nodes], new: Row[Nodes] | None, by: Vec2d) -> None:
    n.y = (n.x - store.x) * by.x + by.y * (new.x if new else 0.5) + Float64(wind.value.z)


@kernel
def relabel(t: Row[Things]) -> None:
    t.label.größe.x += Float64(t.label.default) if t.label.on else 0


@kernel
def spin(n: Row[Nodes]) -> None:
    while n.x >= 0:
        n.x += 0


def count_down():
    turns.value -= 1


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    store = Store()
    nodes, _ = sheet(store)
    module = export.Module("pool", store)
    module.name(turns=turns, wind=wind)
    module.kernel("spread", spread, nodes, Nodes.x, Nodes.y)
    module.kernel("insist", insist, nodes, 0.0)
    module.kernel("measure", measure, nodes, nodes[0], None, Vec2d(0))
    module.kernel("relabel", relabel, store.add(Things, 1))
    module.kernel("spin", spin, nodes)
    graph = Graph(store)
    with graph.loop_while(lambda: turns.value > 0, limit=5):
        graph.scalar(count_down)
    module.graph("count", graph)
    return module.write(tmp_path_factory.mktemp("library"))


def filled(library, side=200):
    tails, heads = links_of(side)
    sizes = {"Nodes": side * side, "Links": len(tails), "Things": 2}
    store = export.load(library).store(sizes, threads=3)
    store["Links.tail"], store["Links.head"] = tails, heads
    store["Nodes.x"] = np.arange(side * side)
    return store, tails, heads


def test_a_large_shuffled_mesh_is_renumbered_unseen(library):
    store, tails, heads = filled(library)
    store.run("spread")
    np.testing.assert_array_equal(store["Nodes.y"], np.bincount(tails, heads))
    np.testing.assert_array_equal(store["Links.head"], heads)
    store["wind"] = [1, 2, 3]
    for other, value in (-1, 0.5), (39999, 39999):
        store.run("measure", 777, other, 2, 4)
        np.testing.assert_array_equal(store["Nodes.y"], 2 * np.arange(-777, 39223) + 4 * value + 3)


def test_a_failure_names_its_row_and_the_next_run_is_clean(library):
    store, _, heads = filled(library, 12)
    store["Nodes.x"] = np.arange(144) == 77
    with pytest.raises(KernelError) as caught:
        store.run("insist", 0.5)
    said = r'"%s\" ??/ é 1 at Nodes[77] under Nodes[None]'
    assert str(caught.value).splitlines()[0].endswith(said)
    assert "on row 77 of Nodes" in str(caught.value)
    assert "test_libraries.py" in str(caught.value)
    store["Nodes.count"] = 0
    store.run("insist", 2)
    np.testing.assert_array_equal(store["Nodes.count"], np.bincount(heads))


def test_loops_run_inside_and_keep_their_limit(library):
    store, *_ = filled(library, 2)
    assert store["turns"] == 3
    store.run("count")
    assert store["turns"] == 0
    store["turns"] = 6
    with pytest.raises(KernelError, match="limit of 5 turns"):
        store.run("count")


def test_structs(library):
    store, *_ = filled(library, 2)
    store["Things.label"] = {"default": [5, -7], "größe": [1, 2], "on": [False, True]}
    store["Things.unused"] = {"f0": 3, "f1": [0.5, 1.5]}
    store.run("relabel")
    assert store["Things.label"]["größe"].tolist() == [[1, 2], [-6, 2]]
    assert store["Things.unused"].tolist() == [(3, 0.5), (3, 1.5)]


def test_bad_input_is_refused_and_changes_nothing(library):
    store, _, heads = filled(library, 3)
    for attempt, message in [
        (lambda: store.__setitem__("Links.head", np.r_[heads[1:], 9]), "row 31 of Links.head"),
        (lambda: store.__setitem__("Links.head", -1), "would be -1"),
        (lambda: store.__setitem__("Links.head", 0.5), "cannot be 0.5"),
        (lambda: store.__setitem__("Links.head", [1, 2]), r"has shape \(32,\)"),
        (lambda: store.__setitem__("wind", 1e300), "cannot be 1e"),
        (lambda: store.run("measure", 9, -1, 0, 0), "Nodes has no row 9"),
        (lambda: store.run("measure", -1, -1, 0, 0), "Nodes has no row -1"),
        (lambda: store.run("insist"), "takes limit"),
        (lambda: export.load(library).store({"Nodes": 1}), "needs the sizes of"),
        (lambda: export.load(library).store({"Nodes": -1, "Links": 0, "Things": 0}), "size -1"),
        (lambda: export.load(__file__), "cannot load"),
    ]:
        with pytest.raises(DataError, match=message):
            attempt()
    with pytest.raises(SchemaError, match="has no 'nothing'"):
        store.run("nothing")
    np.testing.assert_array_equal(store["Links.head"], heads)


@pytest.mark.slow
def test_unset_keys_and_empty_tables(library):
    store = export.load(library).store({"Nodes": 2, "Links": 3, "Things": 0})
    with pytest.raises(DataError, match="was never loaded or written on row 0"):
        store.run("spread")
    store.run("relabel")
    empty = export.load(library).store({"Nodes": 0, "Links": 0, "Things": 0})
    empty.run("insist", 0)
    assert empty["Nodes.pos"].shape == (0, 2)


def test_an_unset_key_is_not_swapped_into_one_that_kernels_trust(tmp_path):
    example, spare = Store(), Field(Links, Row[Nodes])
    sheet(example)
    example.pin_layout([Links.head, Links.tail], "aos")
    (graph := Graph(example)).swap(Links.head, spare)
    module = export.Module("m", example)
    module.name(spare=spare)
    module.graph("swap", graph)
    store = export.load(module.write(tmp_path)).store({"Nodes": 2, "Links": 1})
    store["Links.head"] = 1
    with pytest.raises(DataError, match="spare was never loaded"):
        store.run("swap")
    store["spare"] = 0
    store.run("swap")
    assert (store["Links.head"], store["spare"]) == (0, 1)


def test_ctrl_c_stops_a_run(library):
    store, tails, heads = filled(library, 3)
    timer = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        store.run("spin")
    timer.join()
    store.run("spread")
    np.testing.assert_array_equal(store["Nodes.y"], np.bincount(tails, heads))


PROGRAM = """
#include <stdio.h>
#include "pool.h"
int main(void) {
    pool_store *store;
    pool_sizes sizes = {1, 0, 1};
    pool_Things_label_item label = {5, {1, 2}, true};
    double too_few[1];
    if (pool_create(&store, &sizes, 1) || pool_load_Things_label(store, &label, 1)) return 1;
    if (pool_relabel(store) || pool_read_Things_label(store, &label, 1)) return 2;
    if (pool_read_Nodes_pos(store, too_few, 1) != POOL_DATA_ERROR) return 3;
    printf("%g %d: %s", label.gru00f6u00dfe[0], label.default_, pool_message());
    if (pool_relabel(NULL) != POOL_DATA_ERROR) return 4;
    pool_destroy(store);
}
"""


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++17")])
def test_the_header_in_c_and_cpp(library, tmp_path, compiler, standard):
    (source := tmp_path / f"main.{'c' if compiler == 'cc' else 'cpp'}").write_text(PROGRAM)
    flags = f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{library.parent}"
    subprocess.run([compiler, *flags, source, library, "-o", tmp_path / "main"], check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout
    assert printed == "6 5: Nodes.pos has 2 items, 2 for each row, but the array has 1"


@pytest.mark.slow
def test_loading_imports_no_compiler(library):
    script = f"""
import sys
from relalg import export
export.load({str(library)!r}).store(dict(Nodes=1, Links=0, Things=0)).run("spread")
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_what_cannot_be_exported_says_why(tmp_path):
    @join
    def meet(a: Row[Nodes], b: Row[Nodes]) -> None:
        a.count += 1

    @join
    def greet(a: Row[Nodes], b: Row[Nodes], gift: Row[Things] | None) -> None:
        a.count += 1 if gift else 0

    @operation
    def accept(n: Row[Nodes], gift: Row[Things] | None) -> None:
        n.count = 1 if gift else 0

    @kernel
    def chatter(n: Row[Nodes]) -> None:
        print(n.x)

    store, extra = Store(), Field(Nodes, Float64)
    nodes, _ = sheet(store)
    store[wind], grid = 1, SpatialHash(lambda n: Int32(n.x))

    def graph(*call):
        (recorded := Graph(store)).call(*call)
        return lambda module: module.graph("f", recorded)

    for error, message, add in [
        (DeviceError, "verify=True", graph(meet.using(grid, grid, verify=True), nodes, nodes)),
        (SchemaError, "runs meet over a subset", graph(meet, nodes, nodes - nodes)),
        (SchemaError, "is no kernel", lambda m: m.kernel("f", meet, nodes)),
        (SchemaError, "has no Things", lambda m: m.join("f", greet, nodes, nodes, None)),
        (SchemaError, "has no Things", lambda m: m.operation("f", accept, nodes, None)),
        (DeviceError, "prints", graph(chatter, nodes)),
        (DeviceError, "needs Python", graph(store.__setitem__, Links.head, 0)),
        (SchemaError, "frozen", graph(store.__setitem__, Nodes.y, np.arange(144))),
        (SchemaError, "frozen", graph(measure, nodes, nodes[0], None, Vec2d(0))),
        (SchemaError, "over a subset of Nodes", graph(spin, nodes.where(np.ones(144, bool)))),
        (SchemaError, "nothing in the module can set it", graph(spread, nodes, extra, Nodes.y)),
        (
            SchemaError,
            "can set it",
            lambda m: m.kernel("f", measure, nodes, nodes[0], None, [0, 0]),
        ),
        (SchemaError, "would both be m_create", lambda m: m.kernel("create", spin, nodes)),
        (SchemaError, "is an identifier", lambda m: m.kernel("a b", spin, nodes)),
        (SchemaError, "another name", lambda m: m.name(a=wind, b=wind)),
    ]:
        module = export.Module("m", store)
        with pytest.raises(error, match=message):  # noqa: PT012
            add(module)
            module.write(tmp_path)
    with pytest.raises(DeviceError, match="knows no processor 'pentium99'"):
        export.Module("m", store).write(tmp_path, cpu="pentium99")
    with pytest.raises(DeviceError, match='only a store on "cpu"'):
        export.Module("m", Store("python"))
    assert not list(tmp_path.iterdir())
