"""Which files a translation unit is made from, found with no preprocessor.

An include counts even where an `#if` skips it. One that is not found here, such as one that a
macro names, fails to compile, for the compiler is given only these files.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(rb'include[ \t(]*["<]([^">\n]+)[">]')  # `__has_include` matches too.


class File(NamedTuple):
    text: bytes
    includes: frozenset[str]  # Each path from the root at which an include may be found.


def read(
    root: Path, sources: Iterable[str], hidden: tuple[str, ...], generated: Mapping[str, bytes]
) -> dict[str, File]:
    """The sources and all that they include under `root`, but for the folders in `hidden`."""
    files = {}
    seen = set(sources)
    pending = list(seen)
    while pending:
        name = pending.pop()
        path = os.path.join(root, name)
        if name in generated:
            text = generated[name]
        elif name.partition("/")[0] in ("", "..", *hidden) or not os.path.isfile(path):
            continue
        else:
            with open(path, "rb") as file:
                text = file.read()
        includes = frozenset(
            posixpath.normpath(posixpath.join(folder, os.fsdecode(found)))
            for found in _INCLUDE.findall(text)
            for folder in ("", posixpath.dirname(name))
        )
        files[name] = File(text, includes)
        pending += includes - seen
        seen |= includes
    return files


def reached_from(source: str, files: Mapping[str, File]) -> set[str]:
    """The names of `source` and of all that it includes among `files`."""
    reached: set[str] = set()
    pending = {source}
    while pending := (pending & files.keys()) - reached:
        reached |= pending
        pending = {each for name in pending for each in files[name].includes}
    return reached
