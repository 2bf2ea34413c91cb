"""`relalg info`: versions, devices and the cache folder."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from relalg.backends.gpu.device import GpuDevice
from relalg.runtime import devices
from relalg.staging import cache
from relalg.staging.errors import DeviceError

_GPUS = ("cuda", "wgpu")
_TIMEOUT = 30.0  # seconds. A sleeping GPU takes several to wake
_PROBE = "import sys; from relalg.cli.info import _answer; _answer(*sys.argv[1:])"


def report() -> str:
    topics = {
        "relalg": [f"{_version('relalg-sim')} in {Path(__file__).parents[1]}"],
        "Python": [f"{platform.python_version()} on {platform.system()} {platform.machine()}"],
        **{name: [_version(name)] for name in ("numpy", "scipy", "llvmlite")},
    }
    with ThreadPoolExecutor(len(_GPUS)) as pool:
        probed = dict(zip(_GPUS, pool.map(_probe, _GPUS), strict=True))
    topics |= {f"device {name}": probed.get(name) or _describe(name) for name in devices.NAMES}
    topics["cache"] = [str(cache.directory() or "off")]
    return "\n".join(
        f"{'' if i else label:<15}{line}"
        for label, lines in topics.items()
        for i, line in enumerate(lines)
    )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _describe(name: str) -> list[str]:
    try:
        device = devices.open_device(name)
    except DeviceError as error:
        return [f"unavailable: {' '.join(str(error).split())}"]
    if not isinstance(device, GpuDevice):
        return [device.describe()]
    able = device.driver.capabilities
    topics = {
        "Float64": "yes" if able.float64 else "no",
        "Int64": "yes" if able.int64 else "no",
        "borrow": "lends the device's memory" if able.lends else "lends a copy on the host",
        **dict(able.details),
    }
    return [device.describe(), *(f"  {topic}: {text}" for topic, text in topics.items())]


def _probe(name: str) -> list[str]:
    """Describe a device from another process, since a broken driver may crash or hang its own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    nowhere = subprocess.DEVNULL
    try:
        with tempfile.TemporaryDirectory(prefix="relalg-") as folder:
            answer = Path(folder, "answer")  # drivers print what they like, so stdout will not do
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROBE, name, str(answer)],
                env=environment,
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
            )
            try:
                status = process.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait(1)  # one that is stuck in the system outlives even that
                raise
            if answer.exists():
                return list(json.loads(answer.read_bytes()))
        fault = f"opening it ended the process with status {status}"
    except subprocess.TimeoutExpired:
        fault = f"it gave no answer in {_TIMEOUT:g} s"
    except OSError as error:
        fault = f"it cannot be tried ({error})"
    return [f'unavailable: {fault}. For more, try relalg.Store("{name}") in Python']


def _answer(name: str, path: str) -> None:
    Path(path).write_text(json.dumps(_describe(name)))
