"""Where no checker was run, each marked line of misuse.py is refused with a RelalgError."""

import ast
import contextlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
from marks import NO_LONGER_A_MISTAKE, marked_lines

from relalg import EffectError, Graph, RelalgError, Store, kernel
from relalg.domains import tetmesh

TEXT = (Path(__file__).parent / "misuse.py").read_text()
MARKED = marked_lines(TEXT)


def keeping(kept):
    """The file with one mistake at most, and the name of the function or class that holds it."""
    lines, owner = TEXT.splitlines(), None
    for top in ast.parse(TEXT).body:
        for node in ast.walk(top):
            if isinstance(node, ast.stmt) and node.lineno == kept:
                owner = top.name
            elif isinstance(node, ast.stmt) and node.lineno in MARKED:
                for i in range(node.lineno - 1, node.end_lineno):
                    lines[i] = " " * node.col_offset + "pass"
    return "\n".join(lines) + "\n", owner


def run(text, name, folder, monkeypatch):
    """Add a class's table, or run a function, from a module with this text."""
    (folder / "misuse.py").write_text(text)
    spec = importlib.util.spec_from_file_location("misuse", folder / "misuse.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "misuse", module)
    spec.loader.exec_module(module)

    store, points = Store("python"), np.eye(4, 3)
    for prefix in ("", "Other"):
        schema = tuple(getattr(module, prefix + name) for name in ("Vertices", "Edges", "Tets"))
        tetmesh.TetMesh(store, schema, points, [[0, 1, 2, 3]], self_loops=True)
    store.add(module.Cells, (2, 2))
    store.add(module.Voxels, (2, 2, 2))
    for other in ("Nodes", "Links", "Probes", "Spheres", "Verts", "Tris"):
        store.add(getattr(module, other), 1)
    store[module.Tris.v] = 0

    def argument(annotation):
        if annotation in ("Store", "Graph"):
            return store if annotation == "Store" else Graph(store)
        form, relation = annotation.rstrip("]").split("[")
        rows = store.all(getattr(module, relation))
        return rows if form == "Set" else rows[0]

    thing = getattr(module, name)
    if isinstance(thing, type):
        store.add(thing)
    else:
        first, *others = map(argument, list(thing.__annotations__.values())[:-1])
        if first is store:
            thing(store, *others)
        else:
            kernel(thing)(store.all(type(first)), *others)


@pytest.mark.parametrize("name", ["Wrong", "topology", "nullable", "values", "host"])
def test_the_unmarked_lines_are_accepted(name, tmp_path, monkeypatch):
    with contextlib.suppress(EffectError):  # they race, which shows only once all are staged
        run(keeping(None)[0], name, tmp_path, monkeypatch)


def test_cross_in_the_plane_is_among_the_accepted_lines():
    assert NO_LONGER_A_MISTAKE in keeping(None)[0].splitlines()


@pytest.mark.sampled
@pytest.mark.parametrize(
    "line", MARKED, ids=lambda line: TEXT.splitlines()[line - 1].split("#")[0].strip()
)
def test_a_marked_line_is_refused(line, tmp_path, monkeypatch):
    text, owner = keeping(line)
    with pytest.raises(RelalgError) as caught:
        run(text, owner, tmp_path, monkeypatch)
    assert not isinstance(caught.value, EffectError)
    in_traceback = any(
        entry.path.name == "misuse.py" and entry.lineno + 1 == line for entry in caught.traceback
    )
    message = str(caught.value)
    assert in_traceback or f"misuse.py:{line} " in message or f"{owner}." in message
