"""A vector's components by name: `v.x`, and swizzles such as `v.zyx`."""

# The overloads without a body describe attributes that are installed at run time.
# mypy: disable-error-code="no-overload-impl, overload-overlap"

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, TypeVar, overload

from relalg.staging.errors import StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import describe
from relalg.typed.blocks import fitted
from relalg.typed.scalars import AnyOf, Integer, NumberAttribute, Real
from relalg.typed.tensors import Tensor, build, component

_AXES = "xyzw"
POSITIONS = {
    "".join(letters): tuple(map(_AXES.index, letters))
    for count in range(1, len(_AXES) + 1)
    for letters in itertools.product(_AXES, repeat=count)
}


class NoSuchComponent:
    """To a checker, what lies past the end of a vector or a matrix. It fits no use of a number."""


def _swizzle(name: str, positions: tuple[int, ...]) -> property:
    last = max(positions)

    def get(vector: Tensor) -> Any:
        parts = vector.__parts__
        if last >= len(parts):
            raise AttributeError(f"{describe(vector)} has no component {_AXES[last]}")
        if len(name) == 1:
            return parts[last]
        return build(vector.__generic__, [len(name)], [parts[i] for i in positions])

    return property(get)


def with_swizzle(vector: Any, name: str, value: Any) -> Any:
    """The vector, with the components that a name lists replaced."""
    positions = POSITIONS[name]
    if max(positions) >= len(vector):
        raise StagingError(
            f"{describe(vector)} has no component {_AXES[max(positions)]!r} to assign"
        )
    if len(set(name)) < len(name):
        raise StagingError(f".{name} cannot be assigned, since it names a component twice")
    value = fitted(vector, (len(name),), value) if name[1:] else component(vector, value)
    parts = list(value.__parts__) if isinstance(value, Tensor) else [value] * len(name)
    for position, part in zip(positions, parts, strict=True):
        vector = indexing.with_part(vector, [position], part)
    return vector


if TYPE_CHECKING:
    _N = TypeVar("_N", bound=int)
    _S = TypeVar("_S")
    _T = TypeVar("_T")
    _F = TypeVar("_F", bound=Real)
    _I = TypeVar("_I", bound=Integer)
    _V2 = TypeVar("_V2")
    _V3 = TypeVar("_V3")
    _V4 = TypeVar("_V4")
    # Generic code may name any component, so the overloads single out the sizes that are too small.
    # No vector has size 0: that overload takes a size of Any before the next one can. Sizes are
    # bounds and not plain literals, since mypy would find Any ambiguous and give Any.
    _Unknown = TypeVar("_Unknown", bound=Literal[0])
    _Under3 = TypeVar("_Under3", bound=Literal[1, 2])
    _Under4 = TypeVar("_Under4", bound=Literal[1, 2, 3])

    class _Sized(Generic[_N]): ...

    class _XY(Generic[_T]):
        def __get__(self, vector: object, kind: Any) -> _T: ...

    class _Z(Generic[_T]):
        @overload
        def __get__(self, vector: _Sized[_Unknown] | None, kind: Any) -> _T: ...
        @overload
        def __get__(self, vector: _Sized[_Under3] | None, kind: Any) -> NoSuchComponent: ...
        @overload
        def __get__(self, vector: _Sized[_N] | None, kind: Any) -> _T: ...

    class _W(Generic[_T]):
        @overload
        def __get__(self, vector: _Sized[_Unknown] | None, kind: Any) -> _T: ...
        @overload
        def __get__(self, vector: _Sized[_Under4] | None, kind: Any) -> NoSuchComponent: ...
        @overload
        def __get__(self, vector: _Sized[_N] | None, kind: Any) -> _T: ...

    # These repeat `NumberAttribute`, since mypy ignores the type of `self` in an inherited method.
    class _ScalarZ(_Z[_S]):
        @overload
        def __set__(self, vector: object, value: _S) -> None: ...
        @overload
        def __set__(self: _ScalarZ[_F], vector: object, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __set__(self: _ScalarZ[_I], vector: object, value: AnyOf[_I | int]) -> None: ...

    class _ScalarW(_W[_S]):
        @overload
        def __set__(self, vector: object, value: _S) -> None: ...
        @overload
        def __set__(self: _ScalarW[_F], vector: object, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __set__(self: _ScalarW[_I], vector: object, value: AnyOf[_I | int]) -> None: ...

    class _Writes(Generic[_T, _S]):
        def __set__(self, vector: object, value: _T | _S | float) -> None: ...

    class _Reads:
        def __set__(self, vector: object, value: Never) -> None: ...

    class _WritesXY(_XY[_T], _Writes[_T, _S]): ...

    class _WritesZ(_Z[_T], _Writes[_T, _S]): ...

    class _WritesW(_W[_T], _Writes[_T, _S]): ...

    class _ReadsXY(_XY[_T], _Reads): ...

    class _ReadsZ(_Z[_T], _Reads): ...

    class _ReadsW(_W[_T], _Reads): ...

    class Swizzles(_Sized[_N], Generic[_N, _S, _V2, _V3, _V4]):
        """Each name, by its length, by whether a letter repeats, and by its last axis."""

        x: NumberAttribute[_S]
        y: NumberAttribute[_S]
        z: _ScalarZ[_S]
        w: _ScalarW[_S]
        xy = yx = _WritesXY[_V2, _S]()
        xz = yz = zx = zy = _WritesZ[_V2, _S]()
        xw = yw = zw = wx = wy = wz = _WritesW[_V2, _S]()
        xx = yy = _ReadsXY[_V2]()
        zz = _ReadsZ[_V2]()
        ww = _ReadsW[_V2]()
        xyz = xzy = yxz = yzx = zxy = zyx = _WritesZ[_V3, _S]()
        xyw = xzw = xwy = xwz = yxw = yzw = ywx = ywz = zxw = zyw = zwx = zwy = _WritesW[_V3, _S]()
        wxy = wxz = wyx = wyz = wzx = wzy = _WritesW[_V3, _S]()
        xxx = xxy = xyx = xyy = yxx = yxy = yyx = yyy = _ReadsXY[_V3]()
        xxz = xzx = xzz = yyz = yzy = yzz = zxx = zxz = zyy = zyz = zzx = zzy = zzz = _ReadsZ[_V3]()
        xxw = xwx = xww = yyw = ywy = yww = zzw = zwz = zww = wxx = wxw = wyy = wyw = _ReadsW[_V3]()
        wzz = wzw = wwx = wwy = wwz = www = _ReadsW[_V3]()
        xyzw = xywz = xzyw = xzwy = xwyz = xwzy = yxzw = yxwz = yzxw = yzwx = _WritesW[_V4, _S]()
        ywxz = ywzx = zxyw = zxwy = zyxw = zywx = zwxy = zwyx = wxyz = wxzy = _WritesW[_V4, _S]()
        wyxz = wyzx = wzxy = wzyx = _WritesW[_V4, _S]()
        xxxx = xxxy = xxyx = xxyy = xyxx = xyxy = xyyx = xyyy = yxxx = yxxy = yxyx = _ReadsXY[_V4]()
        yxyy = yyxx = yyxy = yyyx = yyyy = _ReadsXY[_V4]()
        xxxz = xxyz = xxzx = xxzy = xxzz = xyxz = xyyz = xyzx = xyzy = xyzz = xzxx = _ReadsZ[_V4]()
        xzxy = xzxz = xzyx = xzyy = xzyz = xzzx = xzzy = xzzz = yxxz = yxyz = yxzx = _ReadsZ[_V4]()
        yxzy = yxzz = yyxz = yyyz = yyzx = yyzy = yyzz = yzxx = yzxy = yzxz = yzyx = _ReadsZ[_V4]()
        yzyy = yzyz = yzzx = yzzy = yzzz = zxxx = zxxy = zxxz = zxyx = zxyy = zxyz = _ReadsZ[_V4]()
        zxzx = zxzy = zxzz = zyxx = zyxy = zyxz = zyyx = zyyy = zyyz = zyzx = zyzy = _ReadsZ[_V4]()
        zyzz = zzxx = zzxy = zzxz = zzyx = zzyy = zzyz = zzzx = zzzy = zzzz = _ReadsZ[_V4]()
        xxxw = xxyw = xxzw = xxwx = xxwy = xxwz = xxww = xyxw = xyyw = xywx = xywy = _ReadsW[_V4]()
        xyww = xzxw = xzzw = xzwx = xzwz = xzww = xwxx = xwxy = xwxz = xwxw = xwyx = _ReadsW[_V4]()
        xwyy = xwyw = xwzx = xwzz = xwzw = xwwx = xwwy = xwwz = xwww = yxxw = yxyw = _ReadsW[_V4]()
        yxwx = yxwy = yxww = yyxw = yyyw = yyzw = yywx = yywy = yywz = yyww = yzyw = _ReadsW[_V4]()
        yzzw = yzwy = yzwz = yzww = ywxx = ywxy = ywxw = ywyx = ywyy = ywyz = ywyw = _ReadsW[_V4]()
        ywzy = ywzz = ywzw = ywwx = ywwy = ywwz = ywww = zxxw = zxzw = zxwx = zxwz = _ReadsW[_V4]()
        zxww = zyyw = zyzw = zywy = zywz = zyww = zzxw = zzyw = zzzw = zzwx = zzwy = _ReadsW[_V4]()
        zzwz = zzww = zwxx = zwxz = zwxw = zwyy = zwyz = zwyw = zwzx = zwzy = zwzz = _ReadsW[_V4]()
        zwzw = zwwx = zwwy = zwwz = zwww = wxxx = wxxy = wxxz = wxxw = wxyx = wxyy = _ReadsW[_V4]()
        wxyw = wxzx = wxzz = wxzw = wxwx = wxwy = wxwz = wxww = wyxx = wyxy = wyxw = _ReadsW[_V4]()
        wyyx = wyyy = wyyz = wyyw = wyzy = wyzz = wyzw = wywx = wywy = wywz = wyww = _ReadsW[_V4]()
        wzxx = wzxz = wzxw = wzyy = wzyz = wzyw = wzzx = wzzy = wzzz = wzzw = wzwx = _ReadsW[_V4]()
        wzwy = wzwz = wzww = wwxx = wwxy = wwxz = wwxw = wwyx = wwyy = wwyz = wwyw = _ReadsW[_V4]()
        wwzx = wwzy = wwzz = wwzw = wwwx = wwwy = wwwz = wwww = _ReadsW[_V4]()

else:

    class Swizzles:
        __slots__ = ()

        def __class_getitem__(cls, arguments):
            return cls

    for _name, _positions in POSITIONS.items():
        setattr(Swizzles, _name, _swizzle(_name, _positions))
