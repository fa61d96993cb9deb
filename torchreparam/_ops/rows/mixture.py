"""The log-prob of a mixture, from its weights and its components' log-probs."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward, can_look
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.validate import lies_within
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._backend import ROWS

# If a row's exponentials sum to within such a factor of 1, its maximum need not be found, which
# for a short row takes longer than they do. Large logits would cost the log-probs their digits.
_LOGITS_REACH, _JOINT_REACH = 2.0**16, 2.0**64


def log_prob(log_probs: Tensor, weights: Rows) -> Tensor:
    """log Σ w(k) p(k), in the dtype of `log_probs`, which is a working one."""
    weights.require_no_negative_weight()
    rows = weights.to(log_probs.dtype).plain()
    logits = rows.tensor if rows.is_logits else by_row(_logits_of, [rows])[0]
    kernels = kernels_for(log_probs, logits, part=ROWS)
    if kernels is None or logits.shape[-1] > kernels.most_components:
        return _BY_HAND(_formula, [log_probs, logits])[0].squeeze(-1)
    if log_probs.shape != logits.shape:
        log_probs, logits = torch.broadcast_tensors(log_probs, logits)
    return kernels.mixture_log_prob(log_probs, logits)


def _logits_of(weights: Rows) -> list[Tensor]:
    """A weight of 0 is a masked class, and has a gradient of 0. There is no floor."""
    relative = weights.relative(weights.working)
    is_zero = relative == 0
    return [relative.masked_fill(is_zero, 1).log().masked_fill(is_zero, -math.inf)]


def _formula(log_probs: Tensor, logits: Tensor) -> list[Tensor]:
    return [_joint(log_probs, logits.log_softmax(-1)).logsumexp(-1, keepdim=True)]


def _joint(log_probs: Tensor, logits: Tensor) -> Tensor:
    """A component with no weight does not count, even if its log-prob is NaN or +inf."""
    return torch.where(logits == -math.inf, -math.inf, log_probs + logits)


def _by_hand(log_probs: Tensor, logits: Tensor) -> Forward:
    prior = _exponentials_within(logits, _LOGITS_REACH)
    if prior is None:
        logits = logits - logits.amax(-1, keepdim=True)
        prior = _exponentials(logits)
    posterior = _exponentials_within(log_probs + logits, _JOINT_REACH)
    if posterior is not None:
        return [(posterior[1] / prior[1]).log_()], (*prior, *posterior)
    joint = _joint(log_probs, logits)
    largest = joint.amax(-1, keepdim=True).nan_to_num_(0.0, 0.0, 0.0)
    posterior = _exponentials(joint.sub_(largest))
    return [(posterior[1] / prior[1]).log_().add_(largest)], (*prior, *posterior)


def _exponentials(logs: Tensor) -> tuple[Tensor, Tensor]:
    """And each row's total. On a CPU, torch's `exp2` is the faster."""
    weights = (logs * math.log2(math.e)).exp2_()
    return weights, weights.sum(-1, keepdim=True)


def _exponentials_within(logs: Tensor, reach: float) -> tuple[Tensor, Tensor] | None:
    if not can_look(logs):
        return None
    found = _exponentials(logs)
    return found if lies_within(found[1], 1 / reach, reach) else None


def _backward(
    gradient: Tensor, prior: Tensor, prior_total: Tensor, posterior: Tensor, total: Tensor
) -> Backward:
    shares = posterior * (gradient / total)
    return lambda: shares, lambda: torch.addcmul(shares, prior, gradient / prior_total, value=-1)


_BY_HAND = ByHand(_by_hand, [_backward], in_rows=True)
FORMULAS["mixture"] = lambda *given: [by_row(_formula, given)[0].squeeze(-1)]
