"""A copy of a distribution that shares no tensor with it."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.forms import Formed
from torchreparam._ops.engine.saving import copy_of, gradients_are_off, is_recorded

_HOLDERS = (td.Distribution, td.Transform, torch.nn.Module, Formed)
_INVERSE = type(td.ExpTransform().inv)
_IS_OLD_DYNAMO = torch.__version__ < "2.12"


def can_look_inside() -> bool:
    """Dynamo in torch 2.11 can't list the attributes of an object that the graph has made."""
    return not (_IS_OLD_DYNAMO and torch.compiler.is_dynamo_compiling())


def would_copy() -> bool:
    """Whether one of ours that is built now takes a copy, which only `module()` has a use for.

    A recorded program keeps it, since `torch.export` can't save the change of mode that avoids it.
    """
    return gradients_are_off() and not is_recorded()


def snapshot(held: Any) -> Any:
    """It reaches into nested distributions, transforms and their modules, but not into closures."""
    if not can_look_inside():
        return held.clone() if isinstance(held, Tensor) else held
    if torch.compiler.is_compiling():
        return _copy(held, None)
    if not torch.is_inference_mode_enabled():
        return _copy(held, {})
    # An old policy goes into a later loss, and backward can't save an inference tensor.
    with torch.inference_mode(False), torch.no_grad():
        return _copy(held, {})


def _copy(held: Any, seen: dict[int, tuple[Any, Any]] | None) -> Any:
    """`seen` keeps each original beside its copy, so that no other object can take its id."""
    kind = type(held)
    if kind in (dict, OrderedDict):
        return kind([(key, _copy(each, seen)) for key, each in held.items()])
    if kind in (list, tuple):
        return kind([_copy(each, seen) for each in held])
    if not isinstance(held, (Tensor, *_HOLDERS)):
        return held
    if seen is not None and id(held) in seen:
        return seen[id(held)][1]
    twin: Any = copy_of(held) if isinstance(held, Tensor) else object.__new__(kind)
    if seen is not None:
        seen[id(held)] = held, twin
    if isinstance(held, Tensor):
        return twin
    if hasattr(kind, "__setstate__") and not isinstance(held, torch.nn.Module):
        # Our classes check their tensors for edits, so they must take up the copies themselves.
        # Python 3.10 has no default `__getstate__`.
        state = held.__getstate__() if hasattr(held, "__getstate__") else vars(held)
        twin.__setstate__(_copy(state, seen))
        return twin
    for name, each in vars(held).items():
        # A transform's cached inverse leads back to the original, and is made again on demand.
        is_inverse = name == "_inv" and isinstance(held, td.Transform) and kind is not _INVERSE
        object.__setattr__(twin, name, None if is_inverse else _copy(each, seen))
    return twin
