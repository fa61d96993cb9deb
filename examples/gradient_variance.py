"""The variance of a reverse KL's gradient, by estimator and by kind of noise.

The estimators are compared as q nears a Normal target, and the kinds of noise on the posterior of a
logistic regression.

Needs `pip install ".[examples]"`.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import logsigmoid
from torch.quasirandom import SobolEngine
from tqdm import tqdm

import torchreparam as tr

DRAWS = 20_000
ESTIMATORS = ("score function", "pathwise", "path only")
NOISES = {"plain": None, "antithetic": "antithetic", "Sobol": "sobol"}
ROWS, FEATURES, DRAWS_PER_STEP, STEPS = 200, 10, 32, 500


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


def draws_on_torch(noise: str | None, loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    q = td.Normal(loc, log_scale.exp())
    if noise == "sobol":
        points = SobolEngine(FEATURES, scramble=True).draw(DRAWS_PER_STEP, dtype=torch.float64)
        standard = torch.special.ndtri(points + 2**-31).float()  # the middle of a step, so never 0
    else:
        standard = torch.randn(DRAWS_PER_STEP, FEATURES)
    if noise == "antithetic":
        standard = torch.cat([standard[::2], -standard[::2]])
    value = q.loc + q.scale * standard
    return value, q.log_prob(value)


def draws(noise: str | None, loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    return tr.Normal(loc, log_scale=log_scale).rsample_and_log_prob((DRAWS_PER_STEP,), noise=noise)


def compare_noises(on_torch: bool) -> None:
    """At one q, partway to the posterior of a regression's weights under a unit Normal prior."""
    torch.manual_seed(0)
    features, truth = torch.randn(ROWS, FEATURES), torch.randn(FEATURES)
    signs = 2 * torch.bernoulli((features @ truth).sigmoid()) - 1
    loc, log_scale = 0.3 * truth, torch.full((FEATURES,), 0.3).log()
    parameters = loc.requires_grad_(), log_scale.requires_grad_()
    for name, noise in NOISES.items():
        gradients = []
        for _ in tqdm(range(STEPS), desc=name):
            weights, log_prob = (draws_on_torch if on_torch else draws)(noise, *parameters)
            log_likelihood = logsigmoid(signs * (weights @ features.T)).sum(1)
            loss = ((log_prob + weights.square() / 2).sum(1) - log_likelihood).mean()
            gradients.append(torch.stack(torch.autograd.grad(loss, parameters)))
        of_loc, of_scale = torch.stack(gradients).var(0).sum(1).tolist()
        print(f"{name} noise: variance {of_loc:.3g} for loc, {of_scale:.3g} for log_scale")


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
    compare_noises(options.torch)


if __name__ == "__main__":
    main()
