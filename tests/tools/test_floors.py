"""The check on floors passes what it should, and can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / ".ci" / "floors.py"
FLOORS = ["staging", "typed", "backends"]
SUBPACKAGES = ["domains", "demos", "distributed", "executors", "io", "kernels", "storage"]


@pytest.fixture
def tree(tmp_path):
    for folder in ["relalg", *FLOORS, *(f"relalg/{name}" for name in SUBPACKAGES)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
    for floor in FLOORS:
        (tmp_path / "relalg" / floor).symlink_to(f"../{floor}")
    (tmp_path / "relalg/kernels/kernel.py").touch()
    (tmp_path / "relalg/__init__.py").write_text("from relalg.kernels.kernel import kernel\n")
    packages = ["relalg", *(f"relalg.{name}" for name in FLOORS + SUBPACKAGES)]
    (tmp_path / "pyproject.toml").write_text(f"[tool.setuptools]\npackages = {packages}\n")
    return tmp_path


def check(tree):
    result = subprocess.run([sys.executable, SCRIPT, tree], capture_output=True, text=True)
    assert not result.stderr
    return result.returncode, result.stdout


def test_allowed_imports_pass(tree):
    for file, source in {
        "staging/a.py": "import numpy, typing\nfrom . import b\nfrom relalg.staging.ir import Op",
        "typed/a.py": "from relalg.staging import ir\nfrom ..staging import ir\nfrom .b import c",
        "backends/a.py": "from relalg import staging\nimport relalg.backends.cpu",
        "relalg/store.py": "from relalg.backends import cpu\nfrom relalg.typed import _b",
        "relalg/distributed/a.py": "from mpi4py import MPI\nfrom . import b",
        "relalg/executors/opening.py": "def late(): from relalg.distributed.a import b",
        "relalg/storage/a.py": "def invalidate(self): self.epoch += 1",
        "relalg/domains/a.py": "from relalg import Store, io, kernel\nfrom ._b import c",
        "relalg/demos/a.py": "import relalg\nrelalg.Store\nfrom relalg.domains import tetmesh",
    }.items():
        (tree / file).write_text(source)
    assert check(tree) == (0, "The floors are in order.\n")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("staging/a.py", "from relalg.typed import Vec"),
        ("staging/a.py", "from ..backends import cpu"),
        ("staging/a.py", "from relalg import Store"),
        ("staging/a.py", "import relalg"),
        ("staging/a.py", "def late(): import relalg.typed"),
        ("staging/a.py", "importlib.import_module('relalg.typed')"),
        ("typed/a.py", "from relalg import backends"),
        ("typed/__init__.py", "from .. import storage"),
        ("backends/a.py", "import relalg.typed.vec as vec"),
        ("backends/a.py", "from staging import ir"),
        ("relalg/store.py", "import backends.cpu"),
        ("relalg/domains/a.py", "from relalg.staging.errors import DataError"),
        ("relalg/domains/a.py", "from relalg import storage"),
        ("relalg/domains/a.py", "from relalg.kernels.kernel import kernel"),
        ("relalg/domains/a.py", "from relalg.io._medit import read"),
        ("relalg/demos/a.py", "from .. import _private"),
        ("relalg/storage/a.py", "from relalg.kernels.kernel import kernel"),
        ("relalg/storage/a.py", "if TYPE_CHECKING: from relalg import Store"),
        ("relalg/kernels/a.py", "def late(): from relalg import io"),
        ("relalg/demos/a.py", "import relalg; relalg.staging.ir"),
        ("relalg/store.py", "def late(): from relalg.distributed import resizing"),
        ("relalg/executors/local.py", "from relalg import distributed"),
        ("relalg/io/a.py", "if TYPE_CHECKING: from ..distributed.channel import Channel"),
        ("relalg/io/a.py", "from mpi4py import MPI"),
        ("backends/a.py", "import mpi4py.MPI"),
    ],
)
def test_a_forbidden_import_fails(tree, file, source):
    (tree / file).write_text(f"\n{source}\n")
    status, output = check(tree)
    assert status == 1
    assert output.startswith(f"{file}:2: imports ")
    assert output.count("\n") == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.py": "from . import b", "b.py": "def late(): from .a import x"}, "in a circle"),
        ({"__init__.py": "from .a import x", "a.py": "from . import y"}, "in a circle"),
        (
            {"p/a.py": "from ..b import x", "b.py": "from .p.c import y", "p/c.py": ""},
            "in a circle",
        ),
        ({"a.py": "def f(store): return store._context"}, "a.py:1: uses _context, private"),
        ({"a.py": "def f(storage): storage.epoch += 1"}, "a.py:1: call invalidate()"),
        ({"../new.py": ""}, "relalg/new: give it a place"),
        ({f"../{name}.py": "" for name in "abcde"}, "more than 5 loose modules"),
    ],
)
def test_a_forbidden_shape_fails(tree, files, message):
    (tree / "relalg/storage/p").mkdir()
    for file, source in files.items():
        (tree / "relalg/storage" / file).write_text(source)
    status, output = check(tree)
    assert status == 1
    assert message in output


def test_a_package_missing_from_the_build_fails(tree):
    (tree / "backends/cuda").mkdir()
    (tree / "backends/cuda/device.py").touch()
    status, output = check(tree)
    assert status == 1
    assert "add relalg.backends.cuda to" in output


def test_a_listed_package_without_source_fails(tree):
    (tree / "relalg/io/__init__.py").unlink()
    status, output = check(tree)
    assert status == 1
    assert "lists relalg.io," in output
