"""Neuroscience: a step of 100,000 integrate-and-fire neurons. Their 5 million synapses have
log-normal degrees, and only the few neurons that fire use theirs.
"""

import numba as nb
import numpy as np

from relalg import Bool, Field, Float32, Query, Relation, Row, Store, kernel

N, M, LEAK, STEPS, CHECK_STEPS, TOL = 100_000, 5_000_000, 31 / 32, 20, 20, 1e-4
OUTLIERS = 0.01  # a neuron at its threshold may fire a step sooner or later
F = np.float32


class Neurons(Relation):
    volts: "Field[Neurons, Float32]"
    drive: "Field[Neurons, Float32]"
    inflow: "Field[Neurons, Float32]"
    fires: "Field[Neurons, Bool]"
    axon: "Query[Neurons, Synapses]" = Query(lambda s: s.source)


class Synapses(Relation):
    source: "Field[Synapses, Row[Neurons]]"
    target: "Field[Synapses, Row[Neurons]]"
    weight: "Field[Synapses, Float32]"


@kernel
def integrate(n: Row[Neurons]) -> None:
    volts = LEAK * n.volts + n.drive + n.inflow
    n.fires, n.inflow = volts > 1, 0
    n.volts = 0 if n.fires else volts


@kernel
def transmit(n: Row[Neurons]) -> None:
    if n.fires:
        for s in n.axon:
            s.target.inflow += s.weight


def with_relalg(volts, drive, source, target, weight):
    store = Store()
    neurons = store.add(Neurons, N)
    store.add(Synapses, M)
    store[Neurons.volts], store[Neurons.drive] = volts, drive
    store[Synapses.source], store[Synapses.target], store[Synapses.weight] = source, target, weight

    def step():
        integrate(neurons)
        transmit(neurons)

    return step, lambda: store[Neurons.volts]


@nb.njit(parallel=True, fastmath=True)
def nb_step(volts, drive, fires, inflows, start, target, weight):
    T = len(inflows)
    for t in nb.prange(T):
        lo, hi = np.uint64(t * N // T), np.uint64((t + 1) * N // T)
        total = inflows[0]
        for other in range(1, T):
            inflow = inflows[other]
            for i in range(lo, hi):
                total[i] += inflow[i]
                inflow[i] = 0
        for i in range(lo, hi):
            v = F(LEAK) * volts[i] + drive[i] + total[i]
            fires[i], total[i] = v > F(1), 0
            volts[i] = F(0) if v > F(1) else v
    for t in nb.prange(T):
        inflow = inflows[t]
        for i in range(np.uint64(t * N // T), np.uint64((t + 1) * N // T)):
            if fires[i]:
                for s in range(start[i], start[i + np.uint64(1)]):
                    inflow[target[s]] += weight[s]


def with_numba(volts, drive, source, target, weight):
    order, start = np.argsort(source), np.r_[0, np.cumsum(np.bincount(source, minlength=N))]
    state = volts.copy(), drive, np.zeros(N, bool), np.zeros((nb.get_num_threads(), N), F)
    synapses = start.astype(np.uint32), target[order].astype(np.uint32), weight[order]
    return lambda: nb_step(*state, *synapses), lambda: state[0]


def make():
    rng = np.random.default_rng(0)
    share = rng.lognormal(0, 1, N)
    source, target = rng.choice(N, M, p=share / share.sum()), rng.integers(N, size=M)
    weight = (rng.integers(-8, 9, M) / 1024).astype(F)  # their sums are exact in any order
    data = rng.random(N, F), rng.uniform(0.03, 0.06, N).astype(F), source, target, weight
    return {"relalg": with_relalg(*data), "numba": with_numba(*data)}
