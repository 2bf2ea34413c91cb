import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from relalg.backends.cpu.runtime.target import host
from relalg.cli.commands import main
from relalg.demos import DEMOS

ROOT = Path(__file__).resolve().parents[2]


def start(*arguments):
    command, pipe = [sys.executable, "-m", "relalg", *arguments], subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdout=pipe, stderr=pipe, text=True)


@pytest.mark.parametrize(
    ("steps", "reported"), [(0, [0]), (3, [0, 1, 2, 3]), (20, list(range(0, 21, 2)))]
)
def test_the_demo_reports_its_device_and_progress(capsys, steps, reported):
    assert main(["demo", "springs", "--threads", "2", "--steps", str(steps)]) == 0
    out = capsys.readouterr().out
    assert f"device: cpu ({host().cpu}, {host().width} lanes, 2 threads)" in out
    assert "8,281 vertices, 52,344 springs, 41,472 tets" in out
    assert list(map(int, re.findall(r"^ +(\d+) +\d+%", out, re.MULTILINE))) == reported
    assert ("springs/s" in out) == (steps > 0)


@pytest.mark.parametrize("name", DEMOS)
def test_every_demo_has_the_common_flags_and_its_own_are_documented(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main(["demo", name, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    common = {"--device", "--threads", "--out"}
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    section = page.split(f"### {name}\n")[1].split("\n#")[0]
    assert flags == common | set(re.findall(r"`(--[a-z-]+)", section))


@pytest.mark.slow
def test_a_demo_on_a_missing_gpu_fails_and_does_not_fall_back():
    command = [sys.executable, "-m", "relalg", "demo", "springs", "--device", "cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"relalg: error: .*nvidia-smi.*\n", done.stderr)


@pytest.mark.slow
def test_only_the_chosen_demo_is_imported():
    code = (
        "import sys; from relalg.cli import main; main(['demo', 'springs', '--steps', '0']); "
        "sys.exit(bool({'relalg.demos.heat', 'matplotlib'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)


def test_a_picture_without_matplotlib_fails_before_the_run(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["demo", "springs", "--out", str(tmp_path / "a.png")]) == 1
    out, error = capsys.readouterr()
    assert (out, "relalg-sim[plot]" in error) == ("", True)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.vtu", b"<")])
def test_springs_writes_by_suffix(tmp_path, name, start):
    assert main(["demo", "springs", "--steps", "2", "--out", str(tmp_path / name)]) == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_mesh_may_follow_the_flags(capsys, meshes):
    assert main(["demo", "springs", "--steps", "1", str(meshes / "bar2k.node")]) == 0
    assert "439 vertices, 1,987 springs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo springs missing.mesh", "missing.mesh: cannot be read"),
        ("demo springs broken.mesh", "broken.mesh:1"),
        ("demo springs --threads 0", "threads is a whole number"),
        ("demo springs --out nowhere/state.npz", "cannot be written"),
        ("check missing.py", "missing.py: cannot be read"),
        ("check no_such.module", "no_such.module: cannot be read"),
        ("check .", "holds no Python files"),
    ],
)
def test_an_error_is_one_line(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("broken.mesh").write_text("no mesh at all")
    assert main(arguments.split()) == 1
    out, error = capsys.readouterr()
    assert (re.sub(r"^device: .*\n", "", out), error.count("\n")) == ("", 1)
    assert error.startswith("relalg: error: ")
    assert message in error


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "run",
        "check",
        "check model.py --device abacus",
        "check model.py --arch 90",
        "check model.py --format xml",
        "demo",
        "demo weather",
        "demo springs --steps -1",
        "demo springs --steps 1.5",
        "demo springs --step 1",
        "demo springs --device abacus",
        "demo springs --out state.vtk",
    ],
)
def test_bad_usage_exits_with_2(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "usage: relalg" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_is_quiet():
    # A test run in the background inherits SIGINT ignored, and would pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start("demo", "springs", "--steps", "1000000000") as process:
        try:
            next(line for line in process.stdout if "0%" in line)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()
            signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
def test_a_closed_pipe_is_quiet():
    with start("info") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == ("", 141)
