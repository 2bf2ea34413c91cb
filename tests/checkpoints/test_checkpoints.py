from __future__ import annotations

import copy
import errno
import gc
import os
import signal
import subprocess
import sys
import tracemalloc
import warnings
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from support.checkpoints import read, rewrite, write, write_text
from support.devices import COMPILED, cpu_store, eager_store, waiting_store

from relalg import (
    Array,
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int8,
    Int64,
    Mat2d,
    Query,
    Relation,
    Row,
    StagingError,
    Store,
    Struct,
    Vec2d,
    Vec3f,
    kernel,
)
from relalg.solvers import conjugate_gradients

FIXTURE = Path(__file__).with_name("version-1.checkpoint")


# The fixture was saved with this schema and these values, so neither may ever change.
class Mark(Struct):
    level: Int8
    where: Array[Literal[2], Float64]


class Cells(Grid2, periodic=(True, False)):
    stress: Field[Cells, Mat2d]


class Nodes(Relation):
    pos: Field[Nodes, Vec3f]
    mark: Field[Nodes, Mark]
    home: Field[Nodes, tuple[Row[Cells] | None, Bool]]
    unused: Field[Nodes, Float64]
    links: Query[Nodes, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]


charge = Field(Nodes, Float32)
clock, drift = Global(Int64, 7), Global(Vec2d)
SCHEMA = (Cells, Nodes, Links)
VALUES = {
    Cells.stress: np.arange(24.0).reshape(3, 2, 2, 2),
    Nodes.pos: [[1, -0.0, np.inf], [4, 5, 6], [7, 8, 9], [0.5, 0.25, 0]],
    Nodes.mark: [(-3, [1, 2]), (4, [3, 4]), (5, [5, 6]), (6, [7, 8])],
    Nodes.home: [(5, True), (-1, False), (0, True), (3, False)],
    Links.tail: [3, 0, 3, 1, 0],
    Links.head: [0, 1, 2, 2, 3],
    charge: [1, 2, 3, 4],
    clock: 2**60 + 1,
    drift: [0.1, -0.2],
}


@kernel
def collect(n: Row[Nodes]) -> None:
    n.unused = Float64(sum(charge[link.head] for link in n.links))


@kernel
def count(n: Row[Nodes]) -> None:
    drift.value.x += 0 * Float64(sum(charge[link.head] * link.head.pos.x for link in n.links))


def filled(store=None):
    store = cpu_store() if store is None else store
    for relation, size in zip(SCHEMA, [(3, 2), 4, 5], strict=True):
        store.add(relation, size)
    for what, values in VALUES.items():
        store[what] = values
    return store


def contents(store):
    return [np.asarray(store[what]).tobytes() for what in VALUES]


def loaded(path, device="cpu", *more):
    store = waiting_store(device, threads=1)
    store.load(path, *SCHEMA, *more)
    return store


@pytest.fixture
def path(tmp_path):
    """A checkpoint of a store whose rows have moved."""
    store = filled()
    count(store.all(Nodes))
    store.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_every_value_comes_back_on_any_device(path, device):
    filled(Store("python")).save(path.with_name("plain"))
    for source in (path, path.with_name("plain"), FIXTURE):
        store = loaded(source, device, *((clock, drift) if source is FIXTURE else ()))
        assert contents(store) == contents(filled())
        assert not store[Nodes.unused].any()
        collect(store.all(Nodes))
        assert store[Nodes.unused].tolist() == [6, 3, 0, 4]


@pytest.mark.smoke
def test_a_checkpoint_from_any_device_loads_on_the_cpu_and_the_oracle(device, tmp_path):
    store = filled(eager_store(device, synchronous=False))
    count(store.all(Nodes))
    collect(store.all(Nodes))  # so that the newest values are on the device alone
    store.save(tmp_path / "saved")
    for other in dict.fromkeys(["python", "cpu", device]):
        back = loaded(tmp_path / "saved", other)
        assert contents(back) == contents(filled())
        assert back[Nodes.unused].tolist() == [6, 3, 0, 4]


def test_the_bytes_are_as_documented(path):
    manifest = read(path)
    fields = {field["name"]: field for field in manifest["tables"][1]["fields"]}
    assert {name: field["type"] for name, field in fields.items()} == {
        "pos": "float32[3]",
        "mark": "{level: int8, where: float64[2]}",
        "home": "(key(Cells)?, bool)",
        "unused": "float64",
        "charge": "float32",
    }
    block = manifest["blocks"][fields["pos"]["blocks"][0]]
    assert block == np.array(VALUES[Nodes.pos], "<f4").T.tobytes()
    assert "blocks" not in fields["unused"]


def test_a_table_written_in_parts(tmp_path):
    class Bodies(Relation):
        next: Field[Bodies, Row[Bodies]]

    blocks = [np.array(x, "<i4").tobytes() for x in ([2, 0], [1], [0, 1], [2])]
    table = {"name": "Bodies", "class": "", "shape": [3], "periodic": [], "unknown": 1}
    table["parts"] = [{"rows": 2, "ids": 0}, {"rows": 1, "ids": 1}]
    table["fields"] = [{"name": "next", "type": "key(Bodies)", "targets": [0], "blocks": [2, 3]}]
    manifest = {"requires": [], "tables": [table], "globals": [], "blocks": blocks}
    write(tmp_path / "parts", manifest)
    store = Store()
    store.load(tmp_path / "parts", Bodies)
    assert store[Bodies.next].tolist() == [1, 2, 0]
    blocks[1] = blocks[0][:4]
    write(tmp_path / "parts", manifest)
    with pytest.raises(DataError, match="loses a row"):
        store.load(tmp_path / "parts")


@pytest.mark.devices(*COMPILED)
def test_empty_tables_unset_keys_and_subclasses(tmp_path, device):
    class Heavy(Nodes):
        pass

    store = waiting_store(device)
    for relation, size in ((Cells, 0), (Heavy, 3), (Links, 2)):
        store.add(relation, size)
    store[Cells.stress], store[charge], store[Links.tail], _ = 0, 5, [2, 1], store[Links.head]
    store.save(tmp_path / "saved")
    other = waiting_store(device)
    other.load(tmp_path / "saved", Links, Heavy, Cells)
    assert (other[charge].tolist(), other[Links.tail].tolist()) == ([5, 5, 5], [2, 1])
    assert other[Cells.stress].shape == (0, 0, 2, 2)
    with pytest.raises(DataError, match="never loaded"):
        collect(other.all(Heavy))


@pytest.mark.devices(*COMPILED)
def test_going_back_keeps_sets_rows_and_graphs(path, device):
    store, later = filled(eager_store(device)), Global(Float32, 3)
    nodes, graph = store.all(Nodes), Graph(store)
    some, link = nodes.where(np.array([True, False, False, True])), store.all(Links)[2]
    graph.call(store.__setitem__, charge, [10, 20, 30, 40])
    graph.call(collect, some)
    store[Links.tail], store[later], store[clock] = 1, 9, 0
    graph.run()
    collect(nodes)
    store.load(path)
    assert contents(store) == contents(filled())
    assert (store[later], store[Nodes.unused].any()) == (3, False)
    assert store.all(Nodes) is nodes
    assert link.tail == nodes[3]
    graph.run()
    assert store[Nodes.unused].tolist() == [60, 0, 0, 40]


@pytest.mark.devices(*COMPILED)
def test_loans_and_graphs(path, device):
    store = filled(eager_store(device))
    with store.borrow(charge) as array:
        array[:] = 8
        with pytest.raises(DataError, match="borrowed"):
            store.load(path)
        store.save(path)
    assert loaded(path)[charge].tolist() == [8] * 4
    with pytest.raises(StagingError, match="cannot be part of a graph"):
        Graph(store).call(store.save, path)


def made():
    weight = Field(Nodes, Float32)
    first, second = Global(Float32), Global(Float32)
    return weight, first, second


def test_fields_and_globals_made_in_a_function(path):
    store, old = filled(), made()
    store[old[2]], store[old[1]], store[old[0]] = 3, 2, 1
    store.save(path)
    new = made()
    with pytest.raises(DataError, match=r"'weight' of Nodes could be any of 2.*Pass"):
        loaded(path)
    assert [np.max(loaded(path, "cpu", *new)[x]) for x in new] == [1, 2, 3]
    store[old[0]] = 0
    store.load(path)
    assert store[old[0]].tolist() == [1] * 4
    del old
    assert [np.max(loaded(path)[x]) for x in new] == [1, 2, 3]
    with pytest.raises(DataError, match="holds nothing for"):
        loaded(path, "cpu", Global(Int8))
    del new
    gc.collect()  # in Python 3.13 the refusal leaves a cycle that holds them
    with pytest.warns(UserWarning, match="'weight' of Nodes.*has not made"):
        assert contents(loaded(path)) == contents(filled())
    weight = Field(Nodes, Float64)
    with pytest.raises(
        DataError, match="'weight' of Nodes holds float64 in the schema, but float32"
    ):
        loaded(path, "cpu", weight)


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_a_solvers_work_space_is_left_out(path, device):
    @kernel
    def double(n: Row[Nodes], u, v):
        v[n] = 2 * u[n]

    store, before, answer = filled(eager_store(device)), read(path), Field(Nodes, Float32)
    solver = conjugate_gradients(store, store.all(Nodes), double, answer, charge)
    solver.run()
    store.save(path)
    after = read(path)
    assert len(after["globals"]) == len(before["globals"])
    assert len(after["tables"][1]["fields"]) == len(before["tables"][1]["fields"]) + 1
    store.load(path)
    store[charge] = 6
    solver.run()
    assert store[answer].tolist() == [3] * 4


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a": Float32, "b": Int8}, "Things.b holds int8 in the schema, but float32.3. in the"),
        ({"a": Float32}, "Things.b is in the checkpoint, but not in the schema"),
        ({"a": Float32, "b": Vec3f, "c": Bool}, "Things.c is in the schema, but not in the"),
    ],
)
def test_it_says_which_field_differs(tmp_path, members, message):
    def things(members):
        annotations = {name: Field[Relation, kind] for name, kind in members.items()}
        return type("Things", (Relation,), {"__annotations__": annotations})

    store, other = Store(), Store()
    store.add(things({"a": Float32, "b": Vec3f}), 2)
    store.save(tmp_path / "saved")
    with pytest.raises(DataError, match=message):
        other.load(tmp_path / "saved", things(members))
    assert "empty" in repr(other)


def test_tables_that_differ(path):
    class Cells(Grid2):
        pass

    class Extra(Relation):
        pass

    small = Store()
    small.add(Nodes, 3)
    for store, relations, message in (
        (Store(), SCHEMA[:2], "has the table 'Links'. Pass"),
        (Store(), (*SCHEMA, Extra), "no table for Extra"),
        (Store(), (Cells, Nodes, Links), r"periodic=\(False, False\) in the schema"),
        (small, SCHEMA, r"Nodes has the shape \(3,\) in the store, but \(4,\)"),
    ):
        with pytest.raises(DataError, match=message):
            store.load(path, *relations)


@pytest.mark.slow
def test_any_damage_is_refused_and_changes_nothing(path):
    store, sound = filled(), path.read_bytes()
    store[charge] = 9
    before = contents(store)
    cuts = [sound[:n] for n in (*range(60), *range(60, len(sound), 97), len(sound) - 1)]
    places = (*range(16), *range(16, len(sound) - 40, 13), *range(len(sound) - 40, len(sound)))
    flips = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in places]
    for data in (*cuts, *flips, sound + b"\n", sound.replace(b"\n", b"\r\n")):
        path.write_bytes(data)
        with pytest.raises(DataError, match="saved"):
            store.load(path)
    for text in (b"[" * 100_000, b"9" * 10_000, b"\xff", b"[]"):
        write_text(path, [], text)
        with pytest.raises(DataError, match="damaged"):
            store.load(path)
    for bad in (path.parent, path.with_name("missing"), "", "a\0b", 3, None):
        with pytest.raises(DataError):
            store.load(bad)
    assert contents(store) == before


def spots(node, trail=()):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in items:
        yield (*trail, key)
        if isinstance(child, dict | list):
            yield from spots(child, (*trail, key))


@pytest.mark.slow
def test_a_forged_manifest_is_refused_or_harmless(path):
    sound, refused, expected = read(path), 0, contents(filled())
    forgeries = {int: [-1, 0, 2**31 - 100], str: ["soa"], list: [[]], bool: [True], dict: [7]}
    for *trail, last in spots({k: v for k, v in sound.items() if k != "blocks"}):
        for value in [None, *forgeries.get(type(reduce(getitem, [*trail, last], sound)), [0])]:
            manifest = copy.deepcopy(sound)
            reduce(getitem, trail, manifest)[last] = value
            write(path, manifest)
            try:
                with warnings.catch_warnings(action="ignore"):
                    store = loaded(path)
            except DataError:
                refused += 1
            else:
                assert trail[:1] != ["hints"] or contents(store) == expected
    assert refused > 200


def test_a_claim_of_many_rows_takes_no_memory(path):
    def inflate(table, *, has_values):
        manifest, rows = copy.deepcopy(sound), 2**31 - 100
        manifest["tables"][table].update(shape=[rows], parts=[{"rows": rows}])
        manifest["hints"]["tables"][table].update(order=None, fields=[])
        for field in () if has_values else manifest["tables"][table]["fields"]:
            field.pop("blocks", None)
        write(path, manifest)

    sound = read(path)
    tracemalloc.start()
    try:
        inflate(1, has_values=True)
        with pytest.raises(DataError, match=r"Nodes\.pos has the wrong number of values"):
            loaded(path)
        inflate(1, has_values=False)
        assert loaded(path)[Links.tail].tolist() == VALUES[Links.tail]
        sound["tables"][0].update(shape=[2**20, 0], parts=[{"rows": 0}])
        sound["blocks"][sound["tables"][0]["fields"][0]["blocks"][0]] = b""
        inflate(1, has_values=False)
        loaded(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_forged_blocks_are_refused(path):
    sound = read(path)
    order, links = sound["hints"]["tables"][2]["order"], sound["tables"][2]["fields"]
    home = next(f for f in sound["tables"][1]["fields"] if f["name"] == "home")["blocks"][0]
    ids = np.frombuffer(sound["blocks"][order], "<i4")
    for block, data, message in (
        (links[1]["blocks"][0], np.array([0, 1, 2, 2, 4], "<i4"), "leads to no row"),
        (links[1]["blocks"][0], np.array([0, 1, 2, 2, -2], "<i4"), "leads to no row"),
        (order, np.where(ids == 1, 2, ids), "loses a row"),
        (home, np.r_[np.zeros(16, "u1"), np.full(4, 2, "u1")], "neither true nor false"),
    ):
        manifest = copy.deepcopy(sound)
        manifest["blocks"][block] = data.tobytes()
        write(path, manifest)
        with pytest.raises(DataError, match=message):
            loaded(path)


def test_a_hint_that_the_keys_belie_is_ignored(path):
    def retie(manifest):
        block = manifest["tables"][2]["fields"][0]["blocks"][0]
        manifest["blocks"][block] = np.array([0, 0, 3, 1, 0], "<i4").tobytes()

    rewrite(path, retie)
    store = loaded(path)
    collect(store.all(Nodes))
    assert store[Nodes.unused].tolist() == [7, 3, 0, 3]


def test_a_later_format_is_refused(path):
    rewrite(path, lambda manifest: manifest["requires"].append("compression"))
    with pytest.raises(DataError, match="'compression', which a later release"):
        loaded(path)
    path.write_bytes(path.read_bytes().replace(b"\0\1\0\0\0", b"\0\2\0\0\0", 1))
    with pytest.raises(DataError, match="version 2"):
        loaded(path)


def test_a_failed_save_leaves_only_the_earlier_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    sound = path.read_bytes()
    for bad in (path.parent, path.with_name("missing") / "saved"):
        with pytest.raises(DataError, match="cannot save"):
            Store().save(bad)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DataError, match="No space left"):
        Store().save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (sound, [path])


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and signals")
def test_a_save_follows_a_link_and_keeps_the_mode(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    Store().save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert read(path)["tables"] == []


SAVER = """
import hashlib, sys, time
from relalg import Field, Float64, Relation, Store
class Big(Relation):
    a: "Field[Big, Float64]"
    b: "Field[Big, Float64]"
store = Store("python")
store.add(Big, 100_000)
store[Big.a] = store[Big.b] = 1
begun, sha256 = [], hashlib.sha256
def stall(*data):  # between the first block and the second
    if begun:
        print("writing", flush=True)
        time.sleep(100)
    begun.append(True)
    return sha256(*data)
hashlib.sha256 = stall
store.save(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and signals")
def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_whole(path):
    with subprocess.Popen([sys.executable, "-c", SAVER, path], stdout=subprocess.PIPE) as child:
        said = child.stdout.readline()
        child.kill()
    assert (said, child.returncode) == (b"writing\n", -signal.SIGKILL)
    (partial,) = path.parent.glob(".*.partial")
    assert partial.stat().st_size >= 800_000
    assert contents(loaded(path)) == contents(filled())
    with pytest.raises(DataError, match="cut short"):
        loaded(partial)
