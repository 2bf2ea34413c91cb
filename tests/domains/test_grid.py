"""Grids, and the particles in them."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from support.devices import COMPILED, DEVICES
from support.domains import grid_schema, poly_schema

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Graph,
    SchemaError,
    StagingError,
    Store,
    index,
    io,
    kernel,
    row_id,
)
from relalg.domains import grid, particles, polymesh

pytestmark = pytest.mark.devices(*COMPILED)

CASES = [((5, 4), (False, False)), ((5, 4), (True, False)), ((3, 4, 2), (False, True, False))]


def make(device, shape, periodic, real=Float64, **options):
    store, schema = Store(device), grid_schema(len(shape), periodic, real)
    spacing = (0.5, 0.25, 2)[: len(shape)]
    return store, schema, grid.Grid(store, schema, shape, origin=-1, spacing=spacing, **options)


def particles_of(cells, axes, real=Float64):
    class P(getattr(particles, f"Particles{axes}")[cells, real]):
        q: Field["P", real]

    return P


@pytest.mark.parametrize(("shape", "periodic"), CASES)
def test_positions_neighbours_and_walls(shape, periodic, device):
    store, (c, v, _), g = make(device, shape, periodic, boundary_depth=2)
    nodes = tuple(np.add(shape, np.logical_not(periodic)))
    assert (store[v.q].shape, len(g.duals)) == (nodes, np.prod(nodes))
    steps = np.array(list(np.ndindex(*[2] * len(shape))))
    walls = np.logical_not(periodic)

    def at(rows):
        return [list(map(int, index(row))) for row in rows]

    for cell, i in zip(g.cells, np.ndindex(shape), strict=True):
        assert np.allclose(store[c.center][i], np.add(i, 0.5) * g.spacing - 1)
        assert at(g.corners(cell)) == ((i + steps) % nodes).tolist()
        near = (np.minimum(i, np.subtract(shape, i) - 1) < 2)[walls].any()
        assert (cell in g.boundary, cell in g.interior) == (near, not near)
    for vertex, i in zip(g.vertices, np.ndindex(nodes), strict=True):
        assert np.allclose(store[v.pos][i], np.multiply(i, g.spacing) - 1)
        free, dual = i + steps - 1, g.dual_of(vertex)
        around = np.where(periodic, free % shape, np.clip(free, 0, np.subtract(shape, 1)))
        assert at(g.cells_around(vertex)) == at(g.cells_around(dual)) == around.tolist()
        assert g.vertex_of(dual) == vertex
        assert (vertex in g.boundary_vertices) == (np.mod(i, shape) == 0)[walls].any()


@pytest.mark.sampled
@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize(
    ("shape", "periodic", "which"), [((5, 4), True, 0), ((3, 4, 2), False, 1), ((5, 4), False, 2)]
)
def test_sample_matches_scipy_and_scatter_is_its_transpose(shape, periodic, which, degree, device):
    @kernel
    def gather(p, g, values):
        p.q = g.sample(values, p.pos, degree=degree)

    @kernel
    def spread(p, g, values):
        g.scatter(values, p.pos, p.q, degree=degree)

    (store, schema, g), random = make(device, shape, periodic), np.random.default_rng(0)
    p, q = particles_of(schema[0], len(shape)), schema[which].q
    points = random.uniform(-3, 4, (200, len(shape)))
    cloud = particles.Cloud(store, p, g, points)
    store[p.pos] = points  # some outside the grid
    store[q] = values = random.random(store[q].shape)
    gather(cloud.particles, g, q)
    at = (points + 1) / g.spacing - (which == 0) / 2
    wide = np.pad(values, 30, "wrap" if periodic else "edge")
    assert np.allclose(store[p.q], map_coordinates(wide, at.T + 30, order=degree, prefilter=False))
    store[q] = 0
    spread(cloud.particles, g, q)
    assert (store[q] * values).sum() == pytest.approx((store[p.q] ** 2).sum())


def test_weights_give_the_way_to_each_row(device):
    store, (c, v, _), g = make(device, (8, 8), False, Float32)

    @kernel
    def miss(p):
        for row, _, way in g.weights(v, p.pos, degree=2):
            p.q += sum(abs(x) for x in p.pos + way - row.pos)
        p.q += Float32(row_id(g.dual_at(p.pos)))

    p = particles_of(c, 2, Float32)
    miss(particles.Cloud(store, p, g, [[0.3, 0.1], [1.1, -0.3]]).particles)
    assert np.allclose(store[p.q], [3 * 9 + 4, 4 * 9 + 3], atol=1e-4)


@pytest.mark.devices(*DEVICES)
@pytest.mark.parametrize("real", [Float32, Float64])
def test_particles_wrap_stop_and_find_their_cells(device, real):
    store, (c, _, _), g = make(device, (4, 4), (True, False), real)
    p = particles_of(c, 2, real)
    cloud = particles.Cloud(store, p, g, [[0.1, -0.6], [1.25, 7], [-1.25, -9]])
    assert np.allclose(store[p.pos], [[0.1, -0.6], [-0.75, 0], [0.75, -1]])
    assert store[p.pos][0, 0] == store[p.pos].dtype.type(0.1)
    assert store[p.cell].tolist() == [9, 3, 12]
    graph = Graph(store)
    graph.call(cloud.update)
    store[p.pos] = [0.1, -0.1]
    graph.run()
    assert len([*p.cell.inverse(g.cells[11])]) == 3


@pytest.mark.parametrize(("shape", "periodic"), CASES)
def test_data_is_a_mesh_of_the_same_cells(tmp_path, shape, periodic, device):
    store, (c, v, d), g = make(device, shape, periodic)
    store[c.q], store[v.q], store[d.q] = store[c.center][..., 1], store[v.pos][..., 0], 3
    g.write(tmp_path / "grid.vtu")
    data, other, poly = io.read(tmp_path / "grid.vtu"), Store(), poly_schema()
    polymesh.load(other, poly, data)
    assert np.allclose(other[poly[3].volume], np.prod(g.spacing))
    assert np.allclose(other[poly[3].center][:, 1], *data.cell_data["q"].values())
    x = data.points[:, 0]
    assert np.allclose(data.point_data["q"], np.where(periodic[0] & (x == 1.5), -1, x))
    assert (data.point_data["D.q"] == 3).all()


def test_particles_are_written_as_points(tmp_path, device):
    store, (c, _, _), g = make(device, (3, 4, 2), False)
    p = particles_of(c, 3)
    cloud = particles.Cloud(store, p, g, [[0, -0.5, 1], [-1, -1, -1]])
    store[p.q] = [4, 5]
    cloud.write(tmp_path / "cloud.vtu")
    back = io.read(tmp_path / "cloud.vtu")
    assert back.points.tolist() == [[0, -0.5, 1], [-1, -1, -1]]
    assert back.point_data["q"].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((4, 0), {}, DataError, "positive numbers"),
        (4, {}, DataError, "positive numbers"),
        ((4, 2.5), {}, DataError, "positive numbers"),
        ((10**6, 10**6), {}, DataError, "too large"),
        ((4, 4, 4), {}, SchemaError, "Cells3"),
        ((4, 4), {"spacing": 0}, DataError, "positive"),
        ((4, 4), {"spacing": (1, 2, 3)}, DataError, "spacing is one"),
        ((4, 4), {"origin": np.nan}, DataError, "origin is one"),
        ((4, 4), {"origin": 1e300}, DataError, "does not fit"),
        ((4, 4), {"boundary_depth": -1}, DataError, "boundary_depth"),
    ],
)
def test_a_bad_grid_leaves_the_store_unchanged(shape, options, error, message):
    store, schema = Store(), grid_schema(2)
    with pytest.raises(error, match=message):
        grid.Grid(store, schema, shape, **options)
    assert not any(relation in store for relation in schema)


def test_parts_of_different_grids_are_refused(device):
    store, (c, _, _), g = make(device, (4, 4), False)
    other = grid_schema(2, True)
    with pytest.raises(SchemaError, match="periodic"):
        grid.Grid(store, (*other[:2], grid_schema(2)[2]), (4, 4))
    second = grid.Grid(store, other, (4, 4))
    p = particles_of(c, 2)
    for where, home in [(store, second), (Store(), g)]:
        with pytest.raises(SchemaError):
            particles.Cloud(where, p, home, [[0, 0]])
    with pytest.raises(DataError, match="not finite"):
        particles.Cloud(store, p, g, [[0, np.nan]])
    assert p not in store
    with pytest.raises(StagingError, match="needs a row of C"):
        g.corners(g.vertices[0])
    with pytest.raises(StagingError, match="not this grid's"):
        g.cells.where(lambda cell: g.sample(other[0].q, cell.center) > 0)


def test_a_domain_shows_its_sets():
    class Cells(grid.Cells2): ...

    class Vertices(grid.Vertices2): ...

    class Duals(grid.Duals2): ...

    shown = repr(grid.Grid(Store("python"), (Cells, Vertices, Duals), (2, 3)))
    assert shown.startswith("<Grid: cells <6 rows of Cells>, vertices <12 rows of Vertices>")


@pytest.mark.devices(*DEVICES)
def test_a_sparse_grid_is_scattered_into_and_sampled(device):
    bases = grid.Cells3, grid.Vertices3, grid.Duals3
    schema = [type(base.__name__[:-1], (base,), {}, sparse=True) for base in bases]
    store, mass = Store(device), Field(schema[1], Float32)
    box = grid.Grid(store, tuple(schema), (4096,) * 3, spacing=0.5)
    store.activate(schema[0], [[3000, 7, 8]])
    seen = Field(schema[0], Float32)

    @kernel
    def deposit(c) -> None:
        box.scatter(mass, (index(c).astype(Float32) + 0.5) / 2, 8.0)

    @kernel
    def look(c) -> None:
        seen[c] = box.sample(mass, (index(c).astype(Float32) - 0.5) / 2)

    deposit(box.cells)
    look(box.cells)
    assert (
        store.coordinates(box.vertices).tolist()
        == np.add(np.argwhere(np.ones((2, 2, 2))), [3000, 7, 8]).tolist()
    )
    assert (store[mass].tolist(), store[seen].tolist()) == ([1] * 8, [0.125])
    for use in lambda: box.boundary, box.data, lambda: box.cells.where(lambda c: c.center.x > 0):
        with pytest.raises(SchemaError, match="Cells is a sparse grid"):
            use()
