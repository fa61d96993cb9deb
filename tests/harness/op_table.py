"""The table of elementwise ops that test_ops.py runs. A new op is one more row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import distributions as td

import torchreparam as tr


@dataclass(frozen=True)
class Row:
    name: str
    #: One letter for each argument: r for any real, s or t for a scale or a log_scale, p for a
    #: scale in either form, c for a central loc, l and h for bounds, and v for a value inside them.
    kinds: str
    #: (form, sample_shape, *arguments) -> outputs. `form` is "scale" or "log_scale".
    ours: Callable
    #: (noise, *arguments) -> outputs, from torch's own classes, with scales as scales.
    reference: Callable
    draws: bool = False
    #: The op stops a gradient on purpose, so finite differences don't apply.
    detaches: bool = False
    #: The last output is summed over the last dimension, if the arguments have one.
    sums: bool = False
    #: The log-prob's gradient goes by way of the draw, and so is rounded to the draw's dtype.
    through_draw: bool = False


def normal(form, loc, spread):
    return tr.Normal(loc, **{form: spread})


def pathwise(noise, loc, scale):
    value = loc + scale * noise
    return value, td.Normal(loc, scale).log_prob(value)


def score(noise, loc, scale):
    value = (loc + scale * noise).detach()
    return value, td.Normal(loc, scale).log_prob(value)


def path_only(noise, loc, scale):
    value = loc + scale * noise
    return value, td.Normal(loc.detach(), scale.detach()).log_prob(value)


def kl(noise, p_loc, p_scale, q_loc, q_scale):
    return (td.kl_divergence(td.Normal(p_loc, p_scale), td.Normal(q_loc, q_scale)),)


def tanh_normal(form, loc, spread, low, high):
    return tr.TanhNormal(loc, **{form: spread}, low=low, high=high)


def squashed(loc, scale, low, high):
    to_bounds = td.AffineTransform((low + high) / 2, (high - low) / 2)
    transforms = [td.TanhTransform(), to_bounds]
    return td.TransformedDistribution(td.Normal(loc, scale), transforms, validate_args=False)


def tanh_draw(through_value, through_parameters):
    """Not by `squashed`, whose atanh of a rounded value loses more digits than is allowed here.

    test_objectives.py compares the draws' log-probs with that one too.
    """

    def reference(noise, *parameters):
        def held(live):
            return [each if live else each.detach() for each in parameters]

        loc, scale, low, high = held(through_value)
        u = loc + scale * noise
        value = low + (high - low) * (u.tanh() + 1) / 2
        if through_value and through_parameters:
            log_slope = td.TanhTransform().log_abs_det_jacobian(u, None) + ((high - low) / 2).log()
            return value, td.Normal(0 * u, 1).log_prob(noise) - scale.log() - log_slope
        loc, scale, bottom, top = held(through_parameters)
        below = (low - bottom) + (high - low) * (2 * u).sigmoid()
        above = (top - high) + (high - low) * (-2 * u).sigmoid()
        log_slope = (2 * below * above / (top - bottom)).log()
        return value, td.Normal(loc, scale).log_prob((below / above).log() / 2) - log_slope

    return reference


def summed(distribution):
    return tr.Independent(distribution, min(len(distribution.batch_shape), 1))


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
    Row(
        "path_only",
        "rs",
        lambda form, shape, *args: normal(form, *args).rsample_and_log_prob(shape, path_only=True),
        path_only,
        draws=True,
        detaches=True,
        through_draw=True,
    ),
    Row(
        "kl",
        "rsrs",
        lambda form, shape, *args: (
            tr.kl_divergence(normal(form, *args[:2]), normal(form, *args[2:])),
        ),
        kl,
    ),
    Row(
        "kl_to_a_scale",
        "rsrp",
        lambda form, shape, *args: (
            tr.kl_divergence(normal(form, *args[:2]), tr.Normal(*args[2:])),
        ),
        kl,
    ),
    Row(
        "kl_from_a_scale",
        "rprs",
        lambda form, shape, *args: (
            tr.kl_divergence(tr.Normal(*args[:2]), normal(form, *args[2:])),
        ),
        kl,
    ),
    Row(
        "tanh_rsample",
        "rtlh",
        lambda form, shape, *args: (tanh_normal(form, *args).rsample(shape),),
        lambda *args: tanh_draw(True, True)(*args)[:1],
        draws=True,
    ),
    Row(
        "tanh_rsample_and_log_prob",
        "rtlh",
        lambda form, shape, *args: tanh_normal(form, *args).rsample_and_log_prob(shape),
        tanh_draw(True, True),
        draws=True,
    ),
    Row(
        "tanh_sample_and_log_prob",
        "ctlh",
        lambda form, shape, *args: tanh_normal(form, *args).sample_and_log_prob(shape),
        tanh_draw(False, True),
        draws=True,
        detaches=True,
    ),
    Row(
        "tanh_path_only",
        "ctlh",
        lambda form, shape, *args: tanh_normal(form, *args).rsample_and_log_prob(
            shape, path_only=True
        ),
        tanh_draw(True, False),
        draws=True,
        detaches=True,
        through_draw=True,
    ),
    Row(
        "tanh_log_prob",
        "rslhv",
        lambda form, shape, *args: (tanh_normal(form, *args[:4]).log_prob(args[4]),),
        lambda noise, *args: (squashed(*args[:4]).log_prob(args[4]),),
    ),
    Row(
        "summed_rsample_and_log_prob",
        "rs",
        lambda form, shape, *args: summed(normal(form, *args)).rsample_and_log_prob(shape),
        pathwise,
        draws=True,
        sums=True,
    ),
    Row(
        "summed_tanh_rsample_and_log_prob",
        "rtlh",
        lambda form, shape, *args: summed(tanh_normal(form, *args)).rsample_and_log_prob(shape),
        tanh_draw(True, True),
        draws=True,
        sums=True,
    ),
    Row(
        "summed_entropy",
        "rs",
        lambda form, shape, *args: (summed(normal(form, *args)).entropy(),),
        lambda noise, *args: (td.Normal(*args).entropy(),),
        sums=True,
    ),
]

# The range of each kind of argument but r. The scales are s, t and p.
RANGES = {
    "s": (0.5, 2.0),
    "t": (0.3, 0.6),
    "p": (0.5, 2.0),
    "c": (-0.5, 0.5),
    "l": (-2.0, -1.0),
    "h": (1.0, 3.0),
    "v": (-0.75, 0.75),
}


def is_log(kind, form):
    return kind in "st" and form == "log_scale"


def make_argument(kind, form, shape, dtype):
    if kind == "r":
        return torch.randn(shape).to(dtype)
    argument = torch.empty(shape).uniform_(*RANGES[kind])
    return (argument.log() if is_log(kind, form) else argument).to(dtype)
