"""Ecology: a cyclic cellular automaton of bytes on a 3000 x 2000 torus, with eight neighbours.

A cell is bare, regrows for some steps, is a tree, and burns for one step once a neighbour does.
"""

import numba as nb
import numpy as np

from relalg import Field, Grid2, Row, Store, UInt8, kernel

NX, NY, TREE, FIRE, STEPS, TOL = 3000, 2000, 5, 6, 5, 0
B, U = np.uint8, np.uint64
AROUND = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]


class Cells(Grid2, periodic=True):
    state: "Field[Cells, UInt8]"
    new: "Field[Cells, UInt8]"


@kernel
def spread(c: Row[Cells]) -> None:
    if c.state == FIRE:
        c.new = 0
    elif c.state < TREE or any(c(i, j).state == FIRE for i, j in AROUND):
        c.new = c.state + 1
    else:
        c.new = c.state


def with_relalg(state):
    store = Store()
    cells = store.add(Cells, (NX, NY))
    store[Cells.state] = state

    def step():
        spread(cells)
        store.swap(Cells.state, Cells.new)

    return step, lambda: store[Cells.state]


@nb.njit(inline="always")
def burning(line, left, j, right):
    return (line[U(left)] == B(FIRE)) | (line[U(j)] == B(FIRE)) | (line[U(right)] == B(FIRE))


@nb.njit(inline="always")
def update(up, own, down, out, left, j, right):
    near = burning(up, left, j, right) | burning(own, left, j, right)
    near |= burning(down, left, j, right)
    state = own[U(j)]
    out[U(j)] = B(0) if state == B(FIRE) else B(state + B((state < B(TREE)) | near))


@nb.njit
def sweep(up, own, down, out):
    update(up, own, down, out, NY - 1, 0, 1)
    for j in range(1, NY - 1):
        update(up, own, down, out, j - 1, j, j + 1)
    update(up, own, down, out, NY - 2, NY - 1, 0)


@nb.njit(parallel=True)
def nb_step(state, new):
    for p in nb.prange(NX):
        i = np.int64(p)
        sweep(state[(i + NX - 1) % NX], state[i], state[(i + 1) % NX], new[i])


def with_numba(state):
    both = [state.copy(), state.copy()]

    def step():
        nb_step(*both)
        both.reverse()

    return step, lambda: both[0]


def make():
    state = np.random.default_rng(0).integers(0, FIRE + 1, (NX, NY), B)
    return {"relalg": with_relalg(state), "numba": with_numba(state)}
