"""A run that is saved, loaded and continued gives the same bits as an unbroken one."""

from __future__ import annotations

import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import rewrite
from support.devices import GPUS

from relalg import (
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Query,
    Relation,
    Row,
    Store,
    Vec3f,
    dot,
    kernel,
)


class Vertices(Relation):
    pos: Field[Vertices, Vec3f]
    next: Field[Vertices, Vec3f]
    force: Field[Vertices, Vec3f]
    mass: Field[Vertices, Float32]
    edges: Query[Vertices, Edges] = Query(lambda e: e.head)


class Edges(Relation):
    tail: Field[Edges, Row[Vertices]]
    head: Field[Edges, Row[Vertices]]


class Faces(Relation):
    corners: Field[Faces, tuple[Row[Vertices], Row[Vertices], Row[Vertices]]]


energy, work = Global(Float32), Global(Float32)
SIDE = 190  # so that the vertices are enough to be renumbered


@kernel
def pull(e: Row[Edges]) -> None:
    span = e.head.pos - e.tail.pos
    e.tail.force += span * e.head.mass
    energy.value += dot(span, span)


@kernel
def shrink(f: Row[Faces]) -> None:
    centre = sum(v.pos for v in f.corners) / 3
    for v in f.corners:
        v.force += centre - v.pos
    work.value += centre.x


@kernel
def smooth(v: Row[Vertices]) -> None:
    v.force += sum((e.tail.pos - v.pos for e in v.edges), Vec3f(0))


@kernel
def move(v: Row[Vertices]) -> None:
    v.next = v.pos + 0.01 * v.force
    work.value += dot(v.force, v.force)
    v.force = 0


def triangles(seed):
    random = np.random.default_rng(seed)
    ids = random.permutation(SIDE * SIDE).reshape(SIDE, SIDE)
    a, b, c, d = (x.ravel() for x in (ids[:-1, :-1], ids[1:, :-1], ids[1:, 1:], ids[:-1, 1:]))
    return random.permutation(np.r_[np.c_[a, b, c], np.c_[a, c, d]])


def connect(store, seed):
    store[Faces.corners] = corners = triangles(seed)
    store[Edges.tail], store[Edges.head] = corners.ravel(), np.roll(corners, 1, axis=1).ravel()


def new_store(device):
    return Store(threads=3) if device == "cpu" else Store(device)


def started(device="cpu"):
    store, random, faces = new_store(device), np.random.default_rng(0), 2 * (SIDE - 1) ** 2
    for relation, size in ((Vertices, SIDE * SIDE), (Edges, 3 * faces), (Faces, faces)):
        store.add(relation, size)
    store[Vertices.pos] = random.normal(size=(SIDE * SIDE, 3))
    store[Vertices.mass] = random.random(SIDE * SIDE)
    connect(store, 1)
    return store


def step(store):
    pull(store.all(Edges))
    shrink(store.all(Faces))
    move(store.all(Vertices))
    store.swap(Vertices.pos, Vertices.next)


def begin(store, history):
    """Each history leaves storage in a state that the later steps alone would not."""
    if history == "another kernel first":
        smooth(store.all(Vertices))
    if history == "borrowed":
        store.pin_layout([Vertices.force, Vertices.mass], "aos")
        with store.borrow(Vertices.pos, order="storage"):
            pass
    step(store)
    for seed in {"keys changed once": [2], "keys changed twice": [2, 3]}.get(history, []):
        connect(store, seed)
        step(store)


def finish(store):
    step(store)
    graph = Graph(store)
    with graph.repeat(2):
        graph.call(step, store)
    graph.run()
    return [np.asarray(store[x]).tobytes() for x in (Vertices.pos, Vertices.next, energy, work)]


def loaded(path, device="cpu"):
    store = new_store(device)
    store.load(path, Vertices, Edges, Faces)
    return store


@pytest.mark.slow
@pytest.mark.parametrize(
    "history", ["another kernel first", "borrowed", "keys changed once", "keys changed twice"]
)
def test_the_bits_are_those_of_an_unbroken_run(history, tmp_path):
    unbroken, broken, path = started(), started(), tmp_path / "run"
    begin(unbroken, history)
    begin(broken, history)
    broken.save(path)
    expected = finish(unbroken)
    assert finish(loaded(path)) == expected
    assert finish(broken) == expected
    broken.load(path)
    assert finish(broken) == expected

    # The test has teeth: without the hints, the sums are made in another order.
    rewrite(path, lambda manifest: manifest["hints"].update(scheme="some later one"))
    plain = finish(loaded(path))
    assert plain != expected
    np.testing.assert_allclose(*(np.frombuffer(x[0], "f4") for x in (plain, expected)), atol=1e-5)


@pytest.mark.devices(*GPUS)
def test_a_run_moves_to_a_gpu_and_back(device, tmp_path):
    """Atomics add in any order, so here the last bits may differ."""
    unbroken, path = started(), tmp_path / "run"
    begin(unbroken, "borrowed")
    unbroken.save(path)
    moved = loaded(path, device)
    step(unbroken)
    step(moved)
    moved.save(path)
    expected = [np.frombuffer(x, "f4") for x in finish(unbroken)[:2]]
    for store in (moved, loaded(path), loaded(path, device)):
        found = [np.frombuffer(x, "f4") for x in finish(store)[:2]]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_another_process_continues_the_run(tmp_path, request):
    store, path = started(), tmp_path / "run"
    begin(store, "another kernel first")
    store.save(path)
    orders = []
    rewrite(path, lambda m: orders.extend(table["order"] for table in m["hints"]["tables"]))
    assert None not in orders, "every table should have been renumbered"
    tests = request.path.parents[1]
    code = (
        f"import sys; sys.path[:0] = {[str(tests), str(request.path.parent)]!r}\n"
        "from test_continuing import finish, loaded\n"
        "sys.stdout.buffer.write(b''.join(finish(loaded(sys.argv[1]))))"
    )
    child = subprocess.run([sys.executable, "-c", code, path], stdout=subprocess.PIPE, check=True)
    assert child.stdout == b"".join(finish(store))


def test_keys_that_came_to_suit_slicing_before_the_save(tmp_path):
    total, store, random = Global(Float64), Store(threads=3), np.random.default_rng(0)

    @kernel
    def add_up(e: Row[Edges]) -> None:
        total.value += Float64(e.tail.mass) ** 3

    def go_on(store):
        smooth(store.all(Vertices))
        add_up(store.all(Edges))
        return store[total]

    for relation, size in ((Vertices, 2000), (Edges, 20_000), (Faces, 0)):
        store.add(relation, size)
    store[Vertices.mass], store[Edges.tail] = random.normal(size=2000), np.arange(20_000) // 10
    for heads in (0, random.permutation(20_000) % 2000):
        store[Edges.head] = heads
        smooth(store.all(Vertices))
    store.save(tmp_path / "run")
    assert go_on(loaded(tmp_path / "run")) == go_on(store)
