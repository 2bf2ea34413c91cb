import numpy as np
import pytest
from scipy.spatial import KDTree
from support import crossings
from support.devices import DEVICES

from relalg import Store
from relalg.demos import surfaces
from relalg.demos.intersections import Search, Tris, Vertices, with_copy

pytestmark = pytest.mark.devices("cpu")


def by_brute_force(at, tris):
    """Tails, heads and triangles, in order. Only pairs whose boxes are apart go untested."""
    edges = np.unique(np.sort(tris[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)), axis=0)
    (lo, hi), (low, high) = ((at[rows].min(1), at[rows].max(1)) for rows in (edges, tris))
    reach = (hi - lo).max(axis=1) / 2 + (high - low).max() / 2 + 1
    near = KDTree(low / 2 + high / 2).query_ball_point(lo / 2 + hi / 2, reach, p=np.inf)
    e, t = np.repeat(np.arange(len(edges)), list(map(len, near))), np.concatenate(near).astype(int)
    keep = ((lo[e] <= high[t]) & (low[t] <= hi[e])).all(axis=1)
    keep &= (edges[e, :, None] != tris[t, None]).all(axis=(1, 2))
    pairs = np.column_stack([edges[e], t])[keep].tolist()
    return sorted([i, j, t] for i, j, t in pairs if crossings.meets(*at[[i, j, *tris[t]]].tolist()))


def check(device, surface):
    store = Store(device)
    search = Search(store, surface)
    expected = by_brute_force(store[Vertices.at], surface[1])
    assert np.column_stack([search.ends, search.tris]).tolist() == expected
    counts = np.bincount([t for *_, t in expected], minlength=len(surface[1]))
    np.testing.assert_array_equal(store[Tris.crossings], counts)
    return len(expected)


@pytest.mark.slow
@pytest.mark.devices(*DEVICES)
def test_a_tangle_on_a_coarse_grid(device):
    rng = np.random.default_rng(0)
    tris = np.array([rng.permutation(20)[:3] for _ in range(14)])
    assert check(device, (rng.integers(0, 3, (20, 3)).astype(float), tris)) > 50


@pytest.mark.slow
def test_real_meshes_against_turned_copies(device, meshes):
    assert check(device, with_copy(surfaces.read(str(meshes / "spot.obj")), 40)) > 500
    cube = surfaces.read(str(meshes / "20mm-xyz-cube.stl"))
    assert check(device, with_copy(cube, 90)) > 500  # whose faces lie in each other's planes


@pytest.mark.slow
@pytest.mark.parametrize(("height", "count"), [(-(2.0**-28), 2), (0, 2), (2.0**-28, 0)])
def test_a_corner_that_touches_a_face_counts_and_one_just_clear_does_not(device, height, count):
    points = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0], [0.5, 0.5, height], [0, 1, 1], [1, 0, 1]])
    assert check(device, (points, np.array([[0, 1, 2], [3, 4, 5]]))) == count


@pytest.mark.slow
def test_a_clean_mesh_has_none(demo, meshes, capsys):
    assert demo("intersections", str(meshes / "hemisphere.off")) == 0
    assert capsys.readouterr().out.endswith("\n0 crossings, in 0 triangles\n")


@pytest.mark.slow
def test_two_tori_cross_where_they_should(demo, tmp_path):
    assert demo("intersections", "--copy", "90", "--out", str(tmp_path / "a.npz")) == 0
    with np.load(tmp_path / "a.npz") as saved:
        _, y, z = saved["points"][saved["edges"]].mean(axis=1).T
        assert saved["crossings"].sum() == len(saved["tris"]) == len(y) > 1000
    assert np.abs(abs(y) - abs(z)).max() < 0.1  # in the two planes that mirror one into the other


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["triangle.obj"]])
def test_it_draws(demo, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "triangle.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    assert demo("intersections", *flags, "--out", "a.png") == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
