from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, eager_store

from relalg import Field, Relation, Store, Vec3f, kernel
from relalg.demos import cloth_forces as forces
from relalg.demos.cloth import COARSEST, FINEST, STEPS, Sheet
from relalg.demos.cloth_forces import DENSITY, DT, GAP, RADIUS, Hinges, Tris, Vertices


def crossings(pos, tris):
    """How many edges pass through a triangle with which they share no vertex, by brute force."""
    pos, edges = pos.astype(float), np.unique(np.sort(sides(tris)), axis=0)
    ends, corners = pos[edges], pos[tris]
    near = np.ones((len(edges), len(tris)), bool)
    for x, y in zip(ends.T, corners.T, strict=True):
        near &= (x.min(axis=0)[:, None] <= y.max(axis=0)) & (
            x.max(axis=0)[:, None] >= y.min(axis=0)
        )
    e, t = np.nonzero(near)
    apart = (edges[e, :, None] != tris[t, None]).all(axis=(1, 2))
    (p, q), (a, b, c) = ends[e[apart]].swapaxes(0, 1), corners[t[apart]].swapaxes(0, 1)

    def volume(w, x, y, z):
        return (np.cross(x - w, y - w) * (z - w)).sum(axis=1)

    turns = np.array([volume(p, q, x, y) for x, y in [(a, b), (b, c), (c, a)]])
    inside = (turns > 1e-12).all(axis=0) | (turns < -1e-12).all(axis=0)
    return np.count_nonzero(inside & (volume(a, b, c, p) * volume(a, b, c, q) < 0))


def sides(tris):
    return np.stack([tris, np.roll(tris, -1, axis=1)], axis=-1).reshape(-1, 2)


def areas(store):
    a, b, c = store[Vertices.rest][store[Tris.v]].astype(float).swapaxes(0, 1)
    return ((b - a)[:, 0] * (c - a)[:, 1] - (b - a)[:, 1] * (c - a)[:, 0]) / 2


def check_mesh(store):
    """It tiles the square, with no crack, and its hinges are its inner edges."""
    tris, rest = store[Tris.v].tolist(), store[Vertices.rest]
    wing = {(t[i], t[i - 2]): t[i - 1] for t in tris for i in range(3)}
    assert len(wing) == 3 * len(tris)
    border = np.array([side for side in wing if side[::-1] not in wing])
    assert np.isin(rest[border].mean(axis=1), (0, 1)).any(axis=1).all()
    assert len(rest) - (len(wing) + len(border)) // 2 + len(tris) == 1
    assert areas(store).sum() == 1
    assert FINEST**2 / 4 <= areas(store).min() <= areas(store).max() <= COARSEST**2 / 4
    assert store[Vertices.mass].sum(dtype=float) == pytest.approx(DENSITY, rel=1e-6)
    inner = [[a, b, c, wing[b, a]] for (a, b), c in wing.items() if a < b and (b, a) in wing]
    assert np.hstack([store[Hinges.ends], store[Hinges.wings]]).tolist() == sorted(inner)


def shape(store, form):
    store[Vertices.pos] = np.stack(np.broadcast_arrays(*form(*store[Vertices.rest].T)), axis=-1)


def crease(u, v):
    """A right angle along u = 1/2, well above the ball."""
    return np.minimum(u, 0.5), v, 1 + np.maximum(u - 0.5, 0)


def creased(store):
    sheet = Sheet(store)
    shape(store, crease)
    while sheet.adapt():
        pass
    return sheet


@pytest.mark.slow
def test_a_crease_is_refined_with_nothing_lost_and_is_forgotten_once_flat():
    store = Store("cpu")
    sheet = Sheet(store)
    coarse = sorted(store[Vertices.rest][store[Tris.v]].sum(axis=1).tolist())
    shape(store, crease)
    store[Vertices.vel] = np.random.default_rng(0).normal(size=(len(sheet.mesh.vertices), 3))
    momentum = store[Vertices.mass] @ store[Vertices.vel]
    for _ in range(6):
        sheet.adapt()
        check_mesh(store)
    assert store[Vertices.mass] @ store[Vertices.vel] == pytest.approx(momentum, abs=1e-7)
    assert store[Vertices.pos] == pytest.approx(np.stack(crease(*store[Vertices.rest].T), axis=1))
    off = abs(store[Vertices.rest][store[Tris.v], 0] - 0.5).min(axis=1)
    assert set(areas(store)[off == 0]) == {FINEST**2 / 4}
    assert set(areas(store)[off >= 0.25]) == {COARSEST**2 / 4}

    shape(store, lambda u, v: (u, v, 1))
    for _ in range(8):
        sheet.adapt()
        check_mesh(store)
    assert sorted(store[Vertices.rest][store[Tris.v]].sum(axis=1).tolist()) == coarse


@pytest.mark.slow
def test_a_stretched_sheet_pulls_by_the_law_of_its_material_on_an_uneven_mesh():
    store = Store("cpu")
    sheet = creased(store)
    shape(store, lambda u, v: (0, v, 1.1 * u))
    forces.stretch(sheet.mesh.tris)
    forces.flex(sheet.hinges)
    u, force = store[Vertices.rest][:, 0], store[Vertices.force]
    pull = forces.STRETCH * 1.1 * (1.1**2 - 1) / 2
    assert force[u == 1].sum(axis=0) == pytest.approx([0, 0, -pull], abs=1e-4)
    assert abs(force[(u > 0) & (u < 1)]).max() < 1e-4


def test_a_crease_opens_with_no_net_force_and_a_bend_that_is_its_chord():
    store = Store("cpu")
    forces.flex(creased(store).hinges)
    on, force = store[Vertices.rest][:, 0] == 0.5, store[Vertices.force]
    assert store[Vertices.bend][on] == pytest.approx(2 * np.sin(np.pi / 4), rel=1e-5)
    assert (force[on] @ [-1, 0, 1] > 1e-3).all()
    assert force.sum(axis=0) == pytest.approx([0, 0, 0], abs=1e-5)


class Probes(Relation):
    corners: Field[Probes, tuple[Vec3f, Vec3f, Vec3f]]
    weights: Field[Probes, Vec3f]


def test_no_point_of_a_triangle_is_nearer_than_the_nearest():
    @kernel
    def probe(p):
        p.weights = forces.nearest(Vec3f(0), p.corners)

    store, random = Store("cpu"), np.random.default_rng(0)
    probes = store.add(Probes, 300)
    store[Probes.corners] = corners = random.normal(size=(300, 3, 3))
    probe(probes)
    weights, tried = store[Probes.weights], random.dirichlet([0.3] * 3, 2000)
    assert set((weights > 0).sum(axis=1)) == {1, 2, 3}
    assert weights.min() >= 0
    assert weights.sum(axis=1) == pytest.approx(1, abs=1e-6)
    found = np.linalg.norm(weights[:, None] @ corners, axis=2)
    assert (found <= np.linalg.norm(tried @ corners, axis=2) + 1e-6).all()


@pytest.mark.slow
@pytest.mark.parametrize("collide", [True, False])
def test_the_sheet_passes_through_itself_only_without_the_join(collide):
    store, found = Store("cpu"), []
    sheet = Sheet(store, collide=collide)
    for _ in range(4):
        for _ in range(10):
            sheet.frame()
        check_mesh(store)
        found.append(crossings(store[Vertices.pos], store[Tris.v]))
    assert max(found) == 0 if collide else max(found) > 50
    pos = store[Vertices.pos]
    assert pos[:, 2].min() == pytest.approx(0, abs=1e-3)
    assert np.linalg.norm(pos - [0, 0, RADIUS], axis=1).min() == pytest.approx(RADIUS, abs=2e-3)


def pressed(store):
    """Folded in two, with the layers near enough to repel. It takes steps between two edits."""
    sheet = Sheet(store)
    shape(store, lambda u, v: (abs(u - 0.5) + 0.01 * v, v, 1 + GAP / 2 * (u > 0.5)))
    for _ in range(2):
        sheet.adapt()
        for _ in range(2):
            sheet.step.run()
    return store


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_layers_repel_with_no_net_force_alike_on_each_device(device):
    store, plain = pressed(eager_store(device)), pressed(Store("cpu", threads=1))
    u, vel = store[Vertices.rest][:, 0], store[Vertices.vel]
    assert len(u) > 160
    assert vel[u > 0.7, 2].min() > 0.1
    assert vel[u < 0.3, 2].max() < -0.1
    fall = [0, 0, -DENSITY * forces.GRAVITY * 4 * DT]
    assert store[Vertices.mass] @ vel == pytest.approx(fall, abs=2e-6)
    assert store[Tris.v].tolist() == plain[Tris.v].tolist()
    assert vel == pytest.approx(plain[Vertices.vel], abs=2e-3)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_the_command_saves_a_sheet_in_free_fall(tmp_path, demo, capsys):
    for name in ("a.png", "a.vtu", "a.npz"):
        assert not demo("cloth", "--frames", "2", "--tilt", "0", "--out", str(tmp_path / name))
        assert (tmp_path / name).stat().st_size > 500
    assert capsys.readouterr().out.splitlines()[-2].split()[:3] == ["0.02", "256", "0.200000"]
    speed = forces.GRAVITY / forces.DRAG * -np.expm1(-forces.DRAG * 2 * STEPS * DT)
    with np.load(tmp_path / "a.npz") as saved:
        assert saved["velocity"][:, 2] == pytest.approx(-speed, rel=1e-3)
