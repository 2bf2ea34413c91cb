"""Quaternions, and the rotations that those of unit length stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

from numpy.typing import NDArray

from relalg.staging.errors import StagingError
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.symbols import describe
from relalg.typed.maths import atan2, copysign, cos, sin, sqrt
from relalg.typed.matrices import Mat, Mat3
from relalg.typed.packed import (
    Summable,
    alike,
    class_for,
    converted,
    epsilon,
    factor,
    fill,
    is_zero,
    like,
    precision_of,
    spread,
    vector_of,
)
from relalg.typed.scalars import Float32, Float64, Integer, NumberAttribute, Real
from relalg.typed.tensors import build, component, is_scalar
from relalg.typed.vector_algebra import cross, dot, normalize
from relalg.typed.vectors import Vec, Vec3, Vec4

_F = TypeVar("_F", bound=Real)
_G = TypeVar("_G", bound=Real)
_AXES = ("x", "y", "z", "w")
# Below this squared angle or tangent, series replace quotients that are 0 / 0 at the identity.
_SMALL = 1e-4


def _axis(i: int) -> property:
    return property(lambda q: q.__parts__[i])


class Quat(Summable, Generic[_F]):
    """`Quatf(x, y, z, w)` is w + xi + yj + zk. The real part is last, as in SciPy."""

    __slots__ = ()
    __count__ = 4

    @overload
    def __init__(self, x: _F | float, y: _F | float, z: _F | float, w: _F | float) -> None: ...
    @overload
    def __init__(self, xyz: Vec3[_F], /, w: _F | float) -> None: ...
    @overload
    def __init__(self, xyzw: Vec4[_F] | Sequence[float] | NDArray[Any] | Literal[0], /) -> None: ...
    def __init__(self, *given: Any, **named: Any) -> None:
        parts = spread(given)
        if len(given) == 1 and is_zero(given[0]) and not named:
            parts *= 4
        parts += [named.pop(name) for name in _AXES[len(parts) :] if name in named]
        if named or len(parts) != 4 or not all(map(is_scalar, parts)):
            raise StagingError(
                f"{describe(self)} takes x, y, z and w, as numbers or in a vector, or else 0. "
                "For no rotation, use identity()"
            )
        fill(self, parts)

    if TYPE_CHECKING:
        x: NumberAttribute[_F]
        y: NumberAttribute[_F]
        z: NumberAttribute[_F]
        w: NumberAttribute[_F]

        @property
        def __item__(self) -> _F: ...
    else:
        x, y, z, w = map(_axis, range(4))

    @property
    def xyz(self) -> Vec3[_F]:
        """The imaginary part."""
        return build(Vec, (3,), self.__parts__[:3])

    @property
    def xyzw(self) -> Vec4[_F]:
        """All four numbers, for `dot`, `length` and the like."""
        return build(Vec, (4,), self.__parts__)

    def __with_attribute__(self, name: str, value: Any) -> Self:
        if name not in _AXES:
            return super().__with_attribute__(name, value)
        return self.__assemble__(self.xyzw.__with_item__(_AXES.index(name), value).__parts__)

    def __advice__(self) -> str:
        return "Use its methods, such as rotate, normalized and inverse, or the vector `xyzw`"

    def astype(self, scalar: type[_G]) -> Quat[_G]:
        result: Quat[_G] = converted(self, scalar)
        return result

    @classmethod
    def identity(cls) -> Self:
        precision_of(cls, "identity()", "Quatf.identity()")
        return cls(0, 0, 0, 1)

    @classmethod
    def from_axis_angle(cls, axis: Vec3[_G], angle: _G | Integer | float) -> Quat[_G]:
        """The right-handed rotation by `angle` radians about an axis, which is normalised."""
        made: type[Quat[_G]] = class_for(cls, "from_axis_angle", axis, 3)
        half: _G = component(axis, angle * 0.5)
        return made(normalize(axis) * sin(half), cos(half))

    @classmethod
    def from_rotation_vector(cls, vector: Vec3[_G]) -> Quat[_G]:
        """The rotation about a vector by its length in radians."""
        made: type[Quat[_G]] = class_for(cls, "from_rotation_vector", vector, 3)
        square = dot(vector, vector)
        is_small = square < _SMALL
        angle = sqrt(choose(is_small, 1, square))
        series = 0.5 + square * (square * (1 / 3840) - 1 / 48), 1 + square * (square / 384 - 1 / 8)
        scale, w = choose(is_small, series, (sin(angle / 2) / angle, cos(angle / 2)))
        return made(vector * scale, w)

    @classmethod
    def from_matrix(cls, m: Mat3[_G]) -> Quat[_G]:
        """The rotation that a matrix is. For the nearest to any other matrix, use `polar` first."""
        made: type[Quat[_G]] = class_for(cls, "from_matrix", m, 3, 3)
        a, b, c = m[0, 0], m[1, 1], m[2, 2]
        xy, yz, xz = m[0, 1] + m[1, 0], m[1, 2] + m[2, 1], m[0, 2] + m[2, 0]
        xw, yw, zw = m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]
        # These are the rows of 4 q q^T. The one with the greatest diagonal entry cancels least.
        rows = [
            (1 + a - b - c, xy, xz, xw),
            (xy, 1 - a + b - c, yz, yw),
            (xz, yz, 1 - a - b + c, zw),
            (xw, yw, zw, 1 + a + b + c),
        ]
        best = rows[3][3], rows[3]
        for k in range(3):
            best = choose(rows[k][k] > best[0], (rows[k][k], rows[k]), best)
        return made(*best[1]).normalized()

    @classmethod
    def between(cls, start: Vec3[_G], end: Vec3[_G]) -> Quat[_G]:
        """The least rotation that turns one direction into another."""
        made: type[Quat[_G]] = class_for(cls, "between", start, 3)
        class_for(made, "between", end, 3)
        a = normalize(start)
        middle = a + normalize(end)  # where this cancels it is exact, which 1 + dot(a, b) is not
        axis, w = cross(a, middle), dot(middle, middle) / 2
        is_opposite = (dot(axis, axis) < (2 * epsilon(type(w))) ** 2) & (w < 1)
        across = choose(abs(a.x) > abs(a.z), made(-a.y, a.x, 0, 0), made(0, -a.z, a.y, 0))
        turn: Quat[_G] = choose(is_opposite, across, made(axis, w))
        return turn.normalized()

    def rotation_vector(self) -> Vec3[_F]:
        """The axis times the angle, which is at most pi. The quaternion may have any length."""
        square, w = dot(self.xyz, self.xyz), abs(self.w)
        is_small = square < _SMALL * w * w
        sine = sqrt(choose(is_small, 1, square))
        reciprocal = 1 / choose(is_small, w, sine)
        t = square * reciprocal * reciprocal
        series = 1 + t * (t * (1 / 5 - t * (1 / 7)) - 1 / 3)
        scale: _F = 2 * reciprocal * choose(is_small, series, atan2(sine, w))
        return self.xyz * copysign(scale, self.w)

    def matrix(self) -> Mat3[_F]:
        """The matrix of a unit quaternion's rotation."""
        x, y, z, w = self.xyzw
        a, b, c = x + x, y + y, z + z
        entries = (
            *(1 - (y * b + z * c), x * b - w * c, x * c + w * b),
            *(x * b + w * c, 1 - (x * a + z * c), y * c - w * a),
            *(x * c - w * b, y * c + w * a, 1 - (x * a + y * b)),
        )
        return build(Mat, (3, 3), entries)

    def rotate(self, vector: Vec3[_F]) -> Vec3[_F]:
        """A vector, turned by a unit quaternion."""
        class_for(type(self), "rotate", vector, 3)
        twice = cross(self.xyz, vector) * 2
        return vector + twice * self.w + cross(self.xyz, twice)

    def conjugate(self) -> Self:
        """Of a unit quaternion, this is the inverse."""
        return self.__assemble__((*-self.xyz, self.w))

    def inverse(self) -> Self:
        return self.conjugate() / dot(self.xyzw, self.xyzw)

    def normalized(self) -> Self:
        """The multiple of unit length, which is NaN for zero."""
        return self * (1 / sqrt(dot(self.xyzw, self.xyzw)))

    def slerp(self, other: Self, t: _F | float) -> Self:
        """The rotation a share `t` of the shorter way to another. Both have unit length."""
        step = (self.conjugate() * alike(self, other, "slerp")).rotation_vector()
        turn: Any = self.from_rotation_vector(step * factor(self, t))
        result: Self = self * turn
        return result

    def __mul__(self, other: Self | _F | Integer | float) -> Self:
        """A multiple, or Hamilton's product: `a * b` turns by `b` and then by `a`."""
        if isinstance(other, Quat):
            (x, y, z, w), (i, j, k, r) = self.xyzw, alike(self, other, "*").xyzw
            parts = (
                w * i + x * r + y * k - z * j,
                w * j + y * r + z * i - x * k,
                w * k + z * r + x * j - y * i,
                w * r - x * i - y * j - z * k,
            )
            return self.__assemble__(parts)
        return like(self, vector_of(self) * factor(self, other))

    def __rmul__(self, other: _F | Integer | float) -> Self:
        result: Self = self * factor(self, other)
        return result

    def __truediv__(self, other: _F | Integer | float) -> Self:
        return like(self, vector_of(self) / factor(self, other))


Quatf: TypeAlias = Quat[Float32]
Quatd: TypeAlias = Quat[Float64]
