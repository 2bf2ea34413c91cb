"""mypy and pyright reject exactly the lines marked `# E`."""

from __future__ import annotations

from relalg import (
    Float32,
    Mat3f,
    Quatf,
    Struct,
    SymMat3f,
    Vec2f,
    Vec3f,
    custom_jvp,
    ddot,
    grad,
    hessian,
    jvp,
    length,
    stop_gradient,
)


class Spring(Struct):
    way: Vec3f


def size(x: Vec3f) -> Float32:
    return length(x)


def stretch(x: Vec3f, rest: float) -> Float32:
    return length(x) - rest


def strain(s: SymMat3f) -> Float32:
    return ddot(s, s)


def tension(s: Spring) -> Float32:
    return length(s.way)


def real_part(q: Quatf) -> Float32:
    return q.w


def doubled(x: Vec3f) -> Vec3f:
    return 2 * x


@custom_jvp(lambda args, tangents, result: tangents[0])
def same(x: Float32) -> Float32:
    return x


def mistakes(x: Vec3f, s: SymMat3f, q: Quatf) -> tuple[object, ...]:
    slope: Vec3f = grad(stretch)(x, 1.0) + jvp(grad(size), x, x) + stop_gradient(x)
    curvature: Mat3f = hessian(stretch)(x, rest=1.0)
    others: tuple[SymMat3f, Spring] = grad(strain)(s), grad(tension)(Spring(x))
    turn: Quatf = grad(real_part)(q)
    number: Float32 = jvp(size, x, x) + hessian(same)(x.x) + grad(grad(same))(x.x)
    number = grad(size)(x)  # E: the gradient is a vector
    grad(size)(Vec2f(0))  # E: a point in the plane
    grad(stretch)(x)  # E: the other argument is missing
    grad(doubled)  # E: it gives no single float
    jvp(size, x, Vec2f(0))  # E: a direction in the plane
    same(x)  # E: a rule keeps the function's signature
    return slope, curvature, others, turn, number
