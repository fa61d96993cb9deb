"""The table of elementwise families. A new family is one more row, and every test follows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from form_table import SCALES, form_of, make_argument
from quantiles import gamma_draw
from scipy import special, stats
from torch import distributions as td
from truncation import Textbook, normal_cdf

import torchreparam as tr
from torchreparam._ops.engine import noise as noises


@dataclass(frozen=True, eq=False)
class Family:
    ours: type
    #: From the parameters, with scales as scales: the same law in torch, and in SciPy.
    theirs: Callable
    scipy: Callable
    #: (noise, *parameters) -> a draw, and the kind of that noise, or None for latents.
    draw: Callable
    noise: int | None = noises.NORMAL
    #: The kind of each parameter and of a value, as letters of `form_table.RANGES`.
    parameters: dict = field(default_factory=lambda: {"loc": "r", "scale": "s"})
    value: str = "r"
    #: By op, the parameters' kinds where it is well conditioned over a wider range.
    wider: dict = field(default_factory=dict)
    #: Numbers for the last parameters, where those must be constant or shared.
    bounds: tuple = ()
    has_entropy: bool = True
    has_kl: bool = True
    #: A draw can saturate, so it scores its own from their noise.
    knows_its_draws: bool = False
    #: (noise, drawn_at, scored_at) -> the draw's log-prob, where that of `theirs` loses digits.
    score: Callable | None = None
    #: By each op such as `cdf`: the kind of its value, and (*parameters, value) -> its result.
    tails: dict = field(default_factory=dict)
    #: The ops that have rows, if a draw has no gradient. Such a family has tests of its own.
    discrete_ops: tuple = ()

    @property
    def name(self):
        if self.discrete_ops:
            return "_of_".join([self.ours.func.__name__.lower(), *self.parameters])
        return re.sub(r"(?<=.)([A-Z])", r"_\1", self.ours.__name__).lower()

    @property
    def kinds(self):
        return "".join(self.parameters.values())

    @property
    def free(self):
        """The kinds of the parameters before the bounds."""
        return self.kinds[: len(self.kinds) - len(self.bounds)]

    @property
    def has_namesake(self):
        return isinstance(self.theirs, type)

    @property
    def is_location_scale(self):
        """Whether a draw is linear in its parameters."""
        if self.noise is None or self.bounds:
            return False
        noise, *parameters = torch.linspace(0.2, 0.8, 1 + len(self.kinds), device="cpu")
        doubled = self.draw(noise, *(2 * each for each in parameters))
        return torch.equal(doubled, 2 * self.draw(noise, *parameters))

    def exact(self, *parameters):
        """`theirs`. The check of torch's Beta fails on an empty batch."""
        is_empty = any(torch.is_tensor(each) and each.numel() == 0 for each in parameters)
        options = {"validate_args": False} if is_empty and self.has_namesake else {}
        return self.theirs(*parameters, **options)

    def completed(self, parameters):
        return (*parameters, *self.bounds)[: len(self.kinds)]

    def keywords(self, form, raws, kinds=None):
        """What our class takes. Without the last of `raws`, it takes the bounds."""
        found, kinds = {}, (kinds or self.kinds).ljust(len(self.kinds), "r")
        for name, kind, raw in zip(self.parameters, kinds, self.completed(raws), strict=False):
            if kind in SCALES and form == "log_scale" and self.ours._takes_log_scale:
                found["log_scale"] = raw
            else:
                found[name] = form_of(kind, form).given(raw)
        return found

    def raws(self, form, shape, dtype=torch.float64):
        """Leaves for the free parameters."""
        return [make_argument(kind, form, shape, dtype).requires_grad_() for kind in self.free]

    def pair(self, form, raws):
        """Ours and torch's, from the free parameters."""
        pairs = zip(self.free, raws, strict=True)
        by_hand = [form_of(kind, form).by_hand(raw) for kind, raw in pairs]
        return self.ours(**self.keywords(form, raws)), self.theirs(*self.completed(by_hand))


def squashed(loc, scale, low, high):
    to_bounds = td.AffineTransform((low + high) / 2, (high - low) / 2)
    transforms = [td.TanhTransform(), to_bounds]
    return td.TransformedDistribution(td.Normal(loc, scale), transforms, validate_args=False)


def _squashed_in_scipy(loc, scale, low, high):
    normal = stats.norm(loc, scale)
    return SimpleNamespace(cdf=lambda x: normal.cdf(np.log((x - low) / (high - x)) / 2))


def _squashed_draw(noise, loc, scale, low, high):
    return low + (high - low) * ((loc + scale * noise).tanh() + 1) / 2


def _squashed_score(noise, drawn_at, scored_at):
    """Not by `squashed`, whose atanh of a rounded value loses more digits than is allowed here.

    test_objectives.py compares the draws' log-probs with that one too.
    """
    loc, scale, low, high = drawn_at
    u = loc + scale * noise
    if scored_at is drawn_at:
        log_slope = td.TanhTransform().log_abs_det_jacobian(u, None) + ((high - low) / 2).log()
        return td.Normal(0 * u, 1).log_prob(noise) - scale.log() - log_slope
    loc, scale, bottom, top = scored_at
    below = (low - bottom) + (high - low) * (2 * u).sigmoid()
    above = (top - high) + (high - low) * (-2 * u).sigmoid()
    log_slope = (2 * below * above / (top - bottom)).log()
    return td.Normal(loc, scale).log_prob((below / above).log() / 2) - log_slope


def _exponentiated_score(noise, drawn_at, scored_at):
    """torch's gradient of its own draw has terms in noise**2 / scale that cancel, and lose more
    digits of float64 than is allowed here."""
    loc, scale = drawn_at
    u = loc + scale * noise
    if scored_at is drawn_at:
        return td.Normal(0 * u, 1).log_prob(noise) - scale.log() - u
    return td.LogNormal(*scored_at).log_prob(u.exp())


def _beta_draw(latents, a, b):
    first, second = gamma_draw(latents[0], a), gamma_draw(latents[1], b)
    return first / (first + second)


def _beta_score(latents, drawn_at, scored_at):
    """The value's distance from 1 has fewer digits than is allowed here, and so has a sum of
    lgammas."""
    (a, b), (first, second) = scored_at, map(gamma_draw, latents, drawn_at)
    logs = (a - 1) * (first / (first + second)).log() + (b - 1) * (second / (first + second)).log()
    rough = a.lgamma() + b.lgamma() - (a + b).lgamma()
    fine = rough.new_tensor(
        np.log(special.beta(a.detach().cpu().numpy(), b.detach().cpu().numpy()))
    )
    return logs - (fine + (rough - rough.detach()))


def _student_draw(latents, df, loc, scale):
    return loc + scale * latents[1] * (df / 2 / gamma_draw(latents[0], df / 2)).sqrt()


FAMILIES = [
    Family(
        tr.Normal,
        td.Normal,
        stats.norm,
        lambda z, loc, scale: loc + scale * z,
        tails={
            "cdf": ("r", lambda loc, scale, x: normal_cdf((x - loc) / scale)),
            "log_cdf": ("c", lambda loc, scale, x: normal_cdf((x - loc) / scale).log()),
            "icdf": ("p", lambda loc, scale, p: loc + scale * torch.special.ndtri(p)),
        },
        wider={"log_cdf": "cs"},
    ),
    Family(
        tr.TanhNormal,
        squashed,
        _squashed_in_scipy,
        _squashed_draw,
        parameters={"loc": "c", "scale": "t", "low": "l", "high": "h"},
        value="v",
        wider={"rsample": "rtlh", "rsample_and_log_prob": "rtlh", "log_prob": "rslh"},
        bounds=(-1.0, 2.0),
        has_entropy=False,
        knows_its_draws=True,
        score=_squashed_score,
    ),
    Family(
        tr.LogNormal,
        td.LogNormal,
        lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
        lambda z, loc, scale: (loc + scale * z).exp(),
        parameters={"loc": "c", "scale": "t"},
        value="x",
        wider={"log_prob": "rs", "entropy": "rs", "kl": "rs"},
        knows_its_draws=True,
        score=_exponentiated_score,
    ),
    Family(
        tr.Laplace,
        td.Laplace,
        stats.laplace,
        lambda v, loc, scale: loc - scale * v.sign() * v.abs().log(),
        noises.SIGNED_UNIFORM,
    ),
    Family(
        tr.TruncatedNormal,
        partial(Textbook),
        lambda loc, scale, *ends: stats.truncnorm(
            *((each - loc) / scale for each in ends), loc, scale
        ),
        lambda v, *parameters: Textbook(*parameters).draw(v),
        noises.SIGNED_UNIFORM,
        parameters={"loc": "c", "scale": "w", "low": "l", "high": "h"},
        value="v",
        wider={"rsample": "ctlh", "log_prob": "cslh", "entropy": "cslh"},
        bounds=(-1.0, 2.0),
        has_kl=False,
    ),
    Family(
        tr.Gamma,
        td.Gamma,
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        lambda t, a, rate: gamma_draw(t, a) / rate,
        None,
        parameters={"concentration": "k", "rate": "s"},
        value="x",
        wider=dict.fromkeys(("log_rsample", "log_prob", "entropy", "kl"), "ss"),
        knows_its_draws=True,
    ),
    Family(
        tr.Beta,
        td.Beta,
        stats.beta,
        _beta_draw,
        None,
        parameters={"concentration1": "k", "concentration0": "k"},
        value="p",
        wider=dict.fromkeys(("log_prob", "entropy", "kl"), "ss"),
        knows_its_draws=True,
        score=_beta_score,
    ),
    Family(
        tr.StudentT,
        td.StudentT,
        stats.t,
        _student_draw,
        None,
        parameters={"df": "k", "loc": "r", "scale": "s"},
        wider=dict.fromkeys(("log_prob", "entropy"), "srs"),
        has_kl=False,
    ),
]


def _bernoulli(name, kind, ops):
    def theirs(given):
        return td.Bernoulli(**{name: given}, validate_args=False)

    def draw(noise, given):
        return (torch.where(noise > 0, noise / 2, 1 + noise / 2) < theirs(given).probs).to(noise)

    ours = partial(tr.Bernoulli, validate_args=False)  # so that a target may be soft
    described = {"parameters": {name: kind}, "value": "p", "discrete_ops": ops}
    return Family(ours, theirs, stats.bernoulli, draw, noises.SIGNED_UNIFORM, **described)


DISCRETE_FAMILIES = [
    _bernoulli("logits", "r", ("sample_and_log_prob", "log_prob", "entropy", "kl")),
    _bernoulli("probs", "p", ("sample", "log_prob", "entropy", "kl")),
]


def families(is_wanted=lambda family: True):
    chosen = [*filter(is_wanted, FAMILIES)]
    return pytest.mark.parametrize("family", chosen, ids=lambda family: family.name)


every_family = families()
