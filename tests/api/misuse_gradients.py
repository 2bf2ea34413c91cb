"""mypy and pyright reject exactly the lines marked `# E`."""

from __future__ import annotations

from relalg import Field, Float32, Float64, Global, Graph, Int32, Relation, Store, Vec3f, gradient


class V(Relation):
    pos: Field[V, Vec3f]
    heat: Field[V, Float32]


class T(Relation):
    area: Field[T, Float32]


def mistakes(store: Store, graph: Graph) -> float:
    loss, count, gain = Global(Float64), Global(Int32), Global(Float32)
    d = gradient(store, lambda: None, loss, [V.heat])
    store.copy(d[V.heat], T.area)  # E: the derivative lies on the vertices
    store.copy(d[V.heat], V.heat)
    store.copy(d[V.heat], V.pos)  # E: and has its field's type
    gradient(store, graph, count, [V.heat])  # E: a loss is a float
    gradient(store, graph, loss, V.heat)  # E: wrt is a list
    gradient(store, graph, loss, [0.5])  # E: of fields and globals
    graph.call(d)
    return store[gradient(store, graph, loss, [V.pos, gain], memory=10**6)[gain]]
