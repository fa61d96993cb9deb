"""The table of elementwise ops that test_ops.py runs. A new op is one more row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import distributions as td

import torchreparam as tr


@dataclass(frozen=True)
class Row:
    name: str
    #: One letter for each argument: r for any real, s for a scale or a log_scale.
    kinds: str
    #: (form, sample_shape, *arguments) -> outputs. `form` is "scale" or "log_scale".
    ours: Callable
    #: (noise, *arguments) -> outputs, from torch's own classes, with scales as scales.
    reference: Callable
    draws: bool = False
    #: The op stops a gradient on purpose, so finite differences don't apply.
    detaches: bool = False


def normal(form, loc, spread):
    return tr.Normal(loc, **{form: spread})


def pathwise(noise, loc, scale):
    value = loc + scale * noise
    return value, td.Normal(loc, scale).log_prob(value)


def score(noise, loc, scale):
    value = (loc + scale * noise).detach()
    return value, td.Normal(loc, scale).log_prob(value)


ROWS = [
    Row(
        "rsample",
        "rs",
        lambda form, shape, *args: (normal(form, *args).rsample(shape),),
        lambda *args: pathwise(*args)[:1],
        draws=True,
    ),
    Row(
        "rsample_and_log_prob",
        "rs",
        lambda form, shape, *args: normal(form, *args).rsample_and_log_prob(shape),
        pathwise,
        draws=True,
    ),
    Row(
        "sample_and_log_prob",
        "rs",
        lambda form, shape, *args: normal(form, *args).sample_and_log_prob(shape),
        score,
        draws=True,
        detaches=True,
    ),
    Row(
        "log_prob",
        "rsr",
        lambda form, shape, loc, spread, value: (normal(form, loc, spread).log_prob(value),),
        lambda noise, loc, scale, value: (td.Normal(loc, scale).log_prob(value),),
    ),
    Row(
        "entropy",
        "rs",
        lambda form, shape, *args: (normal(form, *args).entropy(),),
        lambda noise, *args: (td.Normal(*args).entropy(),),
    ),
]


def make_argument(kind, form, shape, dtype):
    if kind == "r":
        return torch.randn(shape).to(dtype)
    scale = torch.rand(shape) * 1.5 + 0.5
    return (scale.log() if form == "log_scale" else scale).to(dtype)
