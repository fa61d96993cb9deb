"""The values that a module owns, and how they are saved, loaded and cast.

Format 2 has a flag beside each entry whose unconstrained form is not its value. A learned entry
needs one as much as a fixed one does, for without it that is a fixed entry of format 1 whose
metadata has been lost.

The flag has one key for both kinds, so that it passes a filter by the loading model's keys. It is a
large float whose sign speaks, so that it passes an average of checkpoints, a scaling or some noise.
It is made when it is saved, since DDP would broadcast a buffer at every step, and `to_empty` would
lose it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchreparam._frame.pickling import check_format
from torchreparam._ops.engine.forms import Form
from torchreparam.nn import _masks
from torchreparam.nn._arguments import raw_value
from torchreparam.nn._domains import (
    DEPENDENT,
    LOGITS,
    REAL,
    SIMPLEX,
    Domain,
    are_class_logits,
    constrain,
)

_FORMAT = 2
_FLAG = "_is_unconstrained"
# Its size, and the least at which it still counts: below that, it was zeroed or drawn anew.
_FLAG_SIZE, _FAINTEST = 1024.0, 16.0

# Where an argument comes from at each use. The first two are stored here.
LEARNED, FIXED, GIVEN, CALLED, PASSED = "learned", "fixed", "given", "called", "passed"


class Stored(torch.nn.Module):
    """Keeps in `raw` a learned value as an unconstrained parameter, and a fixed one as a buffer."""

    _version = _FORMAT  # recorded in a state_dict's metadata

    _forms: dict[str, Form] = {}

    def __init__(self) -> None:
        super().__init__()
        self.raw = torch.nn.Module()
        self._sources: dict[str, str] = {}
        self._domains: dict[str, Domain] = {}
        # Those with a masked class. Their hooks are kept apart, as Dynamo can't read a handle.
        self._masked: tuple[str, ...] = ()
        self._mask_hooks: dict[str, RemovableHandle] = {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "format": _FORMAT}
        del state["_masked"], state["_mask_hooks"]  # A tensor's hooks are not saved with it.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != 1:
            check_format("module", state, _FORMAT)
        super().__setstate__({name: each for name, each in state.items() if name != "format"})
        if state["format"] == 1:  # It took logits for plain reals, and may hold `-inf`.
            if "logits" in self._domains and are_class_logits(state["_family"], "logits"):
                self._domains["logits"] = LOGITS
            for raw in self._learned_classes().values():
                raw.data = _masks.floored(raw, raw.dtype)
            for name in self._domains:
                self._name_flag(name)
        self._masked, self._mask_hooks = (), {}
        self._find_masks()

    def _store(self, name: str, value: Tensor, domain: Domain, is_fixed: bool) -> None:
        self._sources[name], self._domains[name] = FIXED if is_fixed else LEARNED, domain
        if is_fixed:  # as it is: a round trip through exp would move a bound such as Pareto's
            self.raw.register_buffer(
                name, value.detach().clone(memory_format=torch.contiguous_format)
            )
        else:
            self.raw.register_parameter(name, torch.nn.Parameter(raw_value(name, value, domain)))
            self._find_masks()
        self._name_flag(name)

    def _name_flag(self, name: str) -> None:
        """torch.distributed.checkpoint looks each key up as an attribute, which may be None."""
        if self._domains[name] not in (REAL, DEPENDENT):
            self.raw.register_buffer(name + _FLAG, None)

    def _raw(self, name: str) -> Tensor:
        # Past nn.Module's __getattr__, which a Joint would pay for hundreds of times a step.
        raw: Any = self._modules["raw"]
        parameter = raw._parameters.get(name)
        return getattr(raw, name) if parameter is None else parameter

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # One that has been pruned or parametrized is in neither, and is saved under another key.
        held: Any = {**self.raw._parameters, **self.raw._buffers}
        for name in self._domains:
            if name in held and name + _FLAG in held:
                flag = _FLAG_SIZE if self._sources[name] == LEARNED else -_FLAG_SIZE
                destination[f"{prefix}raw.{name}{_FLAG}"] = held[name].new_full((), flag)
        # As in format 1, for a program that deletes the keys which it does not know.
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["fixed"] = [name for name, source in self._sources.items() if source == FIXED]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any
    ) -> None:
        """torch loads `raw` after this, from the entries as they are left here."""
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        assigns = bool(local_metadata.get("assign_to_params_buffers"))
        for name, domain in self._domains.items():
            key, is_learned = f"{prefix}raw.{name}", self._sources[name] == LEARNED
            flag, saved = state_dict.pop(key + _FLAG, None), state_dict.get(key)
            if not isinstance(saved, Tensor):
                continue  # torch reports it.
            if flag is not None and name in self._forms:
                raise RuntimeError(f"{key} was saved with no form, but this module has one for it")
            if _was_learned(name, flag, local_metadata) == (not is_learned):
                saved = saved.detach()
                saved = raw_value(name, saved, domain) if is_learned else constrain(domain, saved)
            if name in self._learned_classes() and saved.is_floating_point():
                saved = self._take_mask(name, saved, assigns)
            state_dict[key] = saved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: raw.data for name, raw in self._learned_classes().items()}
        super()._apply(fn, recurse)
        for name, raw in self._learned_classes().items():
            if raw.dtype != before[name].dtype and not before[name].is_meta:
                raw.data.copy_(_masks.floored(before[name], raw.dtype))
        self._find_masks()
        return self

    def _learned_classes(self) -> dict[str, Tensor]:
        return {
            name: raw
            for name, raw in self.raw._parameters.items()
            if raw is not None and self._domains.get(name) in (SIMPLEX, LOGITS)
        }

    def _take_mask(self, name: str, saved: Tensor, assigns: bool) -> Tensor:
        """What to load in place of `saved`."""
        raw = self._raw(name)
        floored = _masks.floored(saved, saved.dtype if assigns else raw.dtype)
        is_masked = _masks.has_mask(floored)
        if assigns:  # torch takes a Parameter as it is, with its hook.
            raw = floored = torch.nn.Parameter(floored)
        self._set_masked(name, raw, is_masked)
        return floored if is_masked else saved

    def _find_masks(self) -> None:
        for name, raw in self._learned_classes().items():
            self._set_masked(name, raw, _masks.has_mask(raw))

    def _set_masked(self, name: str, raw: Tensor, is_masked: bool) -> None:
        if name in self._mask_hooks:
            self._mask_hooks.pop(name).remove()
        if is_masked:
            self._mask_hooks[name] = _masks.keep_on_floor(raw)
        self._masked = tuple(self._mask_hooks)


def _was_learned(name: str, flag: Tensor | None, metadata: Any) -> bool | None:
    """None if nothing says, and then the entry is taken to be of the module's own kind."""
    if flag is not None and not flag.is_meta and flag.abs() >= _FAINTEST:
        return bool(flag > 0)
    return name not in metadata["fixed"] if "fixed" in metadata else None
