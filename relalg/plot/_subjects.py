"""Turns what the user passes into arrays: a mesh, a grid or particles, with values."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.algebra.sets import Set, data_of
from relalg.domains import grid
from relalg.io import MeshData
from relalg.plot._skins import dimension
from relalg.staging.errors import DataError, SchemaError
from relalg.typed.fields import Field, column_of, field_name
from relalg.typed.relations import table_of

Floats = NDArray[np.float64]

# A domain's points, and its cells, are the first of these sets that it has.
_POINTS = ("vertices", "particles", "points")
_CELLS = ("cells", "tets", "hexes", "tris", "quads", "faces")


@dataclass(frozen=True)
class Mesh:
    """Cells of one dimension. With none, it is particles."""

    points: Floats
    cells: dict[str, NDArray[np.int64]]
    values: Floats | None
    on_cells: bool = False


@dataclass(frozen=True)
class GridValues:
    """Values for each cell, NaN outside the set that is drawn."""

    values: Floats
    origin: tuple[float, ...]
    spacing: tuple[float, ...]


def subject(where: Any, values: Any, at: Any, on: str | None) -> Mesh | GridValues:
    if on not in (None, "points", "cells"):
        raise DataError(f'on is "points" or "cells", not {on!r}')
    if isinstance(where, Set):
        return _grid(where, values) if at is None else _particles(where, values, at)
    if isinstance(where, MeshData):
        return _mesh(where, values, at, on)
    if not callable(getattr(where, "data", None)):
        raise DataError(
            f"a picture is of a domain, a MeshData or a Set, not of a {type(where).__name__}"
        )
    if isinstance(where, grid.Grid) and at is None and not isinstance(values, str):
        return _lattice(where, values, on)
    if isinstance(values, Field):
        values, on = _domain_field(where, values)
    if isinstance(at, Field):
        at = _domain_field(where, at)[0]
    return _mesh(where.data(), values, at, on)


def _domain_field(domain: Any, field: Field[Any, Any]) -> tuple[Any, str]:
    """A field's values, and where they lie. Counts cannot tell: edges may be as many as cells."""
    points, cells = (
        [rows for name in names if isinstance(rows := getattr(domain, name, None), Set)][:1]
        for names in (_POINTS, _CELLS)
    )
    rows = _set_with(field, points + cells, domain)
    return _for_set(rows, field), "points" if rows in points else "cells"


def _set_with(field: Field[Any, Any], sets: list[Set[Any]], domain: object) -> Set[Any]:
    """Find the set whose table has this field."""
    for rows in sets:
        if issubclass(data_of(rows).rows.table.relation, field.relation):
            return rows
    raise SchemaError(
        f"{field_name(field)} is not known to be on the points or the cells of this "
        f"{type(domain).__name__}. Pass an array for those, or a set with at= its positions"
    )


def _read(rows: Set[Any], field: Field[Any, Any]) -> NDArray[Any]:
    table = data_of(rows).rows.table
    if not issubclass(table.relation, table_of(field.relation).relation):
        raise SchemaError(f"{field_name(field)} is no field of {table}")
    with data_of(rows).context.access("drawing a field"):
        return data_of(rows).context.executor.read(column_of(field, table.relation))


def _numbers(name: str, data: Any) -> Floats:
    if isinstance(data, Field):
        raise DataError(f"a MeshData has no store. Pass store[{field_name(data)}]")
    try:
        array = np.asanyarray(data)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is no array: {error}") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise DataError(f"{name} must be an array of real numbers, not {array.dtype} {array.shape}")
    filled: Floats = np.ma.filled(array.astype(np.float64), np.nan)
    return np.where(np.isfinite(filled), filled, np.nan)


def _values(data: Any, axes: int = 1) -> Floats:
    values = _numbers("the field", data)
    if values.shape[axes:] == (1,):
        return values[..., 0]
    if values.shape[axes:] not in ((), (2,), (3,)):
        raise DataError(
            f"a picture shows a scalar or a vector of 2 or 3 for each row, not shape "
            f"{values.shape[axes:]}. Pass an array of one component"
        )
    return values


def _positions(data: Any) -> Floats:
    points = _numbers("at", data)
    if points.shape[1:] not in ((2,), (3,)):
        raise DataError(f"positions have shape (n, 2) or (n, 3), not {points.shape}")
    if not np.isfinite(points).all():
        raise DataError(f"position {np.isfinite(points).all(axis=1).argmin()} is not finite")
    return points


def _for_set(rows: Set[Any], data: Any) -> Floats:
    """A value for each row of a set, from a field or an array for the set or its whole table."""
    array = _numbers("the field", _read(rows, data) if isinstance(data, Field) else data)
    table = data_of(rows).rows
    shape = table.shape
    if array.shape[: len(shape)] == shape:
        return array.reshape(table.count, *array.shape[len(shape) :])[rows.ids()]
    if len(array) != len(rows):
        raise DataError(f"an array of shape {array.shape} does not fit {table.table} {shape}")
    return array


def _particles(rows: Set[Any], values: Any, at: Any) -> Mesh:
    shown = None if values is None else _values(_for_set(rows, values))
    return Mesh(_positions(_for_set(rows, at)), {}, shown)


def _grid(rows: Set[Any], values: Any) -> GridValues:
    table = data_of(rows).rows
    if table.table.is_sparse:
        raise DataError(f"{table.table} is a sparse grid. Give store.coordinates(cells) as at=")
    if not table.table.is_grid:
        raise DataError(f"{table.table} is no grid. Give its positions as at=, or pass its mesh")
    if not table.count:
        raise DataError(f"{table.table} has no cells to draw")
    shown = np.ones(len(rows)) if values is None else _values(_for_set(rows, values))
    whole = np.full((table.count, *shown.shape[1:]), np.nan)
    whole[rows.ids()] = shown
    axes = len(table.shape)
    return GridValues(whole.reshape(*table.shape, *shown.shape[1:]), (0.0,) * axes, (1.0,) * axes)


def _lattice(domain: grid.Grid[Any, Any, Any], values: Any, on: str | None) -> GridValues:
    """A grid domain as an image. A vertex's value fills the dual cell around it."""
    rows: Set[Any] = domain.cells
    if isinstance(values, Field):
        rows = _set_with(values, [domain.cells, domain.vertices, domain.duals], domain)
    elif values is not None:
        shape = _numbers("the field", values).shape[: len(domain.shape)]
        if on == "points" or (
            on is None and domain.shape != shape == data_of(domain.vertices).rows.shape
        ):
            rows = domain.vertices
    origin = np.subtract(domain.origin, np.multiply(domain.spacing, (rows is not domain.cells) / 2))
    return GridValues(_grid(rows, values).values, tuple(origin), domain.spacing)


def _mesh(data: MeshData, values: Any, at: Any, on: str | None) -> Mesh:
    points = _positions(data.points if at is None else at)
    if len(points) != len(data.points):
        raise DataError(f"at has {len(points)} positions, for {len(data.points)} points")
    # A file's cells of lower dimension only mark parts of the others.
    top = max((dimension(kind) for kind, rows in data.cells.items() if len(rows)), default=0)
    cells = {kind: rows for kind, rows in data.cells.items() if dimension(kind) == top > 0}
    mesh = Mesh(points, cells, None)
    if values is None:
        return mesh
    if isinstance(values, str):
        values, on = _named(data, values, list(cells), on)
    shown = _values(values)
    counts = {"points": len(points), "cells": sum(map(len, cells.values()))}
    places = ("points", "cells") if cells else ("points",)
    fits = [place for place in places if counts[place] == len(shown) and on in (None, place)]
    if len(fits) != 1:
        advice = 'Say on="points" or on="cells"' if fits else f"They do not fit its {on or 'rows'}"
        raise DataError(
            f"there are {len(shown)} values, and the mesh has {counts['points']} points and "
            f"{counts['cells']} cells. {advice}"
        )
    return dataclasses.replace(mesh, values=shown, on_cells=fits == ["cells"])


def _named(data: MeshData, name: str, kinds: list[str], on: str | None) -> tuple[Any, str]:
    on_points = on != "cells" and name in data.point_data
    by_kind = data.cell_data.get(name, {}) if on != "points" else {}
    on_cells = bool(kinds) and all(kind in by_kind for kind in kinds)
    if on_points and on_cells:
        raise DataError(f'points and cells both have {name!r}. Say on="points" or on="cells"')
    if on_points:
        return data.point_data[name], "points"
    if on_cells:
        return np.concatenate([by_kind[kind] for kind in kinds]), "cells"
    known = ", ".join(map(repr, [*data.point_data, *data.cell_data])) or "none"
    raise DataError(f"the mesh has no {name!r} on its {on or 'points or cells'}. It has {known}")
