import pytest
from llvmlite import binding

from relalg.backends.cpu.runtime.target import host


@pytest.mark.parametrize(
    ("features", "width"),
    [
        ({"avx2": True, "avx512f": True}, 16),
        ({"avx2": True, "avx512f": False}, 8),
        ({"avx": True, "avx2": False}, 4),
        ({"neon": True}, 4),
        ({}, 4),
    ],
)
def test_the_width_follows_the_features(monkeypatch, features, width):
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: binding.FeatureMap(features))
    assert host.__wrapped__().width == width


def test_the_host_is_looked_up_once():
    assert host() is host()
