"""A borrowed array is NumPy's, or on "cuda" CuPy's. These take either."""

import importlib

import numpy as np


def library(array):
    return np if isinstance(array, np.ndarray) else importlib.import_module("cupy")


def assign(array, values):
    array[...] = library(array).asarray(values)


def on_host(array):
    return array.copy() if isinstance(array, np.ndarray) else array.get()


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
