"""How a build's failure is reported, and which failures are no fault of the build."""

import re

_NO_SPACE = (
    "Free some space, or set TORCH_EXTENSIONS_DIR and TMPDIR to folders on a disk that has some."
)
# What the tools print when the machine fails them, with the fix.
_PASSING_CAUSES = {
    r"No space left on device|Disk quota exceeded|Disc quota exceeded": _NO_SPACE,
    r"Cannot allocate memory|out of memory|memory exhausted|MemoryError|: +std::bad_alloc"
    r"|Killed(?: signal|$| *\(|\]|: 9)": "If memory ran out, set MAX_JOBS=1.",
    r"Resource temporarily unavailable|Too many open files|File too large"
    r"|(?:File size|CPU time) limit exceeded|can't start new thread": "See `ulimit -a`.",
    r"Input/output error|Stale file handle|Read-only file system|Bus error": "Check the disk.",
    r"(?:Terminated|Hangup|Interrupt)(?: signal|$|\])|interrupted by user": "A signal stopped it.",
}


class BuildError(RuntimeError):
    """An extension could not be built or loaded. The message gives the cause and the fix."""


def passing_cause(output: str) -> str | None:
    """The line of `output` that tells of a cause that may soon be gone, and then its fix."""
    # A compiler quotes the source after a bar, and ninja each command after a bracket.
    message = r"^(?! *\d* \||\[\d+/)"
    for pattern, fix in _PASSING_CAUSES.items():
        if found := re.search(rf"{message}.*(?:{pattern}).*", output, re.MULTILINE):
            return f"{found[0].strip()[-300:].rstrip('.')}. {fix}"
    return None
