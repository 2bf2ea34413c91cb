"""Checkpoints of stores that have output tables."""

import numpy as np
import pytest
from support.beads import REACHES, Beads, Links, count, fill, link, pairs, pull, track
from support.devices import GPUS, eager_store, waiting_store

from relalg import DataError, Field, Float32, Graph, Row, Store, argmin, join, kernel, row_id

FIELDS = Links.a, Links.b, Links.age, Links.gap, Beads.force, Beads.x


@kernel
def drift(p: Row[Beads]) -> None:
    p.x += p.force / 4096
    p.force = 0.0


def steps(store, reaches):
    beads = store.all(Beads)
    for reach in reaches:
        drift(beads)
        track(beads, beads, reach)
        pull(store.all(Links))
    return [store[field].tolist() for field in FIELDS]


@pytest.mark.slow("python")
@pytest.mark.sampled
@pytest.mark.parametrize("target", ["no tables", "never joined", "larger", "smaller"])
def test_a_restarted_run_goes_on_as_an_uninterrupted_one(device, target, tmp_path):
    store, _, _ = fill(eager_store(device))
    steps(store, [12.5, 3.5, 4.5])
    store.save(tmp_path / "run")
    other = eager_store(device)
    if target != "no tables":
        fill(other)
        steps(other, {"never joined": [], "larger": [30.5], "smaller": [1.5]}[target])
    other.load(tmp_path / "run", Beads, Links)
    assert steps(other, []) == steps(store, [])
    got, wanted = (steps(each, [5.5, 12.5, 6.5]) for each in (other, store))
    if device in GPUS:  # atomic sums come in any order
        got[3:] = [pytest.approx(values, abs=1e-3) for values in got[3:]]
    assert got == wanted
    assert max(wanted[2]) == 6


def test_a_checkpoint_goes_from_one_device_to_another(device, tmp_path):
    stores = [fill(waiting_store(each))[0] for each in (device, "python", device)]
    for i, store in enumerate(stores):
        if i:
            store.load(tmp_path / "run")
        track(store.all(Beads), store.all(Beads), 1.5 + i)
        store.save(tmp_path / "run")
    a, b = pairs(3.5)
    assert stores[-1][Links.age].tolist() == (4 - (b - a)).tolist()


def test_loading_replaces_the_rows_for_graphs_and_snapshots(device, tmp_path):
    store, beads, links = fill(waiting_store(device))
    graph, scratch = Graph(store), Field(Links, Float32)
    graph.call(store.__setitem__, count, 0)
    graph.call(pull, links)
    store.save(tmp_path / "0.5")
    for reach in REACHES[:2]:
        link(beads, beads, reach)
        store.save(tmp_path / str(reach))
    for reach in (12.5, 3.5, 0.5, 12.5):
        store[scratch] = 1
        some, few = links.where(np.ones(len(links), bool)), beads.where(np.ones(len(beads), bool))
        had_rows = len(some) > 0
        store.load(tmp_path / str(reach))
        graph.run()
        assert store[count] == len(links) == len(store[scratch]) == len(pairs(reach)[0])
        assert len(few) == len(beads)
        if had_rows:
            with pytest.raises(DataError, match="replaced"):
                len(some)
        else:  # it has lost none
            assert len(some) == 0


def test_other_tables_must_still_fit(tmp_path):
    store, beads, _ = fill(Store())
    link(beads, beads, 2.5)
    store.save(tmp_path / "run")
    other, beads, links = fill(Store(), 9)
    link(beads, beads, 1.5)
    row = links[2]
    with pytest.raises(DataError, match="Beads has the shape"):
        other.load(tmp_path / "run")
    assert (len(links), row.gap) == (8, 1)


def test_the_scratch_of_an_argmin_is_not_saved(tmp_path):
    @join
    def closest(p: Row[Beads], c: Row[Links]) -> None:
        with argmin(Beads.force, p, abs(c.a.x - p.x)):
            p.total = row_id(c)

    store, beads, links = fill(Store())
    link(beads, beads, 1.5)
    store[Beads.force], store[Beads.total] = 9, 0
    store.save(tmp_path / "before")
    closest(beads, links)
    store.save(tmp_path / "after")
    text = (tmp_path / "after").read_bytes()
    assert b"Beads" in text
    assert b"least" not in text
    assert b"tie" not in text.replace(b"patience", b"")
    store.load(tmp_path / "before")
    closest(beads, links)
    assert store[Beads.total].tolist() == [*range(39), 38]
