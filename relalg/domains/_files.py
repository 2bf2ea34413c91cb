"""From a file's cells and named groups to a mesh's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg import DataError, Set, io
from relalg.domains._domain import Group, ids_of
from relalg.domains._shapes import Blocks, Ids, highest, mask_of, of_dimension, shape_of, spans

Source: TypeAlias = str | PathLike[str] | io.MeshData
Groups: TypeAlias = Mapping[str, Mapping[str, ArrayLike]]
_PART = re.compile(r"(.*):(point|curve|surface|volume)'*")


@contextmanager
def opened(source: Source) -> Iterator[io.MeshData]:
    """Read a file, and put its name on any fault that the block finds in its data."""
    if isinstance(source, io.MeshData):
        yield source
        return
    data = io.read(source)
    try:
        yield data
    except DataError as error:
        raise DataError(f"{source}: {error}") from None


def sole_kind(
    blocks: Blocks, kind: str, adjective: str, others: str = "Use polymesh for other cells"
) -> Ids:
    # Lower cells only mark parts of the mesh, but leaving out others would leave holes.
    dimension = highest(blocks)
    if [name for name, rows in of_dimension(blocks, dimension).items() if len(rows)] != [kind]:
        found = f"its cells are {', '.join(blocks)}" if blocks else "it has no cells"
        advice = [others] if dimension > 1 else []
        if dimension < shape_of(kind).dimension:
            part = "volume" if shape_of(kind).dimension == 3 else "surface"
            advice.append(
                f"If the {part} should be there, mesh it and export it too: Gmsh leaves it out if "
                "there are physical groups and none holds it"
            )
        raise DataError(". ".join([f"this is no {adjective} mesh: {found}", *advice]))
    return blocks[kind]


@dataclass(frozen=True)
class Members:
    """A group before its mesh is in the store."""

    vertices: NDArray[np.bool_]
    cells: NDArray[np.bool_]
    markers: Blocks
    """The corners of its faces and lines, where those are not the mesh's cells."""
    parts: tuple[str, ...]
    """The names of the groups that it merges."""

    def sets(self, vertices: Set[Any], cells: Set[Any]) -> Group[Any, Any]:
        return Group(vertices.where(self.vertices), cells.where(self.cells), _parts=self.parts)


def members_of(groups: Groups, blocks: Blocks, count: int) -> dict[str, Members]:
    """Groups by name, in a mesh of `count` points whose cells are the highest of `blocks`."""
    where = spans(of_dimension(blocks, highest(blocks)))
    total = max((span.stop for span in where.values()), default=0)
    if not isinstance(groups, Mapping) or not all(isinstance(g, Mapping) for g in groups.values()):
        raise DataError('groups are indices by name and kind, as in {"wall": {"line": [0, 1]}}')
    found, merged = {}, _merged(groups)
    for name, parts in groups.items():
        masks = np.zeros(count, bool), np.zeros(total, bool)
        members = found[name] = Members(*masks, {}, merged.get(name, ()))
        for kind, given in parts.items():
            rows = np.arange(count)[:, None] if kind == "vertex" else blocks.get(kind)
            ids = _indices(name, kind, given, 0 if rows is None else len(rows))
            if rows is None:
                continue
            members.vertices[mask_of(rows[ids], count)] = True
            if kind in where:
                members.cells[where[kind].start + ids] = True
            elif kind != "vertex":
                members.markers[kind] = rows[ids]
    return found


def _merged(groups: Groups) -> dict[str, tuple[str, ...]]:
    """The parts of each group that has some. They are known by the names that readers give them."""
    found: dict[str, tuple[str, ...]] = {}
    for name in groups:
        if part := _PART.fullmatch(str(name)):
            found[part[1]] = (*found.get(part[1], ()), name)
    return {name: parts for name, parts in found.items() if len(parts) > 1}


def named(groups: Mapping[str, Group[Any, Any]], blocks: Blocks) -> dict[str, dict[str, Ids]]:
    """Groups as a file holds them: by their cells, and by any vertices that those leave out."""
    return named_members({n: ids_of(g) for n, g in groups.items()}, blocks)


def named_members(
    groups: Mapping[str, tuple[Ids, Ids]], blocks: Blocks
) -> dict[str, dict[str, Ids]]:
    """The same, given each one's vertices and cells."""
    found: dict[str, dict[str, Ids]] = {}
    for name, (vertices, cells) in groups.items():
        loose, parts = vertices, {}
        for kind, span in spans(blocks).items():
            parts[kind] = cells[(cells >= span.start) & (cells < span.stop)] - span.start
            loose = np.setdiff1d(loose, blocks[kind][parts[kind]])
        found[name] = {kind: ids for kind, ids in {**parts, "vertex": loose}.items() if len(ids)}
    return found


def _indices(name: str, kind: str, given: ArrayLike, count: int) -> Ids:
    ids = np.asarray(given)
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= count):
        raise DataError(
            f"the group {name!r} needs whole numbers from 0 for its {kind} rows, of which there "
            f"are {count}"
        )
    return ids.astype(np.int64).ravel()
