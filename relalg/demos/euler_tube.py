"""Sod's shock tube: a mesh for it, and its exact solution."""

import numpy as np
from numpy.typing import NDArray

from relalg.io import MeshData

ECHO = 0.285
"""The time at which the shock meets the tube's end, and the solution below stops holding."""

# The state between the rarefaction and the shock, and the shock's speed, for a gamma of 1.4.
_PRESSURE, _VELOCITY, _SHOCK = 0.303130178051, 0.927452620049, 1.752155732030
_SHOCKED_DENSITY = 0.265573711705


def tube(nx: int, ny: int) -> MeshData:
    """A strip of `nx` by `ny` squares, from x = 0 to 1."""
    points = np.indices((nx + 1, ny + 1)).reshape(2, -1).T / nx
    origins = np.arange(len(points)).reshape(nx + 1, ny + 1)[:-1, :-1].reshape(-1, 1)
    return MeshData(points=points, cells={"quad": origins + np.array([0, ny + 1, ny + 2, 1])})


def exact(x: NDArray[np.float64], time: float) -> NDArray[np.float64]:
    """A primitive state for each `x`."""
    speed, rest = (x - 0.5) / max(time, 1e-300), np.sqrt(1.4)
    u = np.clip((rest + speed) / 1.2, 0, _VELOCITY)
    cooling = 1 - 0.2 * u / rest
    w = np.stack([cooling**5, u, 0 * u, cooling**7], axis=1)
    w[speed > _VELOCITY] = _SHOCKED_DENSITY, _VELOCITY, 0, _PRESSURE
    w[speed > _SHOCK] = 0.125, 0, 0, 0.1
    return w
