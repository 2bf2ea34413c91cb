"""Tracking: one step of 50,000 Kalman filters, each with 9 states and 3 measurements."""

from typing import Literal

import numba as nb
import numpy as np

from relalg import Field, Float32, Global, Mat, Mat3f, Relation, Row, Store, Vec, Vec3f, inv, kernel

N, DRIFT, NOISE, STEPS = 50_000, 0.01, 0.5, 3
F, LANES = np.float32, 80
State, Square = Vec[Literal[9], Float32], Mat[Literal[9], Literal[9], Float32]


class Targets(Relation):
    x: "Field[Targets, State]"
    P: "Field[Targets, Square]"
    seen: "Field[Targets, Vec3f]"


motion, sensor = Global(Square), Global(Mat[Literal[3], Literal[9], Float32])


@kernel
def track(t: Row[Targets]) -> None:
    A, H = motion.value, sensor.value
    x, P = A @ t.x, A @ t.P @ A.T + DRIFT * Square.identity()
    HP = H @ P
    gain = HP.T @ inv(HP @ H.T + NOISE * Mat3f.identity())
    t.x, t.P = x + gain @ (t.seen - H @ x), P - gain @ HP


def with_relalg(A, H, x, P, seen):
    store = Store()
    targets = store.add(Targets, N)
    store[motion], store[sensor] = A, H
    store[Targets.x], store[Targets.P], store[Targets.seen] = x, P, seen
    return lambda: track(targets), lambda: store[Targets.x]


# Numba: the last axis of each array runs over 80 filters, so that LLVM vectorises along it.
@nb.njit(inline="always")
def times(A, B, out, rows, columns):
    for i in range(rows):
        for j in range(columns):
            for n in range(LANES):
                total = F(0)
                for k in range(9):
                    total += A[i, k] * B[k, j, n]
                out[i, j, n] = total


@nb.njit(inline="always")
def times_transpose(B, A, out, size, diagonal):
    for i in range(size):
        for j in range(size):
            for n in range(LANES):
                total = F(diagonal if i == j else 0)
                for k in range(9):
                    total += B[i, k, n] * A[j, k]
                out[i, j, n] = total


@nb.njit(fastmath=True, error_model="numpy")
def track_tiles(A, H, xs, Ps, seen, lo, hi):
    AP, HP = np.empty((9, 9, LANES), F), np.empty((3, 9, LANES), F)
    S, C, gain = np.empty((3, 3, LANES), F), np.empty((3, 3, LANES), F), np.empty((3, LANES), F)
    x, Hx, over = np.empty((9, 1, LANES), F), np.empty((3, 1, LANES), F), np.empty(LANES, F)
    for tile in range(lo, hi):
        P, out, z = Ps[tile], xs[tile], seen[tile]
        times(A, out, x, 9, 1)
        times(H, x, Hx, 3, 1)
        times(A, P, AP, 9, 9)
        times_transpose(AP, A, P, 9, DRIFT)
        times(H, P, HP, 3, 9)
        times_transpose(HP, H, S, 3, NOISE)
        for i in range(3):
            for j in range(3):
                a, b, c, d = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
                for n in range(LANES):
                    C[j, i, n] = S[a, c, n] * S[b, d, n] - S[a, d, n] * S[b, c, n]
        for n in range(LANES):
            det = S[0, 0, n] * C[0, 0, n] + S[0, 1, n] * C[1, 0, n] + S[0, 2, n] * C[2, 0, n]
            over[n] = F(1) / det
        for i in range(9):
            for j in range(3):
                for n in range(LANES):
                    total = F(0)
                    for k in range(3):
                        total += HP[k, i, n] * C[k, j, n]
                    gain[j, n] = total * over[n]
            for n in range(LANES):
                total = x[i, 0, n]
                for k in range(3):
                    total += gain[k, n] * (z[k, n] - Hx[k, 0, n])
                out[i, 0, n] = total
            for j in range(9):
                for n in range(LANES):
                    total = P[i, j, n]
                    for k in range(3):
                        total -= gain[k, n] * HP[k, j, n]
                    P[i, j, n] = total


@nb.njit(parallel=True)
def nb_step(A, H, x, P, seen, T):
    for t in nb.prange(T):
        track_tiles(A, H, x, P, seen, t * len(x) // T, (t + 1) * len(x) // T)


def with_numba(A, H, x, P, seen):
    x, P, seen = (
        np.moveaxis(a.reshape(-1, LANES, *a.shape[1:]), 1, -1).copy()
        for a in (x[..., None], P, seen)
    )
    T = nb.get_num_threads()
    return lambda: nb_step(A, H, x, P, seen, T), lambda: np.moveaxis(x, -1, 1).reshape(N, 9)


def make():
    rng = np.random.default_rng(0)
    A, H = 0.95 * np.linalg.qr(rng.standard_normal((9, 9), F))[0], rng.standard_normal((3, 9), F)
    P = np.eye(9, dtype=F) * rng.uniform(0.5, 2, (N, 1, 1)).astype(F)
    data = A, H, rng.standard_normal((N, 9), F), P, rng.standard_normal((N, 3), F)
    return {"relalg": with_relalg(*data), "numba": with_numba(*data)}
