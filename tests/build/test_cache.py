"""Which cached libraries are trusted, and where a build goes when the cache is of no use."""

import errno
import fcntl
import os
import pwd
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from tiny_extension import BUILDING, entry_of, finish, start_loading

from torchreparam._runtime import _build
from torchreparam._runtime._build import cache

pytestmark = pytest.mark.usefixtures("private_folders")


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: data[:1000] + bytes(len(data) - 1000),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_library_is_replaced_and_never_loaded(recipe, cached, library, child, damage):
    cached.write_bytes(DAMAGE[damage](cached.read_bytes()))
    assert _build.load(recipe).team_size() >= 1
    assert child.runs == 1
    assert cached.read_bytes() == library.read_bytes()


def test_intact_file_that_does_not_load_is_a_build_error(recipe, tmp_path):
    (tmp_path / "text").write_text("not a library")
    entry_of(recipe).mkdir(parents=True)
    cache.publish(tmp_path / "text", entry_of(recipe))
    with pytest.raises(_build.BuildError, match=r"does not load.*Delete"):
        _build.load(recipe)


def test_read_only_cache_is_read_and_a_miss_is_built_elsewhere(recipe, cached, tmp_path):
    command = []
    if os.geteuid() == 0:
        if shutil.which("setpriv") is None:
            pytest.skip("root ignores permission bits, and there is no setpriv to make it obey")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {" ".join(command)} "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    after = f"""
assert module.__file__ == {str(cached)!r}
(recipe.root / "cpu/tiny.cpp").write_text("long count_threads() {{ return 1; }}")
assert Path({str(tmp_path / "tmp")!r}) in Path(_build.load(recipe).__file__).parents
_build.load(recipe)
"""
    folders = [cached.parent, *cached.parents[1:3]]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert finish(start_loading(recipe, after=after, python=python)).count(BUILDING) == 1
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_stand_in_that_others_can_write_to_is_not_trusted(recipe, library, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    stand_in = tmp_path / "tmp" / f"torchreparam-{os.getuid()}"
    (entry := stand_in / entry_of(recipe).name).mkdir(parents=True)
    shutil.copy(library, entry)
    stand_in.chmod(0o700)
    assert Path(_build.load(recipe).__file__).parent == entry
    stand_in.chmod(0o777)
    with pytest.raises(_build.BuildError, match="TORCH_EXTENSIONS_DIR to a writable"):
        _build.load(recipe)


@pytest.mark.parametrize("chosen", ["", "~/extensions"])
def test_user_with_no_home_gets_the_temporary_folder(recipe, child, tmp_path, monkeypatch, chosen):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", chosen)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    stand_in = tmp_path / "tmp" / f"torchreparam-{os.getuid()}"
    assert Path(_build.load(recipe).__file__).parents[1] == _build.cache_folder() == stand_in
    assert not (tmp_path / "~").exists()
    stand_in.chmod(0o777)
    with pytest.raises(_build.BuildError, match="not this user's alone"):
        _build.load(recipe)


@pytest.mark.parametrize("level", [0, 1, 2], ids=["library", "its folder", "the cache"])
def test_what_every_user_may_write_is_not_loaded(recipe, cached, child, capsys, level):
    exposed = [cached, *cached.parents][level]
    exposed.chmod(0o777)
    loaded = Path(_build.load(recipe).__file__)
    assert re.search(f"not loading .*{exposed}.*", message := capsys.readouterr().err)
    assert "every user may write" in message
    assert not any(each.stat().st_mode & 0o002 for each in (loaded, *loaded.parents[:2]))
    assert Path(_build.load(recipe).__file__) == loaded
    assert child.runs == 1


def test_sticky_cache_is_trusted_for_the_users_own_folders_alone(recipe, cached, monkeypatch):
    cached.parents[1].chmod(0o1777)
    assert Path(_build.load(recipe).__file__) == cached
    if os.geteuid() == 0:
        os.chown(cached.parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert cache.find(cached.parent.name) is None


def test_cache_that_a_group_shares_is_loaded(recipe, cached):
    for each in cached, *cached.parents[:2]:
        each.chmod(0o775)
    assert Path(_build.load(recipe).__file__) == cached


def test_build_under_an_open_umask_is_one_that_is_trusted(recipe, child, library, tmp_path, capsys):
    child.library = Path(shutil.copy(library, tmp_path))
    child.library.chmod(0o777)
    previous = os.umask(0)
    try:
        folders = [Path(_build.load(recipe).__file__).parent for _ in range(2)]
    finally:
        os.umask(previous)
    assert (folders, child.runs, capsys.readouterr().err) == ([entry_of(recipe)] * 2, 1, "")


def test_only_old_folders_are_removed_since_a_lock_may_be_one_nodes(recipe, child):
    for name, hours in ("build-live", 2), ("build-old", 25):
        (folder := entry_of(recipe) / name).mkdir(parents=True)
        os.utime(folder, (then := time.time() - 3600 * hours, then))
    _build.load(recipe)
    assert [each.name for each in entry_of(recipe).glob("build-*")] == ["build-live"]


def test_library_that_another_node_published_meanwhile_is_not_replaced(recipe, child, library):
    files = []
    child.meanwhile = lambda: files.append(os.stat(shutil.copy(library, entry_of(recipe))).st_ino)
    assert [os.stat(_build.load(recipe).__file__).st_ino] == files


def test_file_system_without_locks_still_builds(recipe, child, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (of_another_process := entry_of(recipe) / "build-other").mkdir(parents=True)
    assert _build.load(recipe).team_size() >= 1
    assert of_another_process.exists()
