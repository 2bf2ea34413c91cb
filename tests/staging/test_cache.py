import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from relalg.staging import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RELALG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def saved(folder, key, data):
    """Save an entry, and return its file."""
    before = set(folder.glob("*"))
    cache.save(key, data)
    (path,) = set(folder.glob("*")) - before
    return path


@pytest.mark.parametrize("key", ["plain", "", "../größe/\0", "k" * 5000], ids=range(4))
@pytest.mark.parametrize("data", [b"", b"\0code"])
def test_what_is_saved_is_loaded(folder, key, data):
    assert cache.load(key) is None
    saved(folder, key, data)
    assert cache.load(key) == data
    assert cache.load(key + "x") is None


def test_a_digest_sees_the_boundaries_between_parts():
    lists = [("ab", "c"), ("a", "bc"), ("abc",), ("abc", ""), ("a\0bc",), ("\udc80",)]
    assert len({cache.digest(*parts) for parts in lists}) == len(lists)


def test_any_cut_or_changed_byte_is_a_miss(folder):
    path = saved(folder, "key", b"machine code")
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            assert cache.load("key") is None
    cache.save("key", b"mended")
    assert cache.load("key") == b"mended"


def test_a_swapped_entry_is_a_miss(folder):
    saved(folder, "a", b"first").replace(saved(folder, "b", b"second"))
    assert cache.load("b") is None


def test_an_empty_setting_turns_the_cache_off(folder, monkeypatch):
    path = saved(folder, "key", b"data")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RELALG_CACHE_DIR", "")
    cache.save("other", b"data")
    assert cache.directory() is None
    assert cache.load("key") is None
    assert list(folder.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG is Linux's convention")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("RELALG_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "xdg" / "relalg"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.directory() == tmp_path / ".cache" / "relalg"


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("a file in the way")
    cache.save("key", b"data")
    assert cache.load("key") is None


def test_a_failed_write_leaves_nothing_behind(folder):
    path = saved(folder, "key", b"data")
    path.unlink()
    path.mkdir()
    cache.save("key", b"data")
    assert cache.load("key") is None
    assert list(folder.iterdir()) == [path]


def test_readers_never_see_half_a_write():
    versions = [bytes([i]) * 200_000 for i in range(3)]

    def churn(data):
        for _ in range(20):
            cache.save("key", data)
            assert cache.load("key") in versions

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, versions))


def test_pruning_takes_only_our_least_recently_used_entries(folder, monkeypatch):
    for age, key in enumerate("abcd"):
        os.utime(saved(folder, key, b"data"), (100 + age, 100 + age))
    foreign = [folder / name for name in ("thesis.tex", "notes.relalg", "0" * 64)]
    for path in foreign:
        path.write_bytes(bytes(20_000))
        os.utime(path, (1, 1))
    cache.load("a")
    monkeypatch.setattr(cache, "_LIMIT", 3 * 4096)
    cache.save("e", b"data")
    assert [key for key in "abcde" if cache.load(key)] == ["a", "d", "e"]
    assert all(path.exists() for path in foreign)
