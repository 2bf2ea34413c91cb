"""The bridge to JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relalg.bridges.simulation import Call, Places, Port, Simulation, library
from relalg.graphs.graph import Graph
from relalg.store import Store


def jax_function(
    store: Store,
    run: Graph | Callable[[], None],
    inputs: Places,
    outputs: Places,
    *,
    memory: int | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """A function that JAX can differentiate. It takes an array for each of `inputs`, and gives a
    tuple of the values that `outputs` would have after `run`. It leaves the store unchanged."""
    jax, simulation = library("jax"), Simulation(store, run, inputs, outputs, memory)
    dtype = jax.dtypes.canonicalize_dtype  # without x64, it gives float32 for float64

    def on_host(work: Callable[..., list[Any]], types: list[Any], *arrays: Any) -> list[Any]:
        """Untraced arrays need no callback, which would be compiled and would wrap any error."""

        def call(*given: Any) -> list[Any]:
            found = work(*map(np.asarray, given))
            return [x.astype(t.dtype, copy=False) for x, t in zip(found, types, strict=True)]

        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            return list(jax.pure_callback(call, types, *arrays, vmap_method="sequential"))
        return [jax.device_put(x, may_alias=True) for x in call(*arrays)]

    def types_of(ports: Sequence[Port]) -> list[Any]:
        return [jax.ShapeDtypeStruct(simulation.shape(x), dtype(x.dtype)) for x in ports]

    def evaluate(*arrays: Any) -> tuple[Any, ...]:
        return tuple(
            on_host(lambda *x: simulation.evaluate(x), types_of(simulation.outputs), *arrays)
        )

    def forward(*arrays: Any) -> tuple[tuple[Any, ...], Any]:
        types = [*types_of(simulation.outputs), jax.ShapeDtypeStruct((2,), np.uint32)]
        *results, call = on_host(functools.partial(_forward, simulation), types, *arrays)
        return tuple(results), (call, *arrays)

    def backward(saved: tuple[Any, ...], seeds: tuple[Any, ...]) -> tuple[Any, ...]:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in saved[1:]]
        return tuple(on_host(functools.partial(_backward, simulation), types, *saved, *seeds))

    operation = jax.custom_vjp(evaluate)
    operation.defvjp(forward, backward)

    def function(*given: Any) -> tuple[Any, ...]:
        simulation.check_count(given)
        arrays = [
            x.astype(dtype(port.dtype)) if x.weak_type else x  # as from a Python number
            for x, port in zip(map(jax.numpy.asarray, given), simulation.inputs, strict=True)
        ]
        simulation.check(arrays, dtype)
        return tuple(operation(*arrays))

    return function


def _forward(simulation: Simulation, *arrays: Any) -> list[Any]:
    results, call = simulation.forward(arrays)
    return [*results, np.array(call, np.uint32)]


def _backward(simulation: Simulation, call: Any, *arrays: Any) -> list[Any]:
    n = len(simulation.inputs)
    return simulation.backward(Call(*call.tolist()), arrays[:n], arrays[n:])
