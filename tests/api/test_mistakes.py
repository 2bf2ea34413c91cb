"""How many of the forty planted mistakes are caught before any data exists."""

import json
from pathlib import Path

from marks import marked_lines

from relalg.cli import main

FOLDER = Path(__file__).with_name("typing")
NUMBERS = dict(enumerate(marked_lines((FOLDER / "mistakes.py").read_text())[-40:], 1))


def numbers(found):
    """The mistakes at these places, all of which must be marked."""
    places = {(Path(file).name, int(line)) for file, line in found}
    assert places <= {("mistakes.py", line) for line in NUMBERS.values()}
    return {number for number, line in NUMBERS.items() if ("mistakes.py", line) in places}


def by_relalg(capsys, file):
    assert main(["check", str(FOLDER / file), "--format", "json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["summary"]["not checked"] == 0
    return [(found["file"], found["line"]) for found in report["diagnostics"]]


def test_relalg_check_catches_all_that_staging_can_show(capsys):
    # 8 depends on how a mesh is loaded, 23 and 24 are of units, and those after 27 are on the host.
    assert numbers(by_relalg(capsys, "mistakes.py")) == {*range(1, 28), 31} - {8, 23, 24}


def test_relalg_check_refuses_the_bad_schema(capsys):
    assert by_relalg(capsys, "bad_schema.py") == [(str(FOLDER / "bad_schema.py"), 6)]
