from itertools import product
from pathlib import Path

import jedi
import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "relation", "typed", "names"),
    [
        ("springs", "Edges", "e.head.", "edges force pos tets vel"),
        ("springs", "Edges", "e.", "head rest tail"),
        ("springs", "Edges", "for x in e.head.edges: x.", "head rest tail"),
        ("solver", "Links", "e.head.", "links load u"),
        ("tracers", "Particles", "e.cell.", "density smoothed"),
    ],
)
def test_a_row_completes_to_its_schema_alone(
    program, relation, typed, names, tmp_path, monkeypatch
):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    source = (
        f"from relalg import Row\nfrom programs.{program} import {relation}\n"
        f"def f(e: Row[{relation}]) -> None:\n    {typed}"
    )
    project = jedi.Project(HERE.parents[1], added_sys_path=[str(HERE)])
    script = jedi.Script(source, project=project, environment=jedi.InterpreterEnvironment())
    assert [c.name for c in script.complete() if not c.name.startswith("__")] == names.split()


@pytest.mark.slow
def test_a_vector_completes_to_every_swizzle(tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    source = (
        "from relalg import Row\nfrom programs.springs import Edges\n"
        "def f(e: Row[Edges]) -> None:\n    e.head.pos."
    )
    project = jedi.Project(HERE.parents[1], added_sys_path=[str(HERE)])
    script = jedi.Script(source, project=project, environment=jedi.InterpreterEnvironment())
    swizzles = {"".join(name) for n in range(1, 5) for name in product("xyzw", repeat=n)}
    assert {c.name for c in script.complete() if c.name[0] != "_"} == swizzles | {
        "astype",
        "segment",
    }
