"""The edits of a triangle mesh, as staged code. What would spoil the mesh aborts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relalg import (
    Array,
    Mat,
    Real,
    Vec,
    abort,
    clone,
    cross,
    delete,
    dot,
    fields_of,
    length,
    select,
)

_STRAIGHT = 0.94  # a border that turns by more than 20 degrees has a corner
_UPRIGHT = 0.5  # no collapse in a pass turns a triangle by more than 60 degrees
_SLACK = 1e-4  # or rounding would flip the diagonal of a square back and forth


def sides(t: Any) -> list[tuple[Any, Any]]:
    return [(t.v[i], t.v[(i + 1) % 3]) for i in range(3)]


def has_side(t: Any, a: Any, b: Any) -> Any:
    return any(x == a and y == b for x, y in sides(t))


def _apexes(a: Any, b: Any) -> tuple[Any, Any]:
    """The third corners of the triangles that run from a to b, and back. Else a, and b."""
    left, right = a, b
    for t in a.tris & b.tris:
        for i in range(3):
            if t.v[i] == a and t.v[(i + 1) % 3] == b:
                left = t.v[(i + 2) % 3]
            if t.v[i] == b and t.v[(i + 1) % 3] == a:
                right = t.v[(i + 2) % 3]
    return left, right


def is_border_edge(a: Any, b: Any) -> Any:
    return len(a.tris & b.tris) == 1


def is_border_vertex(v: Any) -> Any:
    # A closed fan has as many edges as triangles, and an open one has one more.
    return len(v.edges) != len(v.tris)


def blend(a: Any, b: Any, share: Any) -> Any:
    """Part of the way from a to b. None for a value that is not all floating-point."""
    if isinstance(a, tuple | Array):
        parts = [blend(x, y, share) for x, y in zip(a, b, strict=True)]
        if any(part is None for part in parts):
            return None
        return tuple(parts) if isinstance(a, tuple) else type(a)(*parts)
    first = a[0, 0] if isinstance(a, Mat) else a[0] if isinstance(a, Vec) else a
    if not isinstance(first, Real):
        return None
    weight = type(first)(share)
    return (1 - weight) * a + weight * b


def is_floating(kind: Any) -> bool:
    """Whether a field's type is worth reading for `blend`: a key may never have been loaded."""
    if parts := getattr(kind, "__args__", ()):
        return all(map(is_floating, parts))
    return isinstance(kind, type) and issubclass(kind, Real | Vec | Mat | Array)


def check_share(share: Any) -> None:
    assert 0 <= share <= 1, "share runs from 0 at the tail to 1 at the head"


def _between(a: Any, b: Any, share: Any) -> Any:
    made = clone(a if share < 0.5 else b)
    made.interpolate(a, b, share)
    return made


def split(a: Any, b: Any, share: Any) -> Any:
    left, right = _apexes(a, b)
    if left == right:  # two triangles back to back would share their new edges
        abort()
    middle = _between(a, b, share)
    for t in a.tris & b.tris:
        clone(t).v = tuple(middle if v == a else v for v in t.v)
        t.v = tuple(middle if v == b else v for v in t.v)
    return middle


def _check_link(a: Any, b: Any) -> None:
    """What neighbours both ends must neighbour the edge."""
    for t in a.tris:
        for w in t.v:
            is_shared = w != a and w != b and any(True for _ in w.tris & b.tris)
            if is_shared and not any(True for _ in w.tris & a.tris & b.tris):
                abort()


def collapse(a: Any, b: Any, share: Any, is_fit: Callable[[Any], Any] | None = None) -> None:
    """`is_fit` judges the merged position."""
    _check_link(a, b)
    is_tail_out, is_head_out = is_border_vertex(a), is_border_vertex(b)
    place = type(a.pos.x)(share)
    if is_tail_out != is_head_out:
        place = type(place)(0) if is_tail_out else type(place)(1)
    # A row of its own lets `interpolate` read both ends after it has begun to write.
    merged = _between(a, b, place)
    fits = is_fit is None or is_fit(merged.pos)
    for field in fields_of(type(b)).values():
        field[b] = field[merged]
    delete(merged)
    delete(a)
    for t in a.tris:
        if any(v == b for v in t.v):
            delete(t)
        else:
            t.v = tuple(b if v == a else v for v in t.v)
    # The proof needs none of these tests, and is quicker when they come last.
    if not fits or _spoils(a, b, is_tail_out, is_head_out):
        abort()


def _spoils(a: Any, b: Any, is_tail_out: Any, is_head_out: Any) -> Any:
    """The rest of the link condition, in which each hole counts as a vertex."""
    around = len(a.tris) + len(b.tris)
    if is_border_edge(a, b):
        return around == 2  # a triangle on its own
    if is_tail_out or is_head_out:
        return is_tail_out and is_head_out  # the border would be pinched
    return around <= 6  # a tetrahedron


def flip(a: Any, b: Any, guard: Callable[[Any, Any, Any, Any], None] | None = None) -> None:
    """`guard` is given the positions of the ends, and of the apexes to the left and the right."""
    c, d = _apexes(a, b)
    if c in (a, d) or d == b:
        abort()
    if guard is not None:
        guard(a.pos, b.pos, c.pos, d.pos)
    if any(True for _ in c.tris & d.tris):
        abort()
    for t in a.tris & b.tris:
        if has_side(t, a, b):
            t.v = a, d, c
        else:
            t.v = b, c, d


def _normal(p: Any, q: Any, r: Any) -> Any:
    return cross(q - p, r - p)


def _agree(m: Any, n: Any, cosine: Any) -> Any:
    """Whether two normals are within an angle. That of a triangle with no area agrees with all."""
    return dot(m, n) >= cosine * length(m) * length(n)


def _is_corner(v: Any) -> Any:
    count, ways = 0, type(v.pos)(0)
    if is_border_vertex(v):
        for e in v.edges:
            if is_border_edge(v, e.head):
                count += 1
                if (size := length(e.head.pos - v.pos)) > 0:
                    ways += (e.head.pos - v.pos) / size
    return count > 2 or dot(ways, ways) > 2 - 2 * _STRAIGHT


def collapse_gently(a: Any, b: Any, longest: Any) -> None:
    """Keep the border's corners, fold no triangle, and stretch no edge beyond `longest`."""

    def is_fit(merged: Any) -> Any:
        fits = not (keeps_tail and keeps_head)
        for end, other in ((a, b), (b, a)):
            for t in end.tris:
                if (t.v[0] != other) & (t.v[1] != other) & (t.v[2] != other):
                    points = [select(v == end, merged, v.pos) for v in t.v]
                    was, now = _normal(*(v.pos for v in t.v)), _normal(*points)
                    fits &= _agree(was, now, _UPRIGHT) & ((length(now) > 0) | (length(was) == 0))
                    for point in points:
                        fits &= length(point - merged) <= longest
        return fits

    keeps_tail, keeps_head = _is_corner(a), _is_corner(b)
    share = type(a.pos.x)(0.5)
    if keeps_tail or keeps_head:
        share = type(share)(0) if keeps_tail else type(share)(1)
    collapse(a, b, share, is_fit)


def flip_gently(a: Any, b: Any, cosine: Any) -> None:
    """Only toward Delaunay, and where the two triangles are near one plane before and after."""

    def guard(p: Any, q: Any, r: Any, s: Any) -> None:
        left, right = _normal(p, q, r), _normal(q, p, s)
        # The sine of the sum of the angles that face the edge, times their four sides.
        sine = length(left) * dot(p - s, q - s) + length(right) * dot(p - r, q - r)
        scale = length(p - r) * length(q - r) * length(p - s) * length(q - s)
        is_cap = length(left) <= _SLACK * -dot(p - r, q - r)
        is_cap = is_cap or length(right) <= _SLACK * -dot(p - s, q - s)
        if not (sine < -_SLACK * scale and (is_cap or _agree(left, right, cosine))):
            abort()
        first, second = _normal(p, s, r), _normal(q, r, s)
        if not (_agree(first, second, cosine) and dot(first + second, left + right) > 0):
            abort()

    flip(a, b, guard)
