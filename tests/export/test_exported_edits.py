"""Exported operations, views and invariants equal a model in plain Python."""

import numpy as np
import pytest
from support import webs
from support.devices import cpu_store
from support.seeds import seeds
from support.webs import Arcs, Links, Nodes

from relalg import DataError, EffectError, Store, VerificationError, export, operation, proofs

TABLES = {"sprout": Nodes, "remove": Nodes, "adopt": Nodes, "hash_queries": Nodes}
TABLES |= {"subdivide": Links, "merge": Arcs, "squash": Arcs, "annotate": Arcs}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    example = cpu_store()
    webs.fill(example, np.random.default_rng(0), 5)
    module, rows = export.Module("web", example), {t: example.all(t) for t in TABLES.values()}
    some = {table: every - every for table, every in rows.items()}
    module.name(made=webs.made, **{f"some_{table.__name__}": x for table, x in some.items()})
    for verb, table in TABLES.items():
        given = {"sprout": [0], "annotate": [0], "adopt": [None]}.get(verb, [])
        module.operation(verb, operation(getattr(webs, verb).__wrapped__), some[table], *given)
    module.operation("subdivide_all", webs.subdivide, rows[Links])
    module.operation("adopt_one", webs.adopt, rows[Nodes][0], None)
    for verb, table in ("gather", Nodes), ("weigh", Links), ("turn", Links):
        module.kernel(verb, getattr(webs, verb), rows[table])
    prove = proofs.prove
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            proofs, "prove", lambda x, y: "unasked" if x.program.name == "squash" else prove(x, y)
        )
        with pytest.warns(UserWarning, match="squash could be neither"):
            return export.load(module.write(tmp_path_factory.mktemp("web")))


class Walk:
    def __init__(self, library, seed, count):
        self.rng, example = np.random.default_rng(seed), Store("python")
        self.model = webs.fill(example, self.rng, count)
        self.store = library.store({"Nodes": count, "Links": count}, threads=1 + seed % 3)
        for field in Nodes.tag, Nodes.parent, Links.ends, Links.weight:
            self.store[field._column.name] = example[field]

    def after_change(self):
        self.model.drop_notes()
        return self.model.arcs()

    def each(self, verb, share):
        table, names = TABLES[verb], self.model.names(TABLES[verb])
        ids = np.flatnonzero(self.rng.random(len(names)) < share)
        self.store.choose(f"some_{table.__name__}", ids)
        ours = theirs = [int(self.rng.integers(1, 90))] * (verb in ("sprout", "annotate"))
        if verb == "adopt":
            theirs = [int(self.rng.integers(-1, len(names)))]
            ours = [[*names, None][theirs[0]]]
        count, outcome = self.model.each(
            verb, table, [names[i] for i in ids], ours, self.after_change
        )
        with outcome:
            assert self.store.run(verb, *theirs) == count

    def kernels(self):
        model = self.model
        self.store.run("gather"), self.store.run("weigh")
        for k, n in model.nodes.items():
            n.tag = (n.tag + sum(model.links[x].weight for x in model.links_of(k))) % 97
        for link in model.links.values():
            link.weight = sum(model.nodes[end].tag for end in link.ends)

    def turn(self):
        self.store.run("turn")
        for link in self.model.links.values():
            link.ends = link.ends[::-1]
        self.model.drop_notes()

    def check(self):
        for field, values in self.model.expected().items():
            assert self.store[field._column.name].tolist() == values, field
        assert self.store["made"] == self.model.made


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2))
def test_random_edits_through_growth_and_compaction(library, seed):
    walk = Walk(library, seed, 12)
    for size in 450, 20, 60:
        is_rising = len(walk.model.nodes) < size
        while (len(walk.model.nodes) < size) == is_rising:
            verbs = ["sprout", "subdivide"] if is_rising else ["remove", "merge"]
            for verb in walk.rng.choice([*verbs, *TABLES][: 2 + 8 * walk.rng.integers(2)], 2):
                is_thinning = verb in ("remove", "merge", "adopt", "squash")
                walk.each(verb, 0.15 if is_thinning else 0.5)
            walk.rng.choice([walk.kernels, walk.kernels, walk.turn])()
            walk.check()


@pytest.mark.slow
def test_one_row_a_whole_table_and_subsets_that_follow_their_rows(library):
    walk = Walk(library, 0, 6)
    store, model = walk.store, walk.model
    store["Nodes.tag"] = [0] * 6
    for node in model.nodes.values():
        node.tag = 0
    assert store.run("adopt_one", 4, 2) == model.adopt(5, 3) == 1
    store.choose("some_Nodes", [1])
    store.choose("some_Links", kept := [k - 7 for k in model.links if k not in model.links_of(2)])
    assert store.run("remove") == model.remove(2)
    assert store.run("subdivide") == sum(model.subdivide(k + 7) for k in kept) > 0
    assert store.run("subdivide_all") == sum(map(model.subdivide, list(model.links)))
    walk.check()
    with pytest.raises(DataError, match="some_Nodes had a row that has since gone"):
        store.run("remove")
    with pytest.raises(DataError, match="Nodes has no row 99"):
        store.run("adopt_one", 99, -1)
    with pytest.raises(EffectError, match="only its viewdef"):
        store["Arcs.tail"] = 0
    walk.check()


def test_loaded_data_is_checked_before_an_edit(library):
    store = library.store({"Nodes": 2, "Links": 2})
    with pytest.raises(DataError, match=r"Links.ends was never loaded"):
        store.run("subdivide_all")
    store["Links.ends"] = [[0, 1], [1, 1]]
    with pytest.raises(DataError, match="invariant does not hold: in ends_differ, on row 1"):
        store.run("subdivide_all")
    assert store.shape("Arcs") == (2,)
    store["Links.ends"] = [0, 1]
    assert store.shape("Arcs") == (1,)
    assert store.run("subdivide_all") == 2


def test_a_refuted_operation_is_not_exported(tmp_path):
    example = Store()
    webs.fill(example, np.random.default_rng(0), 5)
    module = export.Module("web", example)
    module.operation("squash", operation(webs.squash.__wrapped__), example.all(Arcs))
    with pytest.raises(VerificationError, match="squash"):
        module.write(tmp_path)
    assert not list(tmp_path.iterdir())
