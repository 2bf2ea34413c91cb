"""Pictures are checked by their pixels: the colour at a place must be that of the value there."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver

from relalg import (
    DataError,
    Field,
    Float32,
    Grid1,
    Grid2,
    Grid3,
    RelalgError,
    Relation,
    SchemaError,
    Store,
    Vec2f,
    plot,
)
from relalg.demos.beam import beam
from relalg.domains import grid, particles, tetmesh
from relalg.io import MeshData
from relalg.plot._skins import skin


class Cells(Grid2):
    heat: Field[Cells, Float32]
    vel: Field[Cells, Vec2f]


class Rod(Grid1):
    heat: Field[Rod, Float32]


class Blocks(Grid3):
    heat: Field[Blocks, Float32]


class Dust(Relation):
    pos: Field[Dust, Vec2f]
    heat: Field[Dust, Float32]


class Vertices(tetmesh.Vertices["Edges", "Tets"]):
    heat: Field[Vertices, Float32]


class Edges(tetmesh.Edges[Vertices]):
    heat: Field[Edges, Float32]


class Tets(tetmesh.Tets[Vertices, Edges]):
    heat: Field[Tets, Float32]


HOUSE = MeshData(
    points=np.array([[0, 0], [2, 0], [2, 2], [0, 2], [1, 3.0]]),
    cells={
        "line": np.array([[0, 1]]),
        "quad": np.array([[0, 1, 2, 3]]),
        "triangle": np.array([[3, 2, 4]]),
    },
    point_data={"height": np.array([0, 0, 2, 2, 3.0])},
    cell_data={"part": {"triangle": np.array([1.0]), "line": np.ones(1), "quad": np.array([0.25])}},
)


@pytest.fixture
def ax():
    return Figure(figsize=(4, 4)).add_subplot()


def seen(ax, *places):
    """The colours at places on the axes."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(places).astype(int).T
    return pixels[y, x]


def values(ax, *places):
    """Read the values back: red over blue is unchanged by lighting. White, for nothing, is NaN."""
    red, green, blue = seen(ax, *places).T
    return np.where(green > 0.5, np.nan, red / blue)


def near(*expected):
    return pytest.approx(expected, abs=0.04, nan_ok=True)


mpl.colormaps.register(mpl.colors.LinearSegmentedColormap.from_list("ratio", ["#00f", "#f0f"]))
RATIO = {"cmap": "ratio", "limits": (0, 1)}


def test_a_grid_has_x_across_and_y_up(ax):
    store = Store("python")
    cells = store.add(Cells, (3, 2))
    store[Cells.heat] = [[0, 0.2], [0.4, 0.6], [0.8, 1]]
    assert plot.field(cells, Cells.heat, ax=ax, **RATIO) is ax
    assert values(ax, (0.5, 1.5), (2.5, 0.5), (1.5, 1.5)) == near(0.2, 0.8, 0.6)
    assert ax.figure.axes[1].get_ylabel() == "Cells.heat"


def test_domains_of_grids_and_particles_keep_their_coordinates(ax):
    class Squares(grid.Cells2):
        heat: Field[Squares, Float32]

    class Corners(grid.Vertices2):
        heat: Field[Corners, Float32]

    class Duals(grid.Duals2):
        pass

    class Grains(particles.Particles2[Squares]):
        heat: Field[Grains, Float32]

    store = Store("python")
    box = grid.Grid(store, (Squares, Corners, Duals), (2, 1), origin=(10, 0), spacing=(2, 3))
    store[Squares.heat], store[Corners.heat] = [[0.2], [0.6]], [[0, 0.1], [0.4, 0.5], [0.8, 0.9]]
    cloud = particles.Cloud(store, Grains, box, [[11, 1], [13, 2]])
    store[Grains.heat] = [0.3, 0.7]
    for where, shown, expected in [
        (box, Squares.heat, near(0.2, 0.6)),
        (box, store[Squares.heat], near(0.2, 0.6)),
        (box, Corners.heat, near(0.4, 0.9)),
        (box, store[Corners.heat], near(0.4, 0.9)),
    ]:
        plot.field(where, shown, ax=ax, **RATIO)
        assert values(ax, (11.6, 1), (13.6, 2.5)) == expected
        ax = Figure().add_subplot()
    plot.field(cloud, Grains.heat, ax=ax, **RATIO)
    assert values(ax, (11, 1), (13, 2), (12, 1.5)) == near(0.3, 0.7, np.nan)


def test_a_subset_leaves_other_cells_blank(ax):
    cells = Store("python").add(Cells, (2, 2)).where(np.eye(2, dtype=bool))
    plot.field(cells, [0.3, 0.7], ax=ax, **RATIO)
    assert values(ax, (0.5, 0.5), (1.5, 1.5), (0.5, 1.5)) == near(0.3, 0.7, np.nan)


def test_vectors_are_arrows_over_their_lengths(ax):
    store = Store("python")
    cells = store.add(Cells, (3, 2))
    store[Cells.vel] = np.indices((3, 2)).transpose(1, 2, 0) * [0.3, -0.8]
    plot.field(cells, Cells.vel, ax=ax, **RATIO)
    (arrows,) = (each for each in ax.collections if isinstance(each, Quiver))
    assert arrows.N == 6
    np.testing.assert_allclose(arrows.U, 0.3 * (arrows.X - 0.5), atol=1e-6)
    np.testing.assert_allclose(arrows.V, -0.8 * (arrows.Y - 0.5), atol=1e-6)
    assert values(ax, (2.1, 1.9), (1.1, 0.9)) == near(1, 0.3)


@pytest.mark.parametrize(("view", "value"), [((0, 0), 0.9), ((0, 180), 0.1)])
def test_a_3d_grid_shows_its_near_side(ax, view, value):
    store = Store("python")
    blocks = store.add(Blocks, (3, 1, 2))
    store[Blocks.heat] = [[[0.1, 0]], [[0.5, 0]], [[0.9, 0]]]
    plot.field(blocks, Blocks.heat, view=view, ax=ax, **RATIO)
    right = 0.5 if value == 0.9 else -0.5
    assert values(ax, (right, 0.5), (right, 1.5)) == near(value, 0)


def test_a_subset_cuts_a_3d_grid_open(ax):
    blocks = Store("python").add(Blocks, (4, 3, 3))
    heat = np.indices((4, 3, 3))[0] / 4
    plot.field(blocks.where(heat < 0.6), heat, view=(0, 0), ax=ax, **RATIO)
    assert values(ax, (1.5, 1.5)) == near(0.5)


def test_particles_are_dots_at_their_positions(ax):
    store = Store("python")
    dust = store.add(Dust, 3)
    store[Dust.pos], store[Dust.heat] = [[0, 0], [1, 2], [2, 1]], [0.1, 0.5, 0.9]
    plot.field(dust.where([False, True, True]), Dust.heat, at=Dust.pos, ax=ax, **RATIO)
    ax.set(xlim=(-1, 3), ylim=(-1, 3))
    assert values(ax, (0, 0), (1, 2), (2, 1)) == near(np.nan, 0.5, 0.9)


def test_point_values_blend_across_mixed_cells(ax):
    plot.field(HOUSE, "height", ax=ax, cmap="ratio")
    places = (0.3, 0.3), (1.7, 1.5), (1, 2.7), (0.1, 2.9)
    assert values(ax, *places) == near(0.1, 0.5, 0.9, np.nan)


@pytest.mark.parametrize("part", ["part", [0.25, 1]])
def test_cell_values_skip_markers_and_follow_the_kinds(ax, part):
    plot.field(HOUSE, part, ax=ax, **RATIO)
    assert values(ax, (1, 1), (1, 2.4)) == near(0.25, 1)


def test_values_that_are_not_finite_are_blank(ax):
    plot.field(HOUSE, [0.5, np.inf], ax=ax, cmap="ratio")
    assert values(ax, (1, 1), (1, 2.4)) == near(0.5, np.nan)


@pytest.mark.parametrize(("view", "value"), [((0, 0), 1), ((0, 180), 0)])
@pytest.mark.parametrize("field", [Vertices.heat, Tets.heat])
def test_a_volume_shows_the_near_side_of_its_skin(ax, field, view, value):
    store, (points, tets) = Store("python"), beam(2, 1, 1)
    mesh = tetmesh.TetMesh(store, (Vertices, Edges, Tets), points, tets)
    assert len(points) == len(tets)  # so only the field can tell where its values lie
    store[Vertices.heat], store[Tets.heat] = points[:, 0] / 2, points[tets, 0].mean(axis=1) > 1
    plot.field(mesh, field, view=view, ax=ax, **RATIO)
    right = 1 if value else -1
    assert values(ax, (0.3 * right, 0.6), (0.7 * right, 0.2)) == near(value, value)
    with pytest.raises(DataError, match='on="points" or on="cells"'):
        plot.field(mesh, store[field], ax=ax)
    with pytest.raises(SchemaError, match=r"Edges\.heat"):
        plot.field(mesh, Edges.heat, ax=ax)


def test_no_arrow_shows_through_from_the_far_side(ax):
    points, tets = beam(1, 1, 1)
    cube = MeshData(points=points, cells={"tetra": tets})
    plot.field(cube, points - 0.5, view=(30, 40), ax=ax)
    (arrows,) = (each for each in ax.collections if isinstance(each, Quiver))
    assert arrows.N == 6  # the triangles of three sides


def test_a_concave_polygon_keeps_its_shape(ax):
    dart = MeshData(
        points=np.array([[0, 0], [2, 2], [4, 0], [2, 4.0]]), cells={"quad": np.array([range(4)])}
    )
    plot.field(dart, np.full(4, 0.5), ax=ax, **RATIO)
    assert values(ax, (2, 3), (2, 1)) == near(0.5, np.nan)


def test_a_skin_has_no_inner_faces():
    assert len(skin({"tetra": beam(3, 2, 2)[1]})[0]) == 2 * 2 * (6 + 6 + 4)
    # A pyramid on a cube, a wedge on the cube's side, and a tet on the pyramid.
    cells = {
        "hexahedron": [range(8)],
        "pyramid": [[4, 5, 6, 7, 8]],
        "wedge": [[1, 2, 9, 5, 6, 10]],
        "tetra": [[4, 5, 8, 11]],
    }
    owners = skin({kind: np.array(rows) for kind, rows in cells.items()})[1]
    assert np.bincount(owners).tolist() == [4, 3, 4, 3]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_it_saves_by_suffix(tmp_path, name, start):
    plot.field(HOUSE, out=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_name_is_not_read_as_mathematics(tmp_path):
    mesh = MeshData(points=HOUSE.points, cells={}, point_data={r"$\nope$": np.ones(5)})
    plot.field(mesh, r"$\nope$", out=tmp_path / "a.svg")
    assert "nope" in (tmp_path / "a.svg").read_text()


def test_nothing_at_all_can_be_drawn(tmp_path):
    plot.field(Store("python").add(Dust), Dust.pos, at=Dust.pos, out=tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": np.ones(4)}, "4 values, and the mesh has 5 points and 2 cells"),
        ({"values": []}, "0 values"),
        ({"values": np.ones(5), "on": "cells"}, "do not fit its cells"),
        ({"values": np.ones((5, 3, 3))}, "one component"),
        ({"values": np.ones(5, complex)}, "real numbers"),
        ({"values": "age"}, "no 'age'.*'height', 'part'"),
        ({"values": Cells.heat}, r"store\[Cells.heat\]"),
        ({"at": np.ones((4, 2))}, "4 positions, for 5 points"),
        ({"at": np.full((5, 2), np.nan)}, "position 0 is not finite"),
        ({"limits": (1, 0)}, "low to high"),
        ({"view": 3}, "two finite numbers"),
        ({"cmap": "plaid"}, "no colour map"),
        ({"out": "a.vtu"}, "names no picture"),
        ({"out": "nowhere/a.png"}, "cannot be written"),
        ({"where": np.ones((3, 3))}, "a domain, a MeshData or a Set"),
        ({"where": Store("python").add(Dust, 2)}, "at="),
        ({"where": Store("python").add(Cells, (2, 3)), "values": np.ones((3, 2))}, "does not fit"),
    ],
)
def test_bad_input_is_explained(monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        plot.field(**{"where": HOUSE, "out": "a.png", **arguments})
    assert not list(tmp_path.iterdir())


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for draw in (lambda: plot.field(HOUSE), lambda: plot.schema(Dust)):
        with pytest.raises(RelalgError, match=r"relalg-sim\[plot\]"):
            draw()


@pytest.mark.slow
def test_importing_leaves_matplotlib_alone():
    code = "import sys, relalg.cli, relalg.displays; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_grid_of_one_axis_is_a_line_plot(ax, tmp_path):
    store = Store("python")
    cells = store.add(Rod, 5)
    store[Rod.heat] = [3, 1, 4, 1, 5]
    some = cells.where(cells.ids() != 3)
    plot.field(some, Rod.heat, limits=(0, 9), title="A rod", ax=ax, out=tmp_path / "rod.png")
    (line,) = ax.lines
    np.testing.assert_array_equal(line.get_data(), [np.arange(5) + 0.5, [3, 1, 4, np.nan, 5]])
    assert np.flatnonzero(line.get_markevery()).tolist() == [4]  # it has no neighbour to join
    assert (ax.get_ylim(), ax.get_ylabel(), ax.get_title()) == ((0, 9), "Rod.heat", "A rod")
    assert (tmp_path / "rod.png").stat().st_size
    plot.field(cells, pairs := np.arange(10).reshape(5, 2), ax=ax)
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[1:]], pairs.T)
