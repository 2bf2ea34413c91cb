"""The pretended GPU: its memory, its queues, and what tests may count and change.

Work runs as late as CUDA allows, and a wait runs only what it must. So a missing wait gives stale
bytes, and memory that is freed too early is gone when its kernel runs.
"""

import bisect
import contextlib
import ctypes
import functools
import threading
from collections import deque
from dataclasses import astuple, dataclass

import numpy as np

from . import native
from .errors import CUDARuntimeError, MisuseError, OutOfMemoryError

POISON = 0x7B
_ALIGNMENT = 512  # that of CuPy's pool. As many bytes on each side belong to no allocation.
_QUEUE_DEPTH = 1024  # a real launch also blocks once about this many are waiting


@dataclass
class Counts:
    launches: int = 0  # of kernels, by the host: neither captured nor inside a graph
    graph_launches: int = 0
    kernels_run: int = 0  # those inside graphs too
    synchronizations: int = 0
    uploads: int = 0
    uploaded: int = 0  # bytes
    downloads: int = 0
    downloaded: int = 0
    copied: int = 0  # bytes, within the device
    allocations: int = 0
    modules: int = 0  # loaded


class Block:
    """An allocation. It is `live` until the device, in its own time, reaches the free."""

    def __init__(self, size):
        self._whole = np.full(size + 3 * _ALIGNMENT, POISON, np.uint8)
        skip = _ALIGNMENT + -self._whole.ctypes.data % _ALIGNMENT
        self.bytes = self._whole[skip : skip + size]
        self.start = self._whole.ctypes.data + skip
        self.size = size
        self.live = True

    def check(self):
        if not self.live:
            raise MisuseError("device memory was freed before the work that uses it ran")


class Queue:
    """The device's side of a stream."""

    def __init__(self, blocking):
        self.blocking = blocking  # whether it takes turns with the null stream
        self.work = deque()
        self.issued = self.finished = 0
        self.captured = None  # during a capture, the work so far
        self.invalidated = False
        self.polled = None


class Gpu:
    def __init__(self):
        self.capacity = 4 << 30
        self.compute_capability = (7, 5)
        self.multiprocessors = 2  # few, so that small tables already overflow a resident grid
        self.devices = 1
        self.driver_version = 13000
        self.failure = None  # a status that every call then raises, as after a real fault
        self.counts = Counts()
        self.launched = deque(maxlen=256)  # the latest kernels' names, grids and blocks
        self.used = 0
        self.lock = threading.RLock()
        self.null = Queue(blocking=True)
        self.busy = {}  # the queues with work, in a dict for its order
        self.capturing = {}  # queue: the thread that began, and the mode
        self.dropped = deque()  # filled by finalisers, which may run in the middle of anything
        self.pinned = {}  # start: size
        self._blocks = {}
        self._starts = []

    @contextlib.contextmanager
    def counting(self):
        """Gives counts, which after the block are those of what happened within it."""
        self.free_memory()
        before, within = astuple(self.counts), Counts()
        yield within
        self.free_memory()
        within.__init__(
            *(now - then for now, then in zip(astuple(self.counts), before, strict=True))
        )

    def free_memory(self):
        with self.lock:
            self.collect()
            return self.capacity - self.used

    def allocate(self, size):
        if self.used + size > self.capacity:
            raise OutOfMemoryError(size, self.used)
        block = Block(size)
        self.used += size
        self.counts.allocations += 1
        self._blocks[block.start] = block
        bisect.insort(self._starts, block.start)
        native.runtime().standin_admit(block.start, size)
        return block

    def collect(self):
        """The pool hands memory to later work on the stream that it came from; cudaFree waits."""
        while self.dropped:
            block, queue = self.dropped.popleft()
            self.used -= block.size
            if queue is None:
                self.synchronize_device()
                self._retire(block)
            elif queue.work:
                queue.work[-1][2].append(block)
            else:
                self._retire(block)

    def _retire(self, block):
        block.live = False
        del self._blocks[block.start]
        del self._starts[bisect.bisect_left(self._starts, block.start)]
        native.runtime().standin_retire(block.start)

    def find(self, address, size=0):
        """The allocation that holds these bytes, or None."""
        if index := bisect.bisect_right(self._starts, address):
            block = self._blocks[self._starts[index - 1]]
            if address + size <= block.start + block.size:
                return block
        return None

    def device_bytes(self, address, size):
        """A function that gives these bytes when their time comes."""
        block = self.find(address, size)
        if block is None:
            raise MisuseError(f"{size} bytes at {address:#x} are not within one allocation")
        return lambda: block.check() or block.bytes[address - block.start :][:size]

    def host_bytes(self, address, size):
        """Likewise for the host, and whether they are pinned."""
        if self.find(address):
            raise MisuseError("a device pointer was given as the host's")
        owners = [s for s, n in list(self.pinned.items()) if s <= address < s + n]
        if owners and address + size > owners[0] + self.pinned[owners[0]]:
            raise MisuseError("a copy passes the end of its pinned memory")

        def view():
            if owners and owners[0] not in self.pinned:
                raise MisuseError("pinned memory was freed before its copy ran")
            return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

        return view, bool(owners)

    def refuse_capture(self, queue):
        """For a call that no graph can hold."""
        if queue.captured is not None:
            queue.invalidated = True
            raise CUDARuntimeError(900)
        if queue is self.null and (blocking := [q for q in self.capturing if q.blocking]):
            for each in blocking:
                each.invalidated = True
            raise CUDARuntimeError(906)

    def refuse_unsafe(self):
        """For a call such as cudaMalloc, which only a relaxed capture allows."""
        for queue, (thread, mode) in self.capturing.items():
            if mode == 0 or (mode == 1 and thread == threading.get_ident()):
                self.refuse_capture(queue)

    def submit(self, queue, action, after=()):
        if queue.captured is not None:
            if queue.invalidated:
                raise CUDARuntimeError(901)
            queue.captured.append(action)
            return
        self.refuse_capture(queue)
        after = [*after, *((other, other.issued) for other in self._rivals(queue))]
        queue.work.append((action, after, []))
        queue.issued += 1
        self.busy[queue] = None
        self.run(queue, queue.issued - _QUEUE_DEPTH)

    def _rivals(self, queue):
        if queue is self.null:
            return [other for other in self.busy if other.blocking and other is not queue]
        return [self.null] if queue.blocking and self.null.work else []

    def run(self, queue, until):
        """Do a queue's work up to a count. The first fault is raised once all of that is over."""
        faults = []
        while queue.finished < until:
            action, after, freed = queue.work.popleft()
            queue.finished += 1
            if not queue.work:
                del self.busy[queue]
            try:
                for other, count in after:
                    self.run(other, count)
                action()
            except MisuseError as fault:
                faults.append(fault)
            finally:
                for block in freed:
                    self._retire(block)
        if faults:
            raise faults[0]

    def synchronize(self, queue):
        self.refuse_capture(queue)
        self.counts.synchronizations += 1
        for each in [queue, *(self._rivals(queue) if queue is self.null else ())]:
            self.run(each, each.issued)

    def poll(self, queue, until):
        """Work is never done when first asked about. Asking again is waiting for it."""
        if queue.finished >= until:
            return True
        if queue.polled != until:
            queue.polled = until
            return False
        self.counts.synchronizations += 1
        self.run(queue, until)
        return True

    def synchronize_device(self):
        self.counts.synchronizations += 1
        for queue in list(self.busy):
            self.run(queue, queue.issued)


gpu = Gpu()


def api(function):
    """Marks a call into CUDA: one at a time, and none without a working device."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with gpu.lock:
            if gpu.failure or not gpu.devices:
                raise CUDARuntimeError(gpu.failure or 100)
            gpu.collect()
            return function(*args, **kwargs)

    return call
