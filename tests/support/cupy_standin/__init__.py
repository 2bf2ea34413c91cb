"""A stand-in for CuPy 14.2 that runs CUDA text on the CPU, so that tests need no GPU.

It is as unhelpful as CUDA may be: work runs late, threads run out of order, and new memory holds
rubbish. What CuPy or CUDA refuse, it refuses with their errors. What they let pass and then get
wrong, such as an argument of the wrong type or a read out of bounds, is a `MisuseError`.

It says nothing of speed, of NVIDIA's compiler and maths library, or of the ordering of memory
between blocks, which run one at a time.
"""

import sys

from .errors import MisuseError
from .machine import gpu
from .namespace import MODULES, cupy

__all__ = ["MisuseError", "build", "cupy", "gpu", "install", "installed", "uninstall"]

_replaced = []


def build(text, architecture):
    """Takes NVRTC's place: the stand-in's modules are loaded from text."""
    return text.encode()


def installed():
    return bool(_replaced)


def install():
    """Make `import cupy` and `Store("cuda")` use the stand-in. Returns the pretended GPU."""
    from relalg.backends.cuda import driver

    if not installed():
        _replaced.append(({name: sys.modules.get(name) for name in MODULES}, driver._opened[:]))
        sys.modules.update(MODULES)
        driver._opened[:] = [driver.CudaDriver(cupy, build)]
    return gpu


def uninstall():
    """Stores that were made meanwhile stay on the stand-in."""
    from relalg.backends.cuda import driver

    if installed():
        modules, driver._opened[:] = _replaced.pop()
        for name, module in modules.items():
            sys.modules.pop(name, None)
            if module is not None:
                sys.modules[name] = module
