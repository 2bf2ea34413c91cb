"""Time `grad` of a Neo-Hookean energy against the stress derived by hand.

Usage: python benchmarks/gradients/stress.py. The rows fit in cache, so arithmetic decides.
"""

import timeit

import numpy as np

from relalg import Field, Mat3d, Mat3f, Relation, Store, ddot, det, grad, inv, kernel, log

MU, LAM, ROWS, ROUNDS = 3.0, 5.0, 4096, 2000


def energy(f):
    swell = log(det(f))
    return MU / 2 * (ddot(f, f) - 3) - MU * swell + LAM / 2 * swell**2


def by_hand(f):
    return MU * f + (LAM * log(det(f)) - MU) * inv(f).T


def compare(kind):
    class Elements(Relation):
        pass

    store = Store("cpu", threads=1)
    elements = store.add(Elements, ROWS)
    deformation, stress = Field(Elements, kind), Field(Elements, kind)
    store[deformation] = np.eye(3) + np.random.default_rng(0).uniform(-0.2, 0.2, (ROWS, 3, 3))

    def launcher(function):
        @kernel
        def find_stress(e):
            stress[e] = function(deformation[e])

        find_stress(elements)
        return lambda: find_stress(elements), np.array(store[stress])

    launches, results = zip(launcher(by_hand), launcher(grad(energy)), strict=True)
    np.testing.assert_allclose(*results, atol=1e-4)
    samples = [[timeit.timeit(launch, number=5) for launch in launches] for _ in range(ROUNDS)]
    hand, derived = np.min(samples, axis=0) / (5 * ROWS) * 1e9
    print(
        f"{kind.__name__}: by hand {hand:.2f} ns, grad {derived:.2f} ns, ratio {derived / hand:.2f}"
    )


if __name__ == "__main__":
    compare(Mat3f)
    compare(Mat3d)
