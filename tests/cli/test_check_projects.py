"""`relalg check` on several files, folders and packages, and what it prints for other tools."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import pages

from relalg.cli.commands import main

NODES = """\
from __future__ import annotations
from relalg import *
class Nodes(Relation):
    x: Field[Nodes, Float32]
    next: Field[Nodes, Row[Nodes]]
"""
TRAP = NODES + "raise SystemExit('this was imported')\n"


def kernel(name, body="n.x = 1", start=NODES):
    return f"{start}\n@kernel\ndef {name}(n: Row[Nodes]):\n    {body}\n"


def errors(text):
    return re.findall(r"^(\S+?):(\d+):\d+: error: ", text, re.MULTILINE)


@pytest.fixture
def project(write):
    """A package under src, which is not installed, with a test and a script."""
    write(
        {
            "pyproject.toml": "",
            "src/traffic/__init__.py": "",
            "src/traffic/roads.py": NODES,
            "src/traffic/flow/__init__.py": "",
            "src/traffic/flow/steps.py": kernel("drive", "n.x = n.next.x", "from ..roads import *"),
            "src/traffic/__main__.py": "from .flow import steps\nraise SystemExit('ran')",
            "tests/test_roads.py": kernel("reset", start="from traffic.roads import *"),
            "tools/release.py": "def release(): ...\nraise SystemExit('ran')",
        }
    )


@pytest.mark.parametrize(
    "target",
    [".", "src", "src/traffic", "src/traffic/flow/steps.py", "traffic", "traffic.flow.steps"],
)
def test_a_package_is_found_by_any_of_its_names(project, run, target):
    status, verdicts, text = run(target)
    assert (status, verdicts) == (
        1,
        {"drive": "error"} | ({"reset": "ok"} if target == "." else {}),
    )
    assert errors(text) == [("src/traffic/flow/steps.py", "4")]
    assert "traffic" not in sys.modules


def test_a_file_finds_its_projects_packages_and_is_shown_as_given(project, run):
    assert run("tests/test_roads.py")[:2] == (0, {"reset": "ok"})
    given = "./tests/../src/traffic/flow/steps.py"
    assert errors(run(given, "src", "src/traffic/flow/steps.py")[2]) == [(given, "4")]


def test_files_can_be_excluded(project, run):
    assert run(".", "--exclude", "flow")[:2] == (0, {"reset": "ok"})
    assert run(".", "--exclude", "src/traffic/flow/", "--exclude", "test_*.py")[:2] == (0, {})
    assert run("src/traffic/flow/steps.py", "--exclude", "flow")[:2] == (0, {})


def test_environments_hidden_folders_and_builds_are_left_out(write, run):
    skipped = [".git/a.py", ".b.py", "env/lib/c.py", "conda/d.py", "build/lib/e.py"]
    write(dict.fromkeys(skipped, TRAP) | {"env/pyvenv.cfg": "", "conda/conda-meta/history": ""})
    write({"setup.py": "raise SystemExit", "old.py": "print 1", "sim/build/f.py": kernel("f")})
    assert run(".")[:2] == (0, {"f": "ok"})


def test_a_namespace_package_may_use_relative_imports(write, run):
    write({"sim/nodes.py": NODES, "sim/parts/k.py": kernel("k", start="from ..nodes import *")})
    assert run("sim")[::2] == (0, "1 relation and 1 kernel: 2 ok, 0 with errors, 0 not checked\n")


def test_a_file_that_cannot_be_imported_hides_no_other(write, run):
    write(
        {
            "a.py": "import relalg\ndef broken(:\n",
            "b.py": kernel("early") + "1 / 0\n",
            "c.py": kernel("needs_b", start="from b import *"),
            "d.py": NODES + "    y: Field[Nodes, Float32] = 1\n",
            "e.py": NODES + "import pytest\npytest.importorskip('no_such_module')\n",
            "f.py": "import os\nos.chdir('/')\n" + kernel("moves").split("\n", 1)[1] + "exit(3)",
            "g.py": kernel("races", "n.x = n.next.x"),
        }
    )
    status, verdicts, text = run(".")
    assert (status, verdicts) == (1, {"races": "error"})
    assert [file for file, _ in errors(text)] == ["a.py", "b.py", "d.py", "f.py", "g.py"]
    assert "a.py:2:12: error: importing a.py failed: invalid syntax [SyntaxError]" in text
    assert "b.py:10:1: error: importing b.py failed: division by zero" in text
    assert "d.py:3:1: error: importing d.py failed: Nodes.y is a field" in text


def test_a_named_file_that_is_no_python_is_an_error(write, run):
    write({"broken.mesh": "no mesh at all", "nul.py": "\0"})
    status, _, text = run("broken.mesh", "nul.py")
    assert (status, errors(text)) == (1, [("broken.mesh", "1"), ("nul.py", "1")])


def test_modules_of_one_name_are_kept_apart(write, run):
    for folder, field in ("one", "x"), ("two", "y"):
        body = f"import nodes; n.{field} = nodes.{field}"
        write({f"{folder}/nodes.py": NODES.replace(" x:", f" {field}:") + f"{field} = 1.0"})
        write({f"{folder}/model.py": kernel(folder, body, "from nodes import *")})
    status, verdicts, text = run(".")
    assert (status, verdicts) == (0, {"one": "ok", "two": "ok"}), text
    assert text.startswith("2 relations and 2 kernels")


def test_a_module_that_launches_is_reported_once(write, run):
    launch = "races(Store().add(Nodes, 1))\n"
    write({"a.py": "import shared\nclass A: ...", "b.py": "import shared\nclass B: ..."})
    write({"shared.py": kernel("races", "n.x = n.next.x") + launch})
    assert errors(run(".")[2]) == [("shared.py", "9")]


def test_an_installed_kernel_is_checked_where_it_is_named(write, run, monkeypatch, tmp_path):
    library = kernel("used", "n.x = n.rate") + kernel("unused", "n.x = n.rate", "")
    app = "import rates\nclass Mine(rates.Nodes): ...\ndef main(rows): rates.used(rows)\n"
    write({".venv/site-packages/rates.py": library, "app.py": app})
    monkeypatch.syspath_prepend(tmp_path / ".venv" / "site-packages")
    status, verdicts, text = run(".")
    del sys.modules["rates"]
    assert (status, verdicts) == (1, {"used": "error"})
    assert "Mine has no field 'rate'" in text
    assert errors(text) == [("app.py", "2")]


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("n.x = 1 + n.next.y", "n.next.y"),
        ("größe = 'é' and 2 * Vec3f(n.x, 1).x", "Vec3f"),
        ("if n.x > 0: n.y = 1", "n.y"),
        ("n.x = sum(\n        m.y for m in Nodes.next.inverse(n))", "m.y"),
    ],
)
def test_the_column_is_that_of_the_expression(write, run, body, culprit):
    write({"model.py": kernel("k", body)})
    line, column = map(int, re.match(r"model.py:(\d+):(\d+): error", run("model.py")[2]).groups())
    assert kernel("k", body).splitlines()[line - 1][column - 1 :].startswith(culprit)


def test_an_error_in_a_helper_is_there_and_notes_the_call(write, run):
    start = NODES + "from parts.model import half"
    write({"parts/model.py": "def half(n):\n    return n.y / 2"})
    write({"model.py": kernel("k", "n.x = half(n)", start)})
    error, note, _ = run("model.py")[2].splitlines()
    assert error.startswith("parts/model.py:2:12: error: in k: Nodes has no field 'y'")
    assert note == "model.py:9:11: note: n.x = half(n)"


def test_a_warning_is_shown_and_is_no_error(write, run):
    start = NODES + "import warnings"
    write({"model.py": kernel("k", "warnings.warn('too hot', UserWarning, 1); n.x = 1", start)})
    status, verdicts, text = run("model.py")
    assert (status, verdicts) == (0, {"k": "ok"})
    assert re.match(r"\S+:\d+:\d+: warning: too hot \[UserWarning\]\n", text)


def test_json_is_all_that_standard_output_holds(write, capsys):
    source = kernel("races", "n.x = n.next.x") + kernel("fine", start="print('loading')")
    write({"model.py": source})
    assert main(["check", "model.py", "--format", "json"]) == 1
    out, error = capsys.readouterr()
    report, place = json.loads(out), {"file": "model.py", "line": 9, "column": 5}
    (found,) = report["diagnostics"]
    assert found.pop("notes")[0] == place | {"message": "reads it on another row"}
    about = {"severity": "error", "code": "EffectError", "name": "races"}
    assert found == place | about | {"message": "races races on Nodes.x"}
    assert [(x["name"], x["kind"], x["status"], x["tables"]) for x in report["results"]] == [
        ("Nodes", "relation", "ok", []),
        ("races", "kernel", "error", ["Nodes"]),
        ("fine", "kernel", "ok", ["Nodes"]),
    ]
    assert (report["summary"], error) == ({"ok": 2, "not checked": 0, "error": 1}, "loading\n")


def setting(language):
    (block,) = (x for x in pages.blocks("command-line.md") if x.language == language)
    return block.text


def test_the_manuals_problem_matcher_reads_every_line(project, write, run):
    write({"my models/odd.py": kernel("k", "n.x = [1][2]") + "@kernel\ndef bare(n): n.x = 1"})
    (task,) = json.loads(setting("json"))["tasks"]
    assert task["args"][:3] == ["-m", "relalg", "check"]
    pattern = task["problemMatcher"]["pattern"]
    *lines, summary = run(*task["args"][3:])[2].splitlines()
    keys = "file", "line", "column", "severity", "message", "code"
    read = [re.match(pattern["regexp"], x).group(*(pattern[key] for key in keys)) for x in lines]
    expected = []
    for found in json.loads(run(".", "--format", "json")[2])["diagnostics"]:
        notes = (note | {"severity": "note", "code": None} for note in found["notes"])
        expected += [tuple(x[key] and str(x[key]) for key in keys) for x in (found, *notes)]
    assert (read, len(read) > 6) == (expected, True)
    assert all(Path(file).is_file() for file, *_ in read)
    assert not re.match(pattern["regexp"], summary)


def test_the_manuals_hook_fails_on_a_mistake(project, write, run):
    program, command, *arguments = shlex.split(re.search("entry: (.*)", setting("yaml"))[1])
    assert (program, command, run(*arguments)[0]) == ("relalg", "check", 1)
    write({"src/traffic/flow/steps.py": kernel("drive", start="from ..roads import *")})
    assert run(*arguments)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "targets", ["relalg/demos relalg/domains relalg/solvers", "examples tests/api/programs"]
)
def test_the_projects_own_code_has_no_errors(run, targets):
    status, verdicts, text = run(*(pages.ROOT / target for target in targets.split()))
    assert (status, "warning:" in text) == (0, False), text
    assert list(verdicts.values()).count("ok") >= 20


def test_the_report_survives_a_narrow_encoding_and_native_output(write):
    text = "import os, relalg\nos.write(1, b'banner')\nraise ValueError('\u03c1 < 0')\n"
    write({"model.py": text})
    command = [sys.executable, "-m", "relalg", "check", "model.py"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.startswith(r"model.py:3:1: error: importing model.py failed: \u03c1 < 0")
    assert (done.returncode, done.stderr) == (1, "banner")


def test_an_import_that_exits_or_asks_is_explained(run, write, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("what the user types\n"))
    write({"exits.py": "raise SystemExit(0)", "asks.py": "input()"})
    status, _, text = run("exits.py", "asks.py")
    assert status == 1
    assert "importing exits.py failed: it ends the program (0). Put" in text
    assert "importing asks.py failed: EOF" in text


INDEXES = """
from __future__ import annotations
from relalg import *

class Balls(Relation):
    pos: Field[Balls, Vec3f]

class Sized(Balls):
    radius: Field[Sized, Float32]

def ball(b: Row[Sized]): return Sphere(b.pos, b.radius)
def bare(b): return Sphere(b.pos, b.radius)
def late(b: Row[Balls]): return Sphere(b.pos, REACH)
def cell(b: Row[Balls]): return floor(b.pos).astype(Int32)
def misspelt(b: Row[Sized]): return Sphere(b.pos, b.raduis)
def fractional(b: Row[Balls]): return b.pos

def main():
    global REACH
    REACH = 1.0
    return BVH(ball), BVH(bare), BVH(late), SpatialHash(cell, bins=8), BVH(misspelt)

grid = SpatialHash(fractional)
def rowless(): return BVH(main)
"""


def test_the_functions_of_indexes_are_staged(run, write):
    write({"model.py": INDEXES})
    status, _, text = run("model.py")
    assert (status, re.findall(r"^model.py:(\d+):\d+: error", text, re.MULTILINE)) == (
        1,
        ["14", "22", "23"],
    )
    assert "Sized has no field 'raduis'" in text
    assert text.endswith("3 with errors, 0 not checked\n")
