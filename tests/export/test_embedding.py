"""examples/embed and the examples of docs/export.md, as their readers would run them."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ENVIRONMENT = os.environ | {"PATH": PATH, "PYTHONPATH": str(ROOT)}


def needs(*programs):
    is_missing = not all(map(shutil.which, programs)) and not os.environ.get("CI")
    return pytest.mark.skipif(is_missing, reason=f"it needs {' and '.join(programs)}")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def example(tmp_path):
    ignore = shutil.ignore_patterns("build")
    return shutil.copytree(ROOT / "examples" / "embed", tmp_path / "embed", ignore=ignore)


@needs("make", "cc", "ldd")
def test_the_c_program_equals_python_and_links_only_the_c_library(example):
    assert "C and Python differ by" in run(example, "make", "check")
    linked = {Path(x.split()[0]).name for x in run(example, "ldd", "build/bar").splitlines()}
    others = {x for x in linked if not re.match(r"(ld-|linux-vdso|lib(c|m|pthread)\.)", x)}
    assert others == {"libsolid.so"}


@needs("make", "cc", "valgrind")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is x86-64-v3")
def test_it_is_clean_under_valgrind(example):
    assert len(run(example, "make", "--silent", "valgrind").splitlines()) > 4 * 16 * 4


@needs("cc")
def test_the_page(tmp_path):
    text = (ROOT / "docs" / "export.md").read_text(encoding="utf-8")
    python, c, shell = (
        re.findall(f"```{x}\n(.*?)```", text, re.DOTALL) for x in ("python", "c", "sh")
    )
    (tmp_path / "page.py").write_text("\n".join(python), encoding="utf-8")
    (tmp_path / "main.c").write_text("\n".join(c), encoding="utf-8")
    run(tmp_path, "python", "page.py")
    assert run(tmp_path, "sh", "-ec", "\n".join(shell)) == "4 4 0\n"
