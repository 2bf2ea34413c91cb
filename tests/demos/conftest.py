import pytest

from relalg.cli.commands import main


@pytest.fixture
def demo(device):
    """Runs `relalg demo` on the device, and returns its exit status."""
    return lambda name, *flags: main(["demo", name, "--device", device, *flags])
