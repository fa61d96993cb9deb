"""The Bernoulli's ops in plain torch. The twins are in csrc/math/families/bernoulli.h."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.chance import Chance
from torchreparam._ops.engine.domains import BOOLEAN, CHANCE
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.noise import SIGNED_UNIFORM


class _Bernoulli:
    def sample(self, noise: Tensor, probs: Chance) -> tuple[Tensor]:
        is_one_common = probs.is_one_common()
        from_rare_end = torch.where(is_one_common, -noise, noise)
        is_rare = (from_rare_end > 0) & (from_rare_end <= 2 * probs.rare())
        return ((is_rare ^ is_one_common).to(noise.dtype),)

    def sample_and_log_prob(
        self, noise: Tensor, probs: Chance, *, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        (value,) = self.sample(noise, probs)
        return value.clone(), *self.log_prob(value, probs, dtype=dtype)  # the caller may edit it

    def log_prob(self, value: Tensor, probs: Chance, *, dtype: torch.dtype) -> tuple[Tensor]:
        outcomes = probs.outcomes(dtype)
        return (outcomes.log_common - outcomes.times_gap(outcomes.rare_part(value)),)

    def entropy(self, probs: Chance) -> tuple[Tensor]:
        outcomes = probs.outcomes()
        return (outcomes.times_gap(probs.rare()) - outcomes.log_common,)

    def kl(self, p_probs: Chance, q_probs: Chance) -> tuple[Tensor]:
        p, q, rare = p_probs.outcomes(), q_probs.outcomes(), p_probs.rare()
        on_rare = torch.where(p.is_one_common ^ q.is_one_common, 1 - rare, rare)
        is_infinite = q_probs.is_certain() & (on_rare > 0)
        of_gaps = q.times_gap(on_rare.masked_fill(is_infinite, 0)) - p.times_gap(rare)
        return (((p.log_common - q.log_common) + of_gaps).masked_fill(is_infinite, math.inf),)


OPS = FamilyOps("bernoulli", _Bernoulli(), {"probs": CHANCE}, SIGNED_UNIFORM, BOOLEAN)
