"""A strip of triangles that operations edit, and what NumPy says that its view holds."""

from __future__ import annotations

import numpy as np

from relalg import (
    Field,
    Float32,
    Global,
    Int32,
    Relation,
    Row,
    View,
    abort,
    delete,
    emit,
    kernel,
    new,
    operation,
    viewdef,
)


class Verts(Relation):
    x: Field[Verts, Float32]
    degree: Field[Verts, Int32]


class Tris(Relation):
    v: Field[Tris, tuple[Row[Verts], Row[Verts], Row[Verts]]]
    spare: Field[Tris, tuple[Row[Verts], Row[Verts], Row[Verts]]]
    tag: Field[Tris, Int32]


class Edges(View):
    tail: Field[Edges, Row[Verts]]
    head: Field[Edges, Row[Verts]]
    mark: Field[Edges, Int32]


total = Global(Float32)


@viewdef
def sides(t: Row[Tris]) -> None:
    for i in range(3):
        e = emit(Edges)
        e.tail, e.head = t.v[i], t.v[(i + 1) % 3]


@operation
def poke(t: Row[Tris]) -> None:
    mid = new(Verts)
    mid.x = (t.v[0].x + t.v[1].x + t.v[2].x) / 4 + 0.125
    delete(t)
    for i in range(3):
        part = new(Tris)
        part.v, part.spare, part.tag = (t.v[i], t.v[(i + 1) % 3], mid), t.spare, t.tag


@operation
def remove(t: Row[Tris]) -> None:
    delete(t)


@operation
def remove_if_unused(v: Row[Verts]) -> None:
    for _ in Tris.v.inverse(v):
        abort()
    for _ in Tris.spare.inverse(v):
        abort()
    delete(v)


@kernel
def weigh(e: Row[Edges]) -> None:
    total.value += e.tail.x + 2 * e.head.x


@kernel
def take_spares(t: Row[Tris]) -> None:
    t.v = t.spare


def strip(store, count=6):
    """`count` triangles. The first two vertices are unused, and a vertex's `x` is its id."""
    verts, tris, edges = store.add(Verts, count + 4), store.add(Tris, count), store.add(Edges)
    store[Verts.x], store[Tris.tag] = np.arange(count + 4), np.arange(count)
    store[Tris.v] = np.arange(count)[:, None] + [2, 3, 4]
    store[Tris.spare] = np.arange(count)[:, None] // 2 + [4, 3, 2]
    return store, verts, tris, edges


def sides_of(corners):
    corners = np.asarray(corners)
    return np.unique(np.stack([corners, np.roll(corners, -1, 1)], -1).reshape(-1, 2), axis=0)


def edges_of(store):
    return np.stack([store[Edges.tail], store[Edges.head]], 1)


def weight(store):
    return float((store[Verts.x][sides_of(store[Tris.v])] @ [1, 2]).sum())


def chosen(rows, *ids):
    return rows.where(np.isin(rows.ids(), ids))
