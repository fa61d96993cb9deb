"""A VAE with discrete codes on scikit-learn's digits, trained by each of three estimators.

Needs `pip install ".[examples]"`.
"""

from typing import Any

import digits
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchreparam as tr

CODES, CLASSES, DRAWS, TAU = 8, 8, 4, 0.5
ESTIMATORS = ("gumbel-softmax", "straight-through", "reinforce")


class DiscreteVAE(nn.Module):
    def __init__(self, on_torch: bool) -> None:
        super().__init__()
        width = CODES * CLASSES
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, width))
        self.decoder = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64))
        self.library: Any = torch.distributions if on_torch else tr
        self.relax: Any = nn.functional.gumbel_softmax if on_torch else tr.gumbel_softmax
        self.prior = self.library.OneHotCategorical(logits=torch.zeros(CLASSES))

    def misfit(self, codes: Tensor, images: Tensor) -> Tensor:
        """A pixel is a grey level, so validation, which asks for 0 or 1, is off."""
        pixels = self.library.Bernoulli(logits=self.decoder(codes.flatten(-2)), validate_args=False)
        return -self.library.Independent(pixels, 1).log_prob(images)

    def loss(self, images: Tensor, estimator: str | None, draws: int = DRAWS) -> Tensor:
        """Minus the ELBO, with the estimator's gradient. Gumbel-softmax relaxes its value too."""
        logits = self.encoder(images).unflatten(-1, (CODES, CLASSES))
        posterior = self.library.OneHotCategoricalStraightThrough(logits=logits)
        if estimator == "gumbel-softmax":
            misfit = self.misfit(self.relax(logits.expand(draws, -1, -1, -1), TAU), images)
        elif estimator == "straight-through":
            misfit = self.misfit(posterior.rsample((draws,)), images)
        else:
            codes = posterior.sample((draws,))
            misfit = self.misfit(codes, images)
            if estimator == "reinforce":
                misfit = tr.reinforce(misfit, posterior.log_prob(codes), baseline=tr.leave_one_out)
        return misfit.mean() + self.library.kl_divergence(posterior, self.prior).sum(-1).mean()


def fit(estimator: str, options: Any) -> list[float]:
    """The held-out ELBO after each epoch. It is always that of true one-hot draws."""
    torch.manual_seed(options.seed)
    (images, _), (held_out, _) = digits.load()
    model, scores = DiscreteVAE(options.torch), []

    @torch.no_grad()
    def score() -> None:
        scores.append(-model.loss(held_out, None, draws=10).item())

    digits.train(model, lambda x: model.loss(x, estimator), (images,), options.epochs, 3e-3, score)
    print(f"{estimator}: held-out ELBO {scores[-1]:.3f}")
    return scores


def main() -> None:
    parser = digits.parser(__doc__, "discrete_vae.png", epochs=100)
    parser.add_argument("--estimator", choices=ESTIMATORS, help="default: each in turn")
    options = parser.parse_args()
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for estimator in [options.estimator] if options.estimator else ESTIMATORS:
        axes.plot(range(1, options.epochs + 1), fit(estimator, options), label=estimator)
    axes.set(xlabel="epoch", ylabel="held-out ELBO, nats an image")
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
