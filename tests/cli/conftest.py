import sys
import textwrap
from pathlib import Path

import pytest

from relalg.cli import check as checking
from relalg.cli.commands import main
from relalg.cli.syntax import KINDS


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs `relalg check`. Gives the exit status, each function's verdict, and the output."""
    found, real = [], checking.check_files
    monkeypatch.setattr(checking, "check_files", lambda *x: found.extend(real(*x)) or found)

    def run(*arguments):
        found.clear()
        path, folder = list(sys.path), Path.cwd()
        status = main(["check", *map(str, arguments)])
        assert (sys.path, Path.cwd()) == (path, folder)
        verdicts = {x.name: x.status.value for x in found if x.kind in KINDS}
        return status, verdicts, "".join(capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into the working folder, which is a new one."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")

    return write
