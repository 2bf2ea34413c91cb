"""`plot.field`, which draws a field on a mesh, a grid or particles."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from relalg.algebra.sets import Set
from relalg.io import MeshData
from relalg.plot import _canvas
from relalg.plot._domains import AnyMesh, Lattice, OtherDomain, Particles, ValuesOn
from relalg.plot._subjects import Floats, GridValues, Mesh, subject
from relalg.staging.errors import DataError
from relalg.typed.fields import Field, field_name
from relalg.typed.relations import Relation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

_VIEW = (25.0, -60.0)
_P = TypeVar("_P", bound=Relation)
_C = TypeVar("_C", bound=Relation)
_D = TypeVar("_D", bound=Relation)


# With `Unpack` for the options, pyright would reject a `**dict` of them.
@overload
def field(
    where: OtherDomain | MeshData | Set[Any],
    values: ValuesOn[Any] = None,
    *,
    at: Field[Any, Any] | ArrayLike | None = None,
    on: Literal["points", "cells"] | None = None,
    title: str | None = None,
    label: str | None = None,
    cmap: str = "viridis",
    limits: tuple[float, float] | None = None,
    view: tuple[float, float] | None = None,
    edges: bool | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes: ...
@overload
def field(
    where: Lattice[_P, _C, _D],
    values: ValuesOn[_P] | ValuesOn[_C] | ValuesOn[_D] = None,
    *,
    at: Field[Any, Any] | ArrayLike | None = None,
    on: Literal["points", "cells"] | None = None,
    title: str | None = None,
    label: str | None = None,
    cmap: str = "viridis",
    limits: tuple[float, float] | None = None,
    view: tuple[float, float] | None = None,
    edges: bool | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes: ...
@overload
def field(
    where: AnyMesh[_P, _C],
    values: ValuesOn[_P] | ValuesOn[_C] = None,
    *,
    at: Field[Any, Any] | ArrayLike | None = None,
    on: Literal["points", "cells"] | None = None,
    title: str | None = None,
    label: str | None = None,
    cmap: str = "viridis",
    limits: tuple[float, float] | None = None,
    view: tuple[float, float] | None = None,
    edges: bool | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes: ...
@overload
def field(
    where: Particles[_P],
    values: ValuesOn[_P] = None,
    *,
    at: Field[Any, Any] | ArrayLike | None = None,
    on: Literal["points", "cells"] | None = None,
    title: str | None = None,
    label: str | None = None,
    cmap: str = "viridis",
    limits: tuple[float, float] | None = None,
    view: tuple[float, float] | None = None,
    edges: bool | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes: ...
def field(
    where: Any,
    values: Any = None,
    *,
    at: Field[Any, Any] | ArrayLike | None = None,
    on: Literal["points", "cells"] | None = None,
    title: str | None = None,
    label: str | None = None,
    cmap: str = "viridis",
    limits: tuple[float, float] | None = None,
    view: tuple[float, float] | None = None,
    edges: bool | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes:
    """Draw scalars as colours, or vectors as arrows over their lengths. Return the axes.

    `where` is a domain, a MeshData, a grid's set, or a set of particles with `at` their positions.
    `values` is a field, an array or the name of a mesh's data; with none, the shape alone is drawn.
    `limits` are the ends of the colour scale, and `view` is an elevation and an azimuth in degrees.
    A 1D grid is a line plot, with `limits` the ends of its vertical axis.
    The picture goes on `ax` or a new figure, and is saved if `out` names a file.
    """
    _canvas.require_matplotlib()
    from relalg.plot import _scene

    shown = subject(where, values, at, on)
    name = field_name(values) if isinstance(values, Field) else values
    if label is None:
        label = _canvas.literal(name) if isinstance(name, str) else ""
    if isinstance(shown, GridValues) and len(shown.origin) == 1:
        span = None if limits is None else _limits(limits)
        ax = _canvas.axes(ax, out, (7, 4))
        _draw_lines(ax, shown.values, label, span)
        return _finished(ax, title, out)
    if isinstance(shown, GridValues) and len(shown.origin) == 3:
        shown = _cubes(shown)
    sizes = None
    if shown.values is not None:
        sizes = _scene.magnitude(shown.values, 2 if isinstance(shown, GridValues) else 1)
    scale = _scale(sizes, cmap, limits)
    solid = isinstance(shown, Mesh) and (view is not None or _has_depth(shown.points))
    camera = _scene.camera(*_pair("view", _VIEW if view is None else view)) if solid else np.eye(3)

    ax = _canvas.axes(ax, out, (7, 5.5))
    if isinstance(shown, GridValues):
        assert sizes is not None
        (nx, ny), (x, y), (dx, dy) = sizes.shape, shown.origin, shown.spacing
        ax.imshow(scale.to_rgba(sizes.T), origin="lower", extent=(x, x + nx * dx, y, y + ny * dy))
        centres = np.indices((nx, ny), np.float64).reshape(2, -1).T + 0.5
        places = _scene.in_space(centres * shown.spacing + shown.origin)
        painted = _scene.Painted(places, shown.values.reshape(nx * ny, *shown.values.shape[2:]))
    else:
        painted = _scene.draw_mesh(ax, shown, camera, scale, edges=edges, lit=solid)
        ax.autoscale_view()
    if arrows:
        _scene.draw_arrows(ax, painted, camera)
    ax.set_aspect("equal")
    if solid:
        ax.set_axis_off()
    if values is not None:
        ax.figure.colorbar(scale, ax=ax, label=label, shrink=0.8)
    return _finished(ax, title, out)


def _finished(ax: Axes, title: str | None, out: str | PathLike[str] | None) -> Axes:
    if title is not None:
        ax.set_title(title)
    _canvas.save(ax, out)
    return ax


def _draw_lines(ax: Axes, values: Floats, label: str, limits: tuple[float, float] | None) -> None:
    """A line for each component of a 1D grid's values, through the centres of the cells."""
    drawn = np.pad(~np.isnan(values.reshape(len(values), -1)).all(axis=1), 1)
    alone = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]  # no line would show these
    names = label if values.ndim == 1 else list("xyz"[: values.shape[1]])
    ax.plot(np.arange(len(values)) + 0.5, values, label=names, marker=".", markevery=alone.tolist())
    ax.set(xlim=(0, len(values)), ylabel=label)
    if limits is not None:
        ax.set_ylim(limits)
    if values.ndim > 1:
        ax.legend(loc="upper right")


def _has_depth(points: Floats) -> bool:
    return points.shape[1] == 3 and bool((points[:, 2] != points[:1, 2]).any())


def _pair(name: str, pair: Sequence[float]) -> tuple[float, float]:
    try:
        first, second = map(float, pair)
    except (TypeError, ValueError):
        first = second = np.nan
    if not np.isfinite([first, second]).all():
        raise DataError(f"{name} is two finite numbers, not {pair!r}")
    return first, second


def _limits(limits: Sequence[float]) -> tuple[float, float]:
    low, high = _pair("limits", limits)
    if low >= high:
        raise DataError(f"limits go from low to high, unlike {limits!r}")
    return low, high


def _scale(sizes: Floats | None, cmap: str, limits: Sequence[float] | None) -> ScalarMappable:
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    if cmap not in colormaps:
        raise DataError(f"matplotlib has no colour map {cmap!r}")
    finite = np.zeros(0) if sizes is None else sizes[np.isfinite(sizes)]
    if limits is None:
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        if high - low <= 1e-12 * abs(high):  # a colour bar would widen this after the painting
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    else:
        low, high = _limits(limits)
    return ScalarMappable(Normalize(low, high), cmap)


def _cubes(grid: GridValues) -> Mesh:
    """The cells of a 3D grid that touch its outside or a cell that is not drawn."""
    shape = grid.values.shape[:3]
    drawn = ~np.isnan(grid.values.reshape(*shape, -1)).all(axis=3)
    padded = np.pad(drawn, 1)
    around = [
        np.roll(padded, step, axis)[1:-1, 1:-1, 1:-1] for axis in range(3) for step in (1, -1)
    ]
    quads, values = [], []
    for side, covered in enumerate(around):
        axis, far = divmod(side, 2)
        cells = np.argwhere(drawn & ~covered)
        ring = np.roll([(far, 0, 0), (far, 1, 0), (far, 1, 1), (far, 0, 1)], axis, axis=1)
        quads.append(cells[:, None] + ring)
        values.append(grid.values[tuple(cells.T)])
    points = np.concatenate(quads).reshape(-1, 3) * np.array(grid.spacing) + grid.origin
    faces = {"quad": np.arange(len(points)).reshape(-1, 4)}
    return Mesh(points, faces, np.concatenate(values), on_cells=True)
