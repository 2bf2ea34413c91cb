"""The package works once it is installed, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FLOORS = ("backends", "staging", "typed")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    found = next(metadata.distributions(name="setuptools"), None)
    if found is None or tuple(map(int, found.version.split(".")[:2])) < (70, 1):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("building a wheel with no network needs the dev extra's setuptools")
    # A copy keeps build/ out of the checkout. It lacks the links, which the build must not need.
    source = tmp_path_factory.mktemp("source")
    for name in ("relalg", *FLOORS):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(*FLOORS))
    for name in ("pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder, source)
    shutil.rmtree(source)
    (built,) = folder.glob("relalg_sim-*.whl")
    return built


def test_the_wheel_holds_every_module_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {"relalg/py.typed"}
    for top in ("relalg", *FLOORS):
        prefix = "" if top == "relalg" else "relalg/"
        expected |= {prefix + p.relative_to(ROOT).as_posix() for p in (ROOT / top).rglob("*.py")}
    assert names == expected


def test_the_demo_runs_beside_packages_named_like_our_floors(wheel, tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    run(*PIP, "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    for name in FLOORS:
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text(f"raise SystemExit('the user\\'s {name}')\n")
    # A script does not look in the working folder unless it is on the path.
    path = os.pathsep.join([str(project), str(site)])
    options = {"cwd": project, "env": {**os.environ, "PYTHONPATH": path}}
    script = shutil.which("relalg", path=site / "bin")

    assert re.search(rf"relalg +\d\S+ in {re.escape(str(site))}", run(script, "info", **options))
    for command in ([script], [sys.executable, "-m", "relalg"]):
        out = run(*command, "demo", "springs", "--steps", "20", **options)
        assert re.search(r"device: cpu \(.*\d+ lanes, \d+ threads?\)", out)
        total = re.search(r"20 +100% +\S+ +\S+ +(\S+)", out)[1]
        assert float(total) == pytest.approx(0.03996, rel=1e-3)
