"""Writes a demo's `--out`: a picture, a file for ParaView, or arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg import Grid2, Set, io, plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write(
    out: Path | None,
    where: Any,
    fields: Mapping[str, NDArray[Any]],
    *,
    at: NDArray[Any] | None = None,
    draw: Callable[[Figure], object] | None = None,
    extra: Any = None,
    **style: Any,
) -> None:
    """Save `fields`, each with a value for every point or every cell. With no `out`, do nothing.

    `where`, `at` and `style` are as for `plot.field`. The picture shows the first field, unless
    `draw` is given: then it fills an empty figure. Only .npz files get the dict of arrays `extra`.
    """
    if out is None:
        return
    suffix = out.suffix.lower()
    if suffix == ".png" and draw is not None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 5), layout="constrained")
        draw(figure)
        figure.savefig(out, dpi=130)
    elif suffix == ".png":
        name, values = next(iter(fields.items()))
        plot.field(where, values, at=at, out=out, **{"label": name, **style})
    elif suffix == ".npz":
        arrays: dict[str, Any] = {}
        if not isinstance(where, Set):
            mesh = where if isinstance(where, io.MeshData) else where.data()
            arrays = {"points": mesh.points, **mesh.cells}
        if at is not None:
            arrays["points"] = at
        with out.open("wb") as file:  # given a name, NumPy would add .npz to .NPZ
            np.savez(file, **{**arrays, **fields, **(extra or {})})
    else:
        io.write(out, _mesh(where, fields, at, style.get("on")))
    print(f"Saved {out}.")


def _mesh(
    where: Any, fields: Mapping[str, NDArray[Any]], at: NDArray[Any] | None, on: str | None
) -> io.MeshData:
    cells: dict[str, NDArray[np.int64]] = {}
    if not isinstance(where, Set):
        mesh = where if isinstance(where, io.MeshData) else where.data()
        points, cells = mesh.points if at is None else at, mesh.cells
    elif at is not None:
        points = at
    else:
        axes = 2 if isinstance(where[0], Grid2) else 3
        points, cells = _grid(next(iter(fields.values())).shape[:axes])
        fields = {name: a.reshape(-1, *a.shape[axes:]) for name, a in fields.items()}
    ends = np.cumsum([len(corners) for corners in cells.values()])
    on_points = {name for name, a in fields.items() if len(a) == len(points) and on != "cells"}
    return io.MeshData(
        points=np.asarray(points, np.float64),
        cells=cells,
        point_data={name: a for name, a in fields.items() if name in on_points},
        cell_data={
            name: dict(zip(cells, np.split(a, ends[:-1]), strict=True))
            for name, a in fields.items()
            if name not in on_points
        },
    )


def _grid(shape: tuple[int, ...]) -> tuple[NDArray[np.float64], dict[str, NDArray[np.int64]]]:
    """The points and cells of a grid of unit squares or cubes."""
    sizes = [n + 1 for n in shape]
    points = np.indices(sizes, np.float64).reshape(len(shape), -1).T
    origins = np.ravel_multi_index(tuple(np.indices(shape)), sizes).reshape(-1, 1)
    ring = [(0, 0), (1, 0), (1, 1), (0, 1)]
    corners = ring if len(shape) == 2 else [(*xy, z) for z in (0, 1) for xy in ring]
    steps = np.ravel_multi_index(tuple(np.array(corners).T), sizes)
    return points, {"quad" if len(shape) == 2 else "hexahedron": origins + steps}
