"""Gradients of sweeps, against differences of plain loops over the rows in the same order."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.differences import assert_matches, least_memory

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Grid2,
    Neighbours,
    Query,
    Relation,
    Row,
    StagingError,
    Store,
    Vec2d,
    dot,
    gradient,
    index,
    kernel,
    length,
    sweep,
)


class Knots(Relation):
    pos: Field[Knots, Vec2d]
    x: Field[Knots, Float64]
    y: Field[Knots, Float64]
    links: Query[Knots, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Knots]]
    head: Field[Links, Row[Knots]]
    other: Field[Links, Row[Knots] | None]
    rest: Field[Links, Float64]
    force: Field[Links, Float64]


class Cells(Grid2):
    u: Field[Cells, Float64]
    f: Field[Cells, Float64]


loss, gain = Global(Float64), Global(Float64)
TAILS, HEADS = np.array([0, 1, 2, 3, 4, 0, 1, 4, 2]), np.array([1, 2, 3, 4, 0, 2, 3, 1, 0])


def net(device, tails=TAILS, heads=HEADS):
    store = Store(device)
    knots, links = store.add(Knots, max(*tails, *heads) + 1), store.add(Links, len(tails))
    store[Links.tail], store[Links.head] = tails, heads
    return store, knots, links


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.3, 1, shape)


@kernel
def measure(k: Row[Knots]) -> None:
    loss.value += k.pos.x * k.pos.y + k.x * k.x


@sweep
def project(link: Row[Links], softness: float) -> None:
    a, b = link.tail, link.head
    way = b.pos - a.pos
    change = (link.rest - length(way) - softness * link.force) / (a.y + b.y + softness * gain.value)
    link.force += change
    a.pos -= a.y * change * way / length(way)
    b.pos += b.y * change * way / length(way)


@pytest.mark.parametrize("is_tight", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_xpbd(device, is_tight):
    store, knots, links = net(device)
    order = project.order(links, 0.25)

    def model(pos, lightness, rest, force, scale):
        for i in np.tile(order, 5):
            a, b = TAILS[i], HEADS[i]
            size = np.linalg.norm(way := pos[b] - pos[a])
            change = (rest[i] - size - force[i] / 4) / (lightness[a] + lightness[b] + scale / 4)
            force[i] += change
            pos[a] -= lightness[a] * change * way / size
            pos[b] += lightness[b] * change * way / size
        return pos.prod(1).sum()

    run = Graph(store)
    with run.repeat(5):
        run.call(project, links, 0.25)
    run.call(measure, knots)
    starts = {Knots.pos: numbers(5, 2), Knots.y: numbers(5, seed=1), Links.rest: numbers(9)}
    starts |= {Links.force: numbers(9, seed=2) / 9, gain: 1.5}
    memory = least_memory(store, run, loss, starts) if is_tight else None
    assert_matches(store, run, loss, starts, model, memory)


@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.sampled
def test_gauss_seidel_on_a_grid(device, is_linear, is_whole):
    store = Store(device)
    cells = store.add(Cells, (5, 4))
    over = cells if is_whole else cells.where(lambda c: index(c).x > 0)

    @sweep
    def relax(c: Row[Cells]) -> None:
        mean = (c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u) / 4
        c.u = mean + (c.f if is_linear else c.f * c.u / (1 + mean))

    @kernel
    def total(c: Row[Cells]) -> None:
        loss.value += c.u * (index(c).x - index(c).y + 0.5)

    order = relax.order(over)

    def model(u, f):
        for i, j in zip(*np.unravel_index(np.tile(order, 2), u.shape), strict=True):
            wide = np.pad(u, 1, "edge")
            mean = (wide[i, j + 1] + wide[i + 2, j + 1] + wide[i + 1, j] + wide[i + 1, j + 2]) / 4
            u[i, j] = mean + (f[i, j] if is_linear else f[i, j] * u[i, j] / (1 + mean))
        return (u * (np.subtract(*np.indices(u.shape)) + 0.5)).sum()

    def run():
        relax(over)
        relax(over)
        total(cells)

    starts = {Cells.u: numbers(5, 4), Cells.f: numbers(5, 4, seed=1)}
    d = assert_matches(store, run, loss, starts, model)
    assert ("saves nothing" in d.explain()) == is_linear


def test_writes_to_neighbouring_cells_that_clamping_makes_one(device):
    store = Store(device)
    cells = store.add(Cells, (3, 4))

    @sweep
    def pour(c: Row[Cells]) -> None:
        c(0, 1).u += c.u * c.f
        c.u *= c(0, 1).u / 2
        loss.value += c(1, 1).u

    order = pour.order(cells)

    def model(u, f):
        total = 0
        for i, j in zip(*np.unravel_index(order, u.shape), strict=True):
            u[i, min(j + 1, 3)] += u[i, j] * f[i, j]
            u[i, j] *= u[i, min(j + 1, 3)] / 2
            total += u[min(i + 1, 2), min(j + 1, 3)]
        return total

    starts = {Cells.u: numbers(3, 4), Cells.f: numbers(3, 4, seed=1)}
    assert_matches(store, lambda: pour(cells), loss, starts, model)


@pytest.mark.parametrize("has_hub", [False, True])
@pytest.mark.sampled
def test_gauss_seidel_on_a_mesh(device, has_hub):
    spokes = np.arange(1, 45)
    ends = (np.r_[spokes, 0 * spokes], np.r_[0 * spokes, spokes]) if has_hub else (TAILS, HEADS)
    store, knots, _ = net(device, *ends)

    @sweep
    def relax(k: Row[Knots]) -> None:
        total = k.y
        for link in k.links:
            total += link.rest * link.head.x * link.head.y
        k.x = total / (2 + k.x)

    order = relax.order(knots)

    def model(x, y, rest):
        for i in np.tile(order, 2):
            x[i] = (y[i] + (rest * (x * y)[ends[1]])[ends[0] == i].sum()) / (2 + x[i])
        return x @ x

    def run():
        relax(knots)
        relax(knots)
        measure(knots)

    starts = {Knots.x: numbers(len(knots)), Knots.y: numbers(len(knots), seed=1)}
    assert_matches(store, run, loss, starts | {Links.rest: numbers(len(ends[0]))}, model)


@pytest.mark.parametrize("has_hub", [False, True])
@pytest.mark.sampled
def test_paths_that_meet_or_end_or_are_chosen_by_values(device, has_hub):
    tails, heads = np.array([0, 1, 2, 2, 3, 0]), np.array([0, 2, 1, 3, 3, 3])
    others = np.array([0, -1, 2, 1, -1, 3])
    if has_hub:
        tails, heads, others = (np.tile(x, 12) for x in (tails, heads, others))
    store, knots, links = net(device, tails, heads)
    store[Links.other] = others

    @sweep
    def mix(link: Row[Links], turns: int) -> None:
        for _ in range(turns):
            link.tail.x = 0.9 * link.tail.x + link.head.x * link.rest / 9
        lower = link.tail if link.tail.x < link.head.x else link.head
        lower.x += 0.1 * link.head.y / (1 + link.tail.x)
        if link.other is not None:
            link.other.x = 0.8 * link.other.x + 0.1 / (1 + link.head.x)

    order = mix.order(links, 2)

    def model(x, y, rest):
        for a, b, c, share in zip(*(v[order] for v in (tails, heads, others, rest)), strict=True):
            for _ in range(2):
                x[a] = 0.9 * x[a] + x[b] * share / 9
            x[a if x[a] < x[b] else b] += 0.1 * y[b] / (1 + x[a])
            if c >= 0:
                x[c] = 0.8 * x[c] + 0.1 / (1 + x[b])
        return x @ x

    def run():
        mix(links, 2)
        measure(knots)

    starts = {Knots.x: numbers(4), Knots.y: numbers(4, seed=1), Links.rest: numbers(len(tails))}
    assert_matches(store, run, loss, starts, model)


@pytest.mark.slow
def test_reads_in_a_long_loop_that_breaks(device):
    """Its adjoint counts the turns as it runs, so only the sweep shows which cells it reaches."""
    store = Store(device)
    cells = store.add(Cells, (6, 2))

    @sweep
    def dim(c: Row[Cells]) -> None:
        light = Float64(1)
        for i in range(300):
            light = 0.5 * light * light + 0.4 * c(-i, 0).u * c.f
            if light > 0.6 or i > 2:
                break
        c.u = light

    @kernel
    def total(c: Row[Cells]) -> None:
        loss.value += c.u

    order = dim.order(cells)

    def model(u, f):
        for x, y in zip(*np.unravel_index(order, u.shape), strict=True):
            light = 1
            for i in range(4):
                light = 0.5 * light * light + 0.4 * u[max(x - i, 0), y] * f[x, y]
                if light > 0.6:
                    break
            u[x, y] = light
        return u.sum()

    def run():
        dim(cells)
        total(cells)

    starts = {Cells.u: numbers(6, 2), Cells.f: numbers(6, 2, seed=1)}
    assert_matches(store, run, loss, starts, model)


def test_a_value_that_passes_through_another_field_into_a_maximum(device):
    store, _, links = net(device)

    @kernel
    def reset(link: Row[Links]) -> None:
        link.force = 0

    @sweep
    def relay(link: Row[Links]) -> None:
        loss.value = max(loss.value, link.tail.x * link.head.y)
        link.head.y = link.tail.x * link.tail.x + 1
        link.head.x = 2 * link.rest + link.force

    order = relay.order(links)

    def model(rest):
        x, y, most = np.zeros(5), np.zeros(5), 0
        for a, b, size in zip(TAILS[order], HEADS[order], rest[order], strict=True):
            most = max(most, x[a] * y[b])
            y[b], x[b] = x[a] ** 2 + 1, 2 * size
        return most

    def run():
        store[Knots.x] = store[Knots.y] = 0
        reset(links)
        relay(links)

    assert_matches(store, run, loss, {Links.rest: numbers(9)}, model)


def test_an_order_that_changes_with_the_keys(device):
    store, knots, links = net(device)

    @sweep
    def mix(link: Row[Links]) -> None:
        link.head.x = (link.head.x + link.tail.x * link.tail.x) / 2

    @kernel
    def rewire(link: Row[Links]) -> None:
        link.head = link.head if link.other is None else link.other

    others, orders = np.array([3, -1, 0, 0, 2, -1, 4, 3, 1]), []
    store[Links.other] = others
    later = np.where(others < 0, HEADS, others)
    for heads in later, HEADS:
        store[Links.head] = heads
        orders.insert(0, (heads, mix.order(links)))
    assert list(orders[0][1]) != list(orders[1][1])

    def model(x):
        for heads, order in orders:
            for i in order:
                x[heads[i]] = (x[heads[i]] + x[TAILS[i]] ** 2) / 2
        return x @ x

    def run():
        store[Links.head] = HEADS
        mix(links)
        rewire(links)
        mix(links)
        measure(knots)

    assert_matches(store, run, loss, {Knots.x: numbers(5)}, model)
    assert list(store[Links.head]) == list(later)


def test_a_sweep_that_searches(device):
    store, knots, links = net(device)
    near = Neighbours(knots, lambda k: k.pos, 0.4)

    @sweep
    def mix(link: Row[Links]) -> None:
        for other, way in near.around(link.tail.pos):
            link.head.x += other.y * link.tail.x * (0.16 - dot(way, way))

    store[Knots.pos] = numbers(5, 2)
    order = mix.order(links)

    def model(pos, x, y):
        for a, b in zip(TAILS[order], HEADS[order], strict=True):
            x[b] += x[a] * y @ np.maximum(0.16 - ((pos - pos[a]) ** 2).sum(1), 0)
        return pos.prod(1).sum() + x @ x

    def run():
        mix(links)
        measure(knots)

    starts = {Knots.pos: numbers(5, 2), Knots.x: numbers(5, seed=1), Knots.y: numbers(5, seed=2)}
    assert_matches(store, run, loss, starts, model)


@pytest.mark.slow
@pytest.mark.parametrize("width", WIDTHS)
def test_large_sweeps_on_threads_agree_with_differences(width):
    store, random = cpu_store(width), np.random.default_rng(0)
    knots, links, cells = store.add(Knots, 3000), store.add(Links, 9000), store.add(Cells, (9, 150))
    store[Links.tail] = tails = random.integers(0, 3000, 9000)
    store[Links.head] = (tails + random.integers(1, 40, 9000)) % 3000
    inputs = [Knots.pos, Knots.x, Knots.y, Links.rest, Cells.u, Cells.f]
    for seed, field in enumerate(inputs):
        store[field] = numbers(*store[field].shape, seed=seed)
    store[Knots.pos] = store[Knots.pos] * 100
    store[gain], store[loss] = 400, 0

    @sweep
    def smooth(k: Row[Knots]) -> None:
        for link in k.links:
            k.x += 0.1 * link.rest * link.head.y * (link.head.x - k.x) * k.x

    @sweep
    def relax(c: Row[Cells]) -> None:
        c.u = (c(2, 0).u * c(-1, 1).u + c(0, -2).u) / 3 + c.f * c(0, 1).f
        loss.value += 1000 * c.u

    run = Graph(store)
    with run.repeat(3):
        run.call(project, links, 0.25)
        run.call(smooth, knots)
        run.call(relax, cells)
    run.call(measure, knots)
    gradient(store, run, loss, inputs).check()


def test_a_write_to_the_rows_of_a_query_is_refused(device):
    store, knots, _ = net(device)

    @sweep
    def share(k: Row[Knots]) -> None:
        for link in k.links:
            link.head.x += k.x * k.x
        loss.value += k.x

    with pytest.raises(StagingError, match=r"(?s)sweep share.*query.*link\.head\.x \+="):
        gradient(store, lambda: share(knots), loss, [Knots.x])

    def run():  # it is not on the path from `pos`
        share(knots)
        measure(knots)

    assert_matches(store, run, loss, {Knots.pos: numbers(5, 2)}, lambda pos: pos.prod(1).sum())
