"""What a draw remembers, so that the distribution that made it can score it from its noise.

A draw that has saturated no longer says where it came from. The record is kept beside the tensor
and not on it, so a pickle or a copy of a draw is an ordinary tensor. It goes when either the draw
or its maker does.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.saving import is_recorded
from torchreparam._torch_private import is_in_transform, version_of


class Origin(NamedTuple):
    #: The end of either takes the record away, before another object can get the draw's id.
    draw: weakref.ref[Tensor]
    maker: weakref.ref[Any]
    #: The key of the kernels' noise, or plain torch's noise itself.
    randomness: Tensor
    #: The op's `logs`, and its arguments without their graphs.
    logs: int
    arguments: Sequence[Tensor]
    #: The versions of the draw and the arguments, and which of those needed a gradient.
    versions: Sequence[int | None]
    needs: Sequence[bool]


_origins: dict[int, Origin] = {}


def can_remember(*tensors: Tensor) -> bool:
    if is_recorded() or is_in_transform():
        return False
    return all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_meta for each in tensors)


def remember(
    draw: Tensor, maker: object, randomness: Tensor, logs: int, arguments: Sequence[Tensor]
) -> None:
    place, origins = id(draw), _origins

    def forget(_: object) -> None:
        origins.pop(place, None)

    origins[place] = Origin(
        weakref.ref(draw, forget),
        weakref.ref(maker, forget),
        randomness,
        logs,
        [each.detach() for each in arguments],
        _versions(draw, *arguments),
        _needs(draw, arguments),
    )


def is_remembered(value: Tensor) -> bool:
    return can_remember(value) and id(value) in _origins


def made_for(owner: object, distribution: Any) -> Any:
    """Has the distribution count as its own the draws of any other that was made for this owner."""
    if getattr(distribution, "_maker", None) is not None and not is_recorded():
        vars(distribution)["_maker"] = owner  # past nn.Module's hook, if it is one
    return distribution


def origin_of(value: Tensor, maker: object) -> Origin | None:
    """The record of a value that `maker` drew."""
    origin = _origins.get(id(value)) if can_remember(value) else None
    return origin if origin and origin.maker() is maker else None


def seems_unchanged(origin: Origin, value: Tensor, logs: int, arguments: Sequence[Tensor]) -> bool:
    """By all that can be told without a look at the values."""
    pairs = zip(arguments, origin.arguments, strict=True)
    return (
        can_remember(*arguments)
        and logs == origin.logs
        and all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
        and _versions(value, *origin.arguments) == origin.versions
        and (not torch.is_grad_enabled() or _needs(value, arguments) == origin.needs)
    )


def is_unchanged(
    origin: Origin, value: Tensor, again: Tensor, arguments: Sequence[Tensor]
) -> Tensor:
    """By the values, for the edits that no version shows, and for a module's fresh arguments.
    `again` is what the same noise draws now."""
    verdict = (again == value).all()
    for new, old in zip(arguments, origin.arguments, strict=True):
        if new.data_ptr() != old.data_ptr():
            verdict = verdict & (new == old).all()
    return verdict


def _versions(*tensors: Tensor) -> list[int | None]:
    return [version_of(each) for each in tensors]


def _needs(draw: Tensor, arguments: Sequence[Tensor]) -> list[bool]:
    """Nothing for a constant draw, whose score may go to any argument."""
    return [each.requires_grad for each in arguments] if draw.requires_grad else []
