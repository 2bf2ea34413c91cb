"""What holds for every format: paths, the ways that text is saved, and damage."""

import dataclasses
import random
import re

import numpy as np
import pytest

from relalg import io
from relalg.staging.errors import DataError

POINTS = [[0, 0, 0], [1.5, 0, 0], [0, 0.25, 0], [0, 0, -0.002], [1, 1, 1]]
TETS = [[0, 1, 2, 3], [1, 2, 3, 4]]
FILES = {
    "m.mesh": "MeshVersionFormatted 2\nDimension 3\nVertices\n5\n"
    "0 0 0 0\n1.5 0 0 0\n0 0.25 0 0\n0 0 -2.0e-3 0\n1 1 1 0\n"
    "Tetrahedra\n2\n1 2 3 4 7\n2 3 4 5 7\nEnd\n",
    "m.node": "5 3 0 0\n1 0 0 0\n2 1.5 0 0\n3 0 0.25 0\n4 0 0 -2.0e-3\n5 1 1 1\n",
    "m.ele": "2 4 0\n1 1 2 3 4\n2 2 3 4 5\n",
}
SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n  ")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "dos end mark": lambda text: text.encode() + b"\x1a",
    "comments": lambda text: ("# Vertices\n" + text.replace("\n", '# 1 "é\n')).encode("latin-1"),
    "fortran": lambda text: text.replace("e-3", "D-03").replace("1.5", "+.15d1").encode(),
    "upper case": lambda text: text.upper().encode(),
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def assert_is_the_mesh(mesh):
    np.testing.assert_array_equal(mesh.points, np.array(POINTS, np.float64), strict=True)
    assert list(mesh.cells) == ["tetra"]
    np.testing.assert_array_equal(mesh.cells["tetra"], np.array(TETS, np.int64), strict=True)


def test_exports():
    assert sorted(io.__all__) == ["MeshData", "TimeSeries", "read", "write"]


def test_the_result_is_frozen(folder):
    with pytest.raises(dataclasses.FrozenInstanceError):
        io.read(folder / "m.mesh").points = None


@pytest.mark.parametrize("name", [*FILES, "m"])
@pytest.mark.parametrize("style", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, style):
    for file, text in FILES.items():
        (tmp_path / file).write_bytes(SAVED_AS[style](text))
    assert_is_the_mesh(io.read(str(tmp_path / name)))


@pytest.mark.parametrize("name", ["M.1.MESH", "M.1.NODE", "M.1.ELE", "M.1"])
def test_upper_case_suffixes_and_dotted_stems(tmp_path, name):
    for file, text in FILES.items():
        (tmp_path / file.upper().replace(".", ".1.")).write_text(text)
    assert_is_the_mesh(io.read(tmp_path / name))


@pytest.mark.parametrize("name", ["no.mesh", "no.node", "no.ele", "no", "no.obj", "x" * 5000])
def test_a_missing_file(tmp_path, name):
    with pytest.raises(DataError, match=f"{name}.*: cannot be read"):
        io.read(tmp_path / name)


@pytest.mark.parametrize("path", [None, 3, b"m.mesh", "", "a\0.mesh"])
def test_what_is_no_path(path):
    with pytest.raises(DataError):
        io.read(path)


def test_a_folder(tmp_path):
    (tmp_path / "d.mesh").mkdir()
    with pytest.raises(DataError, match=r"d\.mesh: cannot be read"):
        io.read(tmp_path / "d.mesh")
    with pytest.raises(DataError, match="this is a folder"):
        io.read(tmp_path)


def test_an_unknown_suffix(folder):
    (folder / "m.xyz").touch()
    with pytest.raises(DataError, match=r"m\.xyz: the suffix '.xyz' is unknown.*\.mesh, \.node"):
        io.read(folder / "m.xyz")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("content", "fault"),
    [(b"", "empty"), (b" \n# nothing\n", "empty"), (b"\1\0\0\0\2\0\0\0", "binary")],
)
def test_a_file_with_no_text(folder, name, content, fault):
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: the file is {fault}"):
        io.read(folder / name)


@pytest.mark.parametrize(("name", "line"), [("m.mesh", 8), ("m.node", 5)])
@pytest.mark.parametrize(
    "word",
    ["nan", "-inf", "1e999", "1.#INF", "-1.#IND", "1_0", "0,5", "0x10", "1-2", "abc", "{}", '"1"'],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bad_coordinate_is_quoted_with_its_line(folder, name, line, word, newline):
    (folder / name).write_text(FILES[name].replace("-2.0e-3", word), newline=newline)
    with pytest.raises(DataError, match=f"{name}:{line}: .*{re.escape(word)}"):
        io.read(folder / name)


@pytest.mark.parametrize(("name", "line"), [("m.mesh", 13), ("m.ele", 3)])
@pytest.mark.parametrize("word", ["0", "6", "-1", "2.5", "nan", "inf", "9" * 30])
def test_a_bad_index_is_quoted_with_its_line(folder, name, line, word):
    (folder / name).write_text(FILES[name].replace("2 3 4 5", f"2 {word} 4 5"))
    with pytest.raises(DataError, match=f"{name}:{line}: the index {word} is"):
        io.read(folder / name)


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_is_refused_or_has_lost_nothing(folder, name):
    text = FILES[name]
    for length in range(len(text)):
        (folder / name).write_text(text[:length])
        if text[length:].strip() in ("", "End"):
            assert_is_the_mesh(io.read(folder / name))
        else:
            with pytest.raises(DataError, match=name):
                io.read(folder / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_random_damage_gives_a_valid_mesh_or_a_data_error(folder, name):
    rng = random.Random(0)
    junk = ["", "\n", " ", "0", "-1", "1e30", "9" * 400, "nan", "#", '"', "End", "Corners", "é"]
    for _ in range(1000):
        parts = re.split(r"(\s)", FILES[name])
        for _ in range(rng.randint(1, 3)):
            parts[rng.randrange(len(parts))] = rng.choice(junk + parts)
        (folder / name).write_text("".join(parts), encoding="utf-8")
        try:
            mesh = io.read(folder / name)
        except DataError:
            continue
        assert np.isfinite(mesh.points).all()
        for cells in mesh.cells.values():
            assert 0 <= cells.min() <= cells.max() < len(mesh.points)
