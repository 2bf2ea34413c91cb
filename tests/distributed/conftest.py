import inspect
import os

import pytest
from support import crew


@pytest.fixture(autouse=True)
def _needs_mpi():
    if reason := crew.why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def running_crew():
    running = crew.Crew()
    yield running
    running.close()


@pytest.fixture
def comm(request, running_crew):
    return running_crew, request.param


def pytest_generate_tests(metafunc):
    if "comm" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("ranks")
        sizes = chosen.args if chosen else crew.SIZES
        metafunc.parametrize("comm", sizes, ids="{}ranks".format, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "comm" not in pyfuncitem.funcargs:
        return None
    given = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters
    }
    running, size = given.pop("comm")
    if problem := running.run(size, pyfuncitem.path, pyfuncitem.originalname, given):
        pytest.fail(problem, pytrace=False)
    return True
