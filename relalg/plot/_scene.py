"""Draws meshes, grids and particles on flat axes. A body in 3D is painted from back to front."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from numpy.typing import NDArray

from relalg.plot._skins import Ids, skin
from relalg.plot._subjects import Floats, Mesh

_PLAIN = (0.62, 0.72, 0.85, 1.0)
_PIECES = 20_000  # a coarser mesh is cut up, so that values blend across its cells
_ARROWS = 24  # along the longer side


class Painted(NamedTuple):
    """What was drawn, back to front: arrows' anchors, values, and polygons that may hide them."""

    places: Floats
    values: Floats | None
    polygons: Floats | None = None


def magnitude(values: Floats, axes: int = 1) -> Floats:
    sizes: Floats = np.hypot.reduce(values, axis=-1) if values.ndim > axes else values
    return sizes


def camera(elevation: float, azimuth: float) -> Floats:
    """The directions right, up and towards the eye, as columns. The z axis points up."""
    e, a = np.radians([elevation, azimuth])
    eye = np.array([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)])
    right = np.array([-np.sin(a), np.cos(a), 0])
    return np.column_stack([right, np.cross(eye, right), eye])


def in_space(vectors: Floats) -> Floats:
    return np.pad(vectors, ((0, 0), (0, 3 - vectors.shape[1])))


def draw_mesh(
    ax: Axes, mesh: Mesh, view: Floats, scale: ScalarMappable, *, edges: bool | None, lit: bool
) -> Painted:
    points = in_space(mesh.points) @ view
    if not mesh.cells:
        return _dots(ax, points, mesh.values, scale)
    polygons, owners = skin(mesh.cells)
    order = np.argsort(_mean(points, polygons)[:, 2], kind="stable")
    polygons, owners = polygons[order], owners[order]
    corners, values = points[polygons], mesh.values
    if values is not None:
        values = values[owners] if mesh.on_cells else _mean(values, polygons)
    colours = _colours(values, len(polygons), scale)
    if polygons.shape[1] == 2:
        ax.add_collection(LineCollection(list(corners[..., :2]), colors=colours))
        return Painted(_mean(points, polygons), values)

    shapes, colours = corners[:, None, :, :2], colours[:, None]
    if mesh.values is not None and not mesh.on_cells:
        weights = _pieces(polygons.shape[1], len(polygons))
        blended = np.einsum("kc,pc...->pk...", weights.mean(axis=1), mesh.values[polygons])
        whole = _is_folded(corners)[:, None, None]
        shapes = np.where(whole[..., None], shapes, weights @ shapes)
        colours = np.where(whole, colours, scale.to_rgba(magnitude(blended, 2)))
    if lit:
        colours[..., :3] *= _light(corners)[:, None, None]
    # Pieces are not smoothed at their rims, or the background would show between them.
    is_outline = np.zeros(colours.shape[:2], bool)
    if edges or (edges is None and mesh.values is None):
        shapes = np.concatenate([shapes, corners[:, None, :, :2]], axis=1)
        colours = np.pad(colours, ((0, 0), (0, 1), (0, 0)))
        is_outline = np.pad(is_outline, ((0, 0), (0, 1)), constant_values=True)
    flat: Any = shapes.reshape(-1, *shapes.shape[2:])
    painted = PolyCollection(
        flat,
        facecolors=colours.reshape(-1, 4),
        edgecolors=is_outline.reshape(-1, 1) * np.array([0, 0, 0, 0.7]),
        linewidths=0.5 * is_outline.ravel(),
        antialiaseds=is_outline.ravel(),
        rasterized=True,
    )
    ax.add_collection(painted)
    return Painted(_mean(points, polygons), values, corners[..., :2] if lit else None)


def _mean(values: Floats, polygons: Ids) -> Floats:
    """The mean over each polygon's corners, with a repeated one counted once."""
    counted = np.diff(polygons, axis=1, prepend=-1) != 0
    weights = counted / counted.sum(axis=1, keepdims=True)
    means: Floats = np.einsum("pc,pc...->p...", weights, values[polygons])
    return means


def _pieces(corners: int, polygons: int) -> Floats:
    """Triangles that tile a polygon, as weights of its corners, padded to as many corners."""
    n = int(np.clip(np.sqrt(_PIECES / max(polygons, 1) / (corners - 2)), 1, 16))
    if n == 1:
        return np.eye(corners)[None]
    cells = [(i, j) for i in range(n) for j in range(n - i)]
    lattice = [[(i, j), (i + 1, j), (i, j + 1)] for i, j in cells]
    lattice += [[(i + 1, j + 1), (i, j + 1), (i + 1, j)] for i, j in cells if i + j < n - 1]
    uv, unit = np.array(lattice) / n, np.eye(corners)
    fan = [unit[0] + uv @ (unit[k : k + 2] - unit[0]) for k in range(1, corners - 1)]
    return np.pad(np.concatenate(fan), ((0, 0), (0, corners - 3), (0, 0)), "edge")


def _is_folded(corners: Floats) -> NDArray[np.bool_]:
    """Whether a fan from a polygon's first corner would reach outside it."""
    x, y, _ = (corners - corners[:, :1]).T
    turns = x[:-1] * y[1:] - y[:-1] * x[1:]
    folded: NDArray[np.bool_] = (turns > 0).any(axis=0) & (turns < 0).any(axis=0)
    return folded


def _light(corners: Floats) -> Floats:
    """Brightness under a lamp beside the eye. Both sides of a polygon are lit alike."""
    spokes = corners - corners[:, :1]
    normals = np.cross(spokes, np.roll(spokes, -1, axis=1)).sum(axis=1)
    facing = np.abs(normals @ (-0.28, 0.38, 0.88)) / np.maximum(magnitude(normals), 1e-300)
    brightness: Floats = 0.55 + 0.45 * np.minimum(facing, 1)
    return brightness


def _colours(values: Floats | None, count: int, scale: ScalarMappable) -> NDArray[Any]:
    if values is None:
        return np.tile(_PLAIN, (count, 1))
    return np.asarray(scale.to_rgba(magnitude(values)))


def _dots(ax: Axes, points: Floats, values: Floats | None, scale: ScalarMappable) -> Painted:
    order = np.argsort(points[:, 2], kind="stable")
    points, values = points[order], None if values is None else values[order]
    area = float(np.clip(20_000 / max(len(points), 1), 1, 30))
    colours = "black" if values is None else _colours(values, len(points), scale)
    ax.scatter(points[:, 0], points[:, 1], area, colours, linewidths=0, rasterized=True)
    return Painted(points, values)


def draw_arrows(ax: Axes, painted: Painted, view: Floats) -> None:
    """An arrow in each square of the picture, from the place in it that is nearest the eye."""
    if painted.values is None or painted.values.ndim == 1:
        return
    finite = np.flatnonzero(np.isfinite(painted.values).all(axis=1))
    places, vectors = painted.places[finite], painted.values[finite]
    if not vectors.any():
        return
    flat = places[:, :2] - places[:, :2].min(axis=0)
    side = (flat.max() or 1.0) / _ARROWS
    squares, within = np.divmod(flat / side, 1)
    order = np.lexsort((magnitude(within - 0.5), -np.floor(places[:, 2] / (4 * side))))
    chosen = order[np.unique(squares[order] @ (_ARROWS + 1, 1), return_index=True)[1]]
    if painted.polygons is not None:
        chosen = chosen[~_is_covered(finite[chosen], painted.places, painted.polygons)]
    x, y, _ = places[chosen].T
    u, v, _ = (in_space(vectors[chosen]) @ view).T
    longest = float(magnitude(vectors).max())
    style: dict[str, Any] = {"color": "white", "edgecolor": "black", "linewidth": 0.4}
    ax.quiver(x, y, u, v, angles="xy", scale_units="xy", scale=longest / (1.3 * side), **style)


def _is_covered(chosen: Ids, places: Floats, polygons: Floats) -> NDArray[np.bool_]:
    """Whether a polygon that is painted later hides each chosen place. Few are chosen."""
    (left, bottom), (right, top) = polygons.min(axis=1).T.copy(), polygons.max(axis=1).T.copy()
    covered = np.zeros(len(chosen), bool)
    for k, i in enumerate(chosen):
        x, y, _ = places[i]
        near = np.flatnonzero((left <= x) & (x <= right) & (bottom <= y) & (y <= top))
        ax, ay = (polygons[near[near > i]] - (x, y)).T
        bx, by = np.roll(ax, 1, axis=0), np.roll(ay, 1, axis=0)
        crossings = ((ay > 0) != (by > 0)) & ((ax * by > ay * bx) == (by > ay))
        covered[k] = (crossings.sum(axis=0) % 2).any()
    return covered
