"""A mean-field Bayesian network on scikit-learn's digits. Needs `pip install ".[examples]"`."""

import math
from typing import Any

import digits
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch import distributions as td

import torchreparam as tr

INITIAL_SCALE = 0.01


class TorchPosterior(nn.Module):
    """What `tr.nn.Joint` does here, by hand on `torch.distributions`."""

    def __init__(self, initial: dict[str, Tensor]) -> None:
        super().__init__()
        self.names = list(initial)
        self.locs = nn.ParameterList(each.clone() for each in initial.values())
        self.log_scales = nn.ParameterList(
            torch.full_like(each, math.log(INITIAL_SCALE)) for each in initial.values()
        )

    def rsample_and_kl(self, prior: td.Normal) -> tuple[dict[str, Tensor], Tensor]:
        pairs = zip(self.locs, self.log_scales, strict=True)
        normals = [td.Normal(loc, log_scale.exp()) for loc, log_scale in pairs]
        weights = {name: each.rsample() for name, each in zip(self.names, normals, strict=True)}
        return weights, torch.stack([td.kl_divergence(each, prior).sum() for each in normals]).sum()


def main() -> None:
    options = digits.parser(__doc__, "bayesian_network.png", epochs=100).parse_args()
    torch.manual_seed(options.seed)
    training, (images, labels) = digits.load()
    network = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    )
    initial = network.state_dict()
    posterior: Any
    if options.torch:
        posterior, prior = TorchPosterior(initial), td.Normal(0.0, 0.5)
    else:
        members = {
            name: tr.nn.Normal(each, torch.full_like(each, INITIAL_SCALE))
            for name, each in initial.items()
        }
        posterior, prior = tr.nn.Joint(members), tr.Normal(0.0, 0.5)

    def rsample_and_kl() -> tuple[dict[str, Tensor], Tensor]:
        if options.torch:
            return posterior.rsample_and_kl(prior)
        return posterior.rsample(), tr.kl_divergence(posterior, prior)

    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        """Minus the ELBO, for each training image."""
        weights, kl = rsample_and_kl()
        logits = torch.func.functional_call(network, weights, images)
        return nn.functional.cross_entropy(logits, labels) + kl / len(training[0])

    history = digits.train(posterior, loss_of, training, options.epochs, 0.01)
    with torch.no_grad():
        draws = [
            torch.func.functional_call(network, rsample_and_kl()[0], images) for _ in range(200)
        ]
        predictive = torch.stack(draws).softmax(-1).mean(0)
    confidence, guess = predictive.max(1)
    score = predictive.gather(1, labels[:, None]).log().mean().item()
    print(f"held-out log-likelihood {score:.3f}, accuracy {(guess == labels).float().mean():.3f}")

    figure = Figure(figsize=(9, 4), layout="constrained")
    curve, spread = figure.subplots(1, 2)
    curve.plot([-loss for loss in history])
    curve.set(xlabel="epoch", ylabel="training ELBO, nats an image")
    groups = [confidence[guess == labels].numpy(), confidence[guess != labels].numpy()]
    spread.hist(groups, bins=10, range=(0, 1), label=["right", "wrong"], log=True)
    spread.set(xlabel="confidence", ylabel="held-out images")
    spread.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
