"""typing/library is generic code with no `Any`. It computes rightly, and checkers see into it."""

import ast
import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from installing import run
from marks import marked_lines
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.spatial.transform import Rotation
from support.devices import waiting_store

from relalg import Field, Float32, Float64, Global, LinearStruct, Relation, Row, Vec2d, kernel

TYPING = Path(__file__).parent / "typing"
LIBRARY = TYPING / "library"
SOURCES = ["app.py", "geo/dec.py", "geo/rigid.py", "geo/rk.py"]

sys.path.append(str(LIBRARY))

from app import PE, PF, PV, SE, SF, SV, Tops, World  # noqa: E402
from geo import rk  # noqa: E402

# Each is a kernel of geo/dec.py, some of its text, and what replaces that.
MISTAKES = {
    "vertex_field_at_an_edge": ("_d0", "u[e.head]", "u[e]"),
    "edge_field_at_a_vertex": ("_d0", "out[e]", "out[e.head]"),
    "corners_for_sides": ("_d1", "w[f.e[i]]", "w[f.v[i]]"),
    "face_field_at_an_edge": ("_d1", "out[f]", "out[f.e[0]]"),
    "one_form_at_a_vertex": ("_star1", "w[e]", "w[e.tail]"),
    "key_left_out": ("_screened", "u[e.head]", "u[e]"),
    "another_domains_query": ("_screened", "v.leaving", "v.edges"),
    "position_of_an_edge": ("_measure", "f.v[i].pos", "f.e[i].pos"),
    "loop_over_sides": ("_centroid", "in f.v", "in f.e"),
    "wrong_end": ("_screened", "u[e.tail]", "u[e.head]"),
}
UNSEEN = {"wrong_end"}  # both ends are vertices, so no type tells them apart


@pytest.fixture
def world(device):
    return World(waiting_store(device))


def cotangent_laplacian(store, verts, faces):
    """Linear elements' stiffness matrix, and their lumped masses."""
    points = store[verts.pos].astype(float)
    stiffness, mass = np.zeros((len(points),) * 2), np.zeros(len(points))
    for corners in store[faces.v]:
        opposite = points[np.roll(corners, 1)] - points[np.roll(corners, -1)]
        products = opposite @ opposite.T
        area = np.sqrt(np.linalg.det(products[:2, :2])) / 2
        stiffness[np.ix_(corners, corners)] += products / (4 * area)
        mass[corners] += area / 3
    return stiffness, mass


@pytest.mark.slow
def test_exterior_calculus(world):
    store = world.store
    for mesh, verts, edges, faces, dtype in [
        (world.plate, PV, PE, PF, np.float32),
        (world.shell, SV, SE, SF, np.float64),
    ]:
        u, w, flux, curl = mesh.form0(), mesh.form1(), mesh.form1(), mesh.form2()
        assert {store[x].dtype.type for x in (u, w, curl, faces.centre)} == {dtype}
        close = {"rtol": 0, "atol": 200 * np.finfo(dtype).eps}
        centres = store[verts.pos][store[faces.v]].mean(axis=1)
        np.testing.assert_allclose(store[faces.centre], centres, **close)
        store[u], store[curl] = np.sin(np.arange(len(mesh.verts))), 1
        mesh.d0(u, w)
        mesh.d1(w, curl)
        np.testing.assert_allclose(store[curl], 0, **close)
        mesh.star1(w, flux)
        divergence = np.bincount(store[edges.head], store[flux], len(mesh.verts))
        divergence -= np.bincount(store[edges.tail], store[flux], len(mesh.verts))
        stiffness, _ = cotangent_laplacian(store, verts, faces)
        np.testing.assert_allclose(divergence, stiffness @ store[u], **close)
    stiffness, mass = cotangent_laplacian(store, SV, SF)
    exact = np.linalg.solve(stiffness + np.diag(mass), store[SV.heat])
    np.testing.assert_allclose(store[world.smoothed_heat()], exact, atol=1e-9)


def heat_after(store, time):
    (a, m), (b, n) = cotangent_laplacian(store, PV, PF), cotangent_laplacian(store, SV, SF)
    difference = np.hstack([np.eye(36), -np.eye(36, 40)])
    loss = np.block([[a, np.zeros((36, 40))], [np.zeros((40, 36)), b]])
    loss += 0.01 * difference.T @ difference
    return expm(-time * loss / np.r_[m, n][:, None]) @ np.r_[store[PV.heat], store[SV.heat]]


def attitude_after(time):
    def turning(_, entries):
        r = entries.reshape(3, 3)
        return np.cross(r @ (r.T @ [0.1, 1, 0] / [1, 2, 3]), r, axis=0).ravel()

    solution = solve_ivp(turning, (0, time), np.eye(3).ravel(), rtol=1e-12, atol=1e-12)
    return Rotation.from_matrix(solution.y[:, -1].reshape(3, 3)).as_quat()


@pytest.mark.slow
def test_heat_is_conserved_and_the_top_turns(world, device):
    store, steps = world.store, 2 if device == "python" else 100
    heat = heat_after(store, 0.005 * steps)
    assert world.total_heat() == pytest.approx(98.65279433204408, rel=1e-7)
    for _ in range(steps):
        world.step.run()
    assert world.total_heat() == pytest.approx(98.65279433204408, rel=1e-6)
    np.testing.assert_allclose(np.r_[store[PV.heat], store[SV.heat]], heat, atol=1e-5)
    np.testing.assert_allclose(store[Tops.q][0], attitude_after(0.005 * steps), atol=1e-9)
    if steps == 100:  # as the same library gave when it was written with `Any`
        expected = [0.02497547, 0.124653, -0.00104622, 0.99188546]
        np.testing.assert_allclose(store[Tops.q][0], expected, rtol=0, atol=1e-8)


class Phase(LinearStruct):
    x: Vec2d
    energy: Float32


class Dust(Relation):
    pass


def test_runge_kutta_takes_a_struct_of_two_precisions(device):
    value, rate = Field(Dust, Phase), Field(Dust, Phase)

    @kernel
    def start(d: Row[Dust]):
        value[d] = Phase(Vec2d(1, 2), Float32(3))

    @kernel
    def decay(d: Row[Dust]):
        rate[d] = -value[d]

    store = waiting_store(device)
    dust = store.add(Dust, 1)
    start(dust)
    rk.runge_kutta(store, [rk.State(value, rate)], lambda: decay(dust), Global(Float64, 1)).run()
    factor = 1 - 1 + 1 / 2 - 1 / 6 + 1 / 24
    np.testing.assert_allclose(store[value]["x"], [[factor, 2 * factor]])
    np.testing.assert_allclose(store[value]["energy"], [3 * factor], rtol=1e-6)


def test_generic_launch_runs():
    runpy.run_path(str(TYPING / "generic_launch.py"))


@pytest.mark.parametrize("name", SOURCES)
def test_nothing_silences_a_checker(name):
    assert not re.findall(
        r"\b(?:Any|cast|ignore|no_type_check)\b|# *(?:mypy|pyright)", (LIBRARY / name).read_text()
    )


def kernel_lines(text):
    return {
        node.name: range(node.lineno, node.end_lineno + 1)
        for node in ast.parse(text).body
        if "kernel" in map(ast.unparse, getattr(node, "decorator_list", ()))
    }


def planted(name, right, wrong):
    text = (LIBRARY / "geo/dec.py").read_text()
    lines, span = text.splitlines(keepends=True), kernel_lines(text)[name]
    body = "".join(lines[span.start : span.stop - 1])
    assert body.count(right) == 1
    return text.replace(body, body.replace(right, wrong))


@pytest.fixture(scope="module")
def project(site, tmp_path_factory):
    """The library, with a copy of geo/dec.py for each mistake."""
    folder = tmp_path_factory.mktemp("library")
    shutil.copytree(LIBRARY, folder, dirs_exist_ok=True)
    shutil.copy(TYPING / "generic_launch.py", folder)
    shutil.copytree(LIBRARY / "geo", folder / "copies")
    shutil.copy(LIBRARY / "app.py", folder / "copies")
    for name, mistake in MISTAKES.items():
        (folder / f"{name}.py").write_text(planted(*mistake))
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(site)]}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    (folder / "mypy.ini").write_text(
        "[mypy]\nstrict = true\ndisallow_any_explicit = true\ndisallow_any_unimported = true\n"
        "[mypy-copies.*]\ndisallow_any_expr = true\n"
    )
    return folder


def check(project, site, *command):
    environment = os.environ | {"PYTHONPATH": str(site)}
    return run(sys.executable, "-m", *command, status=1, cwd=project, env=environment)


def judge(errors):
    """Given each (file, line) that a checker rejects."""
    spans = kernel_lines((LIBRARY / "geo/dec.py").read_text())
    in_mistakes = {
        (file, line)
        for file, line in errors
        if Path(file).stem in MISTAKES and line in spans[MISTAKES[Path(file).stem][0]]
    }
    marked = marked_lines((LIBRARY / "wrong_calls.py").read_text())
    assert errors - in_mistakes == {("wrong_calls.py", line) for line in marked}
    assert {Path(file).stem for file, _ in in_mistakes} == set(MISTAKES) - UNSEEN


@pytest.mark.slow
def test_mypy_accepts_the_library_and_catches_nine_mistakes(project, site):
    output = check(project, site, "mypy", "--cache-dir", os.devnull, ".")
    errors = set()
    for file, line, message in re.findall(r"^(\S+?):(\d+): error: (.*)", output, re.MULTILINE):
        # In the copies, no expression of a kernel may hold `Any`. NumPy's types do, and so does a
        # class whose constructor takes an array.
        kernels = kernel_lines((project / file).read_text()).values()
        counts = any(int(line) in span for span in kernels) and '(has type "type[' not in message
        if counts or not file.startswith("copies"):
            errors.add((file, int(line)))
    judge(errors)


@pytest.mark.slow
def test_pyright_accepts_the_library_and_catches_nine_mistakes(project, site):
    output = check(project, site, "pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [d for d in json.loads(output)["generalDiagnostics"] if d["severity"] == "error"]
    judge({(Path(d["file"]).name, d["range"]["start"]["line"] + 1) for d in errors})
