import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # misuse.py imports `programs` by that name

from installing import FLOORS, PIP, ROOT, run


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    found = next(metadata.distributions(name="setuptools"), None)
    if found is None or tuple(map(int, found.version.split(".")[:2])) < (70, 1):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("building a wheel with no network needs the dev extra's setuptools")
    # A copy keeps build/ out of the checkout. It lacks the links, which the build must not need.
    source = tmp_path_factory.mktemp("source")
    for name in ("relalg", *FLOORS):
        skipped = shutil.ignore_patterns("__pycache__", *FLOORS)
        shutil.copytree(ROOT / name, source / name, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder, source)
    shutil.rmtree(source)
    (built,) = folder.glob("relalg_sim-*.whl")
    return built


@pytest.fixture(scope="session")
def site(wheel, tmp_path_factory):
    """A folder in which the wheel is installed."""
    folder = tmp_path_factory.mktemp("site")
    run(*PIP, "install", "--no-deps", "--no-index", "--no-compile", "--target", folder, wheel)
    return folder
