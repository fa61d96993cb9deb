"""Translation units, whose objects pass from one build to the next.

A unit compiles from a copy of just the files that its key covers, so no object depends on a source
outside its key, and an edit cannot reach a running build. `child` starts the name of each object
with that key. A cache entry keeps its objects beside its library, as `<checksum>.<name>`.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from . import cache, sources
from .recipe import Plan, digest

# Through these the environment adds to a compiler's flags, or replaces the compiler.
_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "NVCC_APPEND_FLAGS",
    "NVCC_PREPEND_FLAGS",
    "PYTORCH_NVCC",
)


class Unit(NamedTuple):
    key: str
    source: str
    files: dict[str, bytes]

    def copy_into(self, folder: Path) -> None:
        """Write the files under `folder / key`, which is the unit's include path."""
        for name, text in self.files.items():
            path = folder / self.key / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)


def of(plan: Plan) -> list[Unit]:
    environment = [os.environ.get(name) for name in _VARIABLES]
    units = []
    for source in plan.recipe.sources:
        names = sorted(sources.reached_from(source, plan.files))
        files = {name: plan.files[name].text for name in names}
        key = digest(repr((plan.tools, environment, source, files)).encode())
        units.append(Unit(key, source, files))
    return units


def fetch_objects(plan: Plan, entry: Path, folder: Path) -> set[str]:
    """Copy into `folder` the objects that `entry` and its relatives have for `plan`. Name them."""
    keys = {unit.key for unit in of(plan)}
    fetched: set[str] = set()
    for relative in cache.relatives(entry):
        if cache.objection(relative):
            continue
        with contextlib.suppress(OSError):  # What can't be read, or has just gone, is compiled.
            for kept in relative.glob("*.o"):
                checksum, _, name = kept.name.partition(".")
                if name.partition("-")[0] not in keys or name in fetched:
                    continue
                content = kept.read_bytes()
                if digest(content) == checksum and not cache.is_world_writable(kept):
                    # An object that a full disk cut short must not be left under its name.
                    (draft := folder / "draft").write_bytes(content)
                    draft.replace(folder / name)
                    fetched.add(name)
    return fetched


def keep_objects(folder: Path, fetched: Iterable[str], entry: Path) -> None:
    """Move the whole objects into `entry`. A compiler that fails may leave a part of one."""
    with contextlib.suppress(OSError):  # Losing them costs only time.
        succeeded = (folder / ".ninja_log").read_text("utf-8").split("\t")
        for name in {*fetched, *(field for field in succeeded if field.endswith(".o"))}:
            cache.publish(folder / name, entry, f".{name}")
