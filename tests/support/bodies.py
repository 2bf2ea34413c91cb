"""A kernel that gathers transforms, scatters symmetric matrices and sums quaternions."""

from __future__ import annotations

import numpy as np
import scipy.linalg
from scipy.spatial.transform import Rotation

from relalg import (
    Field,
    Global,
    Graph,
    Quatd,
    Relation,
    Row,
    SymMat,
    SymMat3d,
    Transformd,
    kernel,
    logm,
)

COUNT = 20
TURNS, PUSH = Rotation.random(COUNT, 0), Rotation.from_rotvec([0.1, 0.2, 0.3])
STRETCH = np.diag([1, 2, 9]) + 0.5
POSES = np.hstack([TURNS.as_quat(), np.ones((COUNT, 3))])


class Bodies(Relation):
    next: Field[Bodies, Row[Bodies]]
    pose: Field[Bodies, Transformd]
    stretch: Field[Bodies, SymMat3d]
    strain: Field[Bodies, SymMat3d]


total = Global(Quatd)


@kernel
def spread(b: Row[Bodies], push: Quatd) -> None:
    turn = push * b.next.pose.rotation
    b.next.strain += logm(b.stretch).congruence(turn.matrix())
    total.value += turn


def loaded(store):
    bodies = store.add(Bodies, COUNT)
    store[Bodies.next], store[Bodies.pose] = np.roll(np.arange(COUNT), 7), POSES
    store[Bodies.stretch] = STRETCH
    graph = Graph(store)
    graph.call(spread, bodies, Quatd(*PUSH.as_quat()))
    return graph


def check(strain, quaternion):
    r = (PUSH * TURNS).as_matrix()
    expected = r @ scipy.linalg.logm(STRETCH) @ r.swapaxes(1, 2)
    np.testing.assert_allclose(SymMat.unpack(strain), expected, 0, 1e-13)
    np.testing.assert_allclose(quaternion, (PUSH * TURNS).as_quat().sum(0), 0, 1e-13)
