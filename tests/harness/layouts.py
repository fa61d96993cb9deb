"""Tensors as people really have them: each function gives the same values, laid out another way."""

import torch

LAYOUTS = {
    "half of a chunk": lambda x: torch.cat([x, x], -1).chunk(2, -1)[1],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced with a step": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset from alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "lazily negated": lambda x: torch._neg_view(-x),
}
