"""Checks a gradient against central differences of a model in NumPy."""

import re

import numpy as np

from relalg import DataError, gradient


def slopes(model, values, step=1e-6):
    """The derivative of `model(*values)` by each entry of each value."""
    found = []
    for k, value in enumerate(values):
        slope = np.zeros(np.shape(value))
        for at in np.ndindex(slope.shape):
            ends = []
            for sign in 1, -1:
                moved = [np.array(x, float) for x in values]
                moved[k][at] += sign * step
                ends.append(model(*moved))
            slope[at] = (ends[0] - ends[1]) / (2 * step)
        found.append(slope)
    return found


def assert_matches(store, run, loss, starts, model, memory=None):
    """`starts` has the first value of each input, and `model` takes those. It runs twice."""
    values = [np.array(x, float) for x in starts.values()]
    d, expected = gradient(store, run, loss, list(starts), memory=memory), slopes(model, values)
    for _ in range(2):
        store[loss] = 0
        for thing, value in starts.items():
            store[thing] = value
        d.run()
        np.testing.assert_allclose(store[loss], model(*(x.copy() for x in values)), rtol=1e-9)
        for thing, slope in zip(starts, expected, strict=True):
            assert np.abs(slope).max() > 0
            tolerance = 1e-6 * np.abs(slope).max()
            np.testing.assert_allclose(store[d[thing]], slope, atol=tolerance, err_msg=str(thing))
    return d


def least_memory(store, run, loss, wrt):
    """The smallest budget, with which a loop recomputes the most."""
    try:
        gradient(store, run, loss, list(wrt), memory=0)
    except DataError as error:
        return int(re.search(r"needs ([\d,]+) bytes", str(error))[1].replace(",", ""))
    raise AssertionError("it saves nothing")


def differences(f, x, step=1e-4):
    """Central differences of fourth order. The axes of `x` come first."""
    x = np.asarray(x, float)
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    found = [(8 * (f(x + h) - f(x - h)) - f(x + 2 * h) + f(x - 2 * h)) / (12 * step) for h in moves]
    return np.reshape(found, x.shape + np.shape(found[0]))
