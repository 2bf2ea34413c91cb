"""A launch that is stopped while it rearranges a store leaves the data as it was."""

import itertools

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.links import Nodes, assert_holds, digest, fill

from relalg import DeviceError
from relalg.backends.memory import Buffer


def failing_after(successes, error):
    allocate, calls = Buffer.allocate, itertools.count()

    def failing(buffer, size):
        if next(calls) == successes:
            raise error("injected")
        allocate(buffer, size)

    return failing


@pytest.mark.parametrize("error", [KeyboardInterrupt, DeviceError])
@pytest.mark.devices(*COMPILED)
def test_a_first_launch_may_stop_at_any_allocation(error, monkeypatch, device):
    for successes in itertools.count():
        store = eager_store(device, synchronous=False)
        state = fill(store, np.random.default_rng(0))
        with monkeypatch.context() as patch:
            patch.setattr(Buffer, "allocate", failing_after(successes, error))
            try:
                digest(store.all(Nodes))
            except error:
                pass
            else:
                break
        assert_holds(store, *state)
    assert successes > 3
