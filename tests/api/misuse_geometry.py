"""mypy and pyright reject exactly the marked mistakes with rotations and symmetric matrices."""

from __future__ import annotations

from typing import Literal, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Field,
    Float32,
    Float64,
    Linear,
    Mat,
    Mat2f,
    Mat3,
    Mat3f,
    Mat4f,
    Quat,
    Quatd,
    Quatf,
    Real,
    Relation,
    Row,
    Store,
    SymMat,
    SymMat2f,
    SymMat3,
    SymMat3d,
    SymMat3f,
    Transform,
    Transformf,
    Vec2f,
    Vec3,
    Vec3d,
    Vec3f,
    ddot,
    det,
    eigh,
    expm,
    inv,
    isnan,
    logm,
    polar,
    scalar_type,
    sqrtm,
    trace,
)

S = TypeVar("S", bound=Real)
L = TypeVar("L", bound=Linear)
Wide = Mat[Literal[2], Literal[3], Float32]


class Bodies(Relation):
    turn: Field[Bodies, Quatf]
    pose: Field[Bodies, Transformf]
    stress: Field[Bodies, SymMat3f]


def stepped(q: Quat[S], spin: Vec3[S], dt: S) -> Quat[S]:
    return (q + dt * 0.5 * Quat(spin, 0) * q).normalized()


def doubled(x: L) -> L:
    return x + x


def read(store: Store) -> NDArray[np.float64]:
    return store[Bodies.stress]  # E: dtype


def strain(f: Mat3[S]) -> SymMat3[S]:
    return 0.5 * logm(SymMat.from_matrix(f.T @ f))


def rotations(b: Row[Bodies], v: Vec3f, m: Mat3f, k: Float32, precise: Quatd) -> None:
    assert_type(stepped(b.turn, v, k), Quatf)
    assert_type(Quat.from_axis_angle(v, 1.5), Quatf)
    assert_type(Quat.from_matrix(m).slerp(Quat.between(v, v), k), Quatf)
    assert_type(Quatd.identity().rotation_vector(), Vec3d)
    assert_type(precise.astype(Float32).matrix(), Mat3f)
    assert_type((Transform(b.turn, v) * b.pose.inverse()).matrix(), Mat4f)
    assert_type(Transform.from_matrix(Mat4f.identity()), Transformf)
    assert_type(b.turn.w, Float32)
    b.turn += 2 * Quatf(0, 0, 0, w=1) / k - Quatf(0)
    b.turn.w = 1
    b.pose.translation += v
    b.turn * precise  # E: precision
    b.turn * v  # E: rotate
    b.turn + 1  # E: no quaternion
    b.turn.rotate(Vec3d(0))  # E: precision
    b.turn.rotate(Vec2f(0))  # E: size
    Quat.from_matrix(Mat2f(0))  # E: size
    Quatf(1, 2, 3)  # E: a part is missing
    Transformf(precise, v)  # E: precision
    b.pose + b.pose  # E: no sum
    b.pose.rotation = v  # E: no quaternion


def matrices(b: Row[Bodies], v: Vec3f, m: Mat3f, wide: Wide) -> None:
    s = b.stress
    assert_type(strain(m), SymMat3f)
    assert_type(inv(s) + expm(s) - sqrtm(s) * det(s) + trace(s) * SymMat.outer(v), SymMat3f)
    assert_type(logm(m), Mat3f)
    assert_type(logm(sum(x for x in [m, m])), Mat3f)
    assert_type(sqrtm(sum(x for x in [s, s])), SymMat3f)
    assert_type(polar(sum(x for x in [m, m]))[0], Mat3f)
    assert_type(s.congruence(wide), SymMat2f)
    assert_type(s.astype(Float64), SymMat3d)
    assert_type(eigh(s), tuple[Vec3f, Mat3f])
    assert_type((s @ v, v @ s), tuple[Vec3f, Vec3f])
    assert_type((s @ m, s @ s, wide @ s), tuple[Mat3f, Mat3f, Wide])
    assert_type(isnan(s), bool)
    assert_type(ddot(s, m) + ddot(s, s), Float32)
    assert_type(doubled(s), SymMat3f)
    assert_type(doubled(b.turn), Quatf)
    assert_type(scalar_type(s), type[Float32])
    b.stress += sum(SymMat.outer(x) for x in [v, v])
    doubled(b.pose)  # E: no sum
    b.stress[0, 1] = s[1, 0] + 1
    b.stress = m  # E: not symmetric
    s + m  # E: convert one
    s + SymMat3d(0)  # E: precision
    s * s  # E: use @
    s @ wide  # E: size
    s.congruence(Mat2f(0))  # E: size
    logm(v)  # E: no matrix
    expm(wide)  # E: not square
