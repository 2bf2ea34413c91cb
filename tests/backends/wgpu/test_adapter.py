import sys
from types import SimpleNamespace

import pytest
from support.wgpu_shaders import driver

from relalg import DeviceError
from relalg.backends.wgpu import target
from relalg.backends.wgpu.adapter import choose
from relalg.backends.wgpu.driver import WgpuDriver, open_driver


def adapter(device, kind, api):
    return SimpleNamespace(info={"device": device, "adapter_type": kind, "backend_type": api})


SOFTWARE = adapter("llvmpipe", "CPU", "Vulkan")
BUILT_IN = adapter("Small", "IntegratedGPU", "Vulkan")
CARD = adapter("Large", "DiscreteGPU", "D3D12")
OPENGL = adapter("Large", "DiscreteGPU", "OpenGL")


def test_the_best_adapter_is_chosen():
    assert choose([SOFTWARE, OPENGL, BUILT_IN, CARD], "") is CARD
    assert choose([SOFTWARE, OPENGL, BUILT_IN], "") is BUILT_IN
    assert choose([OPENGL, SOFTWARE], "") is SOFTWARE


def test_an_adapter_can_be_named():
    assert choose([SOFTWARE, BUILT_IN, CARD], "small") is BUILT_IN
    assert choose([SOFTWARE, BUILT_IN, CARD], "software") is SOFTWARE
    with pytest.raises(DeviceError, match=r"'tiny', which is no adapter.*Large through D3D12"):
        choose([CARD], "tiny")


@pytest.mark.parametrize("adapters", [[], [OPENGL]])
def test_no_adapter(adapters):
    with pytest.raises(DeviceError, match=r"no Vulkan, Metal or DirectX 12.*mesa-vulkan-drivers"):
        choose(adapters, "")


def test_no_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(DeviceError, match=r'pip install "relalg-sim\[wgpu\]"'):
        WgpuDriver()


@pytest.mark.wgpu
def test_capabilities_follow_the_features():
    assert open_driver() is open_driver()
    bare = driver("bare").capabilities
    assert (bare.float64, bare.int64) == (False, False)
    assert dict(bare.details)["Float32 atomic add"] == "by compare-and-swap"
    assert not WgpuDriver(without=[target.INT64]).capabilities.float64
    if "llvmpipe" in bare.adapter:
        assert "software" in bare.adapter
        assert bare.cuts_loops
