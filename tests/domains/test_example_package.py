"""The example package works once installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "domain"


def run(folder, *arguments, path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_package_passes_its_tests_once_built(tmp_path):
    # A copy, since a build leaves files behind. With `src` gone, only the built package is found.
    copy, built = shutil.copytree(EXAMPLE, tmp_path / "copy"), tmp_path / "built"
    run(copy, "build", "--wheel", "--no-isolation", "--outdir", tmp_path, path=[])
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), built, "zip")
    shutil.rmtree(copy / "src")
    assert (built / "relalg_networks" / "py.typed").exists()
    run(copy, "pytest", "-q", path=[ROOT, built])
