"""The edits that remeshing needs, on meshes that may have borders."""

from types import SimpleNamespace

import pytest
from support.proofs import refutation, verdict

from relalg import (
    Field,
    Relation,
    Row,
    Vec3f,
    View,
    abort,
    clone,
    cross,
    delete,
    dot,
    emit,
    invariant,
    new,
    operation,
    viewdef,
)


def mesh(*rules):
    class Verts(Relation):
        pos: Field["Verts", Vec3f]

    class Tris(Relation):
        v: Field["Tris", tuple[Row[Verts], Row[Verts], Row[Verts]]]

    class Edges(View):
        tail: Field["Edges", Row[Verts]]
        head: Field["Edges", Row[Verts]]

    def sides(t):
        return [(t.v[i], t.v[(i + 1) % 3]) for i in range(3)]

    def has_side(t, a, b):
        return any(x == a and y == b for x, y in sides(t))

    def holding(*verts):
        found = Tris.v.inverse(verts[0])
        for v in verts[1:]:
            found = found & Tris.v.inverse(v)
        return found

    @viewdef
    def edges(t: Row[Tris]):
        for a, b in sides(t):
            e = emit(Edges)
            e.tail, e.head = a, b

    @invariant
    def corners_differ(t: Row[Tris]):
        for a, b in sides(t):
            assert a != b

    if "unique" in rules:

        @invariant
        def no_duplicates(t: Row[Tris]):
            for u in holding(*t.v):
                assert u == t or any(a != b for a, b in zip(t.v, u.v, strict=True))

    if "oriented" in rules:

        @invariant
        def no_shared_side(t: Row[Tris]):
            for a, b in sides(t):
                for u in holding(a, b):
                    assert u == t or not has_side(u, a, b)

    def check_pillow(e):
        """Two triangles on the same three corners would share the new edges."""
        for t in holding(e.tail, e.head):
            if any(u != t for u in holding(*t.v)):
                abort()

    def split(e: Row[Edges]):
        check_pillow(e)
        split_unchecked(e)

    def split_unchecked(e: Row[Edges]):
        mid = new(Verts)
        mid.pos = (e.tail.pos + e.head.pos) / 2
        for t in holding(e.tail, e.head):
            other = clone(t)
            other.v = tuple(mid if v == e.tail else v for v in t.v)
            t.v = tuple(mid if v == e.head else v for v in t.v)

    def split_anew(e: Row[Edges]):
        check_pillow(e)
        mid = clone(e.tail)
        for t in holding(e.tail, e.head):
            delete(t)
            for end in (e.tail, e.head):
                clone(t).v = tuple(mid if v == end else v for v in t.v)

    def collapse(e: Row[Edges]):
        delete(e.tail)
        for t in holding(e.tail):
            if any(v == e.head for v in t.v):
                delete(t)
            else:
                t.v = tuple(e.head if v == e.tail else v for v in t.v)

    def check_link(e, near, far):
        if any(
            any(far(x) == far(y) for y in near.inverse(e.head))
            and not any(True for _ in holding(e.tail, e.head, far(x)))
            for x in near.inverse(e.tail)
        ):
            abort()

    def collapse_by_edges(e: Row[Edges]):
        check_link(e, Edges.tail, lambda x: x.head)
        check_link(e, Edges.head, lambda x: x.tail)
        collapse(e)

    def collapse_half_checked(e: Row[Edges]):
        check_link(e, Edges.tail, lambda x: x.head)
        collapse(e)

    def collapse_by_triangles(e: Row[Edges]):
        for t in holding(e.tail):
            for w in t.v:
                is_shared = w != e.tail and w != e.head and any(True for _ in holding(w, e.head))
                if is_shared and not any(True for _ in holding(w, e.tail, e.head)):
                    abort()
        collapse(e)

    def opposite(a, b):
        found = a
        for t in holding(a, b):
            for i in range(3):
                if t.v[i] == a and t.v[(i + 1) % 3] == b:
                    found = t.v[(i + 2) % 3]
        if found == a:
            abort()
        return found

    def collapse_by_opposites(e: Row[Edges]):
        c, d = opposite(e.tail, e.head), opposite(e.head, e.tail)
        for t in holding(e.tail):
            for w in t.v:
                if all(w != v for v in (e.tail, e.head, c, d)) and len(holding(w, e.head)) > 0:
                    abort()
        collapse(e)

    def collapse_with_other_guards(e: Row[Edges]):
        c, d = opposite(e.tail, e.head), opposite(e.head, e.tail)
        if len(holding(c)) <= 3 or len(holding(d)) <= 3:
            abort()
        if len(holding(e.tail)) != len(Edges.tail.inverse(e.tail)):
            abort()
        for t in holding(e.tail):
            p, q, r = (v.pos for v in t.v)
            x, y, z = (e.head.pos if v == e.tail else v.pos for v in t.v)
            if dot(cross(q - p, r - p), cross(y - x, z - x)) < 0:
                abort()
        collapse_by_edges(e)

    def turn(e, c, d):
        for t in holding(e.tail, e.head):
            if has_side(t, e.tail, e.head):
                t.v = e.tail, d, c
            else:
                t.v = e.head, c, d

    def flip(e: Row[Edges]):
        c, d = opposite(e.tail, e.head), opposite(e.head, e.tail)
        if c == d or any(True for _ in holding(c, d)):
            abort()
        turn(e, c, d)

    def flip_by_counting(e: Row[Edges]):
        count, c, d = 0, e.tail, e.tail
        for t in holding(e.tail, e.head):
            count += 1
            for v in t.v:
                if v != e.tail and v != e.head:
                    if has_side(t, e.tail, e.head):
                        c = v
                    else:
                        d = v
        if count != 2 or c == d:
            abort()
        for a, b in ((c, d), (d, c)):
            if any(True for _ in Edges.tail.inverse(a) & Edges.head.inverse(b)):
                abort()
        turn(e, c, d)

    def flip_unchecked(e: Row[Edges]):
        c, d = opposite(e.tail, e.head), opposite(e.head, e.tail)
        if c == d:
            abort()
        turn(e, c, d)

    return SimpleNamespace(**locals())


SAFE = ["split", "split_anew", "collapse_by_edges", "collapse_by_triangles"]
SAFE += ["collapse_by_opposites", "collapse_with_other_guards", "flip", "flip_by_counting"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", SAFE)
def test_guarded_edits_keep_a_mesh_oriented(name):
    assert verdict(operation(getattr(mesh("oriented"), name))) is None


@pytest.mark.parametrize("name", ["split", "collapse", "flip", "flip_unchecked"])
def test_corners_stay_different(name):
    assert verdict(operation(getattr(mesh(), name))) is None


def test_once_duplicates_are_forbidden_split_stands_and_collapse_falls():
    edits = mesh("unique")
    assert verdict(operation(edits.split_unchecked)) is None
    message = refutation(operation(edits.collapse))
    assert "collapse can break the invariant no_duplicates" in message
    assert "Verts: 4 rows" in message
    assert "Tris: 3 rows" in message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["collapse", "collapse_half_checked", "flip_unchecked"])
def test_unguarded_edits_are_refuted(name):
    message = refutation(operation(getattr(mesh("oriented"), name)))
    assert "can break the invariant no_shared_side" in message
    assert f"Verts: {4 if 'flip' in name else 5} rows" in message
    assert "Tris: 3 rows" in message


def test_splitting_two_triangles_that_lie_back_to_back_is_refuted():
    message = refutation(operation(mesh("oriented").split_unchecked))
    assert "Verts: 3 rows" in message
    assert "Tris: 2 rows" in message
