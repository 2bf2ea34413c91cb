"""Feeds the mesh readers or the checkpoint loader damaged files. Only DataError may come of it.

Usage: python tests/fuzzing.py {readers,checkpoints} [libFuzzer's flags]. `make fuzz` runs both.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
from support import checkpoints
from support.devices import cpu_store
from support.sheets import Links, Nodes, sheet, spread

from relalg import Bool, DataError, Field, Global, Grid2, Row, Vec2d

# Only now, since staging refuses functions whose bytecode is not their source's.
with atheris.instrument_imports(include=["relalg", "meshio"]):
    import meshio

    import relalg.checkpoints  # noqa: F401
    from relalg import io

SUFFIXES = "mesh", "node", "obj", "off", "ply", "stl", "veg", "msh", "su2", "vtk", "vtu"
POINTS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1.5]])
TRIANGLES, TETS = np.array([[0, 1, 2], [0, 3, 1]]), np.array([[0, 1, 2, 3]])
NUMBERED = "1 0 0 0\n2 1 0 0\n3 0 1 0\n4 0 0 1\n"
TEXTS = {
    "node": f"4 3 0 0\n{NUMBERED}|1 4 1\n1 1 2 3 4 7\n",  # and then the .ele file
    "veg": f"*VERTICES\n4 3 0 0\n{NUMBERED}*ELEMENTS\nTET\n1 4 0\n1 1 2 3 4\n*SET a\n1,\n",
    "obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\ng a\nf 1/1 2/1 -1/1\nl 1 2\n",
    "su2": "NDIME= 2\nNELEM= 1\n5 0 1 2\nNPOIN= 3\n0 0\n1 0\n0 1\nNMARK= 1\nMARKER_TAG= a\n"
    "MARKER_ELEMS= 1\n3 0 1\n",
}
ODD = [None, True, -1, 0, 1, 2, 16, 17, 2**31 - 1, 2**31, 2**63, 0.5, "", "Nodes", [], [0], {}]


def mesh_samples(folder):
    yield from ((suffix, text.encode()) for suffix, text in TEXTS.items())
    for suffix in "mesh", "obj", "off", "ply", "stl", "vtk", "vtu":
        io.write(
            path := folder / f"a.{suffix}",
            io.MeshData(points=POINTS, cells={"triangle": TRIANGLES}),
        )
        yield suffix, path.read_bytes()
    ways = {"ply": "ply", "stl": "stl", "vtk42": "vtk", "vtk": "vtk", "vtu": "vtu"}
    for form, suffix in (ways | {"gmsh22": "msh", "gmsh": "msh"}).items():
        cells = (
            [("triangle", TRIANGLES.astype(np.int32))]
            if suffix in ("ply", "stl")
            else [("tetra", TETS)]
        )
        for binary in False, True:
            mesh = meshio.Mesh(POINTS, cells, point_data={"u": POINTS[:, 0]})
            meshio.write(path := folder / f"b.{suffix}", mesh, form, binary=binary)
            yield suffix, path.read_bytes()


def readers(folder, corpus):
    for number, (suffix, data) in enumerate(mesh_samples(folder)):
        (corpus / str(number)).write_bytes(bytes([SUFFIXES.index(suffix)]) + data)

    def attempt(data):
        suffix, data = SUFFIXES[sum(data[:1]) % len(SUFFIXES)], data[1:]
        if suffix == "node":
            data, _, cells = data.partition(b"|")
            (folder / "mesh.ele").write_bytes(cells)
        (folder / f"mesh.{suffix}").write_bytes(data)
        mesh = io.read(folder / f"mesh.{suffix}")
        assert all(((x >= 0) & (x < len(mesh.points))).all() for x in mesh.cells.values())

    return attempt


class Cells(Grid2, periodic=(True, False)):
    node: Field[Cells, Row[Nodes] | None]


flags, wind = Field(Nodes, Bool), Global(Vec2d)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damaged(manifest, choose):
    """The checksums are mended afterwards, or nothing would get past them."""
    manifest = copy.deepcopy(manifest)
    for _ in range(choose.ConsumeIntInRange(1, 4)):
        every = list(places(manifest))
        (holder, key), (other, its) = (choose.PickValueInList(every) for _ in range(2))
        if isinstance(holder[key], bytes):
            at, new = choose.ConsumeIntInRange(0, len(holder[key])), choose.ConsumeBytes(4)
            holder[key] = (
                holder[key][:at] + new + holder[key][at + choose.PickValueInList([4, 4, 8]) :]
            )
        elif key != "blocks" or holder is not manifest:
            ways = [choose.PickValueInList(ODD), choose.ConsumeIntInRange(0, 300), other[its]]
            new = choose.PickValueInList(ways)
            if "b'" not in repr(new) and 'b"' not in repr(new):
                holder[key] = copy.deepcopy(new)
    return manifest


def loader(folder, corpus):
    store, path = cpu_store(), folder / "checkpoint"
    nodes, _ = sheet(store, 4)
    store.add(Cells, (2, 3))
    store[Cells.node], store[flags], store[wind] = [3, -1, 0], True, 1
    store.pin_layout([Nodes.x, Nodes.pos], "aos")
    spread(nodes, Nodes.x, Nodes.y)
    store.save(path)
    whole, manifest = path.read_bytes(), checkpoints.read(path)
    (corpus / "whole").write_bytes(b"\0" + whole)
    (corpus / "changed").write_bytes(bytes(range(1, 60)))

    def attempt(data):
        if data[:1] == b"\0":
            path.write_bytes(data[1:])
        else:
            checkpoints.write(path, damaged(manifest, atheris.FuzzedDataProvider(data)))
        loaded = cpu_store()
        loaded.load(path, Nodes, Links, Cells)
        if Nodes in loaded and Links in loaded and len(loaded.all(Nodes)) < 1000:
            spread(loaded.all(Nodes), Nodes.x, Nodes.y)  # a bad hint could crash it

    return attempt


def main():
    warnings.filterwarnings("error")
    warnings.filterwarnings("ignore", ".*which this program has not made")
    folder = Path(tempfile.mkdtemp(prefix="relalg-fuzz-"))  # it stays, with the inputs found
    (corpus := folder / "corpus").mkdir()
    attempt = {"readers": readers, "checkpoints": loader}[sys.argv[1]](folder, corpus)

    def one(data):
        with contextlib.suppress(DataError):
            attempt(data)

    atheris.Setup([sys.argv[0], "-timeout=20", "-max_len=8192", *sys.argv[2:], str(corpus)], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
