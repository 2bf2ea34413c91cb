"""The XPBD cloth of ../wide, as one sweep that the compiler colours.

Gauss-Seidel's result depends on the order of the links. So the peer is given them in the sweep's
order, cut into the fewest batches in which no two share a knot. Its code is unchanged.
"""

import numpy as np
from _wide import case

from relalg import Graph, Row, Store, length, sweep

wide = case("xpbd")
Knots, Links, ALPHA, STEPS, TOL = wide.Knots, wide.Links, wide.ALPHA, wide.STEPS, wide.TOL


@sweep
def project(e: Row[Links]) -> None:
    r = e.a.pos - e.b.pos
    d = length(r)
    dl = (e.rest - d - ALPHA * e.lam) / (e.a.w + e.b.w + ALPHA)
    e.lam += dl
    push = r * (dl / d)
    e.a.pos += e.a.w * push
    e.b.pos -= e.b.w * push


def batches(ends):
    starts, seen = [0], set()
    for i, pair in enumerate(ends.tolist()):
        if not seen.isdisjoint(pair):
            starts.append(i)
            seen.clear()
        seen.update(pair)
    return np.array([*starts, len(ends)])


def both(pos, w, ends, rest, _colour):
    store = Store()
    knots, links = store.add(Knots, len(pos)), store.add(Links, len(ends))
    store[Knots.pos], store[Knots.old], store[Knots.w] = pos, pos, w
    store[Links.a], store[Links.b], store[Links.rest] = ends[:, 0], ends[:, 1], rest
    graph = Graph(store)
    graph.call(wide.predict, knots)
    graph.call(wide.reset, links)
    with graph.repeat(wide.SWEEPS):
        graph.call(project, links)

    order = project.order(links)
    x, ends, rest = np.c_[pos, w].astype(wide.F), ends[order], rest[order]
    state = x, pos.copy(), ends, rest, np.zeros_like(rest), batches(ends)
    return {
        "relalg": (graph.run, lambda: store[Knots.pos]),
        "numba": (lambda: wide.nb_step(*state), lambda: x[:, :3]),
    }


def make():
    wide.with_relalg = both
    return wide.make()["relalg"]
