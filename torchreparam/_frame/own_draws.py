"""What a draw remembers, so that the distribution that made it can score it from its noise.

A draw that has saturated no longer says where it came from. The record is kept beside its memory
and not on the tensor, so a pickle or a copy of a draw is an ordinary tensor, while the alias that a
checkpoint hands to its rerun is still the draw. It goes when either that memory or the maker does.
"""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreparam._frame.holding import is_learned
from torchreparam._ops.engine.forms import Forms
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._runtime._torch_private import (
    has_saved_tensor_hooks,
    has_storage,
    is_in_backward,
    is_in_transform,
    versions_of,
)

# A module outlives its draws, and a replay buffer may hold millions of them.
_MOST_RECORDS = 4096
# A learned argument this small is copied, since a step that no version shows may leave all of its
# draws on their bound. Among more draws than this, it moves some.
_FEW = 4096
_IS_META = attrgetter("is_meta")
_ORDINARY = {Tensor, torch.nn.Parameter}


class Origin(NamedTuple):
    #: The end of either takes the record away, before another draw can get the same address.
    storage: weakref.ref[Any]
    maker: weakref.ref[Any]
    draw: weakref.ref[Tensor]
    #: The key of the kernels' noise, or the noise itself.
    randomness: Tensor
    #: The op's forms, and its arguments without their graphs.
    forms: Forms
    arguments: Sequence[Tensor]
    #: The draw's shape, strides and dtype, and then the versions of the draw and the arguments.
    marks: Sequence[Any]
    #: Which arguments needed a gradient, if the draw did.
    needs: Sequence[bool]


_origins: OrderedDict[int, Origin] = OrderedDict()


def can_remember(*tensors: Tensor) -> bool:
    if is_recorded() or is_in_transform():
        return False
    return _ORDINARY.issuperset(map(type, tensors)) and not any(map(_IS_META, tensors))


def remember(
    draw: Tensor, maker: object, randomness: Tensor, forms: Forms, arguments: Sequence[Tensor]
) -> None:
    if draw.numel() == 0:
        return
    address, origins = draw.data_ptr(), _origins

    def forget(_: object) -> None:
        origins.pop(address, None)

    kept, needs = [], []
    for each in arguments:
        needs.append(each.requires_grad)
        if not needs[-1] and not each.is_inference():
            kept.append(each)
        elif each.numel() <= _FEW and (is_learned(each) or each.is_inference()):
            kept.append(each.detach().clone())
        else:
            kept.append(each if each.is_leaf else each.detach())
    origins[address] = Origin(
        weakref.ref(draw.untyped_storage(), forget),
        weakref.ref(maker, forget),
        weakref.ref(draw),
        randomness,
        forms,
        kept,
        _marks(draw, kept),
        needs if draw.requires_grad else [],
    )
    if len(origins) > _MOST_RECORDS:
        origins.popitem(last=False)


def is_remembered(value: Tensor) -> bool:
    return can_remember(value) and has_storage(value) and value.data_ptr() in _origins


def may_be_draw(value: Tensor) -> bool:
    """A checkpoint's rerun may get a copy of the draw, and must save what its first run did."""
    return can_remember(value) and (has_saved_tensor_hooks() or is_remembered(value))


def made_for(owner: object, distribution: Any) -> Any:
    """Has the distribution count as its own the draws of any other that was made for this owner."""
    if getattr(distribution, "_maker", None) is not None and not is_recorded():
        vars(distribution)["_maker"] = owner  # past nn.Module's hook, if it is one
    return distribution


def origin_of(
    value: Tensor, maker: object, forms: Forms, arguments: Sequence[Tensor]
) -> Origin | None:
    """The record of a value that `maker` drew, by all that can be told without a look at values."""
    origin = _origins.get(value.data_ptr()) if has_storage(value) else None
    if origin is None or origin.maker() is not maker or forms != origin.forms:
        return None
    if value.requires_grad and torch.is_grad_enabled():
        # Outside a rerun, an alias that needs a gradient is a variable of the caller's own.
        is_itself = origin.draw() is value or is_in_backward()
        if not is_itself or [each.requires_grad for each in arguments] != origin.needs:
            return None
    pairs = zip(arguments, origin.arguments, strict=True)
    is_alike = all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
    return origin if is_alike and _marks(value, origin.arguments) == origin.marks else None


def is_unchanged(
    origin: Origin, value: Tensor, again: Tensor, arguments: Sequence[Tensor]
) -> Tensor:
    """By the values. `again` is what the same noise draws now."""
    verdict = _are_equal(again, value)
    for new, old in zip(arguments, origin.arguments, strict=True):
        if new.data_ptr() != old.data_ptr():
            verdict = verdict & _are_equal(new, old)
    return verdict


def _are_equal(a: Tensor, b: Tensor) -> Tensor:
    """A padding row may be NaN in both."""
    if a.is_cpu and torch.equal(a, b):
        return a.new_ones((), dtype=torch.bool)
    return ((a == b) | (a.isnan() & b.isnan())).all()


def _marks(draw: Tensor, arguments: Sequence[Tensor]) -> list[Any]:
    return [draw.shape, draw.stride(), draw.dtype, *versions_of(draw, *arguments)]
