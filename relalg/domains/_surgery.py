"""An editable mesh's relations, and its edits as staged code. What would spoil it aborts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, cast

from typing_extensions import TypeVar

from relalg import (
    Array,
    Bool,
    Float32,
    Mat,
    Real,
    Relation,
    Row,
    Rows,
    Vec,
    Vec3,
    View,
    abort,
    clone,
    cross,
    delete,
    dot,
    emit,
    field,
    fields_of,
    length,
    query,
    select,
    stored,
    viewdef,
)

_Point: TypeAlias = Vec3[Real]
_STRAIGHT = 0.94  # a border that turns by more than 20 degrees has a corner
_UPRIGHT = 0.5  # no collapse in a pass turns a triangle by more than 60 degrees
_SLACK = 1e-4  # or rounding would flip the diagonal of a square back and forth

_T = TypeVar("_T")
_Three: TypeAlias = tuple[_T, _T, _T]
_R = TypeVar("_R", bound=Relation)
_V = TypeVar("_V", bound=Relation, covariant=True)
_E = TypeVar("_E", bound="Edges[Relation]", covariant=True)
_C = TypeVar("_C", bound="Tris[Relation]", covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class Edges(View, Generic[_V]):
    """One each way, sorted by tail and then by head. The methods are for your own operations."""

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()

    def split(self, share: Real | float = 0.5) -> Row[_V]:
        """Cut the edge and its triangles in two, and return the new vertex."""
        check_share(share)
        return cast("_V", split(*ends(self), share))

    def collapse(self, share: Real | float = 0.5) -> None:
        """Merge the tail into the head. Abort if that would change the surface's topology."""
        check_share(share)
        collapse(*ends(self), share)

    def flip(self) -> None:
        """Join the two far corners instead. Abort on a border, or if they are joined already."""
        flip(*ends(self))


class Tris(Relation, Generic[_V]):
    _edges: ClassVar[type[Edges[AnyVertex]]] = Edges  # each mesh of a store names its own

    @field
    def v(self) -> _Three[Row[_V]]:
        return stored()


class Vertices(Relation, Generic[_E, _C, _S]):
    @query(lambda e: e.tail)
    def edges(self) -> Rows[_E]:
        return stored()

    @query(lambda t: t.v)
    def tris(self) -> Rows[_C]:
        return stored()

    @field
    def pos(self) -> Vec3[_S]:
        return stored()

    def interpolate(self, a: Self, b: Self, share: _S) -> None:  # type: ignore[misc]
        """Fill in a vertex `share` of the way from a to b. It starts as a copy of the nearer."""
        if 0 < share < 1:
            for each in fields_of(type(self)).values():
                if is_floating(each.kind):
                    value = blend(each[a], each[b], share)
                    if value is not None:
                        each[self] = value


AnyVertex: TypeAlias = Vertices[Edges[Relation], Tris[Relation], Real]


if TYPE_CHECKING:
    # An edit walks from key to key without end, which no bound can say. These stand for a user's
    # three classes.
    class Vertex(Vertices["Edge", "Tri", Real]): ...

    class Edge(Edges[Vertex]): ...

    class Tri(Tris[Vertex]): ...


@viewdef
def edges_of_sides(t: Row[Tris[AnyVertex]]) -> None:
    for a, b in sides(t):
        for ends in ((a, b), (b, a)):
            e = emit(type(t)._edges)
            e.tail, e.head = ends


def name_edges(tri: type[Tris[Relation]], edge: type[Edges[Relation]]) -> None:
    # Other stores may hold these triangles with other edges. A common base means each of them.
    known = vars(tri).get("_edges", edge)
    tri._edges = next(
        base for base in edge.__mro__ if issubclass(known, base) and issubclass(base, Edges)
    )


def ends(e: Edges[Relation]) -> tuple[Vertex, Vertex]:
    return cast("tuple[Vertex, Vertex]", (e.tail, e.head))


def sides(t: Tris[_R]) -> list[tuple[_R, _R]]:
    return [(t.v[i], t.v[(i + 1) % 3]) for i in range(3)]


def has_side(t: Tris[_R], a: _R, b: _R) -> Bool:
    return any(x == a and y == b for x, y in sides(t))


def _apexes(a: Vertex, b: Vertex) -> tuple[Vertex, Vertex]:
    """The third corners of the triangles that run from a to b, and back. Else a, and b."""
    left, right = a, b
    for t in a.tris & b.tris:
        for i in range(3):
            if t.v[i] == a and t.v[(i + 1) % 3] == b:
                left = t.v[(i + 2) % 3]
            if t.v[i] == b and t.v[(i + 1) % 3] == a:
                right = t.v[(i + 2) % 3]
    return left, right


def is_border_edge(a: Vertex, b: Vertex) -> Bool:
    return len(a.tris & b.tris) == 1


def is_border_vertex(
    v: AnyVertex,
) -> Bool:
    # A closed fan has as many edges as triangles, and an open one has one more.
    return len(v.edges) != len(v.tris)


def blend(a: Any, b: Any, share: Real | float) -> Any:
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


def is_floating(kind: object) -> bool:
    """Whether a field's type is worth reading for `blend`: a key may never have been loaded."""
    if parts := getattr(kind, "__args__", ()):
        return all(map(is_floating, parts))
    return isinstance(kind, type) and issubclass(kind, Real | Vec | Mat | Array)


def check_share(share: Real | float) -> None:
    assert 0 <= share <= 1, "share runs from 0 at the tail to 1 at the head"


def _replaced(t: Tri, old: Vertex, new: Vertex) -> tuple[Vertex, Vertex, Vertex]:
    a, b, c = (new if v == old else v for v in t.v)
    return a, b, c


def _between(a: Vertex, b: Vertex, share: Real | float) -> Vertex:
    made = clone(a if share < 0.5 else b)
    made.interpolate(a, b, cast("Real", share))
    return made


def split(a: Vertex, b: Vertex, share: Real | float) -> Vertex:
    left, right = _apexes(a, b)
    if left == right:  # two triangles back to back would share their new edges
        abort()
    middle = _between(a, b, share)
    for t in a.tris & b.tris:
        clone(t).v = _replaced(t, a, middle)
        t.v = _replaced(t, b, middle)
    return middle


def _check_link(a: Vertex, b: Vertex) -> None:
    """What neighbours both ends must neighbour the edge."""
    for t in a.tris:
        for w in t.v:
            is_shared = w != a and w != b and any(True for _ in w.tris & b.tris)
            if is_shared and not any(True for _ in w.tris & a.tris & b.tris):
                abort()


def collapse(
    a: Vertex, b: Vertex, share: Real | float, is_fit: Callable[[_Point], Bool] | None = None
) -> None:
    """`is_fit` judges the merged position."""
    _check_link(a, b)
    is_tail_out, is_head_out = is_border_vertex(a), is_border_vertex(b)
    place = type(a.pos.x)(share)
    if is_tail_out != is_head_out:
        place = type(place)(0) if is_tail_out else type(place)(1)
    # A row of its own lets `interpolate` read both ends after it has begun to write.
    merged = _between(a, b, place)
    fits = is_fit is None or is_fit(merged.pos)
    for each in fields_of(type(b)).values():
        each[b] = each[merged]
    delete(merged)
    delete(a)
    for t in a.tris:
        if any(v == b for v in t.v):
            delete(t)
        else:
            t.v = _replaced(t, a, b)
    # The proof needs none of these tests, and is quicker when they come last.
    if not fits or _spoils(a, b, is_tail_out, is_head_out):
        abort()


def _spoils(a: Vertex, b: Vertex, is_tail_out: Bool, is_head_out: Bool) -> Bool:
    """The rest of the link condition, in which each hole counts as a vertex."""
    around = len(a.tris) + len(b.tris)
    if is_border_edge(a, b):
        return around == 2  # a triangle on its own
    if is_tail_out or is_head_out:
        return is_tail_out and is_head_out  # the border would be pinched
    return around <= 6  # a tetrahedron


def flip(
    a: Vertex, b: Vertex, guard: Callable[[_Point, _Point, _Point, _Point], None] | None = None
) -> None:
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


def _normal(p: _Point, q: _Point, r: _Point) -> _Point:
    return cross(q - p, r - p)


def _agree(m: _Point, n: _Point, cosine: float) -> Bool:
    """Whether two normals are within an angle. That of a triangle with no area agrees with all."""
    return dot(m, n) >= cosine * length(m) * length(n)


def _is_corner(v: Vertex) -> Bool:
    count, ways = 0, type(v.pos)(0)
    if is_border_vertex(v):
        for e in v.edges:
            if is_border_edge(v, e.head):
                count += 1
                if (size := length(e.head.pos - v.pos)) > 0:
                    ways += (e.head.pos - v.pos) / size
    return count > 2 or dot(ways, ways) > 2 - 2 * _STRAIGHT


def collapse_gently(a: Vertex, b: Vertex, longest: float) -> None:
    """Keep the border's corners, fold no triangle, and stretch no edge beyond `longest`."""

    def is_fit(merged: _Point) -> Bool:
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


def flip_gently(a: Vertex, b: Vertex, cosine: float) -> None:
    """Only toward Delaunay, and where the two triangles are near one plane before and after."""

    def guard(p: _Point, q: _Point, r: _Point, s: _Point) -> None:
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
