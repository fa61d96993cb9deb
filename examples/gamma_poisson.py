"""Gamma-Poisson factorisation of scikit-learn's digits, by variational inference.

A pixel's count, from 0 to 16, is Poisson. Its rate is a sum of factors, each times the image's
weight for it. Weights and factors have Gamma priors and Gamma posteriors, and an encoder gives
those of the weights. Needs `pip install ".[examples]"`.
"""

from typing import Any

import digits
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchreparam as tr

FACTORS, DRAWS, LEAST = 16, 16, 0.1


class GammaPoisson(nn.Module):
    def __init__(self, images: int, on_torch: bool) -> None:
        super().__init__()
        self.images, self.on_torch = images, on_torch
        self.library: Any = torch.distributions if on_torch else tr
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2 * FACTORS))
        # The raw concentration and the log of the rate, of each pixel of each factor.
        self.factors = nn.Parameter(
            torch.randn(2, FACTORS, 64) / 2 + torch.tensor([[[20.0]], [[3]]])
        )
        self.prior = self.library.Gamma(0.5, 0.5)

    def posterior(self, concentration: Tensor, log_rate: Tensor) -> Any:
        if self.on_torch:
            return self.library.Gamma(nn.functional.softplus(concentration) + LEAST, log_rate.exp())
        return tr.Gamma(tr.Softplus(concentration, floor=LEAST), tr.Exp(log_rate))

    def loss(self, images: Tensor) -> Tensor:
        """Minus the ELBO of an image."""
        weights = self.posterior(*self.encoder(images).chunk(2, -1))
        factors = self.posterior(*self.factors)
        rates, counts = weights.rsample((DRAWS,)) @ factors.rsample((DRAWS,)), images * 16
        fit = (counts * rates.log() - rates).mean(0) - (counts + 1).lgamma()
        of_weights, of_factors = (
            self.library.kl_divergence(each, self.prior).sum() for each in (weights, factors)
        )
        return (of_weights - fit.sum()) / len(images) + of_factors / self.images


def main() -> None:
    options = digits.parser(__doc__, "gamma_poisson.png", epochs=100).parse_args()
    torch.manual_seed(options.seed)
    (images, _), (held_out, _) = digits.load()
    model = GammaPoisson(len(images), options.torch)
    digits.train(model, model.loss, (images,), options.epochs, 2e-2)
    with torch.no_grad():
        print(f"held-out ELBO {-model.loss(held_out):.2f}")
        means = model.posterior(*model.factors).mean

    figure = Figure(figsize=(8, 2.4), layout="constrained")
    figure.suptitle("The posterior mean of each factor")
    for axes, factor in zip(figure.subplots(2, FACTORS // 2).flat, means, strict=True):
        axes.imshow(factor.view(8, 8), cmap="gray_r")
        axes.set_axis_off()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
