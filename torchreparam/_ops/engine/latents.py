"""Ops whose randomness depends on their parameters, as a rejection sampler's does.

Such a draw has three stages. A sampler makes *latents*, which are constants. An op that only copies
them gives each its gradient to a parameter. Then the family's own op takes them as arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import together, working_dtype
from torchreparam._ops.engine.domains import Domain
from torchreparam._ops.engine.elementwise import Call, Op
from torchreparam._ops.engine.fallback import are_untransformed
from torchreparam._ops.engine.forms import Form, Forms, Positive
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.saving import is_recorded


class Latents(NamedTuple):
    #: Each one's name and domain. The first `followed` each depend on the parameter in its place.
    domains: Mapping[str, Domain]
    followed: int
    #: (those parameters, the draw's shape, generator) -> the latent, or a stack of them.
    draw: Callable[[Sequence[Positive], Sequence[int], torch.Generator | None], Tensor]
    #: The op (parameter, latent) -> latent.
    follow: Op


class Staged:
    """Stands for an `Op` that draws. It takes `count` parameters, and then maybe a draw."""

    def __init__(self, op: Op, latents: Latents, count: int, is_pathwise: bool) -> None:
        self.op, self._latents, self._count, self._is_pathwise = op, latents, count, is_pathwise

    def __call__(
        self,
        arguments: Sequence[Tensor],
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int = 0,
        generator: torch.Generator | None = None,
        randomness: Tensor | None = None,
    ) -> Sequence[Tensor]:
        arguments = self._widened(arguments, dtype)
        if randomness is None:
            randomness = self.randomness(arguments, forms, shape, dtype, generator)
        latents = self._split(randomness, shape)
        for at, raw, form in self._moving(arguments, forms):
            (latents[at],) = self._latents.follow((raw, latents[at]), (form,), shape, raw.dtype)
        return self.op(self._among(arguments, latents), forms, shape, dtype, event_dims)

    def randomness(
        self,
        arguments: Sequence[Tensor],
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        generator: torch.Generator | None,
    ) -> Tensor:
        check_generator(generator)
        arguments = self._widened([each.detach() for each in arguments], dtype)
        return self._latents.draw(self._followed(arguments, forms), shape, generator)

    def over(
        self,
        arguments: Sequence[Tensor],
        calls: Sequence[Call],
        dtype: torch.dtype,
        generator: torch.Generator | None = None,
        randomness: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """As `Op.over`. All the latents get their gradient from one more node."""
        members: list[tuple[Sequence[Tensor], list[Tensor]]] = []
        places: list[tuple[list[Tensor], int]] = []
        pairs: list[Tensor] = []
        follows: list[Call] = []
        for index, (forms, shape, _) in enumerate(calls):
            own = self._widened(arguments[self._count * index : self._count * (index + 1)], dtype)
            drawn = (
                randomness[index]
                if randomness
                else self.randomness(own, forms, shape, dtype, generator)
            )
            members.append((own, latents := self._split(drawn, shape)))
            for at, raw, form in self._moving(own, forms):
                places.append((latents, at))
                pairs += raw, latents[at]
                follows.append(((form,), shape, 0))
        followed = self._latents.follow.over(pairs, follows, pairs[0].dtype) if pairs else ()
        for (latents, at), each in zip(places, followed, strict=True):
            latents[at] = each
        return self.op.over([each for one in members for each in self._among(*one)], calls, dtype)

    def _widened(self, arguments: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        """A followed parameter gets two gradients, which partly cancel. So they meet in the working
        dtype, and on the draw's device."""
        working, count = working_dtype(dtype, arguments), self._latents.followed
        followed = [*together(arguments)][:count]
        return *[each.to(working) for each in followed], *arguments[count:]

    def _followed(self, arguments: Sequence[Tensor], forms: Forms) -> list[Positive]:
        return [Positive(arguments[at], forms[at]) for at in range(self._latents.followed)]

    def _moving(
        self, arguments: Sequence[Tensor], forms: Forms
    ) -> list[tuple[int, Tensor, Form | None]]:
        """The latents that may be asked for a derivative: their places and their parameters."""
        found = []
        for at, (raw, form) in enumerate(self._followed(arguments, forms)):
            is_learned = raw.requires_grad and torch.is_grad_enabled()
            if self._is_pathwise and (is_learned or is_recorded() or not are_untransformed([raw])):
                found.append((at, raw, form))
        return found

    def _split(self, randomness: Tensor, shape: Sequence[int]) -> list[Tensor]:
        if randomness.dim() > len(shape):
            return [*randomness.unbind()]
        return [randomness] * len(self._latents.domains)

    def _among(self, arguments: Sequence[Tensor], latents: Sequence[Tensor]) -> Sequence[Tensor]:
        return *arguments[: self._count], *latents, *arguments[self._count :]
