"""Times torchreparam beside its peers, forward and backward, on the CPU."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec

import torch

import torchreparam as tr
from benchmarks import (
    THREADS,
    densities,
    discrete,
    gammas,
    modules,
    normal,
    objectives,
    relaxed,
    tokens,
)
from benchmarks.arguments import known, parser_of
from benchmarks.report import Result, as_json, describe_setup, format_results, format_setup
from benchmarks.timing import median_seconds
from benchmarks.workload import Workload, check_agreement

FAMILIES = (normal, discrete, modules, objectives, tokens, relaxed, gammas, densities)
WORKLOADS = {workload.name: workload for family in FAMILIES for workload in family.WORKLOADS}
PEERS = ("eager", "compile", "jax", "numpy")


def measure(workload: Workload, peers: Sequence[str], seconds: float) -> Result:
    torch.manual_seed(0)
    contest = workload.contest()
    peer_steps = {name: make() for name, make in contest.peers.items() if name in peers}
    # This first call also does all the compiling.
    check_agreement(contest.ours, peer_steps, draws_noise=contest.draws_noise)

    steps = {"ours": contest.ours, **peer_steps, "limit": contest.limit.make()}
    microseconds = {name: 1e6 * time for name, time in median_seconds(steps, seconds).items()}
    return Result(
        workload=workload.name,
        ours_us=microseconds["ours"],
        peers_us={name: microseconds[name] for name in peer_steps},
        limit=contest.limit.name,
        limit_us=microseconds["limit"],
        floor=workload.floor,
        target=workload.target,
    )


def main() -> None:
    args = _parse_arguments()
    jax_is_missing = "jax" in args.peers and find_spec("jax") is None
    peers = [peer for peer in args.peers if peer != "jax" or not jax_is_missing]
    torch.set_num_threads(THREADS)
    setup = describe_setup(tr.backend())

    results = []
    for name in args.chosen or WORKLOADS:
        print(f"timing {name}", file=sys.stderr)
        results.append(measure(WORKLOADS[name], peers, args.seconds))

    print(format_setup(setup), format_results(results, args.peers), sep="\n\n")
    if jax_is_missing:
        print("JAX is not installed, so the figures leave it out.")
    if args.json:
        args.json.write_text(json.dumps(as_json(setup, results), indent=2) + "\n")


def _parse_arguments() -> argparse.Namespace:
    parser = parser_of("benchmarks", __doc__, "workload", WORKLOADS, 6, "workload, after compiling")
    parser.add_argument(
        "--peers",
        type=lambda names: [known("peer", PEERS, name) for name in names.split(",")],
        default=",".join(PEERS),
        help="separated by commas (default: %(default)s)",
    )
    return parser.parse_args()
