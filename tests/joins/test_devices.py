"""What differs between devices: lanes, threads, waiting, sizes that users meet, and NVRTC."""

from __future__ import annotations

import itertools
import signal

import numpy as np
import pytest
from support.cuda import ARCHITECTURES, need_nvrtc
from support.devices import EACH_WIDTH, GPUS, driver_of, eager_store
from support.joins import (
    UNIT,
    Balls,
    Found,
    Tiles,
    Touches,
    add_balls,
    brute_force,
    check_find,
    find,
    on_cpu,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int8,
    Int32,
    Int64,
    KernelError,
    Mat4f,
    Relation,
    Row,
    Store,
    argmin,
    emit,
    join,
    merge,
    row_id,
    trace,
)
from relalg.backends.cuda import nvrtc, printer
from relalg.spatial import log

small, flag, double = Field(Balls, Int8), Field(Balls, Bool), Field(Balls, Float64)
matrix, wide, best = Field(Balls, Mat4f), Field(Balls, Int64), Field(Balls, Float32)
total = Global(Int64)


@join
def link(a, b):
    if row_id(b) - row_id(a) in (1, 3) and row_id(a) % 3:
        row = emit(Touches)
        row.a, row.b = a, b


@join
def busy(a, b):
    """Its lanes part ways, and it reads more than is carried beside an index."""
    if not touching(a, b) or (flag[a] and flag[b]):
        return
    n = Int64(abs(small[a])) + 1
    while n != 1:
        if n == Int64(small[b]):
            break
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        wide[a] += 1
    for t in b.firsts:
        if not flag[t.b]:
            wide[t.b] += n << 33
    total.value += Int64(trace(matrix[a] @ matrix[b])) + Int64(double[a] - double[b])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "traversal"),
    [
        *zip(EACH_WIDTH, ("ranges3", "scan", "point-range3"), strict=True),
        *[(device, "box3") for device in ("cpu", *GPUS)],
    ],
)
def test_a_body_with_loops_and_many_loads(device, traversal):
    (store, balls), rng = world(device, 150, Touches), np.random.default_rng(1)
    store[small] = smalls = rng.integers(-20, 20, 150)
    store[flag] = flags = rng.random(150) < 0.3
    store[matrix] = matrices = rng.integers(-5, 5, (150, 4, 4))
    store[double] = 2.0**40 + np.arange(150)
    link(balls, balls)
    using(busy, traversal)(balls, balls)
    wides, expected = np.zeros(150, np.int64), 0
    for a, b in brute_force(store, balls, balls):
        if not (flags[a] and flags[b]):
            n = abs(int(smalls[a])) + 1
            while n not in (1, smalls[b]):
                n, wides[a] = 3 * n + 1 if n % 2 else n // 2, wides[a] + 1
            for c in (b + 1, b + 3) if b % 3 else ():
                if c < 150 and not flags[c]:
                    wides[c] += n << 33
            expected += np.trace(matrices[a] @ matrices[b]) + a - b
    np.testing.assert_array_equal(store[wide], wides)
    assert store[total] == expected


@pytest.mark.sampled
@pytest.mark.devices("cpu", *GPUS)
@pytest.mark.parametrize("traversal", ["box3", "ranges3", "point-range3"])
@pytest.mark.long
def test_many_rows_in_an_ordinary_store(device, traversal):
    """Balls on a lattice, where each touches those at the six places next to it."""
    count, rng = 70_000, np.random.default_rng(0)
    places = np.transpose(np.unravel_index(rng.permutation(50**3)[:count], (50,) * 3))
    ids = np.full((51,) * 3, -1)
    ids[*places.T] = np.arange(count)
    others = np.concatenate([ids[*(places + step).T] for step in np.eye(4, 3, dtype=int)])
    ends = np.sort([np.tile(np.arange(count), 4), others], axis=0)[:, others >= 0]
    store = Store(device)
    balls, _ = store.add(Balls, count), store.add(Found)
    store[Balls.pos], store[Balls.radius] = (places - 25) * 4 * UNIT, 2 * UNIT
    using(find, traversal)(balls, balls)
    np.testing.assert_array_equal([store[Found.a], store[Found.b]], ends[:, np.lexsort(ends[::-1])])


@on_cpu
@pytest.mark.parametrize("traversal", ["scan", "box3", "ranges3"])
def test_a_search_stops_once_memory_is_full(device, traversal, monkeypatch):
    """To go through all of these pairs would take minutes."""
    store = Store(device)
    balls, _ = store.add(Balls, 500_000), store.add(Found)
    monkeypatch.setattr(log, "memory", lambda: 10**8)
    with pytest.raises(DataError, match="memory holds"):
        using(find, traversal)(balls, balls)


@on_cpu
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs an alarm")
def test_ctrl_c_stops_a_scan_and_keeps_the_output(device):
    store = Store(device)
    balls, _ = store.add(Balls, 2_000_000), store.add(Found)
    store[Balls.pos] = np.arange(len(balls))[:, None]
    few = balls.where(balls.ids() < 3)
    find(few, few)
    handler = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.7)
        with pytest.raises(KeyboardInterrupt):
            find(balls, balls)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert rows_of(store, Found.a, Found.b) == [(0, 0), (1, 1), (2, 2)]
    check_find(store, find, few, few)


@pytest.mark.devices(*GPUS)
def test_a_failure_keeps_the_output_on_a_gpu_that_does_not_wait(device):
    @join
    def checked(a, b):
        emit(Found).a = 6 // b.count

    store = eager_store(device, synchronous=False)
    balls, _ = store.add(Balls, 2), store.add(Found)
    store[Balls.count] = [2, 3]
    checked(balls, balls)
    store[Balls.count] = [0, 1]
    with pytest.raises(KernelError, match=r"Balls\[0\] and Balls\[0\]"):
        checked(balls, balls)
    assert store[Found.a].tolist() == [3, 2, 2]


class Stains(Relation, primary_key=("tile", "ball")):
    tile: Field[Stains, Row[Tiles]]
    ball: Field[Stains, Row[Balls]]
    age: Field[Stains, Int32]


@join
def stain(tile, ball):
    if touching(tile, ball):
        merge(Stains)[0].age += 1
        with argmin(best, ball, -Float32(row_id(tile))):
            ball.count = row_id(tile)


@on_cpu
def test_a_merge_and_an_argmin_between_a_grid_and_a_table(device):
    store, balls = world(device, 30, Stains)
    tiles = add_balls(store, Tiles, (7, 5), np.random.default_rng(1))
    for traversal in "scan", "ranges3":
        using(stain, traversal)(tiles, balls)
    pairs = brute_force(store, tiles, balls)
    cells = np.reshape(store[Stains.tile], (len(pairs), -1)).tolist()
    assert cells in ([[a] for a, _ in pairs], [[*divmod(a, 5)] for a, _ in pairs])
    assert rows_of(store, Stains.ball, Stains.age) == [(b, 2) for _, b in pairs]
    last = {b: a for a, b in pairs}
    assert store[Balls.count].tolist() == [last.get(b, 0) for b in range(30)]


@pytest.mark.slow
@pytest.mark.cuda
def test_nvrtc_compiles_what_joins_launch(monkeypatch):
    need_nvrtc()
    driver, shaders = driver_of("cuda"), {}
    launch = driver.launch

    def spy(dispatch, *args, **kwargs):
        shaders[dispatch.shader] = None
        return launch(dispatch, *args, **kwargs)

    monkeypatch.setattr(driver, "launch", spy)
    store, balls = world("cuda", 100, Found, Stains)
    tiles = add_balls(store, Tiles, (4, 4), np.random.default_rng(1))
    check_find(store, using(find, "box3"), balls, balls)
    using(stain, "ranges3")(tiles, balls)
    stain(tiles, balls)
    sources = set(map(printer.source, shaders))
    assert len(sources) > 15
    for source, architecture in itertools.product(sources, ARCHITECTURES):
        assert nvrtc.usage(source, architecture).spilled == 0
