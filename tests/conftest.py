import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from support import gpus, quick
from support.census import NO_MESHES, Census
from support.devices import DEVICES, GPUS


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpus",
        action="store_true",
        help="fail if wgpu or cuda tests are skipped, or if none of them runs",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out `slow` tests, and those on GPUs or ranks that are not marked `smoke`",
    )
    parser.addoption("--full", action="store_false", dest="quick", help="undo an earlier --quick")
    parser.addoption(
        "--long",
        action="append",
        default=[],
        choices=GPUS,
        help="run the tests marked `long` on this device too. Without a real GPU they take minutes",
    )


def pytest_configure(config):
    # A run in the background inherits SIGINT ignored. Tests of Ctrl-C would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        return  # it has inherited the environment, so all workers share one cache
    if config.getoption("require_gpus"):
        config.pluginmanager.register(Census())
    # A hook rather than a fixture, so that it also covers what test modules do on import.
    cache = tempfile.TemporaryDirectory(prefix="relalg-cache-")
    environment = pytest.MonkeyPatch()
    environment.setenv("RELALG_CACHE_DIR", cache.name)
    environment.setenv("RELALG_VERIFY_IR", "1")
    environment.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the workers' cores
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # nearly all that is made here stays
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _lean_collections():
    """Each `gc.collect()` would otherwise walk through all that earlier modules have imported."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        if "device" in mark.args[0]:
            return
    chosen = metafunc.definition.get_closest_marker("devices")
    usual = ("host", *DEVICES) if "compute" in metafunc.fixturenames else DEVICES
    metafunc.parametrize("device", chosen.args if chosen else usual)


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    left_out = set()
    for item in items:
        device = quick.parameters(item).get("device")
        if device in GPUS:
            item.add_marker(device)
            if item.get_closest_marker("long") and device not in config.getoption("long"):
                left_out.add(item)
        item.user_properties += [("gpu", gpu) for gpu in GPUS if item.get_closest_marker(gpu)]
    if config.getoption("quick"):
        left_out = set(items) - quick.chosen([item for item in items if item not in left_out])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    for device in GPUS:
        if item.get_closest_marker(device) and (reason := gpus.prepare(device)):
            give_up(reason)


@pytest.fixture(scope="session")
def meshes():
    """The folder of real meshes. Their licences keep them out of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "meshes"
    if not folder.is_dir():
        pytest.skip(NO_MESHES)
    return folder


@pytest.fixture
def short_walks(monkeypatch):
    """Edits treat a list of over two rows as they would a hub's."""
    for module in ("lists", "counts"):
        monkeypatch.setattr(f"relalg.edits.{module}.LONGEST_WALK", 2)
    monkeypatch.setattr("relalg.edits.edit_phase.programs._kept", {})
