import pytest
from support.cuda import need_nvrtc

from relalg import DeviceError
from relalg.backends.cuda import nvrtc

SMALL = 'extern "C" __global__ void small(float* x) { x[threadIdx.x] *= 2; }'
# It holds 200 numbers at once, in a block whose threads can have 64 registers each.
CROWDED = """
extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* x) {
    float held[200];
    #pragma unroll
    for (int i = 0; i < 200; i++) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 200; i++) x[i] = held[199 - i];
}
"""


@pytest.fixture(autouse=True)
def _present():
    need_nvrtc()


def test_registers_and_spills_are_reported_every_time():
    for _ in range(2):  # the second could come from a cache
        small, crowded = nvrtc.usage(SMALL, 75), nvrtc.usage(CROWDED, 90)
        assert (0 < small.registers < 16, small.spilled) == (True, 0)
        assert crowded.registers <= 64
        assert crowded.spilled >= 4 * (200 - 64)


def test_an_image_is_cached_by_text_and_architecture(monkeypatch):
    images = {(text, n): nvrtc.build(text, n) for text in (SMALL, CROWDED) for n in (75, 90)}
    assert len(set(images.values())) == 4
    monkeypatch.delattr(nvrtc, "_compile")
    assert {key: nvrtc.build(*key) for key in images} == images


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_advice():
    newest = nvrtc.architectures()[-1]
    assert f".target sm_{newest}".encode() in nvrtc.build(SMALL, newest + 10)
    with pytest.raises(DeviceError, match=r"this GPU is sm_35.*cuda12"):
        nvrtc.build(SMALL, 35)


def test_a_failure_quotes_the_log():
    with pytest.raises(DeviceError, match=r'(?s)failed to compile for sm_75.*"y" is undefined'):
        nvrtc.build(SMALL.replace("x[", "y["), 75)
