"""The scores of tokens from a model's last layer. Pickles name its result's class by this file."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreparam._frame.arguments import FLOATS, broadcasts_to, check_same_device, moved
from torchreparam._frame.row_options import inverse, read_temperature
from torchreparam._frame.row_values import as_index, where_ignored
from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.shards import beside
from torchreparam._ops.rows import linear
from torchreparam._ops.rows.categorical import checked_classes
from torchreparam._ops.rows.row import Rows


class Scores(NamedTuple):
    log_prob: Tensor
    entropy: Tensor


def linear_log_prob_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
) -> Scores:
    """A Categorical's scores of the logits `F.linear(hidden, weight, bias)`, which never exist
    whole, in backward either.

    `softcap` makes them `softcap * tanh(logits / softcap)`, and then the temperature divides them.
    `hidden` is of shape `(*batch, features)`. `value` and both results are of shape `batch`, and
    the results are at least float32. Where `value` is `ignore_index`, they are 0, and that row of
    `hidden` is not read.

    >>> hidden, weight = torch.zeros(2, 8), torch.randn(4, 8)
    >>> linear_log_prob_and_entropy(hidden, weight, torch.tensor([3, -100]), ignore_index=-100)
    Scores(log_prob=tensor([-1.3863,  0.0000]), entropy=tensor([1.3863, 0.0000]))
    """
    _check_layer(hidden, weight, bias)
    _check_softcap(softcap)
    index, counts, batch = as_index(value), None, hidden.shape[:-1]
    if not broadcasts_to(index.shape, batch):
        raise ValueError(
            f"value of shape {tuple(index.shape)} does not broadcast to the batch shape of hidden, "
            f"{tuple(batch)}"
        )
    check_same_device(value=index, hidden=hidden)
    index = moved(index, hidden.device).expand(batch)
    if ignore_index is not None:
        counts = ~moved(where_ignored(value, ignore_index), hidden.device).expand(batch)
        index = torch.where(counts, index, 0)
        counts = beside(counts, hidden)
    index, dtype = checked_classes(index, weight.shape[0]), _dtype_of_products(hidden, weight, bias)

    temperature, is_greedy = read_temperature(temperature, Rows(hidden, True), validates=False)
    if softcap is not None:
        softcap = float(softcap)
        temperature = temperature / softcap
    scale = _scale(temperature, hidden, dtype)
    layer = linear.Layer(hidden, weight, bias, scale, index, counts, softcap, dtype)
    log_prob, entropy, *likeliest = linear.scores(layer, is_greedy is not False)

    if likeliest:
        is_set = entropy == entropy  # a row with NaN keeps it
        is_set = is_set & is_greedy.squeeze(-1) if isinstance(is_greedy, Tensor) else is_set
        is_other = ~(likeliest[0] == beside(index, likeliest[0]))  # torch 2.11 can't shard !=
        log_prob = log_prob.masked_fill(is_set, 0).masked_fill(is_set & is_other, -math.inf)
        entropy = entropy.masked_fill(is_set, 0)
    if counts is not None:
        counts = beside(counts, log_prob)
        log_prob, entropy = torch.where(counts, log_prob, 0.0), torch.where(counts, entropy, 0.0)
    return Scores(log_prob, entropy)


def _check_layer(hidden: Any, weight: Any, bias: Any) -> None:
    given = {"hidden": hidden, "weight": weight, **({} if bias is None else {"bias": bias})}
    for name, each in given.items():
        if not (isinstance(each, Tensor) and each.dtype in FLOATS):
            found = each.dtype if isinstance(each, Tensor) else type(each).__name__
            raise TypeError(f"{name} must be a floating-point Tensor, not {found}")
    if hidden.dim() == 0:
        raise ValueError("hidden must have a last dimension, for its features")
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have a row of {hidden.shape[-1]} features, as hidden does, for each of "
            f"at least one class, but has shape {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    check_same_device(**given)


def _check_softcap(softcap: Any) -> None:
    if softcap is None:
        return
    if isinstance(softcap, bool) or not isinstance(softcap, numbers.Real):
        raise TypeError(f"softcap must be a number or None, not {type(softcap).__name__}")
    if not 1e-30 <= float(softcap) <= 1e30:
        raise ValueError(f"softcap must be from 1e-30 to 1e30, but is {softcap}")


def _dtype_of_products(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    dtype, device = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    dtype = dtype if bias is None else torch.promote_types(dtype, bias.dtype)
    if dtype != torch.float64 and not hidden.is_meta and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def _scale(temperature: float | Tensor, hidden: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A tensor, so that a number which changes from call to call is an input of the program."""
    if not isinstance(temperature, Tensor) and temperature == 1:
        return None
    scale = inverse(temperature, torch.finfo(torch.promote_types(dtype, torch.float32)))
    if isinstance(scale, Tensor):
        return scale
    return hidden.new_ones(1, dtype=widest_dtype(hidden)) * scale
