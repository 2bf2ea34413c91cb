"""Where no checker was run, the marked lines of two_meshes.py are refused, and no others."""

import ast
from pathlib import Path

import numpy as np
import two_meshes
from marks import marked_lines

from relalg import RelalgError, Store
from relalg.domains import tetmesh


def test_exactly_the_marked_lines_are_refused():
    store, names = Store("python"), dict(vars(two_meshes))
    for schema in (("Vertices", "Edges", "Tets"), ("Nodes", "Bars", "Solids")):
        relations = tuple(names[name] for name in schema)
        tetmesh.TetMesh(store, relations, np.eye(4, 3), [[0, 1, 2, 3]], self_loops=True)
    store.add(two_meshes.Cells, (2, 2))
    names["store"], text, refused = store, Path(two_meshes.__file__).read_text(), {}
    for statement in ast.parse(text).body[-1].body:
        try:
            exec(ast.unparse(statement), names)
        except RelalgError as error:
            refused[statement.lineno] = str(error)
    assert list(refused) == marked_lines(text), refused
    assert not any("already has" in message for message in refused.values())
