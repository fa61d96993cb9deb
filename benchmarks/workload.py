"""What a workload is, and the check that its contenders compute the same thing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[int, int]

Step = Callable[[], Sequence[Any]]
"""Runs forward and backward to the end, and returns the outputs followed by the gradients."""


@dataclass(frozen=True)
class Limit:
    """The least work that any contender must do."""

    name: str
    make: Callable[[], Step]


@dataclass(frozen=True)
class Contest:
    """The steps of one workload. A peer is made on request, as it may be slow or not installed."""

    ours: Step
    peers: Mapping[str, Callable[[], Step]]
    limit: Limit
    draws_noise: bool


@dataclass(frozen=True)
class Workload:
    """`floor` and `target` are values of the fastest peer's time over ours."""

    contest: Callable[[], Contest]
    floor: float
    target: float

    @property
    def name(self) -> str:
        return self.contest.__name__


def check_agreement(ours: Step, peers: Mapping[str, Step], *, draws_noise: bool) -> None:
    """Raises ValueError unless every peer returns what we do.

    Each contender has its own random stream, so with noise only shapes and dtypes must match.
    """
    expected = _finite_results("ours", ours)
    for name, step in peers.items():
        actual = _finite_results(name, step)
        if _layout(actual) != _layout(expected):
            raise ValueError(f"{name} returns {_layout(actual)}, but ours {_layout(expected)}")
        if draws_noise:
            continue
        for index, (theirs, mine) in enumerate(zip(actual, expected, strict=True)):
            one_rounding = torch.finfo(mine.dtype).eps  # above 1e-4 only in half precision
            if not torch.allclose(theirs, mine, rtol=max(1e-4, one_rounding), atol=1e-4):
                gap = (theirs - mine).abs().max()
                raise ValueError(f"result {index} of {name} differs from ours by up to {gap:.3g}")


def _finite_results(name: str, step: Step) -> list[torch.Tensor]:
    results = [x.detach() if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in step()]
    if not all(x.isfinite().all() for x in results):
        raise ValueError(f"{name} returns values that are not finite")
    return results


def _layout(results: Sequence[torch.Tensor]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in results)
