"""The rule that `kl_divergence` follows for two Categoricals, of which one or both are ours."""

import math
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame.arguments import check_same_device, common_shape
from torchreparam._ops.rows import categorical_kl as ops
from torchreparam._ops.rows.row import Rows
from torchreparam.distributions._categorical import Categorical
from torchreparam.distributions._kl import register

_TorchCategorical = torch.distributions.Categorical


def _kl_categorical(p: _TorchCategorical, q: _TorchCategorical) -> Tensor:
    """Σ p(k) (log p(k) - log q(k)), over the classes that are not masked in p."""
    p_rows, q_rows = _rows_of(p), _rows_of(q)
    p_classes, q_classes = p_rows.tensor.shape[-1], q_rows.tensor.shape[-1]
    if p_classes != q_classes:
        raise RuntimeError(
            f"p and q must have the same number of classes, but have {p_classes} and {q_classes}"
        )
    check_same_device(p=p_rows.tensor, q=q_rows.tensor)
    shape = common_shape(p=p.batch_shape, q=q.batch_shape)
    kl = ops.kl(p_rows, q_rows)
    return kl if kl.shape == shape else kl.expand(shape).clone()


def _rows_of(distribution: _TorchCategorical) -> Rows:
    if isinstance(distribution, Categorical):
        distribution._bypass(uses_probs=True)
        return distribution._held()
    made: dict[str, Any] = distribution.__dict__
    if "probs" in made and made["probs"] is made.get("_param"):
        return Rows(distribution.probs, False)
    logits = distribution.logits
    if "probs" in made and logits._base is not None:
        # torch's `expand` forgets which one was given, and logits made from probs hide the zeros.
        logits = logits.masked_fill(made["probs"] == 0, -math.inf)
    return Rows(logits, True)


register(Categorical, _TorchCategorical, _kl_categorical)
