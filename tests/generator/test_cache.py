import errno
import multiprocessing
import os
import shutil
import signal
import stat
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cutlass_conv.generator import cache

# Spawned, since forking a process that has threads may deadlock.
PROCESSES = multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_CONV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fill(folder):
    (folder / "a").write_text("first")
    (folder / "b").write_text("second")


def never(folder):
    raise AssertionError("the entry was made again")


def contents(folder):
    return (folder / "a").read_text(), (folder / "b").read_text()


def race(start, tally):
    def slowly(folder):
        with tally.open("a") as file:
            file.write("x")
        (folder / "a").write_text("first")
        time.sleep(0.1)
        fill(folder)

    start.wait(60)
    assert contents(cache.entry("k", ["1"], slowly)) == ("first", "second")


def die_while_making():
    def make(folder):
        (folder / "partial").write_text("")
        os.kill(os.getpid(), signal.SIGKILL)

    cache.entry("k", ["1"], make)


def test_the_folder_follows_the_environment_and_is_not_created(root, tmp_path, monkeypatch):
    assert (cache.cache_folder(), cache.entries()) == (root, [])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.chdir(tmp_path)
    for setting, folder in {"~/k": "k", "here": "here", "": "xdg/cutlass_conv"}.items():
        monkeypatch.setenv("CUTLASS_CONV_CACHE", setting)
        assert cache.cache_folder() == tmp_path / folder
    assert not list(tmp_path.iterdir())


def test_an_entry_is_made_once_for_each_name_and_key(root):
    asked = [("k", ["ab", "c"]), ("k", ["a", "bc"]), ("k", ["c", "ab"]), ("j", ["ab", "c"])]
    folders = [cache.entry(name, key, fill) for name, key in asked]
    assert [cache.entry(name, iter(key), never) for name, key in asked] == folders
    assert cache.entries() == sorted(set(folders))
    assert len(cache.entries()) == 4
    assert all(folder.parent == root for folder in folders)


def test_others_may_not_write_an_entry_but_may_read_it_from_a_shared_cache(root):
    before = os.umask(0o002)
    try:
        folder = cache.entry("k", ["1"], fill)
    finally:
        os.umask(before)
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o644}


def test_racing_threads_make_one_whole_entry(tmp_path):
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(race, [start] * 8, [tmp_path / "tally"] * 8))
    assert (tmp_path / "tally").read_text() == "x"


def test_racing_processes_make_one_whole_entry(tmp_path):
    start = PROCESSES.Barrier(3)
    racers = [PROCESSES.Process(target=race, args=(start, tmp_path / "tally")) for _ in range(3)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 3
    assert (tmp_path / "tally").read_text() == "x"


def test_different_entries_are_made_side_by_side():
    both_inside = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: cache.entry("k", key, lambda _: both_inside.wait(60)), "12"))
    assert len(cache.entries()) == 2


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_build_leaves_nothing(root, error):
    def fail(folder):
        fill(folder)
        raise error

    with pytest.raises(error):
        cache.entry("k", ["1"], fail)
    assert not [path for path in root.iterdir() if path.is_dir()]
    assert contents(cache.entry("k", ["1"], fill)) == ("first", "second")


def test_a_killed_build_leaves_no_entry_and_holds_no_lock(root):
    victim = PROCESSES.Process(target=die_while_making)
    victim.start()
    victim.join()
    assert (victim.exitcode, cache.entries()) == (-signal.SIGKILL, [])
    assert contents(cache.entry("k", ["1"], fill)) == ("first", "second")
    assert not list(root.glob("*/partial"))


DAMAGE = {
    "truncated": lambda folder: (folder / "b").write_text("sec"),
    "same size": lambda folder: (folder / "b").write_text("secund"),
    "file lost": lambda folder: (folder / "a").unlink(),
    "manifest lost": lambda folder: (folder / "manifest.json").unlink(),
    "manifest cut": lambda folder: os.truncate(folder / "manifest.json", 20),
    "manifest binary": lambda folder: (folder / "manifest.json").write_bytes(b"\xff\0\xfe"),
    "manifest a list": lambda folder: (folder / "manifest.json").write_text("[]"),
    "manifest hollow": lambda folder: (folder / "manifest.json").write_text('{"sha256": {}}'),
    "others can write it": lambda folder: folder.chmod(0o757),
    "others can write a file": lambda folder: (folder / "a").chmod(0o646),
    "now a file": lambda folder: shutil.rmtree(folder) or folder.touch(),
    "cache removed": lambda folder: shutil.rmtree(folder.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(damage):
    folder = cache.entry("k", ["1"], fill)
    DAMAGE[damage](folder)
    with pytest.raises(AssertionError, match="made again"):
        cache.entry("k", ["1"], never)
    assert cache.entry("k", ["1"], fill) == cache.entry("k", ["1"], never) == folder
    assert contents(folder) == ("first", "second")


def test_what_tools_leave_in_an_entry_is_not_damage():
    folder = cache.entry("k", ["1"], fill)
    (folder / "a.swp").touch()
    (folder / ".ipynb_checkpoints").mkdir()
    assert cache.entry("k", ["1"], never) == folder


def test_an_unwritable_cache_warns_once_and_builds_privately(root, monkeypatch):
    root.touch()  # Unlike a folder's permissions, this stops the superuser too.
    start, mkdtemp = threading.Barrier(4), tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **kw: time.sleep(0.05) or mkdtemp(**kw))

    def ask(key):
        start.wait(60)
        return cache.entry("k", key, fill)

    with warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        folders = list(pool.map(ask, "1234"))
        assert cache.entry("k", "1", never) == folders[0]
    (private,), (warning,) = {folder.parent for folder in folders}, seen
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert all(str(part) in str(warning.message) for part in (root, private, "CUTLASS_CONV_CACHE"))


def test_entries_in_a_cache_that_others_can_write_are_not_used(root):
    planted = cache.entry("k", ["1"], fill)
    root.chmod(0o1777)
    with pytest.warns(UserWarning, match=r"other users can write it.*get executed.*chmod"):
        assert cache.entry("k", ["1"], fill).parent != planted.parent


@pytest.mark.parametrize(
    ("owner", "group", "mode", "reason"),
    [
        (1000, 1000, 0o700, None),
        (0, 0, 0o755, None),
        (1001, 1000, 0o700, "it belongs to user 1001"),
        (1000, 1000, 0o775, None),
        (1000, 50, 0o775, "other users can write it"),
        (1000, 1000, 0o757, "other users can write it"),
    ],
)
def test_whose_files_are_trusted(owner, group, mode, reason, monkeypatch):
    user = SimpleNamespace(pw_name="me", pw_uid=1000, pw_gid=1000)
    groups = {1000: "me", 50: "staff"}
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(cache.pwd, "getpwuid", lambda _: user)
    monkeypatch.setattr(
        cache.grp, "getgrgid", lambda i: SimpleNamespace(gr_name=groups[i], gr_mem=[])
    )
    found = SimpleNamespace(st_uid=owner, st_gid=group, st_mode=mode)
    assert cache._why_not_private(SimpleNamespace(stat=lambda: found)) == reason


@pytest.mark.parametrize("name", ["../k", "a/b", ".k", "k*", ""])
def test_a_name_cannot_leave_the_cache(name, tmp_path):
    with pytest.raises(ValueError, match="letters, digits"):
        cache.entry(name, ["1"], never)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_read_only_cache_still_serves_its_entries(monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    folder = cache.entry("k", ["1"], fill)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert cache.entry("k", ["1"], never) == folder
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert cache.entry("k", ["2"], fill).parent != folder.parent
