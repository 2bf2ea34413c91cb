"""Rigid transforms: a rotation about the origin, and then a translation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

from relalg.staging.errors import StagingError
from relalg.staging.tracing.symbols import describe
from relalg.typed.generic import specialised
from relalg.typed.matrices import Mat, Mat4, rows_of
from relalg.typed.packed import Packed, alike, class_for, converted, fill, precision_of
from relalg.typed.quaternions import Quat
from relalg.typed.scalars import Float32, Float64, Real
from relalg.typed.tensors import build
from relalg.typed.vectors import Vec, Vec3

_F = TypeVar("_F", bound=Real)
_G = TypeVar("_G", bound=Real)


class Transform(Packed, Generic[_F]):
    """Takes a point `p` to `rotation.rotate(p) + translation`. The rotation has unit length."""

    __slots__ = ()
    __count__ = 7

    def __init__(self, rotation: Quat[_F], translation: Vec3[_F]) -> None:
        if not isinstance(rotation, Quat):
            raise StagingError(f"a transform's rotation is a Quat, not {describe(rotation)}")
        class_for(type(rotation), "a transform's translation", translation, 3)
        class_for(type(self), "a transform's translation", translation, 3)
        fill(self, [*rotation.xyzw, *translation])

    if TYPE_CHECKING:

        @property
        def rotation(self) -> Quat[_F]: ...
        @rotation.setter
        def rotation(self, value: Quat[_F]) -> None: ...
        @property
        def translation(self) -> Vec3[_F]: ...
        @translation.setter
        def translation(self, value: Vec3[_F]) -> None: ...

        @property
        def __item__(self) -> _F: ...
    else:

        @property
        def rotation(self):
            return specialised(Quat, *self.__arguments__).__assemble__(self.__parts__[:4])

        @property
        def translation(self):
            return build(Vec, (3,), self.__parts__[4:])

    def __with_attribute__(self, name: str, value: Any) -> Self:
        if name == "rotation":
            return type(self)(value, self.translation)
        if name == "translation":
            return type(self)(self.rotation, value)
        return super().__with_attribute__(name, value)

    def __advice__(self) -> str:
        return "Use its rotation and translation, or transform_point and transform_direction"

    def __repr__(self) -> str:
        return f"{describe(self)}({self.rotation}, {self.translation})"

    def astype(self, scalar: type[_G]) -> Transform[_G]:
        result: Transform[_G] = converted(self, scalar)
        return result

    @classmethod
    def identity(cls) -> Self:
        scalar = precision_of(cls, "identity()", "Transformf.identity()")
        return cls(specialised(Quat, scalar).identity(), specialised(Vec, 3, scalar)(0))

    @classmethod
    def from_matrix(cls, m: Mat4[_G]) -> Transform[_G]:
        """The transform that a homogeneous matrix is. It must not scale, shear or reflect."""
        made: type[Transform[_G]] = class_for(cls, "from_matrix", m, 4, 4)
        rows = rows_of(m)[:3]
        rotation = Quat.from_matrix(build(Mat, (3, 3), (x for row in rows for x in row[:3])))
        return made(rotation, build(Vec, (3,), (row[3] for row in rows)))

    def matrix(self) -> Mat4[_F]:
        """The homogeneous matrix, which multiplies columns: the translation is its last one."""
        rows = zip(rows_of(self.rotation.matrix()), self.translation, strict=True)
        last = map(self.__arguments__[-1], (0, 0, 0, 1))
        return build(Mat, (4, 4), [*(x for row, shift in rows for x in (*row, shift)), *last])

    def transform_point(self, point: Vec3[_F]) -> Vec3[_F]:
        return self.rotation.rotate(point) + self.translation

    def transform_direction(self, direction: Vec3[_F]) -> Vec3[_F]:
        """A direction is rotated, and not translated."""
        return self.rotation.rotate(direction)

    def inverse(self) -> Self:
        back = self.rotation.conjugate()
        return type(self)(back, -back.rotate(self.translation))

    def __mul__(self, other: Self) -> Self:
        """`a * b` applies `b` and then `a`."""
        alike(self, other, "*")
        return type(self)(self.rotation * other.rotation, self.transform_point(other.translation))


Transformf: TypeAlias = Transform[Float32]
Transformd: TypeAlias = Transform[Float64]
