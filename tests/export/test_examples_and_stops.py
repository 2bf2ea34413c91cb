"""A library computes the same whatever its example has been through, and after a stop."""

from __future__ import annotations

import signal
import threading

import pytest
from support.devices import cpu_store

from relalg import (
    Field,
    Graph,
    Grid2,
    Int32,
    Relation,
    Row,
    View,
    delete,
    emit,
    export,
    join,
    kernel,
    operation,
    viewdef,
)


class Posts(Relation):
    height: Field[Posts, Int32]


class Wires(Relation):
    post: Field[Wires, Row[Posts]]
    length: Field[Wires, Int32]


class Wired(View):
    post: Field[Wired, Row[Posts]]


class Cells(Grid2):
    now: Field[Cells, Int32]
    later: Field[Cells, Int32]
    beside: Field[Cells, Row[Cells]]
    seen: Field[Cells, Int32]


@viewdef
def wired(w: Row[Wires]) -> None:
    emit(Wired).post = w.post


@join
def string(a: Row[Posts], b: Row[Posts]) -> None:
    emit(Wires).post = a


@operation
def cut(w: Row[Wires]) -> None:
    if w.length % 2 == 0:
        delete(w)


@kernel
def stretch(w: Row[Wires]) -> None:
    w.length += 10


@kernel
def tick(c: Row[Cells]) -> None:
    c.later = c.now + 1


@kernel
def count_up(c: Row[Cells]) -> None:
    c.now = c.now * 3 + 1


@kernel
def aim(c: Row[Cells]) -> None:
    c.beside = c(0, 1)


@kernel
def look(c: Row[Cells]) -> None:
    c.seen = c.beside.now


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    example = cpu_store()
    posts, wires, cells = example.add(Posts, 2), example.add(Wires), example.add(Cells, (4, 4))
    example.add(Wired)
    string(posts, posts), aim(cells)
    module = export.Module("fence", example)
    module.operation("cut", cut, wires)
    module.kernel("stretch", stretch, wires)
    for name, times, kernels in [
        ("tick", 1 << 40, [tick]),
        ("count_up", 1 << 40, [count_up]),
        ("once", 1, [aim, look]),
    ]:
        with (graph := Graph(example)).repeat(times):
            for each in kernels:
                graph.call(each, cells)
            if name == "tick":
                graph.swap(Cells.now, Cells.later)
        module.graph(name, graph)
    return export.load(module.write(tmp_path_factory.mktemp("fence")))


def filled(library):
    store = library.store({"Posts": 3, "Wires": 6, "Cells": (64, 3)}, threads=1)
    store["Wires.post"], store["Wires.length"] = [0, 0, 0, 2, 2, 2], range(6)
    return store


def interrupt(store, name):
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        store.run(name)
    timer.join()


@pytest.mark.slow
def test_an_output_of_the_example_alone_is_edited(library):
    store = filled(library)
    assert store.run("cut") == 6
    store.run("stretch")
    assert store["Wires.length"].tolist() == [11, 13, 15]


def test_a_key_that_the_example_had_set_is_written_and_then_followed(library):
    store = filled(library)
    store["Cells.now"] = [5, 6, 7]
    store.run("once")
    assert store["Cells.seen"].tolist() == [[6, 7, 7]] * 64


def test_a_stale_view_is_read_after_a_stop(library):
    store = library.store({"Posts": 3, "Wires": 200_000, "Cells": (64, 3)}, threads=1)
    interrupt(store, "tick")
    store["Wires.post"] = 1
    assert store["Wired.post"].tolist() == [1]


def test_a_stop_leaves_no_swap_of_a_tile_undone(library):
    store = library.store({"Posts": 0, "Wires": 0, "Cells": (6, 3)}, threads=1)
    for _ in range(4):
        interrupt(store, "tick")
        assert (store["Cells.now"] == store["Cells.later"] + 1).all()


def test_tiled_sweeps_with_no_swap_are_stopped(library):
    interrupt(filled(library), "count_up")


def test_python_names_count_as_they_are_when_the_module_is_written(tmp_path):
    def grow(p: Row[Posts]) -> None:
        p.height += step

    example, step = cpu_store(), 1
    posts, module = example.add(Posts, 1), export.Module("fence", example)
    module.kernel("by_kernel", kernel(grow), posts)
    module.operation("by_operation", operation(grow), posts)
    step = 10
    store = export.load(module.write(tmp_path)).store({"Posts": 1})
    store.run("by_kernel"), store.run("by_operation")
    assert store["Posts.height"].tolist() == [20]
