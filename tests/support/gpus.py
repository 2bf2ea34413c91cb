"""Finds what the GPU tests run on: "cuda" is a real GPU if there is one, and else the stand-in."""

import functools
import os
import shutil
import subprocess
import sys

from relalg import DeviceError, Store


@functools.cache
def real_cuda():
    """RELALG_TEST_CUDA=real or =standin decides it without looking."""
    if chosen := os.environ.get("RELALG_TEST_CUDA"):
        return {"real": True, "standin": False}[chosen]
    if not shutil.which("nvidia-smi"):
        return False
    # In another process, since this one may yet need the stand-in under CuPy's name.
    probe = [sys.executable, "-c", "import cupy; cupy.cuda.Device(0).use()"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@functools.cache
def prepare(device):
    """Make `Store(device)` work in this process, or return the reason why it cannot."""
    if device == "cuda" and not real_cuda():
        if not shutil.which("g++"):
            return "there is no NVIDIA GPU, and the stand-in for one needs g++"
        from support import cupy_standin

        cupy_standin.install()
    try:
        Store(device)
    except DeviceError as error:
        return str(error)
    return None
