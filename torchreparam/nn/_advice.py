"""What to use in place of a method that a family lacks. torch's own error for that is empty."""

from collections.abc import Callable
from typing import Any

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
    return f"{family.__name__} has no {name}: {_INSTEAD.get(name, _OTHERWISE)}"


def advising(distribution: Any, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that uses the distribution's attribute of that name."""
    try:
        return function(*arguments)
    except NotImplementedError as error:
        if error.args and name != "mode":  # torch's error for a mode has words, but no advice.
            raise
        raise NotImplementedError(lacks(type(distribution), name)) from error
