"""A kept set: bools over the classes, or the kernels' int32 words, with a bit for each class."""

import torch
from torch import Tensor

WORD = 32


def is_packed(kept: Tensor) -> bool:
    return kept.dtype != torch.bool


def words_for(classes: int) -> int:
    return (classes + WORD - 1) // WORD


def bits_of(words: Tensor) -> Tensor:
    """Bools, in a new last dimension."""
    places = torch.arange(WORD, dtype=words.dtype, device=words.device)
    return (words.unsqueeze(-1) >> places & 1).bool()


def as_bools(kept: Tensor, classes: int) -> Tensor:
    return bits_of(kept).flatten(-2)[..., :classes] if is_packed(kept) else kept


def first_of(words: Tensor) -> Tensor:
    """Each row's lowest class, or 0 if it has none."""
    word = (words != 0).byte().argmax(-1, keepdim=True)
    return (word * WORD + bits_of(words.gather(-1, word)).byte().argmax(-1)).squeeze(-1)


def listed(words: Tensor) -> Tensor:
    """Each row's classes, from the lowest, padded with -1. It unpacks no word that is 0."""
    table = words.reshape(-1, words.shape[-1])
    row, word = table.nonzero(as_tuple=True)
    at, bit = bits_of(table[row, word]).nonzero(as_tuple=True)
    row = row[at]
    counts = row.bincount(minlength=len(table))
    width = int(counts.max()) if len(table) else 0
    place = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    found = row.new_full((len(table), width), -1).index_put_((row, place), word[at] * WORD + bit)
    return found.view(*words.shape[:-1], width)
