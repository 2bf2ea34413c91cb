"""The bridge to PyTorch."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from relalg.bridges.simulation import Call, Places, Simulation, library
from relalg.graphs.graph import Graph
from relalg.staging.errors import DataError, StagingError
from relalg.staging.source import here
from relalg.staging.tracing.symbols import describe
from relalg.store import Store


def torch_function(
    store: Store,
    run: Graph | Callable[[], None],
    inputs: Places,
    outputs: Places,
    *,
    memory: int | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """A function that PyTorch can differentiate. It takes a tensor for each of `inputs`, and gives
    a tuple of the values that `outputs` would have after `run`. It leaves the store unchanged."""
    torch, simulation = library("torch"), Simulation(store, run, inputs, outputs, memory)

    def function(*tensors: Any) -> tuple[Any, ...]:
        for x in tensors:
            if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
                raise DataError(
                    f"this function takes dense tensors, not {describe(x)}\n{here().quote()}"
                )
        simulation.check(tensors, lambda dtype: getattr(torch, dtype.name))
        saves = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        results: tuple[Any, ...] = _operation().apply(simulation, _Saved(saves), *tensors)
        return results

    return function


@dataclasses.dataclass
class _Saved:
    """Carries a call from the forward half to the backward one, if there may be one."""

    is_wanted: bool
    call: Call | None = None


def _arrays(simulation: Simulation, tensors: Sequence[Any]) -> list[Any]:
    """Views of the tensors, unless they are on a device that the store cannot reach."""
    return [
        importlib.import_module("cupy").from_dlpack(x)
        if x.is_cuda and simulation.is_on_cuda
        else np.from_dlpack(x.cpu())
        for x in (x.detach().resolve_neg() for x in tensors)  # DLPack would drop a lazy negation
    ]


def _refuse(what: str) -> NoReturn:
    raise StagingError(f"a simulation has no {what} in PyTorch, only first ones in reverse mode")


@functools.cache
def _operation() -> Any:
    torch = library("torch")
    base: Any = torch.autograd.Function

    class Forward(base):  # type: ignore[misc]
        @staticmethod
        def forward(simulation: Simulation, saved: _Saved, *tensors: Any) -> Any:
            arrays, device = _arrays(simulation, tensors), tensors[0].device
            on_device = simulation.is_on_cuda and device.type == "cuda"
            if saved.is_wanted:
                results, saved.call = simulation.forward(arrays, on_device=on_device)
            else:
                results = simulation.evaluate(arrays, on_device=on_device)
            return tuple(torch.from_dlpack(x).to(device) for x in results)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.simulation, ctx.saved, *tensors = inputs
            ctx.save_for_backward(*tensors)

        @staticmethod
        def backward(ctx: Any, *seeds: Any) -> Any:
            return (
                None,
                None,
                *Backward.apply(ctx.simulation, ctx.saved, *ctx.saved_tensors, *seeds),
            )

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> NoReturn:
            _refuse("forward-mode derivatives")

    class Backward(base):  # type: ignore[misc]
        """An operation of its own, which depends on the inputs. Under `once_differentiable`, a
        second derivative by those would be zero, with no error."""

        @staticmethod
        def forward(simulation: Simulation, saved: _Saved, *tensors: Any) -> Any:
            arrays, n = _arrays(simulation, tensors), len(simulation.inputs)
            on_device = simulation.is_on_cuda and tensors[0].is_cuda
            assert saved.call is not None
            found = simulation.backward(saved.call, arrays[:n], arrays[n:], on_device=on_device)
            pairs = zip(found, tensors[:n], strict=True)
            return tuple(torch.from_dlpack(x).to(like.device) for x, like in pairs)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            """Nothing is kept, since both derivatives are refused."""

        @staticmethod
        def backward(ctx: Any, *_: Any) -> NoReturn:
            _refuse("second derivatives")

        jvp = backward

    return Forward
