"""The kinds of argument that ops take, and the forms in which a positive one may come."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import torchreparam as tr

# The range of each kind of argument but r, which is any real.
RANGES = {
    "s": (0.5, 2.0),  # a scale
    "t": (0.3, 0.6),  # a scale that keeps a draw's exp or tanh moderate
    "w": (1.0, 2.0),  # a scale that keeps the bounds below from being far out in a tail
    "k": (3.0, 4.0),  # a concentration whose draws don't underflow in float16
    "c": (-0.5, 0.5),  # a loc that does so
    "l": (-2.0, -1.0),  # a lower bound
    "h": (1.0, 3.0),  # an upper bound
    "v": (-0.75, 0.75),  # a value between those
    "p": (0.1, 0.75),  # a probability, or a soft target
    "x": (0.5, 2.0),  # a positive value
}
SCALES = "stwk"


class Form(NamedTuple):
    #: From a raw tensor: what our classes take, and the same scale made by hand.
    given: Callable
    by_hand: Callable
    #: The raw tensor of a scale, but for any clamp.
    raw: Callable


def clamp_by_hand(raw, low, high):
    """With a gradient on each bound, which `torch.clamp` lacks from 2.14 on."""
    raw = raw if low is None else raw.masked_fill(raw < low, low)
    return raw if high is None else raw.masked_fill(raw > high, high)


def _exp(factor, clamps):
    def form(low, high):
        # A quarter of the range is beyond each bound. Every dtype holds them, and so meets them.
        quartiles = (3 * low + high) / 4, (low + 3 * high) / 4
        bounds = sorted(round(math.log(each) / factor * 32) / 32 for each in quartiles)
        clamp = tuple(each if used else None for each, used in zip(bounds, clamps, strict=True))
        return Form(
            lambda raw: tr.Exp(raw, factor=factor, clamp=clamp),
            lambda raw: (factor * clamp_by_hand(raw, *clamp)).exp(),
            lambda scale: scale.log() / factor,
        )

    return form


def _softplus(floor):
    return lambda *_: Form(
        lambda raw: tr.Softplus(raw, floor=floor),
        lambda raw: floor + raw.exp().log1p(),
        lambda scale: (scale - floor).expm1().log(),
    )


_PLAIN = Form(*[lambda raw: raw] * 3)
_OF_A_RANGE = {
    "scale": lambda *_: _PLAIN,
    "log_scale": lambda *_: Form(tr.Exp, torch.exp, torch.log),
    "log_variance": _exp(0.5, (True, True)),
    "softplus": _softplus(0.0),
    "log_rate": _exp(-1.0, (False, True)),
    "floored_softplus": _softplus(0.2),
}
FORMS = list(_OF_A_RANGE)
_MADE = {kind: {form: _OF_A_RANGE[form](*RANGES[kind]) for form in FORMS} for kind in SCALES}


def form_of(kind, form):
    """An argument that is no scale comes as it is."""
    return _MADE[kind][form] if kind in SCALES else _PLAIN


def make_argument(kind, form, shape, dtype):
    if kind == "r":
        return torch.randn(shape).to(dtype)
    return form_of(kind, form).raw(torch.empty(shape).uniform_(*RANGES[kind])).to(dtype)
