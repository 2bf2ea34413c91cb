"""The interface of a GPU's API: memory, programs, command lists and capabilities.

Work is done in the order in which it is given, and each piece sees all that the earlier ones wrote.
Only `Memory.download` and `Driver.wait` wait for it. Every failure is a `DeviceError`. One driver
serves all the stores of a process, from any thread.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.staging.ir.shaders import Shader


@dataclass(frozen=True)
class Capabilities:
    adapter: str  # the hardware, and the API that drives it
    float64: bool = True
    int64: bool = True
    long_atomics: bool = True  # on 64 bits
    cuts_loops: bool = False  # it may end a long loop early, and then sets the word `CUT_SHORT`
    lends: bool = False  # it has arrays of its own, and `Driver.view` makes them
    details: tuple[tuple[str, str], ...] = ()  # for people: each topic, and how it stands


class Memory(ABC):
    """Bytes on the device. They are freed with this object, once no work needs them."""

    size: int

    @abstractmethod
    def upload(self, data: NDArray[np.uint8], offset: int = 0) -> None:
        """Replace some bytes, from a multiple of 4. The caller may then change `data` at once."""

    @abstractmethod
    def download(self, into: NDArray[np.uint8]) -> None:
        """Read the first bytes."""


class Dispatch(NamedTuple):
    """A shader, run by a positive number of threads.

    `uniforms` has eight bytes for each of the shader's: its value, little-endian, and then zeros.
    """

    shader: Shader
    memories: tuple[Memory, ...]
    uniforms: bytes
    threads: int
    block_size: int | None = None  # a multiple of 32, or the driver's choice


class Driver(ABC):
    name: str
    capabilities: Capabilities

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Allocate `size` bytes of zeros. `size` may be any number from 0."""

    @abstractmethod
    def source(self, shader: Shader) -> str: ...

    @abstractmethod
    def compile(self, shader: Shader, block_size: int | None) -> dict[str, str]:
        """Get ready to run a shader, and say by topic how it will be run."""

    @abstractmethod
    def launch(self, dispatch: Dispatch) -> None: ...

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """A function that launches all of these at the cost of one. It keeps their memory alive."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all work is done. Ctrl-C ends the waiting, though not the work."""

    def view(
        self,
        memory: Memory,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Any:
        """An array over some of the memory. What is done with it takes its turn among the work."""
        raise NotImplementedError
