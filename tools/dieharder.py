"""Runs dieharder on the package's own draws, mapped back to uniform bits.

    python tools/dieharder.py                     # some tests of each source, in about 10 minutes
    python tools/dieharder.py --all               # the whole battery on each source: days
    python tools/dieharder.py normal32 --tests 0 15

The exit status is 1 if dieharder says FAILED. It says WEAK of 1 in 100 results of a perfect source.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import torchreparam as tr

# Each test reads from the source's start, so that much of it is made only once.
KEPT_BYTES = 2**30

# By the words that they read. These are dieharder's numbers, and it calls each of them "Good".
UP_TO_20_MILLION = (0, 8, 10, 11, 12, 15, 100, 101, 102, 204)
UP_TO_300_MILLION = (*UP_TO_20_MILLION, 1, 3, 4, 9, 13, 16, 202, 205, 206, 207, 208, 209)


class Source(NamedTuple):
    #: Some more uniform bits, in a tensor of any integer dtype.
    draw: Callable[[], Tensor]
    tests: Sequence[int]


def top_bits(uniforms: Tensor, dtype: torch.dtype = torch.int16) -> Tensor:
    """By default 16, as a float32 draw has only 24."""
    count = 2 ** (8 * dtype.itemsize)
    return (uniforms * count).long().clamp_(max=count - 1).to(dtype)


def bits_of_normals(draws: Tensor) -> Tensor:
    dtype = torch.int32 if draws.dtype == torch.float64 else torch.int16
    return top_bits(torch.special.ndtr(draws.double()), dtype)


def normals(dtype: torch.dtype, calls: int, size: int) -> Tensor:
    normal = tr.Normal(torch.zeros(size, dtype=dtype), torch.ones((), dtype=dtype))
    return bits_of_normals(torch.cat([normal.rsample() for _ in range(calls)]))


def classes(calls: int, size: int) -> Tensor:
    """A byte from each draw of 256 equally likely classes."""
    categorical = tr.Categorical(logits=torch.zeros(256))
    return torch.cat([categorical.sample((size,)) for _ in range(calls)]).to(torch.uint8)


def members() -> Tensor:
    """The members of a Joint share a key. They are interleaved, so that neighbours meet."""
    joint = tr.nn.Joint([tr.Normal(torch.zeros(2**12), 1.0) for _ in range(64)])
    return bits_of_normals(torch.stack(list(joint.sample()), dim=1).flatten())


def gammas(*concentrations: float) -> Tensor:
    """Neighbours take turns of these concentrations, so that they retry at different rates."""
    given = torch.tensor(concentrations).repeat(2**20 // len(concentrations))
    draws = tr.Gamma(given, 1.0).log_rsample().double().exp()
    return top_bits(torch.special.gammainc(given.double(), draws))


def laplaces() -> Tensor:
    draws = tr.Laplace(0.0, 1.0).sample((2**22,)).double()
    return top_bits(0.5 - draws.sign() * (-draws.abs()).expm1() / 2)


def truncated() -> Tensor:
    draws = tr.TruncatedNormal(0.0, 1.0, low=-0.5, high=2.0).sample((2**22,)).double()
    low, high = torch.special.ndtr(torch.tensor([-0.5, 2.0], dtype=torch.float64))
    return top_bits((torch.special.ndtr(draws) - low) / (high - low))


def gumbels() -> Tensor:
    """Of two equal logits, the relaxed draw at a temperature of 1 is uniform."""
    return top_bits(tr.gumbel_softmax(torch.zeros(2**21, 2))[:, 0].double())


def coins() -> Tensor:
    """Eight to a byte."""
    draws = tr.Bernoulli(logits=torch.zeros(2**20, 8)).sample()
    return (draws @ 2.0 ** torch.arange(8)).to(torch.uint8)


SOURCES = {
    "normal32": Source(lambda: normals(torch.float32, 1, 2**22), UP_TO_300_MILLION),
    "normal64": Source(lambda: normals(torch.float64, 1, 2**22), UP_TO_20_MILLION),
    "normal32-small-calls": Source(lambda: normals(torch.float32, 2**12, 16), UP_TO_20_MILLION),
    "categorical": Source(lambda: classes(1, 2**22), UP_TO_20_MILLION),
    "categorical-small-calls": Source(lambda: classes(2**12, 64), UP_TO_20_MILLION),
    "joint": Source(members, UP_TO_20_MILLION),
    "laplace": Source(laplaces, UP_TO_20_MILLION),
    "truncated": Source(truncated, UP_TO_20_MILLION),
    "gamma": Source(lambda: gammas(0.2, 1.0, 2.5, 9.0), UP_TO_20_MILLION),
    "gumbel": Source(gumbels, UP_TO_20_MILLION),
    "bernoulli": Source(coins, UP_TO_20_MILLION),
}


def chunks(source: Source, kept: list[bytes]) -> Iterator[bytes]:
    yield from kept
    while True:
        chunk = source.draw().numpy().tobytes()
        if len(kept) * len(chunk) < KEPT_BYTES:
            kept.append(chunk)
        yield chunk


def run_dieharder(options: Sequence[str], stream: Iterator[bytes]) -> list[str]:
    """Its lines of results. It closes its input when it has read enough."""
    with tempfile.TemporaryFile("w+") as report:
        command = ["dieharder", "-g", "200", *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=report, bufsize=0) as process:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                for chunk in stream:
                    process.stdin.write(chunk)
        report.seek(0)
        lines = re.findall(r"^.*\| *(?:PASSED|WEAK|FAILED)", report.read(), re.MULTILINE)
    if process.returncode != 0 or not lines:
        raise RuntimeError(f"`{' '.join(command)}` gave no result (status {process.returncode})")
    return lines


def judge(name: str, source: Source, runs: Sequence[Sequence[str]]) -> Counter[str]:
    """Prints each result, and counts the verdicts."""
    torch.manual_seed(0)
    kept: list[bytes] = []
    verdicts: Counter[str] = Counter()
    for options in runs:
        for line in run_dieharder(options, chunks(source, kept)):
            print(f"{name:24}{line}", flush=True)
            verdicts[line.split("|")[-1].strip()] += 1
    return verdicts


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", nargs="*", help=f"by default, all of {', '.join(SOURCES)}")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--tests", nargs="+", type=int, help="numbers from `dieharder -l`")
    which.add_argument("--all", action="store_true", help="the whole battery")
    options = parser.parse_args(arguments)
    if unknown := set(options.sources) - set(SOURCES):
        parser.error(f"there is no source named {unknown.pop()}")
    failed = False
    with tr.use_backend("native"):
        for name in options.sources or SOURCES:
            chosen = [["-d", str(test)] for test in options.tests or SOURCES[name].tests]
            verdicts = judge(name, SOURCES[name], [["-a"]] if options.all else chosen)
            print(f"{name}: {dict(verdicts)}", flush=True)
            failed |= "FAILED" in verdicts
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
