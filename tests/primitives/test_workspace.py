"""Ctrl-C leaves scratch memory fit for the next call of a join."""

import itertools
import sys

import numpy as np

from relalg import Store
from relalg.backends.memory import Buffer
from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace


def is_interrupted(run, calls):
    """Python takes a signal as a function starts. This does so after some `calls`."""
    count = itertools.count()

    def interrupt(frame, event, _):
        if event == "call" and next(count) == calls:
            raise KeyboardInterrupt

    earlier = sys.getprofile()
    try:
        sys.setprofile(interrupt)
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(earlier)
    return False


def test_compiled_code_finds_a_buffer_that_was_growing():
    for calls in itertools.count():
        buffer = Buffer(64)
        was_stopped = is_interrupted(lambda: buffer.resize(4096), calls)  # noqa: B023
        assert buffer.cell[0] == buffer.data.ctypes.data
        if not was_stopped:
            break
    assert calls > 3


def test_two_arrays_are_exchanged_wholly_or_not_at_all():
    names = integers("one"), integers("another")
    for calls in itertools.count():
        space = Workspace(Store()._context, "a test")
        for value, name in enumerate(names):
            space.write(name, np.array([value]))
        was_stopped = is_interrupted(lambda: space.exchange(*names), calls)  # noqa: B023
        found = [space.read(name, 1)[0].item() for name in names]
        assert found == [1, 0] or (was_stopped and found == [0, 1])
        if not was_stopped:
            break
    assert calls > 3
