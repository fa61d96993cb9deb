"""What to use in place of a method that a family lacks. torch's own error for that is empty."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.distributions import Distribution

_SCORE_FUNCTION = "use sample_and_log_prob and torchreparam.reinforce"
_INSTEAD = {
    "rsample": _SCORE_FUNCTION,
    "rsample_and_log_prob": _SCORE_FUNCTION,
    "entropy": "estimate it as `-log_prob(sample((n,))).mean(0)`",
    "perplexity": "estimate it as `(-log_prob(sample((n,))).mean(0)).exp()`",
    "cdf": "estimate it as `(sample((n,)) <= value).float().mean(0)`",
    "icdf": "estimate it as `sample((n,)).quantile(value, 0)`",
    "mean": "estimate it as `sample((n,)).float().mean(0)`",
    "variance": "estimate it as `sample((n,)).float().var(0)`",
    "stddev": "estimate it as `sample((n,)).float().std(0)`",
    "mode": "take the draw with the highest log_prob, or maximise log_prob",
    "enumerate_support": "average over draws from sample",
}
_OTHERWISE = "define it in a subclass, or use a family that has it"


def lacks(family: type, name: str) -> str:
    advice = getattr(family, "_instead", {}).get(name) or _INSTEAD.get(name, _OTHERWISE)
    return f"{family.__name__} has no {name}: {advice}"


def advising(distribution: Any, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that uses the distribution's attribute of that name."""
    try:
        return function(*arguments)
    except NotImplementedError as error:
        # torch's error for a mode has words, but no advice.
        if error.args and not str(error).endswith("does not implement mode"):
            raise
        raise NotImplementedError(lacks(type(distribution), name)) from None


def attribute_of(distribution: Any, name: str) -> Any:
    return advising(distribution, name, getattr, distribution, name)


class Lacking(Distribution):
    """The last base of each of our classes, so that it is reached only for what they lack."""

    #: By a method's name, what a family has to say in place of the usual advice.
    _instead: dict[str, str] = {}

    def rsample(self, *arguments: Any, **options: Any) -> Any:
        if not self.has_rsample and options:  # torch's would complain of a `generator` instead
            raise NotImplementedError(lacks(type(self), "rsample"))
        return _inherited("rsample")(self, *arguments, **options)


def _inherited(name: str, is_property: bool = False) -> Callable[..., Any]:
    """A subclass's later base may have it after all."""

    def method(self: Lacking, *arguments: Any, **options: Any) -> Any:
        found = advising(self, name, getattr, super(Lacking, self), name)
        return found if is_property else advising(self, name, partial(found, *arguments, **options))

    return method


for _name in ("entropy", "cdf", "icdf", "enumerate_support"):
    setattr(Lacking, _name, _inherited(_name))
for _name in ("mean", "mode", "variance"):
    setattr(Lacking, _name, property(_inherited(_name, is_property=True)))
