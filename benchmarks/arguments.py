"""The command line that the benchmarks share."""

import argparse
from collections.abc import Collection
from functools import partial
from pathlib import Path


def known(kind: str, names: Collection[str], name: str) -> str:
    if name not in names:
        raise argparse.ArgumentTypeError(f"unknown {kind} {name!r}: choose from {', '.join(names)}")
    return name


def parser_of(
    module: str, description: str, kind: str, names: Collection[str], seconds: float, spent_on: str
) -> argparse.ArgumentParser:
    """It takes some of `names`, as `chosen`, with `--json` and `--seconds`."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "chosen",
        nargs="*",
        type=partial(known, kind, names),
        metavar=kind,
        help=f"{', '.join(names)} (default: all)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--seconds",
        type=float,
        default=seconds,
        metavar="N",
        help=f"time spent on each {spent_on} (default: %(default)s)",
    )
    return parser
