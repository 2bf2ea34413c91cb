"""Random edits, among kernels, loads and reads, leave a store equal to a model in plain Python."""

import dataclasses

import numpy as np
import pytest
from support import webs
from support.devices import GPUS, eager_store
from support.seeds import seeds
from support.webs import Arcs, Links, ModelError, Nodes, assert_same

from relalg import DataError, Store, proofs, row_id
from relalg.algebra.sets import data_of
from relalg.edits import edit_phase
from relalg.runtime.context import context_of

TABLES = {
    "sprout": Nodes,
    "remove": Nodes,
    "adopt": Nodes,
    "hash_queries": Nodes,
    "subdivide": Links,
    "merge": Arcs,
    "squash": Arcs,
    "annotate": Arcs,
}


@pytest.fixture(autouse=True)
def one_operation_is_undecided(monkeypatch):
    """So that its faults are found only as it runs. For any other, the warning is an error."""
    prove = proofs.prove
    monkeypatch.setattr(
        proofs,
        "prove",
        lambda script, *rest: (
            "unasked" if script.program.name == "squash" else prove(script, *rest)
        ),
    )


pytestmark = pytest.mark.filterwarnings("ignore:squash could be neither")


class Walk:
    def __init__(self, store, seed, count):
        self.store, self.rng = store, np.random.default_rng(seed)
        self.model = webs.fill(store, self.rng, count)
        self.edits, self.held = 0, {}
        self.hold()

    def primed(self):
        """Ask for every list at the start, since each new one has all operations compiled again."""
        for verb, table in TABLES.items():
            rows = self.store.all(table)
            getattr(webs, verb).each(rows - rows, *self.arguments(verb)[1])
        return self

    def rows(self, table):
        return self.model.nodes if table is Nodes else self.model.links

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def hold(self):
        """Take rows for later calls. Those stay in use as they are moved and deleted."""
        for table in (Nodes, Links, Arcs):
            names = self.model.names(table)
            for i in self.rng.permutation(len(names))[:8]:
                self.held[table, names[i]] = self.store.all(table)[i]
        self.held = dict(list(self.held.items())[-60:])

    def after_change(self):
        """An arc that goes and comes back is another row."""
        self.model.drop_notes()
        arcs = self.model.arcs()
        self.held = {k: row for k, row in self.held.items() if k[0] is not Arcs or k[1] in arcs}
        return arcs

    def arguments(self, verb):
        if verb == "adopt":
            alive = [(k, row) for (_, k), row in self.held.items() if k in self.model.nodes]
            return [(x,) for x in self.pick([*alive, (None, None)])]
        return (
            [(int(self.rng.integers(1, 90)),)] * 2 if verb in ("sprout", "annotate") else [()] * 2
        )

    def call(self, verb):
        table = TABLES[verb]
        if not (options := [(k, row) for (t, k), row in self.held.items() if t is table]):
            return
        (name, row), (ours, theirs) = self.pick(options), self.arguments(verb)
        run = getattr(webs, verb)
        if table is not Arcs and name not in self.rows(table):
            with pytest.raises(DataError, match="deleted"):
                run(row, *theirs)
            del self.held[table, name]
            return
        try:
            expected = getattr(self.model, verb)(name, *ours)
        except ModelError as error:
            with pytest.raises(error.args[0], match=error.args[1]):
                run(row, *theirs)
        else:
            assert run(row, *theirs) is expected
        self.edits += 1
        self.after_change()

    def each(self, verb, share):
        table, (ours, theirs) = TABLES[verb], self.arguments(verb)
        names, over = self.model.names(table), self.store.all(table)
        if share < 1:
            mask = self.rng.random(len(names)) < share
            names, over = [k for k, m in zip(names, mask, strict=True) if m], over.where(mask)
        count, outcome = self.model.each(verb, table, names, ours, self.after_change)
        with outcome:
            assert getattr(webs, verb).each(over, *theirs) == count
        self.edits += count

    def read(self):
        """Follow a key from a row in hand, which finds rows that were made a moment ago."""
        model = self.model
        for (table, name), row in list(self.held.items())[-20:]:
            if table is Links and name in model.links:
                assert row.weight == model.links[name].weight
                end = model.links[name].ends[1]
                self.held[Nodes, end] = row.ends[1]
                assert row.ends[1].tag == model.nodes[end].tag
        assert len(self.store.all(Nodes)) == len(model.nodes)
        assert len(self.store.all(Arcs)) == len(model.arcs())

    def query(self):
        nodes, links, arcs = (self.model.names(table) for table in (Nodes, Links, Arcs))
        for (table, name), row in self.held.items():
            if table is Nodes and name in self.model.nodes:
                assert row_id(row) == nodes.index(name)
                assert [links[row_id(x)] for x in row.links] == self.model.links_of(name)
                assert [nodes[row_id(x)] for x in row.children] == self.model.children(name)
                assert [arcs[row_id(x)] for x in row.arcs] == [x for x in arcs if x[1] == name]

    def kernels(self):
        model, store = self.model, self.store
        webs.gather(store.all(Nodes)), webs.weigh(store.all(Links))
        for k, n in model.nodes.items():
            n.tag = (n.tag + sum(model.links[x].weight for x in model.links_of(k))) % 97
        for link in model.links.values():
            link.weight = sum(model.nodes[end].tag for end in link.ends)

    def turn(self):
        webs.turn(self.store.all(Links))
        for link in self.model.links.values():
            link.ends = link.ends[::-1]
        len(self.store.all(Arcs))
        self.after_change()

    def rewire(self):
        webs.rewire(self.store, self.model, self.rng, 0.2)
        self.after_change()

    def stretch(self, size):
        """Some edits that tend towards `size` nodes, and then something else."""
        for _ in range(self.rng.integers(1, 5)):
            is_small = len(self.model.nodes) < size
            verbs = ["sprout", "subdivide"] if is_small else ["remove", "merge"]
            verb = self.pick([*verbs, *verbs, "hash_queries", "annotate", "adopt", "squash"])
            self.each(
                verb, self.pick([0.1, 0.3] if verb in ("remove", "merge", "adopt") else [0.4, 1])
            )
            for _ in range(self.rng.integers(12)):
                if len(self.model.nodes) > 4:
                    self.call(self.pick(list(TABLES)))
                if self.rng.random() < 0.2:
                    self.read()
        self.pick([self.query, self.kernels, self.kernels, self.turn, self.rewire, self.read])()
        assert_same(self.store, self.model)
        self.hold()

    def tide(self, *sizes):
        for size in sizes:
            is_rising = len(self.model.nodes) < size
            while (len(self.model.nodes) < size) == is_rising:
                self.stretch(size)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2))
def test_thousands_of_edits_through_growth_and_compaction(seed, monkeypatch):
    monkeypatch.setattr(
        edit_phase, "_MOST_TRANSACTIONS", 1000
    )  # after which they are numbered anew
    store = Store() if seed % 3 == 2 else eager_store("cpu")
    storage = context_of(store).storage
    storage.tuning = dataclasses.replace(storage.tuning, checks_proved=seed % 2 == 1)
    walk = Walk(store, seed, 30).primed()
    rows = data_of(store.all(Nodes)).rows
    walk.tide(450)
    most = rows.capacity
    walk.tide(20, 60, 20)
    assert rows.capacity < most
    assert walk.edits > 1000


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.devices("python", *GPUS)
def test_a_shorter_walk_on_other_devices(device, seed):
    walk = Walk(eager_store(device), seed, 10)
    if device == "python":
        walk.tide(20, 12)
    else:
        walk.primed().tide(300, 30)
    assert walk.edits > 30


@pytest.mark.slow
@pytest.mark.usefixtures("short_walks")
@pytest.mark.parametrize("seed", seeds(2))
def test_a_walk_in_which_most_rows_count_as_hubs(seed):
    store = eager_store("cpu")
    storage = context_of(store).storage
    storage.tuning = dataclasses.replace(storage.tuning, checks_proved=seed % 2 == 1)
    Walk(store, seed, 30).primed().tide(200, 20)
