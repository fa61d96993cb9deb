"""Our sampling methods on any distribution, torch's included."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from torchreparam._frame.lacking import advising
from torchreparam._frame.own_draws import is_remembered
from torchreparam._frame.sampling import DrawRequest
from torchreparam._frame.seeding import seeded_from
from torchreparam._ops.engine.generator import source
from torchreparam._ops.formulas.elementary import displacement


def draw(distribution: Any, asked: DrawRequest) -> tuple[Tensor, Any]:
    """As `_drawn`, by the distribution's public methods: the fused one, if it has that."""
    return advising(distribution, asked.name, _by_methods, distribution, asked)


def _by_methods(distribution: Any, asked: DrawRequest) -> tuple[Tensor, Any]:
    if not asked.is_scored:
        return _value(distribution, asked), None
    fused, options = getattr(distribution, asked.name, None), source(asked.generator)
    if asked.path_only:
        options["path_only"] = True
    if asked.noise is not None:
        options["noise"] = asked.noise
    if fused is not None and (not options or all(_takes(fused, name) for name in options)):
        return fused(asked.sample_shape, **options)
    return draw_then_score(distribution, asked)


def _value(distribution: Any, asked: DrawRequest) -> Tensor:
    """Calls a sampling method, which may have been written for torch and take no `generator`."""
    method, _, sample_shape, generator, noise, _ = asked
    function, options = getattr(distribution, method), {}
    if noise is not None:
        if not _takes(function, "noise"):
            raise TypeError(f"the {method} of {type(distribution).__name__} takes no noise=")
        options["noise"] = noise
    if generator is None or _takes(function, "generator"):
        return function(sample_shape, **options, **source(generator))
    with seeded_from(generator, distribution):
        return function(sample_shape, **options)


def draw_then_score(distribution: Any, asked: DrawRequest) -> tuple[Tensor, Tensor]:
    """A draw and its log-prob from two calls, so that an override of either counts."""
    value = _value(distribution, asked)
    if not asked.path_only:
        return value, distribution.log_prob(value)
    frozen = _detached(distribution)
    # One that knows the draw scores it from its noise, which a twin could not.
    scorer = distribution if is_remembered(value) else frozen
    log_prob = scorer.log_prob(value)  # first, while a transform's cache still holds the draw
    # What is left here comes from parameters that are live, or that a transform or a module holds
    # out of our reach. Taking it off mends the first derivative alone.
    score = scorer.log_prob(value.detach())
    log_prob = log_prob - displacement(score)
    if scorer is frozen and not _has_cache(distribution):
        return value, log_prob
    # A cache also leads round the draw. So go by the value, wherever rounding has left it sound.
    rounded = score if scorer is frozen else frozen.log_prob(value.detach().clone())
    digits = torch.finfo(value.dtype).eps ** 0.5
    is_sound = (rounded - log_prob).abs() <= digits * (1 + log_prob.abs())
    by_event = is_sound.reshape(is_sound.shape + (1,) * (value.dim() - is_sound.dim()))
    by_value = frozen.log_prob(torch.where(by_event, value, value.detach()))
    shift = displacement(by_value) - displacement(rounded)
    return value, log_prob.detach() + torch.where(is_sound, shift, displacement(log_prob))


def distribution_of(name: Any, given: Any) -> Distribution:
    if isinstance(given, torch.nn.Module) and not isinstance(given, Distribution):
        # One of our modules has `_live`, which takes no snapshot.
        given = getattr(type(given), "_live", type(given).__call__)(given)
    if not isinstance(given, Distribution):
        raise TypeError(
            f"{name!r} must be a distribution, or a module that returns one, "
            f"but gave {type(given).__name__}"
        )
    return given


def blank(distribution: Distribution, cls: Any, instance: Any) -> Any:
    """The object that `cls.expand` fills in."""
    kind = type(distribution)
    if instance is None and torch.compiler.is_compiling() and kind.__init__ is cls.__init__:
        return object.__new__(kind)  # Dynamo in torch 2.11 can't trace torch's own way
    return distribution._get_checked_instance(cls, instance)


def overrides(instance: object, cls: type, *methods: str) -> bool:
    """Whether any of these methods of the instance is not the one that `cls` has."""
    kind, own = type(instance), instance.__dict__
    for name in methods:
        if name in own or (kind is not cls and getattr(kind, name) is not getattr(cls, name)):
            return True
    return False


def sum_events(tensor: Tensor, dims: int) -> Tensor:
    return tensor.sum(tuple(range(-dims, 0))) if dims > 0 else tensor


def _takes(function: Callable[..., Any], name: str) -> bool:
    if name in (getattr(function, "__kwdefaults__", None) or ()):
        return True  # as our own methods do; a signature takes longer than a small draw
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _has_cache(held: Any) -> bool:
    """Whether it is, or is made from, a transform that remembers its last result."""
    if isinstance(held, Transform):
        return held._cache_size > 0 or any(map(_has_cache, getattr(held, "parts", ())))
    if not isinstance(held, Distribution):
        return False
    inside = getattr(held, "base_dist", None), *getattr(held, "transforms", ())
    return any(map(_has_cache, inside))


def _detached(held: Any) -> Any:
    if isinstance(held, Tensor):
        return held.detach()
    if not isinstance(held, Distribution):
        return held
    twin = object.__new__(type(held))
    for name, each in vars(held).items():
        object.__setattr__(twin, name, _detached(each))
    return twin
