"""Refuses to read a moving average in a forward pass that a checkpoint runs again.

The rerun would need the average that its own first run saw, and nothing says which call that was.
"""

import traceback

import torch
from torch import Tensor

from torchreparam._ops.engine.library import library
from torchreparam._runtime._torch_private import is_exporting, is_in_backward

_MESSAGE = (
    "a MovingAverage was called again in the backward pass, as it is inside a checkpoint. Its "
    "average has moved since the forward pass, so the gradient would be wrong: return the cost and "
    "the log-probs from the checkpoint, and call reinforce outside it"
)


def refuse_rerun() -> None:
    """A gradient hook also runs in the backward pass, but is no rerun, and has gradients off."""
    if torch.compiler.is_compiling() or not is_in_backward():
        return
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if torch.is_grad_enabled() or "torch.utils.checkpoint" in callers:
        raise RuntimeError(_MESSAGE)


def read_once(average: Tensor) -> Tensor:
    """A copy. Compiled code runs none of our Python, so it gets the check as an op."""
    if torch.compiler.is_compiling() and not is_exporting():
        return torch.ops.torchreparam.read_once(average)
    return average.clone()


def _checked_copy(average: Tensor) -> Tensor:
    if is_in_backward():
        raise RuntimeError(_MESSAGE)
    return average.clone()


library.define("read_once(Tensor average) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
library.impl("read_once", _checked_copy, "CompositeExplicitAutograd")
library.impl("read_once", torch.empty_like, "Meta")
