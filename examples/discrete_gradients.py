"""The bias and the variance of each estimator for a discrete draw, on a problem with 64 outcomes.

Three one-hot codes of four classes go through a fixed random network, and the cost is the squared
distance of its output from a target. A sum over all the outcomes gives the exact gradient.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchreparam as tr

CODES, CLASSES, DRAWS = 3, 4, 200_000
Cost = Callable[[Tensor], Tensor]


def by_score(logits: Tensor, cost: Cost, baseline: Tensor | None = None) -> Tensor:
    codes, log_prob = tr.OneHotCategorical(logits=logits).sample_and_log_prob()
    return tr.reinforce(cost(codes), log_prob, baseline=baseline)


def by_gumbel(logits: Tensor, cost: Cost, tau: float, hard: bool = False) -> Tensor:
    return cost(tr.gumbel_softmax(logits, tau, hard))


def straight_through(logits: Tensor, cost: Cost) -> Tensor:
    return cost(tr.OneHotCategoricalStraightThrough(logits=logits).rsample())


def main() -> None:
    torch.manual_seed(0)
    logits = torch.randn(CODES, CLASSES, requires_grad=True)
    inner, outer, target = torch.randn(CODES * CLASSES, 16), torch.randn(16, 4), torch.randn(4)

    def cost(codes: Tensor) -> Tensor:
        return ((codes.flatten(-2) @ inner / 2).tanh() @ outer / 2 - target).square().sum(-1)

    outcomes = torch.eye(CLASSES)[torch.tensor([*itertools.product(range(CLASSES), repeat=CODES)])]
    mean_cost = (outcomes * logits.softmax(-1)).sum(-1).prod(-1) @ cost(outcomes)
    (exact,) = torch.autograd.grad(mean_cost, logits)
    estimators: dict[str, Callable[[Tensor, Cost], Tensor]] = {
        "REINFORCE": by_score,
        "REINFORCE, with the mean cost as its baseline": partial(by_score, baseline=mean_cost),
        **{f"Gumbel-softmax, `tau={tau}`": partial(by_gumbel, tau=tau) for tau in (0.1, 0.5, 1.0)},
        "hard Gumbel-softmax, `tau=1.0`": partial(by_gumbel, tau=1.0, hard=True),
        "straight-through": straight_through,
    }
    print("| estimator | bias | variance |\n|---|---|---|")
    for name, estimator in estimators.items():
        # A copy of the logits for each draw, so that one backward gives every estimate.
        copies = logits.detach().repeat(DRAWS, 1, 1).requires_grad_()
        (estimates,) = torch.autograd.grad(estimator(copies, cost).sum(), copies)
        bias = (estimates.mean(0) - exact).norm() / exact.norm()
        print(f"| {name} | {bias:.2f} | {estimates.var(0).sum() / exact.square().sum():.1f} |")


if __name__ == "__main__":
    main()
