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
# MAKEFLAGS would hand on the variables of `make test PYTHON=...`.
ENVIRONMENT = os.environ | {"PATH": PATH, "PYTHONPATH": str(ROOT), "MAKEFLAGS": ""}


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


@pytest.mark.slow
@needs("make", "cc", "ldd")
def test_the_c_program_equals_python_and_links_only_the_c_library(example):
    assert "C and Python differ by" in run(example, "make", "check")
    linked = {Path(x.split()[0]).name for x in run(example, "ldd", "build/bar").splitlines()}
    others = {x for x in linked if not re.match(r"(ld-|linux-vdso|lib(c|m|pthread)\.)", x)}
    assert others == {"libsolid.so"}


@pytest.mark.slow
@needs("make", "cc", "valgrind")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is x86-64-v3")
def test_it_is_clean_under_valgrind(example):
    assert len(run(example, "make", "--silent", "valgrind").splitlines()) > 4 * 16 * 4


@pytest.mark.slow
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


RODS = """
from __future__ import annotations
from relalg import *
from relalg import export

class Points(Relation):
    pos: Field[Points, Vec2f]

class Rods(Relation):
    ends: Field[Rods, tuple[Row[Points], Row[Points]]]

class Starts(View):
    point: Field[Starts, Row[Points]]

class Near(Relation):
    pair: Field[Near, tuple[Row[Points], Row[Points]]]

@viewdef
def starts(rod: Row[Rods]):
    emit(Starts).point = rod.ends[0]

@operation
def halve(rod: Row[Rods]):
    (a, b), middle = rod.ends, new(Points)
    middle.pos = (a.pos + b.pos) / 2
    new(Rods).ends, new(Rods).ends = (a, middle), (middle, b)
    delete(rod)

@join
def near(a: Row[Points], b: Row[Points], reach: float):
    if a != b and length(a.pos - b.pos) < reach:
        emit(Near).pair = a, b

store = Store()
points, rods, *_ = map(store.add, (Points, Rods, Starts, Near))
tree = BVH(lambda p: Box2.around(p.pos, margin=2))
grid = SpatialHash(lambda p: tuple(floor(p.pos / 4 + r).astype(Int32) for r in (-0.5, 0.5)))
module = export.Module("rods", store)
module.operation("halve", halve, rods)
module.join("by_tree", near.using(tree, tree), points, points, 0.0)
module.join("by_grid", near.using(grid, grid), points, points, 0.0)
module.write(".", cpu="x86-64-v3")
"""
HALVING = """
#include <stdio.h>
#include "rods.h"
int main(void) {
    rods_store *store;
    int32_t ends[] = {0, 1}, starts, by_tree, by_grid;
    float pos[] = {0, 0, 2048, 0};
    int64_t halved;
    int failed = rods_create(&store, &(rods_sizes){.Points = 2, .Rods = 1}, 2) ||
                 rods_load_Points_pos(store, pos, 4) || rods_load_Rods_ends(store, ends, 2);
    for (int turn = 0; turn < 11 && !failed; turn++)
        failed = rods_halve(store, &halved) || rods_count_Starts(store, &starts) ||
                 rods_by_tree(store, 2.5) || rods_count_Near(store, &by_tree) ||
                 rods_by_grid(store, 1.5) || rods_count_Near(store, &by_grid);
    if (failed) puts(rods_message());
    else printf("%d %d %d %d", (int)halved, starts, by_tree, by_grid);
    rods_destroy(store);
}
"""


@needs("cc", "valgrind")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is x86-64-v3")
@pytest.mark.slow
def test_joins_and_operations_are_clean_under_valgrind(tmp_path):
    (tmp_path / "rods.py").write_text(RODS)
    (tmp_path / "main.c").write_text(HALVING)
    run(tmp_path, "python", "rods.py")
    run(tmp_path, "cc", "-Wall", "-Werror", "main.c", tmp_path / "librods.so", "-o", "main")
    printed = run(tmp_path, "valgrind", "-q", "--leak-check=full", "--error-exitcode=9", "./main")
    assert printed == f"1024 2048 {2048 + 2047} 2048"
