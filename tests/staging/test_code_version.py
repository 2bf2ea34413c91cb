import os
import time

import pytest

import relalg.backends
from relalg.staging import code_version


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A file of the library's, which was written long before the import."""
    (tmp_path / "cpu").mkdir()
    (file := tmp_path / "cpu" / "lowering.py").write_text("WIDTH = 8")
    monkeypatch.setattr(relalg.backends, "__path__", [str(tmp_path)])
    monkeypatch.setattr(code_version, "IMPORTED_NS", time.time_ns() + 10**12)
    yield file
    code_version._files.cache_clear()


def version():
    """The key that a new process would get."""
    code = code_version.CodeVersion()
    code.watch()
    return code.key()


def test_an_edit_makes_a_new_version_even_if_it_keeps_size_and_time(source):
    before, status = version(), source.stat()
    assert version() == before is not None
    while source.stat().st_ctime_ns == status.st_ctime_ns:
        source.write_text("WIDTH = 4")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert version() not in (before, None)


def test_a_new_file_makes_a_new_version_but_bytecode_does_not(source):
    before = version()
    (source.parent / "__pycache__").mkdir()
    (source.parent / "__pycache__" / "lowering.pyc").touch()
    assert version() == before
    source.with_name("more.py").touch()
    assert version() != before


def test_a_file_edited_since_the_import_leaves_no_version(source, monkeypatch):
    monkeypatch.setattr(code_version, "IMPORTED_NS", source.stat().st_mtime_ns)
    assert version() is None


def test_code_that_is_in_no_folder_has_no_version(source, monkeypatch):
    monkeypatch.setattr(relalg.backends, "__path__", [str(source / "backends")])
    assert version() is None
