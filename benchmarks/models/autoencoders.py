"""A VAE with a Normal latent, and an autoencoder with a codebook."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributions as td
from torch.nn import functional

import torchreparam as tr
from benchmarks.models.model import Draws, Model, training
from benchmarks.workload import Step

CODES, TAU = 2048, 0.5


def vae(draws: Draws) -> Step:
    """784-400-20 and back, on 128 binary images."""
    encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
    decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
    images = (torch.rand(128, 784) < 0.15).float()

    def loss() -> Tensor:
        latent, kl = draws(*encoder(images).chunk(2, -1))
        logits = decoder(latent)
        misfit = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        return (misfit + kl) / len(images)

    return training([*encoder.parameters(), *decoder.parameters()], loss, 1e-3)


_OUR_PRIOR, _TORCH_PRIOR = tr.Normal(0.0, 1.0), td.Normal(0.0, 1.0)


def _our_latent(loc: Tensor, log_scale: Tensor) -> Sequence[Tensor]:
    q = tr.Normal(loc, log_scale=log_scale, validate_args=False)
    return q.rsample(), tr.kl_divergence(q, _OUR_PRIOR).sum()


def _written_latent(loc: Tensor, log_scale: Tensor) -> Sequence[Tensor]:
    q = td.Normal(loc, log_scale.exp())
    return q.rsample(), td.kl_divergence(q, _TORCH_PRIOR).sum()


def _careful_latent(loc: Tensor, log_scale: Tensor) -> Sequence[Tensor]:
    scale = log_scale.exp()
    kl = 0.5 * ((scale.square() + loc.square()).sum() - loc.numel()) - log_scale.sum()
    return torch.addcmul(loc, scale, torch.randn_like(loc)), kl


def gumbel_autoencoder(draws: Draws) -> Step:
    """Each 4 × 4 patch of 16 colour images of 32 × 32 is one of 2,048 codes of 64 features."""
    encoder = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, CODES))
    decoder = nn.Sequential(nn.Linear(CODES, 64, bias=False), nn.ReLU(), nn.Linear(64, 48))
    patches = torch.rand(16 * 64, 48)

    def loss() -> Tensor:
        codes, entropy = draws(encoder(patches))
        kl = math.log(CODES) - entropy.mean()  # to a uniform prior
        return functional.mse_loss(decoder(codes), patches) + 0.01 * kl

    return training([*encoder.parameters(), *decoder.parameters()], loss, 1e-4)


def _codes(library: Any, relax: Any, validates: bool, logits: Tensor) -> Sequence[Tensor]:
    return relax(logits, TAU), library.Categorical(None, logits, validates).entropy()


def _careful_codes(logits: Tensor) -> Sequence[Tensor]:
    uniform = torch.rand_like(logits).clamp_(min=torch.finfo(logits.dtype).tiny)
    codes = (logits - uniform.log_().neg_().log_()).div_(TAU).softmax(-1)
    logs = logits.log_softmax(-1)
    return codes, -(logs.exp() * logs).sum(-1)


MODELS = [
    Model(
        gumbel_autoencoder,
        partial(_codes, tr, tr.gumbel_softmax, False),
        partial(_codes, td, functional.gumbel_softmax, True),
        _careful_codes,
        target=2.5,
    ),
    Model(vae, _our_latent, _written_latent, _careful_latent, target=None),
]
