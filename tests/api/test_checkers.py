"""mypy and pyright, on the installed wheel, accept the programs and reject the marked mistakes."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from installing import ROOT, run
from marks import marked_lines

HERE = Path(__file__).parent
PROGRAMS = sorted(path.stem for path in HERE.glob("programs/[a-z]*.py"))
MARKED = ["accepted.py", "two_meshes.py", *sorted(path.name for path in HERE.glob("misuse*.py"))]


@pytest.fixture(scope="module")
def project(site, tmp_path_factory):
    """A user's folder, outside the checkout."""
    folder = tmp_path_factory.mktemp("checked")
    (folder / "programs").mkdir()
    for name in ["__init__", *PROGRAMS]:
        shutil.copy(HERE / "programs" / f"{name}.py", folder / "programs")
    for name in MARKED:
        shutil.copy(HERE / name, folder)
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(site)]}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    return folder


def check(project, site, *command):
    # On the path, the package counts as installed: its own faults are for `make lint` to report.
    environment = os.environ | {"PYTHONPATH": str(site)}
    return run(sys.executable, "-m", *command, status=1, cwd=project, env=environment)


def covered(found):
    return {(Path(file).name, int(line)) for file, line in found}


def expected(project):
    return {(name, line) for name in MARKED for line in marked_lines((project / name).read_text())}


@pytest.mark.slow
def test_mypy_rejects_exactly_the_marked_lines(project, site):
    output = check(project, site, "mypy", "--strict", "--cache-dir", os.devnull, ".")
    found = re.findall(r"^(\S+?):(\d+): error", output, re.MULTILINE)
    assert covered(found) == expected(project), output


@pytest.mark.slow
def test_pyright_rejects_exactly_the_marked_lines(project, site):
    output = check(project, site, "pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [d for d in json.loads(output)["generalDiagnostics"] if d["severity"] == "error"]
    found = {(d["file"], d["range"]["start"]["line"] + 1): d["message"] for d in errors}
    assert covered(found) == expected(project), found


@pytest.mark.parametrize("name", ["misuse.py", *(f"programs/{name}.py" for name in PROGRAMS)])
def test_the_copies_are_unchanged(name):
    original = ROOT.parent / "shared" / "api" / name
    if not original.exists():
        original = original.parents[1] / "planned" / original.name
    if not original.exists():
        pytest.skip("the originals are not beside the checkout")
    assert (HERE / name).read_text() == original.read_text()
