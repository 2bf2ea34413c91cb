"""The four checkers reject just the correct code that docs/typing.md lists."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from installing import ROOT, run
from support import pages

HERE = Path(__file__).parent
CORRECT = ["world.py", "false_alarms.py", "covariant_keys.py", "remedies.py"]
CHECKERS = {
    "mypy": ["--strict", "--cache-dir", os.devnull, "."],
    "pyright": ["--pythonpath", sys.executable],
    "ty": ["check", "--output-format", "concise", "--python", sys.executable],
    "pyrefly": ["check", "--output-format=min-text", "--python-interpreter-path", sys.executable],
}
ERROR = re.compile(r"(?m)^\s*(?:ERROR (.+?\.py):(\d+)|(.+?\.py):(\d+)[:\d]*(?: -)? error)")


def rejected(checker, folder, site):
    """The files and lines in a user's folder of which a checker reports an error."""
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(site)]}))
    (folder / "pyrefly.toml").touch()
    command = sys.executable, "-m", checker, *CHECKERS[checker]
    output = run(*command, status=1, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)})
    places = ([part for part in groups if part] for groups in ERROR.findall(output))
    return {(Path(file).name, int(line)) for file, line in places}, output


def listed():
    """The manual's table: the code, the checkers that reject it, and the code to write."""
    section = pages.text_of("typing.md").split("## False alarms")[1].split("\n## ")[0]
    for row in re.findall(r"^\| (`.*) \|$", section, re.MULTILINE):
        code, names, _, remedy = (cell.replace("\\|", "|") for cell in row.split(" | "))
        checkers = list(CHECKERS) if names == "all" else names.split(", ")
        assert set(checkers) <= set(CHECKERS)
        yield code.strip("`"), checkers, re.findall("`(.*?)`", remedy)


def lines_with(code):
    texts = {name: (HERE / "typing" / name).read_text().splitlines() for name in CORRECT}
    return {(name, i) for name in texts for i, line in enumerate(texts[name], 1) if code in line}


@pytest.mark.slow
@pytest.mark.parametrize("checker", CHECKERS)
def test_the_manual_lists_each_false_alarm(checker, site, tmp_path):
    for name in CORRECT:
        shutil.copy(HERE / "typing" / name, tmp_path)
    found, output = rejected(checker, tmp_path, site)
    alarms = [lines_with(code) for code, checkers, _ in listed() if checker in checkers]
    assert all(len(lines) == 1 for lines in alarms)
    assert found == set().union(*alarms), output
    if checker in ("mypy", "pyright"):
        assert sum(name == "false_alarms.py" for name, _ in found) <= 8


def test_each_remedy_is_tried():
    text = (HERE / "typing" / "remedies.py").read_text()
    for _, checkers, remedy in listed():
        assert checkers == ["ty"] or remedy[0] in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["false_alarms", "remedies"])
def test_the_rejected_code_runs(name):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    run(sys.executable, "-c", f"import {name}; {name}.main()", cwd=HERE / "typing", env=environment)


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["pyright", "ty", "pyrefly"])  # tests/manual runs mypy
def test_only_the_manuals_own_mistakes_are_rejected(checker, site, tmp_path):
    shutil.copytree(HERE / "programs", tmp_path / "programs")
    mistakes = set()
    for script in pages.scripts():
        (tmp_path / f"{script.name}.py").write_text(script.plain(), encoding="utf-8")
        mistakes |= {(f"{script.name}.py", lines) for lines, _ in script.mypy_errors()}
    for page in pages.ELSEWHERE:
        blocks = (block.text for block in pages.blocks(page) if block.language == "python")
        (tmp_path / f"page_{page[:-3]}.py").write_text("\n".join(blocks), encoding="utf-8")
    library = ROOT / "examples" / "domain" / "src" / "relalg_networks"
    shutil.copytree(library, tmp_path / library.name)
    if checker == "ty":  # the one exception that the manual names
        lines = (library / "__init__.py").read_text().splitlines()
        mistakes |= {("__init__.py", (i,)) for i, x in enumerate(lines, 1) if "def pos(" in x}
    found, output = rejected(checker, tmp_path, site)
    blocks = {(name, line): (name, lines) for name, lines in mistakes for line in lines}
    assert {blocks.get(place, place) for place in found} == mistakes, output


@pytest.mark.parametrize("name", ["false_alarms.py", "covariant_keys.py"])
def test_the_copies_are_unchanged(name):
    original = ROOT.parent / "shared" / "faults" / "typing" / name
    if not original.exists():
        pytest.skip("the originals are not beside the checkout")
    assert (HERE / "typing" / name).read_text() == original.read_text()
