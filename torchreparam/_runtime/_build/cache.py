"""Where builds are kept, and how one is published so that no reader sees a part of it."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import BuildError
from .progress import say
from .recipe import digest


def cache_folder() -> Path:
    """Our folder among torch's extensions, or its stand-in for a user who has no home."""
    return _configured_folder() or _stand_in()


def _configured_folder() -> Path | None:
    """Asking `cpp_extension` would cost its slow import."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR")
    if not root:
        default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "torch_extensions")
    root = os.path.expanduser(root)
    return None if root.startswith("~") else Path(root, "torchreparam").absolute()


def _stand_in() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return Path(tempfile.gettempdir(), f"torchreparam-{user}")


def entries(key: str) -> Iterator[Path]:
    """The folders that may hold the build `key`: in the cache, then in its temporary stand-in."""
    if folder := _configured_folder():
        yield folder / key
    try:
        yield _stand_in() / key
    except FileNotFoundError:  # No temporary folder can be written to.
        return


def siblings(entry: Path) -> list[Path]:
    """Every entry of the same module and part in the same folder, with `entry` among them."""
    return [*entry.parent.glob(f"{entry.name.rpartition('-')[0]}-*")]


def relatives(entry: Path) -> list[Path]:
    """The same, for all the module's parts."""
    return [*entry.parent.glob(f"{entry.name.partition('-')[0]}-*")]


def objection(entry: Path) -> str | None:
    """Why another user could have put code in `entry`, which we would then run."""
    folder, ours = entry.parent, (os.getuid(), 0)
    with contextlib.suppress(OSError):  # What does not exist holds no code.
        if folder != _configured_folder():
            # Anyone can take a name in the temporary folder.
            status = folder.lstat()
            shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if shared or not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
                return f"{folder} is not this user's alone"
        # In a sticky folder, as in /tmp, nobody can replace what is ours.
        elif is_world_writable(folder) and not (
            folder.stat().st_mode & stat.S_ISVTX and entry.lstat().st_uid in ours
        ):
            return f"every user may write to {folder} (`chmod o-w` mends that)"
        if is_world_writable(entry):
            return f"every user may write to {entry} (`chmod o-w` mends that)"
    return None


def is_world_writable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IWOTH)


def find(key: str) -> Path | None:
    """The cached library, if there is one to trust. The reason for passing one over is shown."""
    for entry in entries(key):
        with contextlib.suppress(OSError):
            os.utime(entry)  # An entry's time is that of its last use.
        if reason := objection(entry):
            say(f"not loading kernels from {entry}, because {reason}.")
        elif library := trusted_library(entry):
            return library
        elif library := intact_library(entry):
            say(f"not loading {library}, because every user may write to it.")
    return None


def writable_entry(key: str) -> Path:
    """Make and return the first of `entries(key)` in which a library can be written and run."""
    refusals = []
    for entry in entries(key):
        try:
            # Whatever the umask, these must not be folders to which we would object.
            mode = 0o775 if entry.parent == _configured_folder() else 0o700
            for folder in entry.parent, entry:
                if not objection(entry):
                    folder.mkdir(mode, parents=True, exist_ok=True)
            if reason := objection(entry):
                refusals.append(reason)
                continue
            tempfile.TemporaryFile(dir=entry).close()
            if not os.statvfs(entry).f_flag & getattr(os, "ST_NOEXEC", 0):
                return entry
            refusals.append(f"{entry.parent}: mounted noexec")
        except OSError as error:
            refusals.append(f"{entry.parent}: {error.strerror}")
    raise BuildError(
        f"No cache folder can be used ({'; '.join(refusals) or 'no home or temporary folder'}). "
        "Set TORCH_EXTENSIONS_DIR to a writable folder."
    )


def intact_library(entry: Path) -> Path | None:
    """The library that still has the checksum in its name. Loading a truncated one would crash."""
    return next(_intact_libraries(entry), None)


def trusted_library(entry: Path) -> Path | None:
    """An intact library that is not open to every user. A checksum is no signature."""
    return next((each for each in _intact_libraries(entry) if not is_world_writable(each)), None)


def _intact_libraries(entry: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for library in entry.glob("*.so"):
            if library.stem == digest(library.read_bytes()):
                yield library


def publish(built: Path, entry: Path, suffix: str = ".so") -> Path:
    """The checksum is the file's name, so one rename publishes both."""
    if is_world_writable(built):
        built.chmod(built.stat().st_mode & ~stat.S_IWOTH)
    return built.replace(entry / f"{digest(built.read_bytes())}{suffix}")
