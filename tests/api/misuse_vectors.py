"""mypy and pyright reject exactly the marked mistakes with vectors, matrices and masks."""

from __future__ import annotations

from typing import Any, Literal, TypeVar, assert_type

import relalg as ra
from relalg import (
    Float32,
    Int32,
    Mask,
    Mat,
    Mat2f,
    Mat3,
    Mat3d,
    Mat3f,
    Real,
    Vec,
    Vec2f,
    Vec3,
    Vec3d,
    Vec3f,
    Vec3i,
    Vec4f,
)

D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
Mat23 = Mat[Literal[2], Literal[3], Float32]


class Colour(Vec3f): ...


def components(uv: Vec2f, v: Vec3f, q: Vec4f, n: Vec3i, x: Float32, i: Int32) -> None:
    assert_type(v.z, Float32)
    assert_type(q.w, Float32)
    assert_type(v.xy, Vec2f)
    assert_type(v.zyx, Vec3f)
    assert_type(uv.xxyy, Vec4f)
    assert_type(q.wzx, Vec3f)
    assert_type(v[2] + v[-3] + v[i] + q[3], Float32)
    assert_type(v[1:], Vec[Any, Float32])
    assert_type(q.segment(Vec3f, i), Vec3f)
    v.z, n.z, v.xy, v.zx, q.xyz = 0.5, 1, uv, 0, v
    v.xz += uv
    v.z = max(v.z, 0.0)
    q[:3], q[1:] = v, x
    x = uv.z  # E
    x = v.w  # E
    uv = uv.xz  # E
    v = v.xyw  # E
    uv.z += 1  # E
    n.z = 0.5  # E
    n.x = 0.5  # E
    v.xx = uv  # E
    v.xy = v  # E
    x = v.xq  # E
    x = uv[2]  # E
    x = v[3]  # E
    x = q[-5]  # E
    q[:3] = Vec3d(0)  # E
    q.segment(Vec3d, 0)  # E


def making(uv: Vec2f, v: Vec3f, x: Float32, parts: list[float]) -> None:
    assert_type(Vec3f(0, -9.8, 0), Vec3f)
    assert_type(Vec3f(*parts), Vec3f)
    assert_type(Vec3f(1, *parts), Vec3f)
    assert_type(Vec3f(1, 2, *parts), Vec3f)
    assert_type(Vec4f(*uv, *uv), Vec4f)
    assert_type(Vec4f(v, 1), Vec4f)
    assert_type(Vec4f(x, uv, 0), Vec4f)
    assert_type(Vec4f(Vec3i(1), x), Vec4f)
    assert_type(Vec4f(v[:2], uv), Vec4f)
    assert_type(Colour(1, 0, 0), Colour)
    v += Vec3f(0, -9.8)  # E
    v = Vec3f(1, 2, 3, 4)  # E
    uv = Vec2f(1, 2, 3)  # E
    Vec4f(Vec3d(0), 1)  # E


def blocks(m: Mat3f, a: Mat2f, v: Vec3f, x: Float32, i: Int32) -> None:
    assert_type(m[2, 2] + m[i, -1] + a[1, 0], Float32)
    assert_type(m[:2, :2], Mat[Any, Any, Float32])
    assert_type(m[i, :] + m[:, 0], Vec[Any, Float32])
    assert_type(m.block(Mat23, i, 0), Mat23)
    m[:2, :2], m[0, :], m[:, i], m[1:, 1:] = a, v, 0, x
    m[:2, :2] += a
    x = m[3, 3]  # E
    x = a[0, 2]  # E
    m[0, :] = a  # E
    m[:2, :2] = v  # E
    m = m.block(Mat2f, 0, 0)  # E


def algebra(m: Mat3f, wide: Mat23, uv: Vec2f, v: Vec3f, x: Float32) -> None:
    assert_type(ra.cross(uv, uv), Float32)
    assert_type(ra.cross(v, v), Vec3f)
    assert_type(uv @ wide, Vec3f)
    assert_type(v @ m @ v, Float32)
    assert_type(ra.ddot(wide, wide) + ra.norm(wide) + ra.norm(v), Float32)
    assert_type(ra.diag(v), Mat3f)
    assert_type(ra.diag(m), Vec3f)
    assert_type(ra.solve(m, v), Vec3f)
    assert_type(ra.solve(Mat2f(1), wide), Mat23)
    assert_type(ra.log(m, by_entry=True), Mat3f)
    assert_type((v * 2) // 1.0, Vec3f)
    assert_type(ra.mix(v, v, 0.5) + ra.mix(0, x, v) + ra.mix(v, 1, x), Vec3f)
    assert_type(ra.mix(x, 1, 0.5) + ra.mix(0, x, 0.5), Float32)
    assert_type(ra.mix(0, 1, x), Float32)
    assert_type(ra.mix(0, 1, 0.5), float)
    assert_type(ra.mix(m, m, x), Mat3f)
    assert_type(ra.smoothstep(0, 1, x), Float32)
    assert_type(ra.smoothstep(0, x, 0.5), Float32)
    assert_type(ra.smoothstep(0, x, v), Vec3f)
    assert_type(ra.fract(v), Vec3f)
    ra.cross(uv, v)  # E
    ra.cross(Vec4f(0), Vec4f(0))  # E
    _ = v @ wide  # E
    _ = v @ uv  # E
    ra.ddot(m, wide)  # E
    ra.diag(wide)  # E
    ra.solve(m, uv)  # E
    ra.solve(Mat3d(1), v)  # E
    ra.mix(v, uv, x)  # E


def masks(m: Mat3f, uv: Vec2f, v: Vec3f, x: Float32) -> None:
    assert_type((v < v) & ~(v >= 0) | (x > v) ^ ra.equal(v, 1), Mask[Literal[3]])
    assert_type(m > 0, Mask[Literal[3], Literal[3]])
    assert_type(v == v, bool)
    assert_type((v < 0).any() or all(v < 0) or (v < 0)[1] or (m < 0)[0, 1], bool)
    assert_type(ra.select(v < 0, v, 0), Vec3f)
    assert_type(ra.select(v < 0, 0, x), Vec[Any, Float32])
    assert_type(ra.select(m < 0, 0, m), Mat3f)
    _ = v < uv  # E
    _ = v < Vec3d(0)  # E
    _ = (v < 0) & (uv < 0)  # E
    ra.select(uv < 0, v, v)  # E
    ra.when(v < 0)  # E


def sums(vs: list[Vec3f], ms: list[Mat3f], m: Mat3f, v: Vec3f) -> None:
    assert_type(ra.length(sum(vs)), Float32)
    assert_type(ra.dot(sum(vs), sum(vs)), Float32)
    assert_type(ra.normalize(sum(vs)), Vec3f)
    assert_type(ra.cross(sum(vs), v), Vec3f)
    assert_type(ra.outer(v, sum(vs)), Mat3f)
    assert_type(ra.sqrt(sum(vs)), Vec3f)
    assert_type(ra.det(sum(ms)), Float32)
    assert_type(ra.trace(sum(ms)), Float32)
    assert_type(ra.norm(sum(ms)), Float32)
    assert_type(ra.inv(sum(ms)), Mat3f)
    assert_type(ra.diag(sum(ms)), Vec3f)
    assert_type(ra.solve(sum(ms), sum(vs)), Vec3f)
    assert_type(m @ sum(vs) + sum(vs), Vec3f)
    assert_type(m + sum(ms), Mat3f)
    assert_type(sum(ms) - m, Mat3f)
    assert_type(sum(vs, Vec3f(0)) / 2, Vec3f)
    assert_type(sum((w for w in vs), Vec3f(0)).x, Float32)


def open_precision(x: T, a: Vec3[T]) -> tuple[Vec3[T], Mat3[T]]:
    return Vec3(x, x, x), Mat3.from_columns(a, a, a)


def open_size(v: Vec[D, T], m: Mat[D, D, T]) -> Vec[D, T]:
    assert_type(v.x + v.z + v.w + v[3] + m[3, 3], T)
    assert_type(v.zyx, Vec3[T])
    if len(v) == 2:
        return Vec(-v.y, v.x)
    if len(v) == 3:
        return type(v)(v.y, v.z, 0)
    return Vec[D, T](*v)


def unknown_size(v: Vec[Any, T], m: Mat[Any, Any, T], w: Vec3[T], a: Mat3[T], i: Any) -> T:
    """Under --strict, mypy refuses to return Any, so none of these may become that."""
    if len(v) == 3:
        return v.z
    if len(v) == 4:
        return v[3]
    if len(v) == 5:
        return m[3, 3]
    if len(v) == 6:
        return w[i]
    if len(v) == 7:
        return a[i, 0]
    if len(v) == 8:
        return a[i]
    if len(v) == 9:
        return ra.cross(v, v).z
    return ra.select(i, v.x, v.y)


def unknown(v: Vec[Any, Any], n: Vec[int, Float32]) -> None:
    v.w = v.z + v[3] + n.w + n[4]
