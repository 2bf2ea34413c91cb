"""Runs tests on several MPI ranks.

A test that takes `comm` runs in a crew of processes that lasts for the session, once for each of
`SIZES` or of the sizes in `@pytest.mark.ranks(...)`. Its other arguments must pickle. All ranks get
the same `tmp_path`. This file is also the program that each of them runs.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import connection
from pathlib import Path

SIZES = (1, 2, 3, 4)
_TESTS = Path(__file__).resolve().parents[1]
_TIMEOUT = 600  # seconds
# For more ranks than cores, on one machine, perhaps as root. Other MPIs ignore these.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def why_not():
    if shutil.which("mpiexec") is None:
        return "there is no mpiexec. Debian has one in openmpi-bin"
    return None if importlib.util.find_spec("mpi4py") else "mpi4py is not installed"


def mpiexec(size, *arguments, **options):
    """Start Python on some ranks."""
    paths = os.pathsep.join(map(str, [_TESTS.parent, _TESTS]))
    environment = os.environ | _SETTINGS | {"PYTHONPATH": paths}
    command = ["mpiexec", "-n", str(size), sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)


def stop(job):
    job.terminate()
    try:
        job.wait(20)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()


def run_script(size, *arguments, seconds=120):
    """The exit status and all that was printed. A job that hangs fails the test."""
    with tempfile.TemporaryFile("w+") as log:
        job = mpiexec(size, *arguments, stdout=log, stderr=subprocess.STDOUT)
        try:
            job.wait(seconds)
        finally:
            stop(job)
        log.seek(0)
        return job.returncode, log.read()


class Crew:
    def __init__(self):
        self._job, self._pipes = None, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="crew-")
        folder = Path(self._folder.name)
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._job = mpiexec(
                max(SIZES), "-m", "support.crew", folder, stdout=log, stderr=subprocess.STDOUT
            )
        deadline = time.monotonic() + _TIMEOUT
        while not (folder / "ready").exists():
            assert self._job.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.05)
        self._pipes = [connection.Client(str(folder / str(rank))) for rank in range(max(SIZES))]

    def run(self, size, path, name, arguments):
        """What went wrong, or None. A crew in which something has is not used again."""
        if self._job is None:
            self._start()
        waiting, seen = self._pipes[:size], self._log.stat().st_size
        for pipe in waiting:
            pipe.send((size, str(path), name, arguments))
        problem = None
        while waiting and problem is None:
            ready = connection.wait(waiting, _TIMEOUT)
            problem = None if ready else f"{len(waiting)} ranks did not finish"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    problem = problem or pipe.recv()
                except (EOFError, OSError):
                    problem = "a rank has died"
        if problem is not None:
            stop(self._job)
            problem += "\n" + self._log.read_bytes()[seen:].decode(errors="replace")
            self.close()
        return problem

    def close(self):
        if self._job is not None:
            for pipe in self._pipes:
                pipe.close()
            try:
                self._job.wait(30)
            finally:
                stop(self._job)
                self._job = None
                self._folder.cleanup()


def _module(path):
    name = "ranks_" + Path(path).stem
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _serve(folder):
    from mpi4py import MPI

    from support import gpus
    from support.devices import GPUS

    world = MPI.COMM_WORLD
    comms = {size: world.Split(world.rank < size, world.rank) for size in SIZES}
    with connection.Listener(str(folder / str(world.rank))) as listener:
        world.Barrier()
        (folder / "ready").touch()
        pipe = listener.accept()
    while True:
        try:
            size, path, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            if arguments.get("device") in GPUS:
                assert not gpus.prepare(arguments["device"])
            with warnings.catch_warnings(action="error"):
                getattr(_module(path), name)(comm=comms[size], **arguments)
        except BaseException:
            pipe.send(f"on rank {world.rank} of {size}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
