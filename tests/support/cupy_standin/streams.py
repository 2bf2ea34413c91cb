"""Streams, events and graphs, after cupy/cuda/stream.pyx and graph.pyx."""

import itertools
import threading
import weakref

from .errors import CUDARuntimeError
from .machine import Queue, api, gpu

_queues = weakref.WeakValueDictionary({0: gpu.null, 1: gpu.null})
events = weakref.WeakValueDictionary()
PER_THREAD = 2
_handles = itertools.count(0x1000, 16)


class _Local(threading.local):
    def __init__(self):
        self.current = Stream.null
        self.stack = [Stream.null]
        self.queue = Queue(blocking=True)


def get_current_stream(device_id=-1):
    return _local.current


def queue_of(stream):
    """For a stream, or for None, which means the current one."""
    return queue_at((_local.current if stream is None else stream).ptr)


def queue_at(handle):
    if handle == PER_THREAD:
        return _local.queue
    if handle not in _queues:
        raise CUDARuntimeError(400)
    return _queues[handle]


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr = 0 if null else PER_THREAD if ptds else next(_handles)
        if not (null or ptds):
            self._kept = _queues[self.ptr] = Queue(blocking=not non_blocking)

    _queue = property(lambda self: queue_at(self.ptr))

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        _local.stack.append(self)
        return self.use()

    def __exit__(self, *error):
        _local.stack.pop()
        _local.stack[-1].use()

    def use(self):
        _local.current = self
        return self

    @property
    def is_non_blocking(self):
        return not self._queue.blocking

    @property
    @api
    def done(self):
        gpu.refuse_capture(self._queue)
        return gpu.poll(self._queue, self._queue.issued)

    @api
    def synchronize(self):
        gpu.synchronize(self._queue)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @api
    def wait_event(self, event):
        gpu.refuse_capture(self._queue)  # CUDA allows some of these; they are not modelled
        if event._mark:
            gpu.submit(self._queue, lambda: None, after=[event._mark])

    @api
    def is_capturing(self):
        if self._queue is gpu.null and any(queue.blocking for queue in gpu.capturing):
            raise CUDARuntimeError(906)
        return self._queue.captured is not None

    @api
    def begin_capture(self, mode=None):
        if self._queue is gpu.null:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self._queue.captured is not None:
            raise CUDARuntimeError(401)
        self._queue.captured, self._queue.invalidated = [], False
        gpu.capturing[self._queue] = (threading.get_ident(), 2 if mode is None else mode)

    @api
    def end_capture(self):
        if self._queue.captured is None:
            raise CUDARuntimeError(401)
        thread, mode = gpu.capturing.pop(self._queue)
        actions, self._queue.captured = self._queue.captured, None
        if mode != 2 and thread != threading.get_ident():
            raise CUDARuntimeError(908)
        if self._queue.invalidated:
            raise CUDARuntimeError(901)
        graph = Graph.__new__(Graph)
        graph._actions = actions
        return graph


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
_local = _Local()


class Event:
    @api
    def __init__(self, block=False, disable_timing=False):
        self.ptr = next(_handles)
        self._mark = None
        events[self.ptr] = self

    @api
    def record(self, stream=None):
        queue = queue_of(stream)
        gpu.refuse_capture(queue)  # as in `wait_event`
        gpu.submit(queue, lambda: None)
        self._mark = (queue, queue.issued)

    @property
    @api
    def done(self):
        return self._mark is None or gpu.poll(*self._mark)

    @api
    def synchronize(self):
        gpu.refuse_unsafe()
        gpu.counts.synchronizations += 1
        if self._mark:
            gpu.run(*self._mark)


class Graph:
    """It holds addresses, and keeps no memory alive."""

    def __init__(self, *args, **kwargs):
        raise NotImplementedError("a graph is made by stream capture")

    @api
    def launch(self, stream=None):
        queue, actions = queue_of(stream), self._actions
        gpu.refuse_capture(queue)
        gpu.counts.graph_launches += 1
        gpu.submit(queue, lambda: [action() for action in actions])

    @api
    def upload(self, stream=None):
        gpu.refuse_capture(queue_of(stream))
