import gc
import os

import pytest
from support.scalars import launched

from relalg import StagingError
from relalg.staging.collector import collector_paused


def test_staging_pauses_the_collector_even_if_it_fails():
    def fails(r):
        raise ValueError(f"enabled: {gc.isenabled()}")

    with pytest.raises(StagingError, match="enabled: False"):
        launched(fails, "python")
    assert gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with collector_paused():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
