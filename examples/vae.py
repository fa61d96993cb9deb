"""A variational autoencoder on scikit-learn's digits. Needs `pip install ".[examples]"`."""

from typing import Any

import digits
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchreparam as tr

LATENT = 8


class VAE(nn.Module):
    def __init__(self, on_torch: bool) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 128), nn.ReLU(), nn.Linear(128, 64))
        self.library: Any = torch.distributions if on_torch else tr
        self.prior = self.library.Independent(self.library.Normal(torch.zeros(LATENT), 1.0), 1)

    def elbo(self, images: Tensor, draws: int = 1) -> Tensor:
        loc, log_scale = self.encoder(images).chunk(2, -1)
        if self.library is tr:
            normal: Any = tr.Normal(loc, log_scale=log_scale)
        else:
            normal = torch.distributions.Normal(loc, log_scale.exp())
        posterior = self.library.Independent(normal, 1)
        logits = self.decoder(posterior.rsample((draws,)))
        misfit = nn.functional.binary_cross_entropy_with_logits(
            logits, images.expand_as(logits), reduction="none"
        )
        return -misfit.sum(-1).mean() - self.library.kl_divergence(posterior, self.prior).mean()


def main() -> None:
    options = digits.parser(__doc__, "vae.png", epochs=100).parse_args()
    torch.manual_seed(options.seed)
    (images, _), (held_out, _) = digits.load()
    model = VAE(options.torch)
    history = digits.train(model, lambda batch: -model.elbo(batch), (images,), options.epochs, 3e-3)
    with torch.no_grad():
        print(f"held-out ELBO {model.elbo(held_out, draws=100).item():.3f}")
        dreams = model.decoder(model.prior.sample((64,))).sigmoid()

    figure = Figure(figsize=(9, 4), layout="constrained")
    curve, sheet = figure.subplots(1, 2)
    curve.plot([-loss for loss in history])
    curve.set(xlabel="epoch", ylabel="training ELBO, nats an image")
    framed = nn.functional.pad(dreams.view(8, 8, 8, 8), (1, 1, 1, 1))
    sheet.imshow(framed.transpose(1, 2).reshape(80, 80).numpy(), cmap="gray_r")
    sheet.set(title="decoded draws from the prior", xticks=[], yticks=[])
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
