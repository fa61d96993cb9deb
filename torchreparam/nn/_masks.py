"""Keeps a learned class that has probability 0 masked, and its parameter finite.

Weight decay turns `-inf` into NaN, so a masked class is stored as a huge finite number, the floor
of its dtype. A cast would take that out of range, and enough decay would shrink it to nothing, so
both put it back on the floor.
"""

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchreparam._ops.engine import validate


def floor(dtype: torch.dtype) -> float:
    """An optimizer can square it in float32, and a logit can be taken from it in float16."""
    return max(-1e18, torch.finfo(dtype).min / 2)


def is_near_floor(raw: Tensor) -> Tensor:
    """There is room for a step of decay. Logits of -1e4 and `finfo.min` are left as numbers."""
    level = floor(raw.dtype)
    return (raw < level / 3) & (raw > level * 1.5)


def floored(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in `dtype`. What was masked, or is too low for that dtype, is on its floor."""
    cast = raw.detach().to(dtype)
    return cast.masked_fill(is_near_floor(raw) | cast.isneginf(), floor(dtype))


def has_mask(raw: Tensor) -> bool:
    if type(raw) not in (Tensor, torch.nn.Parameter) or validate.is_abstract(raw):
        return False
    return bool((is_near_floor(raw) | raw.isneginf()).any())


def keep_on_floor(parameter: Tensor) -> RemovableHandle:
    """Undoes the last step's decay whenever the parameter gets a gradient."""
    was_learning = parameter.requires_grad
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad_(True)  # A frozen tensor takes no hook, and may be thawed later.
        handle = parameter.register_post_accumulate_grad_hook(_sink)
        parameter.requires_grad_(was_learning)
    return handle


def _sink(parameter: Tensor) -> None:
    # No probability changes, so a graph that has saved the parameter need not hear of the edit.
    raw = parameter.data
    raw.masked_fill_(is_near_floor(raw), floor(raw.dtype))
