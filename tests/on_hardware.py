"""`make test-gpu`: runs the GPU tests on the real GPUs of this machine, and on nothing else.

Its arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from relalg import DeviceError, Store


def adapter(device):
    return Store(device)._context.device.describe()


def hardware():
    found = {}
    if shutil.which("nvidia-smi"):
        try:
            found["cuda"] = adapter("cuda")
        except DeviceError as error:
            sys.exit(f"NVIDIA's driver is installed, but the cuda device does not open: {error}")
    else:
        print("cuda: not tested, since there is no nvidia-smi")
    try:
        if "software adapter" in (name := adapter("wgpu")):
            print(f"wgpu: not tested, since its adapter is {name}")
        else:
            found["wgpu"] = name
    except DeviceError as error:
        print(f"wgpu: not tested. {error}")
    return found


def main():
    found = hardware()
    if not found:
        sys.exit("There is no GPU here. `make test-full` runs the same tests without one.")
    for device, name in found.items():
        print(f"{device}: {name}", flush=True)
    # Each worker takes some hundred megabytes of the GPU's memory.
    options = ["-n", "auto", "--maxprocesses", "8", "-m", " or ".join(found)]
    options += [f"--long={device}" for device in found]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, *sys.argv[1:]],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"RELALG_TEST_CUDA": "real"},
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
