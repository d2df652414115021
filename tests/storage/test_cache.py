import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fbmodel.storage import cache, cache_space
from fbmodel.wording import parse_size
from tests.serving.models import cache_files, cache_folder


def add(name, size):
    path = cache.path_for(cache.PREPARED, name)
    with cache_space.writing(path):
        Path(path).write_bytes(bytes(size))
    return path


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("12B", 12), ("1.5kB", 1500), ("2 MiB", 2 << 20), ("8g", 8 * 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "GB", "1e9", "5 apples", "9" * 400])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@pytest.mark.skipif(sys.platform != "linux", reason="the usual folder differs")
def test_the_folder_is_the_users_own_and_private(tmp_path, monkeypatch):
    monkeypatch.delenv("FBMODEL_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_space.folder() == str(tmp_path / "xdg/fbmodel")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_space.entries() == []
    assert Path(add("a", 1)).parent == tmp_path / ".cache/fbmodel"
    assert os.stat(cache_space.folder()).st_mode & 0o777 == 0o700


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setenv("FBMODEL_CACHE_LIMIT", "300")
    first, _, third = (add(name, 100) for name in "abc")
    cache.mark_used(first)
    fourth = add("d", 100)
    assert [entry.path for entry in cache_space.entries()] == [fourth, first, third]


def test_clearing_spares_other_files_and_live_writers_but_not_dead_ones():
    (cache_folder() / "notes.prepared").write_text("someone else's")
    dead = add("dead", 10)
    Path(f"{dead}.lock").touch()
    os.makedirs(f"{dead}.scratch/half-written")
    with cache_space.writing(cache.path_for(cache.PREPARED, "live")) as scratch:
        assert [entry.path for entry in cache_space.trim(None)] == [dead]
        assert os.path.isdir(scratch)
        assert not [file for file in cache_files() if str(file).startswith(dead)]
    assert [file.name for file in cache_files()] == ["notes.prepared"]


def test_writers_of_one_entry_take_turns():
    path = Path(add("counter", 0))

    def lengthen(_):
        with cache_space.writing(str(path)):
            path.write_bytes(path.read_bytes() + b".")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lengthen, range(200)))
    assert (path.stat().st_size, cache_files()) == (200, [path])
