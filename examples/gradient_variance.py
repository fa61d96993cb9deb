"""The variance of three estimators of a reverse KL's gradient, as q nears its target.

Needs `pip install ".[examples]"`.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch import distributions as td
from tqdm import tqdm

import torchreparam as tr

DRAWS = 20_000
ESTIMATORS = ("score function", "pathwise", "path only")


def losses(estimator: str, loc: Tensor, log_scale: Tensor) -> Tensor:
    """One estimate of KL(q ‖ Normal(0, 1)) for each element of the parameters."""
    q, target = tr.Normal(loc, log_scale=log_scale), tr.Normal(0.0, 1.0)
    if estimator == "score function":
        value, log_prob = q.sample_and_log_prob()
        return tr.reinforce(log_prob - target.log_prob(value), log_prob)
    value, log_prob = q.rsample_and_log_prob(path_only=estimator == "path only")
    return log_prob - target.log_prob(value)


def losses_on_torch(estimator: str, loc: Tensor, log_scale: Tensor) -> Tensor:
    q, target = td.Normal(loc, log_scale.exp()), td.Normal(0.0, 1.0)
    if estimator == "score function":
        value = q.sample()
        cost = q.log_prob(value) - target.log_prob(value)
        return cost + cost.detach() * q.log_prob(value)
    value = q.rsample()
    scorer = td.Normal(q.loc.detach(), q.scale.detach()) if estimator == "path only" else q
    return scorer.log_prob(value) - target.log_prob(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="run on torch.distributions instead")
    parser.add_argument("--plot", default="gradient_variance.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    distances = torch.logspace(-2, 0.5, 16).tolist()
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for estimator in ESTIMATORS:
        variances = []
        for distance in tqdm(distances, desc=estimator):
            # A copy of the parameters for each draw, so that one backward gives every estimate.
            parameters = [torch.full((DRAWS,), x, requires_grad=True) for x in (distance, 0.0)]
            loss = (losses_on_torch if options.torch else losses)(estimator, *parameters).sum()
            variances.append(
                sum(each.var().item() for each in torch.autograd.grad(loss, parameters))
            )
        axes.loglog(distances, variances, marker=".", label=estimator)
        print(
            f"{estimator}: variance {variances[0]:.2e} near the target, {variances[-1]:.3g} far off"
        )
    axes.set(xlabel="distance of q's mean from the target's", ylabel="variance from one draw")
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
