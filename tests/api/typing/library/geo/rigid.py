"""Quaternion rigid bodies."""

from __future__ import annotations

from typing import Generic

from typing_extensions import TypeVar

from relalg import Float32, Mat3, Quat, Real, Relation, Row, Vec3, field, inv, kernel, stored

T = TypeVar("T", bound=Real)
T_co = TypeVar("T_co", bound=Real, covariant=True, default=Float32)


class Bodies(Relation, Generic[T_co]):
    @field
    def q(self) -> Quat[T_co]:
        return stored()

    @field
    def dq(self) -> Quat[T_co]:
        return stored()

    @field
    def momentum(self) -> Vec3[T_co]:
        return stored()

    @field
    def inertia(self) -> Mat3[T_co]:
        return stored()

    @property
    def omega(self) -> Vec3[T_co]:
        r = self.q.normalized().matrix()
        return r @ inv(self.inertia) @ r.T @ self.momentum


@kernel
def reset(b: Row[Bodies[T]]) -> None:
    b.q = Quat[T].identity()


@kernel
def spin(b: Row[Bodies[T]]) -> None:
    b.dq = 0.5 * (Quat[T](b.omega, 0) * b.q)
