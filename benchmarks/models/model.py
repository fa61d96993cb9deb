"""What a model is, and how the part of its step that distributions take is timed alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Step

Draws = Callable[..., Sequence[Tensor]]
"""All that a model asks of distributions, from tensors to tensors. Only this differs by side."""


@dataclass(frozen=True)
class Model:
    """`step` builds the model around one side's draws. A step returns its loss or its score."""

    step: Callable[[Draws], Step]
    ours: Draws
    #: On `torch.distributions` with its defaults, and then as fast as we could write it in torch.
    as_written: Draws
    careful: Draws
    target: float | None

    @property
    def name(self) -> str:
        return self.step.__name__

    @property
    def sides(self) -> Mapping[str, Draws]:
        return {"ours": self.ours, "careful": self.careful, "as written": self.as_written}

    def on(self, draws: Draws) -> Step:
        """Every side starts from the same parameters and data."""
        torch.manual_seed(0)
        return self.step(draws)

    def draws_alone(self, draws: Draws) -> Step:
        """The calls that one step makes to `draws`, again, with their backward."""
        calls: list[tuple[bool, list[Any]]] = []

        def recorded(*arguments: Any) -> Sequence[Tensor]:
            calls.append((torch.is_grad_enabled(), [*map(_leaf, arguments)]))
            return draws(*arguments)

        def forward() -> list[Tensor]:
            outputs = []
            for has_gradient, arguments in calls:
                with torch.set_grad_enabled(has_gradient):
                    outputs += [each for each in draws(*arguments) if each.requires_grad]
            return outputs

        self.on(recorded)()
        upstream = [torch.randn_like(each) for each in forward()]
        leaves = [each for on, given in calls for each in given if on and _is_learned(each)]

        def step() -> Sequence[Tensor]:
            outputs = forward()
            return torch.autograd.grad(outputs, leaves, upstream) if upstream else ()

        return step


def training(parameters: Iterable[Tensor], loss_of: Callable[[], Tensor], rate: float) -> Step:
    """One update by torch's fastest Adam."""
    optimizer = torch.optim.Adam(parameters, rate, fused=True)

    def step() -> Sequence[Tensor]:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step


def _is_learned(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad


def _leaf(argument: Any) -> Any:
    return argument.detach().requires_grad_() if _is_learned(argument) else argument
