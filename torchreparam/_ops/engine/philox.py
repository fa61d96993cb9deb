"""Philox4x32-10 in plain torch, as in csrc/math/random/philox.h. It suits a few numbers a row."""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def words_at(key: Tensor, counters: Tensor, stream: int = 0) -> list[Tensor]:
    """The four words of each int64 counter."""
    key0, key1, third, fourth = key.unbind()
    x = [counters & _WORD, counters >> 32, third, fourth + stream & _WORD]
    for _ in range(10):
        (a_high, a_low), (b_high, b_low) = _multiply(x[0], 0xD2511F53), _multiply(x[2], 0xCD9E8D57)
        x = [b_high ^ x[1] ^ key0, b_low, a_high ^ x[3] ^ key1, a_low]
        key0, key1 = key0 + 0x9E3779B9 & _WORD, key1 + 0xBB67AE85 & _WORD
    return x


def uniforms_at(key: Tensor, positions: Tensor) -> Tensor:
    """Those from which the kernels draw the classes at these positions of their result."""
    words = words_at(key, positions)
    return ((words[0] << 20 | words[1] >> 12).to(torch.float64) + 0.5) / 2**52


def _multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """The high and the low word of the product, in halves so that no int64 overflows."""
    lower = word * (factor & 0xFFFF)
    upper = word * (factor >> 16) + (lower >> 16)
    return upper >> 16, (upper & 0xFFFF) << 16 | lower & 0xFFFF
