import os
import re

import numpy as np
import pytest
from support.cuda import standin_driver

from relalg import Store
from relalg.backends.cpu.runtime.target import host
from relalg.backends.cuda import driver
from relalg.cli import info
from relalg.cli.commands import main


def topics(capsys):
    assert main(["info"]) == 0
    found = re.findall(r"^(\S.{14})(.*(?:\n .*)*)", capsys.readouterr().out, re.MULTILINE)
    return {label.strip(): text for label, text in found}


@pytest.mark.slow
def test_it_names_versions_devices_and_the_cache(capsys, monkeypatch):
    monkeypatch.setenv("RELALG_THREADS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = topics(capsys)
    assert found["numpy"] == np.__version__
    assert found["device cpu"] == f"{host().cpu}, {host().width} lanes, 3 threads"
    assert re.match(r"unavailable: .*nvidia-smi", found["device cuda"])
    assert "interpreter" in found["device python"]
    assert found["cache"] == os.environ["RELALG_CACHE_DIR"]


@pytest.mark.slow
def test_it_says_what_is_off(capsys, monkeypatch):
    monkeypatch.setenv("RELALG_THREADS", "many")
    monkeypatch.setenv("RELALG_CACHE_DIR", "")
    found = topics(capsys)
    assert found["device cpu"].startswith("unavailable: RELALG_THREADS")
    assert found["cache"] == "off"


@pytest.mark.slow
@pytest.mark.wgpu
def test_it_lists_an_adapters_capabilities(capsys):
    able = Store("wgpu")._context.device.driver.capabilities
    lines = [line.strip() for line in topics(capsys)["device wgpu"].splitlines()]
    assert lines[0] == able.adapter
    assert f"Float64: {'yes' if able.float64 else 'no'}" in lines
    assert {f"{topic}: {text}" for topic, text in able.details} <= set(lines)


def test_it_lists_a_cuda_gpus_capabilities(monkeypatch):
    monkeypatch.setattr(driver, "_opened", [standin_driver()])
    lines = {line.strip() for line in info._describe("cuda")}
    assert {"architecture: sm_75", "memory: 4.0 GiB", "borrow: lends the device's memory"} <= lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("import os; os._exit(7)", 60, "ended the process with status 7"),
        ("import time; time.sleep(600)", 0.5, "no answer in 0.5 s"),
    ],
)
def test_it_outlives_a_driver_that_crashes_or_hangs(
    capsys, monkeypatch, tmp_path, code, timeout, message
):
    (tmp_path / "cupy.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(info, "_TIMEOUT", timeout)
    found = topics(capsys)
    assert message in found["device cuda"]
    assert "lanes" in found["device cpu"]
