"""Time the gradient of 10,000 steps of the 512 x 512 wave, within 200 MB of saved values."""

import timeit

import numpy as np
import workloads
from impl_relalg import Cells, leap, loss, miss, rest

from relalg import Graph, Store, gradient

STEPS, MEMORY, ROUNDS = 10_000, 200_000_000, 5


def main():
    d, store = workloads.inputs("wave"), Store()
    cells = store.add(Cells, d["u"].shape)
    store[Cells.start], store[Cells.speed], store[Cells.target] = d["u"], d["speed"], d["target"]
    simulation = Graph(store)
    simulation.call(store.__setitem__, loss, 0)
    simulation.call(rest, cells)
    with simulation.repeat(STEPS):
        simulation.call(leap, cells, d["dt"])
        simulation.swap(Cells.before, Cells.u)
    simulation.call(miss, cells)
    within, unlimited = (
        gradient(store, simulation, loss, [Cells.speed], memory=x) for x in (MEMORY, None)
    )
    turns = [
        [timeit.timeit(graph.run, number=1) for graph in (simulation, within)]
        for _ in range(ROUNDS)
    ]
    forward, both = np.min(turns, axis=0)
    print(within.explain())
    print(f"forward {forward:.2f} s, with gradient {both:.2f} s: {both / forward:.1f} times")
    unlimited.run()
    np.testing.assert_array_equal(store[within[Cells.speed]], store[unlimited[Cells.speed]])


if __name__ == "__main__":
    main()
