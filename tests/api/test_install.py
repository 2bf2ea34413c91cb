"""The package works once it is installed, away from the checkout."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installing import FLOORS, ROOT, run
from programs import tracers
from references import ONE_TET, springs_on_one_tet

FIVE = """
import json, sys
from programs import contacts, remesh, solver, springs, tracers

results = springs.main("one.mesh", 50), tracers.main(), solver.main(20)
results += contacts.main(), remesh.main()
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("relalg.")]
print(json.dumps([results, files]))
"""


@pytest.mark.slow
def test_the_wheel_holds_every_module_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {"relalg/py.typed", "relalg/mypy_decorators.pyi"}
    expected |= {p.relative_to(ROOT).as_posix() for p in (ROOT / "relalg").rglob("*.[ch]")}
    for top in ("relalg", *FLOORS):
        prefix = "" if top == "relalg" else "relalg/"
        expected |= {prefix + p.relative_to(ROOT).as_posix() for p in (ROOT / top).rglob("*.py")}
    assert names == expected


@pytest.mark.slow
def test_the_demo_runs_beside_packages_named_like_our_floors(site, tmp_path):
    project = tmp_path / "project"
    for name in FLOORS:
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text(f"raise SystemExit('the user\\'s {name}')\n")
    # A script does not look in the working folder unless it is on the path.
    path = os.pathsep.join([str(project), str(site)])
    options = {"cwd": project, "env": {**os.environ, "PYTHONPATH": path}}
    script = shutil.which("relalg", path=site / "bin")

    assert re.search(rf"relalg +\d\S+ in {re.escape(str(site))}", run(script, "info", **options))
    for command in ([script], [sys.executable, "-m", "relalg"]):
        out = run(*command, "demo", "springs", "--steps", "20", **options)
        assert re.search(r"device: cpu \(.*\d+ lanes, \d+ threads?\)", out)
        total = re.search(r"20 +100% +\S+ +\S+ +(\S+)", out)[1]
        assert float(total) == pytest.approx(0.03996, rel=1e-3)


@pytest.mark.slow
def test_the_five_programs_run(site, tmp_path):
    shutil.copytree(Path(__file__).with_name("programs"), tmp_path / "programs")
    (tmp_path / "one.mesh").write_text(ONE_TET)
    out = run(sys.executable, "-c", FIVE, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    (energy, (mass, wall), solution, pairs, edits), files = json.loads(out.splitlines()[-1])
    assert {Path(file).is_relative_to(site) for file in files} == {True}
    assert energy == pytest.approx(springs_on_one_tet(50), 1e-4)
    assert (mass, wall) == (pytest.approx(10_000, 1e-5), 4 * tracers.N)
    assert solution == pytest.approx(sum(i % 7 for i in range(20)), 1e-9)
    assert (pairs, edits) == ([3182] * 4, [2, 5])
