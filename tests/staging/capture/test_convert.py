"""Finding a function's source, wherever it was defined."""

import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.scalars import XS, agree, as_kernel, launched
from support.sources import import_source

from relalg import StagingError, Store
from relalg.staging import code_version
from relalg.staging.capture import convert

SCRIPT = """
from relalg import *
class Points(Relation):
    x: "Field[Points, Float32]"
@kernel
def mark(p):
    if row_id(p) > 0:
        p.x = 2
store = Store("python")
try:
    mark(store.add(Points, 2))
    print(store[Points.x].tolist())
except StagingError as error:
    print(error)
"""


def python(*args, tmp_path):
    root = Path(__file__).resolve().parents[3]
    env = os.environ | {"PYTHONPATH": str(root), "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, *args]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_python_c_runs_or_says_what_to_do(tmp_path):
    printed = python("-c", SCRIPT, tmp_path=tmp_path)
    assert printed == "[0.0, 2.0]\n" or "Put the function in a file" in printed


@pytest.mark.slow
def test_ipython(tmp_path):
    pytest.importorskip("IPython")
    assert "[0.0, 2.0]" in python("-m", "IPython", "-c", SCRIPT, tmp_path=tmp_path)


def test_lambdas_on_one_line(device):
    for function in (lambda x, n: x if n else 1, lambda x, n: 2 if n else x):
        agree(function, device)


def test_a_file_edited_since_its_import_is_not_trusted(device, tmp_path):
    path = tmp_path / "stale.py"
    module = import_source(
        path, "def f(x, n):\n    return x + 1\ndef g(x, n):\n    return x or 1\n"
    )
    path.write_text("def f(x, n):\n    return x + 20\ndef g(x, n):\n    return x or 20\n")
    assert launched(as_kernel(module.f), device) == [x + 1 for x in XS]
    with pytest.raises(StagingError, match="edited since its import"):
        launched(as_kernel(module.g), device)


def test_shadowed_built_ins(device):
    def function(x, n):
        list, dict, sum = 1, 2, max
        return sum([x + k for k in range(3)]) + [k for k in (list, dict) if k][n % 2]

    agree(function, device)


def test_a_class_defined_in_a_kernel(device):
    def function(x, n):
        class Base:
            def get(self, y):
                return y if y > 0 else 0.5

        class Twice(Base):
            def get(self, y):
                return 2 * super().get(y)

        return Twice().get(x)

    agree(function, device)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in 3.12")
def test_type_parameters(device, tmp_path):
    text = """
def f[T](x: T, n) -> T:
    def g[U](y: U) -> U:
        return y if y > 0 else -y
    type Alias = list[T]
    return g(x) if n else x
"""
    agree(import_source(tmp_path / "generic.py", text).f, device)


def test_odd_field_names(device, tmp_path):
    text = """
from __future__ import annotations
from relalg import *
class Odd(Relation):
    float: Field[Odd, Int32]
    class_: Field[Odd, Int32]
    größe: Field[Odd, Int32]
    __x: Field[Odd, Int32]
    def hidden(self):
        self.__x = 5 if self.float else 6
        return self.__x
@kernel
def fill(r):
    r.float = row_id(r)
    r.class_ = r.hidden()
    r.größe = r.class_ + r.__x
"""
    module, store = import_source(tmp_path / "odd.py", text), Store(device)
    module.fill(store.add(module.Odd, 2))
    assert store[module.Odd.größe].tolist() == [12, 10]


def test_rewritten_code_is_kept_on_disk_for_the_same_text(tmp_path, monkeypatch):
    monkeypatch.setenv("RELALG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(code_version, "_files", lambda: "files")  # they may just have been edited
    file = tmp_path / "kept.py"

    def parses_and_result(text):
        """As in a new process."""
        file.write_text(text)
        linecache.checkcache(str(file))
        exec(compile(text, str(file), "exec"), names := {})
        convert._converted.cache_clear()
        convert._parsed.cache_clear()
        result = launched(as_kernel(names["f"]), "python")
        return convert._parsed.cache_info().misses > 0, result

    text = "def f(x, n):\n    return 2.0 if x > 0 else 3.0\n"
    (first, result), (second, again) = parses_and_result(text), parses_and_result(text)
    assert (first, second) == (True, False)
    assert list(result) == list(again) == [2 if x > 0 else 3 for x in XS]
    assert list(parses_and_result(text.replace("2.0", "4.0"))[1]) == [4 if x > 0 else 3 for x in XS]
