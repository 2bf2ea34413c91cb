"""The pages' examples run and are well typed, and the example package works once installed."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "domain"
MISUSE = """
from example0 import mesh as tets, measure
from example2 import mesh as polygons, flow

measure(polygons.vertices)  # type: ignore[arg-type]
flow(polygons.groups["wall"].edges)  # type: ignore[arg-type]
flow(polygons.groups["wall"].faces)
tets.groups["wall"].vertices | polygons.boundary  # type: ignore[operator]
box.corners(box.vertices[0])  # type: ignore[arg-type]
"""


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_examples(folder):
    paths = [folder / f"example{i}.py" for i in range(len(blocks("meshes.md")))]
    for path, block in zip(paths, blocks("meshes.md"), strict=True):
        path.write_text(block)
    return paths


def run(folder, *arguments, path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_examples_of_meshes_run(tmp_path):
    paths = write_examples(tmp_path)
    assert len(paths) > 2
    for path in paths:
        runpy.run_path(str(path))


def test_the_guide_quotes_the_package():
    source = "".join(path.read_text() for path in EXAMPLE.glob("[st]*/**/*.py"))
    assert blocks("library-authors.md")
    for block in blocks("library-authors.md"):
        assert " ".join(block.split()) in " ".join(source.split())


def test_the_package_passes_its_tests_once_built(tmp_path):
    # A copy, since a build leaves files behind. With `src` gone, only the built package is found.
    copy, built = shutil.copytree(EXAMPLE, tmp_path / "copy"), tmp_path / "built"
    run(copy, "build", "--wheel", "--no-isolation", "--outdir", tmp_path, path=[])
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), built, "zip")
    shutil.rmtree(copy / "src")
    assert (built / "relalg_networks" / "py.typed").exists()
    run(copy, "pytest", "-q", path=[ROOT, built])


def test_the_package_and_the_examples_pass_mypy(tmp_path):
    files = [EXAMPLE / "src", EXAMPLE / "tests", *write_examples(tmp_path)]
    # Strict mypy reports an ignore that is not needed, so each of these lines must be refused.
    with files[-1].open("a") as last:
        last.write(MISUSE)
    config = tmp_path / "mypy.ini"
    config.write_text(
        f"[mypy]\nstrict = true\nfollow_imports = silent\nmypy_path = {ROOT / 'stubs'}\n"
    )
    run(ROOT, "mypy", "--config-file", config, *files, path=[ROOT])
