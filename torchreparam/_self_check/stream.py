"""The random stream of csrc/math/, stated again in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchreparam._ops.engine.philox import uniforms_at, words_at

_WORD = 2**32 - 1


def _philox(key: Tensor, count: int, stream: int) -> list[Tensor]:
    """The four words of each of the first `count` counters."""
    return words_at(key.cpu(), torch.arange(count), stream)


def words(key: Tensor, count: int) -> Tensor:
    """In the order of the draws that are made of them. `count` is a multiple of 64."""
    return torch.stack([each.view(-1, 16) for each in _philox(key, count // 4, 0)], 1).flatten()


def uniforms(key: Tensor, count: int) -> Tensor:
    return uniforms_at(key.cpu(), torch.arange(count))


def noise(key: Tensor, count: int, in_double: bool, stream: int = 0) -> Tensor:
    """In float64. The kernels round the uniform of a float32 draw before they take its log."""
    block = 32 if in_double else 64
    words = _philox(key, -(-count // block) * 16, stream)
    draws = []
    for pair in range(1 if in_double else 2):
        last = words[3 if in_double else 2 * pair + 1]
        turn = _signed(last << 1 & _WORD) / 2**31
        if in_double:
            radial = (words[0].double() + (words[1].double() + 0.5) / 2**32) / 2**32
            turn = turn / 2**32 + (_signed(words[2]) + 0.5) / 2**31
        else:
            radial = ((words[2 * pair].double() + 0.5) / 2**32).float().double()
        angle = turn * math.pi / 2
        radius = (-2 * radial.log()).sqrt() * (1 - 2 * (last >> 31))
        draws += [radius * angle.cos(), radius * angle.sin()]
    return torch.stack([each.view(-1, 16) for each in draws], 1).flatten()[:count]


def signed_uniforms(key: Tensor, count: int, in_double: bool) -> Tensor:
    words = _philox(key, -(-count // (32 if in_double else 64)) * 16, 0)
    draws = []
    for j in range(0, 4, 2 if in_double else 1):
        fraction = (words[j + 1].double() + 0.5) / 2**32 if in_double else 0.5
        size = ((words[j] & 0x7FFFFFFF).double() + fraction) / 2**31
        draws.append((size if in_double else size.float().double()) * (1 - 2 * (words[j] >> 31)))
    return torch.stack([each.view(-1, 16) for each in draws], 1).flatten()[:count]


def relative_logs(key: Tensor, concentration: Tensor) -> Tensor:
    """Of Gamma draws from a vector of concentrations, in float64."""
    a, in_double = concentration.double(), concentration.dtype == torch.float64
    d, found = a + (a < 1) - 1 / 3, torch.full_like(a, math.inf)
    # With these blocks, the draws of counter i are row i.
    count, width, third = -(-len(a) // 16) * 16, 2 if in_double else 4, torch.tensor([0, 0, 1, 0])

    def by_counter(kind: Callable[[Tensor, int, bool], Tensor], number: int) -> Tensor:
        drawn = kind(key.cpu() ^ third * number, count * width, in_double)
        return drawn.view(-1, width, 16).transpose(0, 1).reshape(width, -1)[:, : len(a)]

    for attempt in range(20):
        z = by_counter(noise, attempt * (1 + in_double))[0]
        signed = by_counter(signed_uniforms, attempt * (1 + in_double) + in_double)[-2:]
        to_accept, to_shrink = torch.where(signed > 0, (signed / 2).log(), (signed / 2).log1p())
        cube = (1 + z / (9 * d).sqrt()) ** 3
        is_accepted = to_accept <= z * z / 2 + d * (1 - cube + cube.log())
        t = (d * cube / a).log() + (a < 1) * to_shrink / a
        found = torch.where(is_accepted & (found == math.inf), t, found)
    return found


#: By the kind of noise.
KINDS = (noise, signed_uniforms)


def _signed(word: Tensor) -> Tensor:
    return (word - (word >> 31 << 32)).double()
