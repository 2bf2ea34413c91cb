import os

import pytest

from relalg.backends.cpu.runtime import cores
from relalg.backends.cpu.runtime.pool import default_threads
from relalg.backends.cpu.runtime.pool_records import MAX_THREADS
from relalg.staging.errors import DeviceError


def test_the_setting_overrides(monkeypatch):
    monkeypatch.setenv("RELALG_THREADS", "37")
    assert default_threads() == 37


@pytest.mark.parametrize("setting", ["0", "-2", "many", "2.5", "99999"])
def test_a_bad_setting_is_quoted(monkeypatch, setting):
    monkeypatch.setenv("RELALG_THREADS", setting)
    with pytest.raises(DeviceError, match=f"RELALG_THREADS is '{setting}'"):
        default_threads()


@pytest.mark.parametrize(("quota", "threads"), [(2, 2), (8, 3)])
def test_the_tighter_of_mask_and_quota_wins(monkeypatch, quota, threads):
    monkeypatch.delenv("RELALG_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    monkeypatch.setattr(cores, "_quota", lambda *_: quota)
    assert default_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/outside", {"cpu.max": "1000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, MAX_THREADS),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "40", "cpu/a/cpu.cfs_period_us": "10"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, MAX_THREADS),
        (None, {}, MAX_THREADS),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    if membership:
        (tmp_path / "cgroup").write_text(membership + "\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores._quota(tmp_path / "cgroup", tmp_path) == quota
