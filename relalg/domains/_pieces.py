"""Domains in a store that ranks may share: each rank's piece, and whole files from one rank."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg import DataError, Relation, Store, io
from relalg.domains._domain import Domain, Group, ids_of, names_pieces, read_numeric
from relalg.domains._files import named_members
from relalg.domains._shapes import Blocks, Ids, by_kind

_T = TypeVar("_T")
_NONE: Ids = np.zeros(0, np.int64)


class SharedDomain(Domain):
    _store: Store

    if TYPE_CHECKING:
        # As for any object. Saying so has checkers compare a plotted field with the domain's sets.
        def __format__(self, spec: Literal[""], /) -> str: ...  # type: ignore[override]

    def write(self, path: str | PathLike[str]) -> None:
        comm = self._store.comm
        if comm is None or names_pieces(path):
            return super().write(path)
        data, fault = self.data(), None
        if comm.Get_rank() == 0:
            try:
                io.write(path, data)
            except Exception as error:  # whatever it is, the others must not wait
                fault = str(error) if isinstance(error, DataError) else f"{path}: {error!r}"
        if (fault := comm.bcast(fault)) is not None:
            raise DataError(fault)
        return None


def from_all(store: Store, ours: _T) -> list[_T]:
    """All-gather a value. Use it only just after a collective call on the store, which finds the
    ranks in step."""
    return [ours] if store.comm is None else store.comm.allgather(ours)


def numeric_part(
    store: Store, relation: type[Relation], ids: Ids, omit: tuple[str, ...] = ()
) -> dict[str, NDArray[Any]]:
    return read_numeric(lambda field: store.read_part(field, ids), relation, omit)


def of_each_kind(ids: Ids, spans: Mapping[str, slice]) -> dict[str, Ids]:
    return {kind: ids[(ids >= span.start) & (ids < span.stop)] for kind, span in spans.items()}


def mesh_piece(
    store: Store,
    vertex: Any,
    cell: type[Relation],
    cells: Ids,
    blocks: Blocks,
    groups: Mapping[str, Group[Relation, Relation]],
    omit: tuple[str, ...] = (),
) -> io.MeshData:
    """This rank's piece of a mesh. `blocks` has the corners of the `cells`, whose ids ascend."""
    points = np.unique(np.concatenate([_NONE, *(rows.ravel() for rows in blocks.values())]))
    positions = store.read_part(vertex.pos, points).astype(np.float64)
    members = {}
    for name, group in groups.items():
        its_vertices, its_cells = ids_of(group)
        members[name] = _among(points, its_vertices), _among(cells, its_cells)
    local = {kind: np.searchsorted(points, rows) for kind, rows in blocks.items()}
    return io.MeshData(
        points=positions,
        cells=local,
        groups=_groups(store, members, local, points),
        point_data=numeric_part(store, vertex, points, ("pos",)),
        cell_data=by_kind(numeric_part(store, cell, cells, omit), blocks),
        comm=store.comm,
    )


def _among(ours: Ids, members: Ids) -> Ids:
    return np.flatnonzero(np.isin(ours, members))


def _groups(
    store: Store, members: dict[str, tuple[Ids, Ids]], blocks: Blocks, points: Ids
) -> dict[str, dict[str, Ids]]:
    """As in the whole mesh, a group lists no vertex that is a corner of its cells on any rank."""
    found = named_members(members, blocks)
    loose = {name: points[parts.get("vertex", _NONE)] for name, parts in found.items()}
    asked, covered = from_all(store, loose), {}
    for name, (vertices, _) in members.items():
        corners = np.setdiff1d(points[vertices], loose[name])
        covered[name] = np.intersect1d(corners, _joined(asked, name))
    answers = from_all(store, covered)
    for name, parts in found.items():
        left = parts.pop("vertex", _NONE)[~np.isin(loose[name], _joined(answers, name))]
        parts.update({"vertex": left} if len(left) else {})
    return found


def _joined(by_rank: list[dict[str, Ids]], name: str) -> Ids:
    return np.concatenate([each.get(name, _NONE) for each in by_rank])
