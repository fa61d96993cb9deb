"""Where builds are kept, and how one is published so that no reader sees a part of it."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import BuildError
from .recipe import digest


def cache_folder() -> Path:
    """Our folder among torch's extensions. (Asking `cpp_extension` would cost its slow import.)"""
    root = os.environ.get("TORCH_EXTENSIONS_DIR")
    if not root:
        default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "torch_extensions")
    return Path(os.path.expanduser(root), "torchreparam").absolute()


def entries(key: str) -> Iterator[Path]:
    """The folders that may hold the build `key`: in the cache, then in its temporary stand-in."""
    yield cache_folder() / key
    try:
        stand_in = Path(tempfile.gettempdir(), f"torchreparam-{os.getuid()}")
        stand_in.mkdir(mode=0o700, exist_ok=True)
        status = stand_in.lstat()
    except OSError:
        return
    # Anyone can take a name in the temporary folder, and we would run the code found there.
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not others_can_write:
        yield stand_in / key


def writable_entry(key: str) -> Path:
    """Make and return the first of `entries(key)` in which a library can be written and run."""
    refusals = []
    for entry in entries(key):
        try:
            entry.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=entry).close()
            if not os.statvfs(entry).f_flag & getattr(os, "ST_NOEXEC", 0):
                return entry
            refusals.append(f"{entry.parent}: mounted noexec")
        except OSError as error:
            refusals.append(f"{entry.parent}: {error.strerror}")
    raise BuildError(
        f"No cache folder can be used ({'; '.join(refusals)}). "
        "Set TORCH_EXTENSIONS_DIR to a writable folder."
    )


def intact_library(entry: Path) -> Path | None:
    """The library that still has the checksum in its name. Loading a truncated one would crash."""
    with contextlib.suppress(OSError):
        for library in entry.glob("*.so"):
            if library.stem == digest(library.read_bytes()):
                return library
    return None


def publish(built: Path, entry: Path) -> Path:
    """The checksum is the file's name, so one rename publishes both."""
    return built.replace(entry / f"{digest(built.read_bytes())}.so")
