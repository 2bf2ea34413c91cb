"""Every code block of the README and of docs/ runs, and does what its page says."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import pages
from support.cuda import need_nvrtc
from support.pages import ELSEWHERE, PAGES, QUOTING, ROOT
from support.sources import import_source

SCRIPTS = pages.scripts()
EXAMPLE = ROOT / "examples" / "domain"
PNG = b"\x89PNG"

# More about the script of each name, given its module, in the folder where it ran.
AFTERWARDS = {
    "page_readme_0": lambda m: m.store[m.Nodes.flow].tolist() == [-2, 2, 0],
    "page_kernels_0": lambda m: m.count_warmer and m.store[m.Nodes.flow].tolist() == [1, 0],
    "page_algebra_0": lambda m: {"near", "spread", "reads"} <= set(vars(m)),
    "page_pictures_0": lambda _: (
        Path("whirl.png").read_bytes().startswith(PNG)
        and "Vec2f" in Path("schema.svg").read_text(encoding="utf-8")
    ),
    "page_tutorial_0": lambda _: Path("drum.png").read_bytes().startswith(PNG),
    **{
        f"page_{stem}": lambda m: "store" in vars(m)
        for stem in ("stores_0", "joins_0", "operations_0", "meshes_0", "meshes_1", "meshes_2")
    },
}

# The files that `console` blocks name.
FILES = [Path(__file__).with_name("model.py"), ROOT / "tests/api/programs/springs.py"]

MISUSE = """
from page_meshes_0 import mesh as tets, measure
from page_meshes_3 import mesh as polygons, flow
from page_meshes_5 import box

measure(polygons.vertices)  # type: ignore[arg-type]
flow(polygons.groups["wall"].edges)  # type: ignore[arg-type]
flow(polygons.groups["wall"].faces)
tets.groups["wall"].vertices | polygons.boundary  # type: ignore[operator]
box.corners(box.vertices[0])  # type: ignore[arg-type]
"""


def written_in(language):
    own = [page for page in PAGES if page not in ELSEWHERE]
    found = [(page, block) for page in own for block in pages.blocks(page)]
    return [pytest.param(b.text, id=page) for page, b in found if b.language == language]


def run(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_missed(page):
    languages = {block.language for block in pages.blocks(page)}
    if page in ELSEWHERE:
        test, taken = ELSEWHERE[page]
        assert page in (ROOT / test).read_text(encoding="utf-8")
        assert languages <= taken
    else:
        settings = {"json", "yaml"} if page == "command-line.md" else set()  # tests/cli runs these
        assert languages <= {"python", "sh", "console", *settings}
    if page in {*ELSEWHERE, QUOTING}:
        assert not any(block.outcome for block in pages.blocks(page))
    # An indented fence, or one of tildes, would pass for prose.
    assert not re.search("```|~~~", pages.prose(pages.text_of(page)))


def test_no_script_has_gone():
    assert set(AFTERWARDS) <= {script.name for script in SCRIPTS}


@pytest.mark.sampled
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_the_script_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_source(tmp_path / f"{script.name}.py", script.guarded())
    if script.name in AFTERWARDS:
        assert AFTERWARDS[script.name](module)


def test_the_guide_quotes_the_package():
    source = "".join(path.read_text() for path in EXAMPLE.glob("[st]*/**/*.py"))
    assert pages.blocks(QUOTING)
    for block in pages.blocks(QUOTING):
        assert " ".join(block.text.split()) in " ".join(source.split())


@pytest.mark.slow
def test_mypy_says_only_what_the_pages_quote(tmp_path):
    # One run for everything, since most of its time goes to relalg and NumPy.
    # Strict mypy reports an ignore that is not needed, so each marked line must be refused.
    texts = {script.name: script.plain() for script in SCRIPTS} | {"misuse": MISUSE}
    for name, text in texts.items():
        (tmp_path / f"{name}.py").write_text(text, encoding="utf-8")
    config = tmp_path / "mypy.ini"
    config.write_text(
        f"[mypy]\nstrict = true\nfollow_imports = silent\nmypy_path = {ROOT / 'stubs'}\n"
    )
    files = [EXAMPLE / "src", EXAMPLE / "tests", *tmp_path.glob("*.py")]
    done = run(ROOT, "mypy", "--config-file", config, *files)
    quoted = {
        (script.name, line, message): (script.name, lines, message)
        for script in SCRIPTS
        for lines, message in script.mypy_errors()
        for line in lines
    }
    errors = re.findall(r"^(.+?)(?::(\d+))?: error: (.*)", done.stdout, re.MULTILINE)
    said = [(Path(file).stem, int(line or 0), message) for file, line, message in errors]
    assert done.returncode == 1, done.stdout + done.stderr
    assert {quoted.get(error, error) for error in said} == set(quoted.values()), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("text", written_in("sh"))
def test_the_commands(text, tmp_path):
    """`pip` and `make` would install packages and run these tests, so they are only looked up."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for line in text.splitlines():
        match shlex.split(line, comments=True):
            case ["relalg", *arguments]:
                done = run(tmp_path, "relalg", *arguments)
                assert done.returncode == 0, done.stdout + done.stderr
                if "--out" in arguments:
                    assert (tmp_path / arguments[arguments.index("--out") + 1]).exists()
            case ["pip", "install", what]:
                extras = re.fullmatch(r"\.\[(.*)\]", what)[1].split(",")
                assert set(extras) <= set(project["optional-dependencies"])
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
            case _:
                pytest.fail(f"nothing tests the command: {line}")


@pytest.mark.slow
@pytest.mark.parametrize("text", written_in("console"))
def test_the_transcript(text, tmp_path):
    command, expected = text.split("\n", 1)
    assert command.startswith("$ relalg ")
    if "--device cuda" in command:
        need_nvrtc()
    for path in FILES:
        shutil.copy(path, tmp_path)
    done = run(tmp_path, *shlex.split(command)[1:])
    # The count of registers depends on the release of NVRTC.
    expected = re.sub(r"\d+ registers", "... registers", expected)
    said, expected = pages.without_places(done.stdout), pages.without_places(expected)
    assert doctest.OutputChecker().check_output(expected, said, doctest.ELLIPSIS), done
