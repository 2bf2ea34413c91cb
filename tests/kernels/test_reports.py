"""`kernel.explain` and `store.profile`."""

import pytest
from support.devices import GPUS, cpu_store
from support.items import SIZE, Items, add, double, fill, pull, push

from relalg import DataError, DeviceError, Graph, Store


def test_explain_tells_effects_stencil_layout_and_strategy():
    store = cpu_store(8, threads=2, scatter="owners")
    text = push.explain(fill(store)[1])
    assert text.startswith(f"push over {SIZE} rows of Ties, on cpu\n")
    for part in [
        "Items.y: reduces it with + on another row",
        "own row -> Ties.head",
        "Items.x: a plain array",
        "scatter       owners",
        "vector width  8 lanes",
        "threads       2 of 2",
    ]:
        assert part in text
    assert not store[Items.y].any()


def test_explain_shows_sliced_storage():
    assert "Ties: sliced by the inverse of Ties.tail" in pull.explain(fill(Store())[0])


def test_explain_gives_code():
    items, _ = fill(Store())
    assert "store Items.x" in add.explain(items, code="ir")
    assert "fadd" in add.explain(items, code="llvm")
    assert "rows:" in add.explain(items, 1.0, code="assembly")
    with pytest.raises(DataError, match="code is"):
        add.explain(items, code="c")
    with pytest.raises(DeviceError, match='Ask for "ir"'):
        add.explain(fill(Store("python"))[0], code="llvm")


@pytest.mark.devices("python", "cpu")  # a GPU times a whole command list
def test_a_profile_counts_launches_and_bytes(device):
    store = Store(device)
    (items, ties), graph = fill(store), Graph(store)
    add(items, 1)
    with graph.repeat(3):
        graph.call(add, items, 1)
        graph.call(push, ties)
    graph.run()
    profile = store.profile(reset=True)
    assert {name: timing.launches for name, timing in profile.items()} == {"add": 4, "push": 3}
    assert profile["add"].bytes == 4 * SIZE * (8 + 8)
    assert profile["push"].bytes == 3 * SIZE * (4 + 4 + 8 + 2 * 8)
    assert [line.split()[0] for line in str(profile).splitlines()] == ["kernel", *profile]
    assert not store.profile()
    double(items)
    assert list(store.profile()) == ["double"]


@pytest.mark.devices(*GPUS)
@pytest.mark.parametrize("synchronous", [False, True])
def test_a_gpus_profile_counts_a_command_list_as_one_launch(device, synchronous):
    store = Store(device, synchronous=synchronous)
    (items, ties), graph = fill(store), Graph(store)
    add(items, 1)
    add(items, 1)
    with graph.repeat(3):
        graph.call(add, items, 1)
        graph.call(push, ties)
    graph.run()
    profile = store.profile(reset=True)
    assert {name: timing.launches for name, timing in profile.items()} == {"add": 2, "add, push": 1}
    assert profile["add"].bytes == 2 * SIZE * (8 + 8)
    assert profile["add, push"].bytes == 3 * SIZE * (8 + 8) + 3 * SIZE * (4 + 4 + 8 + 2 * 8)
    assert (profile["add"].seconds > 0) == synchronous
    assert not store.profile()
