"""Errors that say what to use, for the methods that a family does not have."""

from collections.abc import Callable
from typing import Any

from torch.distributions import Distribution

_ESTIMATE = "estimate it from draws of `sample`"
_ADVICE = {
    "rsample": "use `sample_and_log_prob`, and `torchreparam.reinforce` for the gradient",
    "entropy": "estimate it as minus the mean log-prob of `sample_and_log_prob`",
    "enumerate_support": "average over draws of `sample`",
    "cdf": _ESTIMATE,
    "icdf": _ESTIMATE,
    "mean": _ESTIMATE,
    "variance": _ESTIMATE,
    "mode": "take the likeliest of some draws of `sample_and_log_prob`",
}


def lack(family: type, name: str) -> NotImplementedError:
    """The error for a method or a property of this family that has raised one with no words."""
    advice = getattr(family, "_advice", {}).get(name) or _ADVICE.get(name, "use another family")
    return NotImplementedError(f"{family.__name__} has no {name}: {advice}")


class Lacking(Distribution):
    """The last base of each of our classes, so that it is reached only for what they lack."""

    #: By a method's name, what a family has to say in place of the usual advice.
    _advice: dict[str, str] = {}


def _explained(name: str) -> Callable[..., Any] | property:
    is_property = isinstance(getattr(Distribution, name), property)

    def explained(self: Lacking, *arguments: Any, **options: Any) -> Any:
        try:
            found = getattr(super(Lacking, self), name)  # a subclass's later base may have it
            return found if is_property else found(*arguments, **options)
        except NotImplementedError as error:
            if str(error):
                raise
            raise lack(type(self), name) from None
        except TypeError:
            if name == "rsample" and not self.has_rsample:  # torch's takes no `generator`
                raise lack(type(self), name) from None
            raise

    explained.__name__ = name
    return property(explained) if is_property else explained


for _name in _ADVICE:
    setattr(Lacking, _name, _explained(_name))
