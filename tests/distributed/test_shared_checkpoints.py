"""A checkpoint holds the same, whatever the number of ranks that write it or read it."""

import errno
import os
import tracemalloc
import warnings

import numpy as np
import pytest
from support import checkpoints, crew
from support.devices import eager_store
from support.seeds import seeds
from support.trusses import (
    SCHEMA,
    Bars,
    Joints,
    assert_same,
    gather,
    on_first,
    refusal,
    step,
    truss,
)
from support.worlds import World

from relalg import DataError, DeviceError, Field, Graph, Int64, SchemaError, Store
from relalg.domains import remesh


@pytest.mark.smoke
@pytest.mark.parametrize("joints", [2, 70])
def test_it_restarts_on_any_number_of_ranks(comm, tmp_path, joints):
    store, oracle = truss(comm, joints=joints), truss(joints=joints)
    step(store)
    step(oracle)
    store.save(tmp_path / "run")
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]
    assert len(checkpoints.read(tmp_path / "run")["tables"][1]["parts"]) == comm.size
    fewer = comm.Split(comm.rank > 0)
    resumed = [Store("python", comm=each) for each in (comm, fewer, None)]
    for each in resumed:
        each.load(tmp_path / "run", *SCHEMA)
        assert_same(each, oracle)
    step(oracle)
    for each in (store, *resumed):
        step(each)
        assert_same(each, oracle)


@pytest.mark.ranks(3)
def test_one_process_and_ranks_read_each_other_on_the_cpu(comm, tmp_path):
    alone, store = truss(joints=70, device="cpu"), Store(comm=comm)
    step(alone)
    on_first(comm, alone.save, tmp_path / "run")
    store.load(tmp_path / "run", *SCHEMA)
    step(store)
    step(alone)
    store.save(tmp_path / "run")
    (again := Store()).load(tmp_path / "run", *SCHEMA)
    assert_same(again, alone)


@pytest.mark.ranks(1, 3)
def test_what_was_made_before_a_load_still_works(comm, tmp_path):
    on_first(comm, truss(seed=1).save, tmp_path / "run")  # with other keys, and no totals
    stores, ranks = [truss(comm), truss()], np.arange(11) * 7 % comm.size
    stores[0].partition(Joints, ranks)
    for store in stores:
        some, row = store.all(Joints).where(np.arange(11) % 3 == 0), store.all(Bars)[5]
        graph = Graph(store)
        graph.call(store.__setitem__, Joints.load, np.arange(11))
        graph.call(step, store)
        graph.run()
        gather(some)
        store.load(tmp_path / "run")
        assert_same(store, truss(seed=1))
        gather(some)
        graph.run()
        step(store)
        assert row.head.total == store[Joints.total][store[Bars.head][5]]
    assert_same(*stores)
    assert stores[0].owned(Joints).ids().tolist() == np.flatnonzero(ranks == comm.rank).tolist()


@pytest.mark.ranks(2)
def test_keys_that_were_never_set_are_unset_again(comm, tmp_path):
    blank, store = Store("python", comm=comm), truss(comm)
    for relation, size in zip(SCHEMA, [(3, 4), 11, 22], strict=True):
        blank.add(relation, size)
    blank.save(tmp_path / "run")
    tables = checkpoints.read(tmp_path / "run")["tables"]
    assert not any("blocks" in field for table in tables for field in table["fields"])
    step(store)
    store.load(tmp_path / "run")
    assert_same(store, blank)
    assert "never loaded" in refusal(comm, step, store)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("joints", [6, 15])
def test_an_edited_table_takes_its_saved_size(comm, tmp_path, joints):
    oracle, store = truss(joints=joints), truss(comm)
    oracle.append(Joints, 1)
    oracle.append(Bars, 1, {Bars.tail: 0, Bars.head: joints})
    on_first(comm, oracle.save, tmp_path / "run")
    store.partition(Joints, np.arange(11) % 3)
    step(store)
    row = store.all(Joints)[0]
    store.load(tmp_path / "run")
    assert "deleted or replaced" in refusal(comm, lambda: row.load)
    step(store)
    step(oracle)
    assert_same(store, oracle)
    ids = store.owned(Joints).ids()
    assert ids[ids < 11].tolist() == list(range(comm.rank, min(11, joints + 1), 3))


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_damage_to_any_block_is_found_by_all(comm, tmp_path):
    path, store = tmp_path / "run", truss(comm)
    truss(comm, seed=1).save(path)
    data = path.read_bytes()
    sizes = [len(block) for block in checkpoints.read(path)["blocks"]]
    for end in np.cumsum(list(filter(None, sizes))) + len(checkpoints.HEADER):
        on_first(comm, path.write_bytes, data[: end - 1] + bytes([data[end - 1] ^ 1]) + data[end:])
        assert "it is damaged" in refusal(comm, store.load, path)
    on_first(comm, path.write_bytes, data[:-9])
    assert "cut short" in refusal(comm, store.load, path)
    assert "No such file" in refusal(comm, store.load, tmp_path / "none")
    assert_same(store, truss())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("table", "field", "last"),
    [(1, None, 0), (1, None, 11), (1, None, -1), (2, 0, 11), (2, 0, -2), (1, 2, 2**30)],
)
def test_bad_values_under_sound_checksums(comm, tmp_path, table, field, last):
    def spoil(manifest):
        entry = manifest["tables"][table]
        block = entry["parts"][1]["ids"] if field is None else entry["fields"][field]["blocks"][1]
        manifest["blocks"][block] = manifest["blocks"][block][:-4] + np.int32(last).tobytes()

    path, store = tmp_path / "run", Store("python", comm=comm)
    truss(comm).save(path)
    on_first(comm, checkpoints.rewrite, path, spoil)
    alone = refusal(comm, Store("python").load, path, *SCHEMA)
    assert refusal(comm, store.load, path, *SCHEMA).splitlines()[0] == alone
    assert Joints not in store


@pytest.mark.ranks(2)
def test_what_does_not_fit_is_refused_as_in_one_process(comm, tmp_path):
    path, store = tmp_path / "run", truss(comm)
    truss(comm, joints=5).save(path)
    assert refusal(comm, store.load, path) == refusal(comm, truss().load, path)
    assert "Pass that relation" in refusal(comm, Store("python", comm=comm).load, path, Joints)
    refusal(comm, store.load, path, 3, kind=SchemaError)
    for call in (store.load, store.save):
        assert "different data" in refusal(comm, call, tmp_path / str(comm.rank))
        assert "needs the path" in refusal(comm, call, path if comm.rank else None)
    with store.borrow(Joints.load):
        assert "borrowed" in refusal(comm, store.load, path)
    assert_same(store, truss())


@pytest.mark.ranks(2)
def test_outside_fields_must_be_on_all_ranks(comm, tmp_path):
    def saved():
        store = truss(comm)
        paint = Field(Joints, Int64)
        store[paint] = 3
        store.save(tmp_path / "run")

    saved()
    store = truss(comm, seed=1)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="paint"):
        store.load(tmp_path / "run")
    if comm.rank:
        paint = Field(Joints, Int64)
    assert "different outside fields" in refusal(comm, store.load, tmp_path / "run")
    assert_same(store, truss(seed=1))
    paint = Field(Joints, Int64)
    store.load(tmp_path / "run")
    assert store[paint].tolist() == [3] * 11


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("rank", "name"), [(0, "fsync"), (2, "fsync"), (0, "replace")])
def test_one_ranks_failure_leaves_the_earlier_file(comm, tmp_path, rank, name):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, store = tmp_path / "run", truss(comm)
    store.save(path)
    earlier = path.read_bytes()
    step(store)
    with pytest.MonkeyPatch.context() as patch:
        if comm.rank == rank:
            patch.setattr(os, name, full)
        text = refusal(comm, store.save, path)
    assert text.startswith(f"cannot save {path}: No space left on device")
    assert f"on rank {rank}" in text
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]
    assert path.read_bytes() == earlier
    assert "No such file" in refusal(comm, store.save, tmp_path / "none" / "run")
    store.save(path)


@pytest.mark.ranks(2)
def test_ranks_that_see_different_files_are_told(comm, tmp_path):
    (own := tmp_path / str(comm.rank)).mkdir()
    truss(seed=comm.rank).save(own / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(own)
        with pytest.raises(DataError, match="different files"):
            truss(comm).load("run")


KILLED = """
import os, signal, sys
from mpi4py import MPI
from support.trusses import truss

store = truss(MPI.COMM_WORLD, seed=1)
if MPI.COMM_WORLD.rank == 1:
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
store.save(sys.argv[1])
"""


@pytest.mark.slow
def test_a_kill_leaves_the_earlier_file(tmp_path):
    truss().save(tmp_path / "run")
    earlier = (tmp_path / "run").read_bytes()
    status, printed = crew.run_script(2, "-c", KILLED, tmp_path / "run")
    assert status != 0
    assert list(tmp_path.glob(".run.*.partial")), printed
    assert (tmp_path / "run").read_bytes() == earlier


@pytest.mark.ranks(4)
def test_no_rank_holds_a_whole_field(comm, tmp_path):
    count, wide = 60_000, Field(Joints, tuple[(Int64,) * 16])
    store, resumed = Store("python", comm=comm), Store("python", comm=comm)
    store.add(Joints, count)
    ids = store.owned(Joints).ids()
    store.load_part(wide, ids, ids[:, None] + np.arange(16))
    tracemalloc.start()
    try:
        store.save(tmp_path / "run")
        resumed.load(tmp_path / "run", Joints, wide)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * count * 16 * 8
    assert np.array_equal(resumed.read_part(wide, ids), ids[:, None] + np.arange(16))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", seeds(2))
def test_generated_programs_go_back_and_on_again(comm, tmp_path, seed):
    (own := tmp_path / str(comm.rank)).mkdir()
    world = World(11000 + seed, own, 3)
    store, oracle = world.fill(Store("python", comm=comm)), world.fill(Store("python"))
    for kernel, relation in list(world.kernels.items()):
        try:
            kernel.explain(store.all(relation), 0, 0.0, code="ir")
        except DeviceError:  # an unbounded walk
            del world.kernels[kernel]
    steps = world.steps(8)
    for each in steps[:5]:
        each(store)
        each(oracle)
    store.save(tmp_path / "run")
    for each in steps[5:]:
        each(store)
    store.load(tmp_path / "run")
    world.assert_equal(store, oracle, "after the load")
    for each in steps:
        each(store)
        each(oracle)
    world.assert_equal(store, oracle, "at the end")


@pytest.mark.ranks(2)
@pytest.mark.devices("cpu", "wgpu", "cuda")
def test_a_compiled_store_goes_back(comm, tmp_path, device):
    store, oracle = eager_store(device, comm=comm), truss()
    on_first(comm, oracle.save, tmp_path / "run")
    store.load(tmp_path / "run", *SCHEMA)
    store.pin_layout(Joints, "aos")
    step(store)
    store.save(tmp_path / "run")
    step(store)
    store.load(tmp_path / "run")
    step(store)
    step(oracle)
    step(oracle)
    assert_same(store, oracle)


@pytest.mark.ranks(2)
def test_a_view_is_refused(comm, tmp_path):
    class V(remesh.Vertices["E", "T"]): ...

    class E(remesh.Edges[V]): ...

    class T(remesh.Tris[V]): ...

    alone, store = Store("python"), Store("python", comm=comm)
    remesh.EditableMesh(alone, (V, E, T), np.eye(3), [[0, 1, 2]])
    on_first(comm, alone.save, tmp_path / "run")
    assert "one rank" in refusal(comm, store.load, tmp_path / "run", V, E, T, kind=DeviceError)
    assert V not in store


@pytest.mark.ranks(2)
def test_a_joins_output_loads_as_a_table_and_is_saved_as_an_output(comm, tmp_path):
    path, store, oracle = tmp_path / "run", truss(comm), truss(seed=1)
    on_first(comm, oracle.save, path)
    on_first(comm, checkpoints.rewrite, path, lambda m: m["tables"][2].update(output=True))
    store.load(path)
    step(store)
    step(oracle)
    assert_same(store, oracle)
    store.save(path)
    assert checkpoints.read(path)["tables"][2]["output"]
