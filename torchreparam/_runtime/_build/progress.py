"""What the user sees of a build. All of it goes to stderr."""

import contextlib
import sys
import time


def say(message: str) -> None:
    _write(f"torchreparam: {message}\n")


class Progress:
    """One line that is rewritten in place on a terminal, and nothing at all in a log."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._line = ""

    def __enter__(self) -> "Progress":
        return self

    def show(self, step: str) -> None:
        line = f"torchreparam: building, {time.monotonic() - self._start:.0f} s {step}"
        if line != self._line and _on_terminal():
            _write(f"\r{line}")
            self._line = line

    def __exit__(self, *exception: object) -> None:
        if self._line:
            _write(f"\r{' ' * len(self._line)}\r")


# A daemon's stderr may be None, closed or a broken pipe, and none of those should stop a build.
_NO_STREAM = (AttributeError, ValueError, OSError)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except _NO_STREAM:
        return False


def _write(text: str) -> None:
    with contextlib.suppress(*_NO_STREAM):
        sys.stderr.write(text)
        sys.stderr.flush()
