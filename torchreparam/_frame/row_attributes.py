"""A Categorical's `logits` and `probs`, which are made when they are read.

The methods compute from the tensor that the distribution was given, whatever has been read. An
attribute that was handed out takes its place only once the caller has edited it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchreparam._frame.arguments import as_rows
from torchreparam._frame.attribute_gradients import guard, refuse_watchers
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.saving import copy_of, is_recorded
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._torch_private import is_in_backward, is_plain_eager, version_of

# How many attributes that can't be handed out again are watched for an edit.
_WATCHED = 8


class Reading(NamedTuple):
    """An attribute that was handed out."""

    rows: Rows
    #: Its own version, and that of the rows it was made from. Compiled code has neither.
    version: int | None
    source_version: int | None
    #: One that was made under a transform, a tracer or a checkpoint is good only there.
    is_reusable: bool
    needs_gradient: bool
    #: A copy of its values, if they can be looked at. An edit through `.data` shows nowhere else.
    values: Tensor | None

    def is_guarded(self) -> bool:
        return self.values is not None and self.needs_gradient

    def was_edited(self, by_values: bool) -> bool:
        tensor = self.rows.tensor
        if _was_edited(tensor, self.version):
            return True
        if self.values is None:
            return False
        if self.needs_gradient and not tensor.requires_grad:
            return True  # by `detach_`
        if not (by_values and _can_compare(tensor)) or torch.equal(tensor, self.values):
            return False
        return not torch.allclose(tensor, self.values, 0, 0, equal_nan=True)


class RowAttributes:
    """A mixin."""

    # What the methods compute from. At first it is the caller's tensor, which is not broadcast and
    # keeps its version. Once it is `_public` it is the attribute itself, and may be edited.
    _rows: Rows
    _batch_shape: torch.Size
    _public = False
    _version_held: int | None = None
    # What an option copied and a gradient goes back to: its name, the tensor and its version.
    _origins: tuple[tuple[str, Tensor, int | None], ...] = ()
    _readings: tuple[Reading, ...] = ()
    _built_by_compiler = False
    # The attribute was deleted, so that a subclass which is an `nn.Module` could register its own.
    _given_up = False
    # The given tensor was edited, and an attribute that had been read has taken its place.
    _outlived = False

    # The attributes that torch's methods would have computed from, of those that have been called.
    _bypassed: set[str] = set()

    _STATE = (
        *("_rows", "_public", "_version_held", "_origins", "_readings"),
        *("_built_by_compiler", "_outlived", "_bypassed", "_num_events"),
    )

    @property
    def param_shape(self) -> torch.Size:
        return torch.Size((*self._batch_shape, self._num_events))

    def _hold(self, rows: Rows, public: bool) -> None:
        self._rows, self._public, self._readings, self._outlived = rows, public, (), False
        self._built_by_compiler = is_blind = is_dynamo_compiling()
        self._version_held = None if public or is_blind else version_of(rows.tensor)
        self._num_events, self._bypassed, self._origins = rows.tensor.shape[-1], set(), ()

    def _watch(self, given: dict[str, Any]) -> None:
        """After a step of one of these, the rows would give it the gradient at its old value."""
        if torch.is_grad_enabled() and not is_dynamo_compiling():
            self._origins = tuple(
                (name, each, version_of(each))
                for name, each in given.items()
                if isinstance(each, Tensor) and each.requires_grad and each is not self._rows.tensor
            )

    def _bypass(self, uses_probs: bool) -> None:
        """Notes the call of a method that in torch would use `logits`, and perhaps `probs`."""
        if torch.is_grad_enabled() and not is_dynamo_compiling():
            self._bypassed.add("logits")
            if uses_probs or not self._rows.is_logits:
                self._bypassed.add("probs")

    def _stored(self, by_values: bool = True) -> Rows:
        """The rows, after any edit that the caller has made to `logits` or `probs`."""
        if self._given_up:
            return self._rows.over(getattr(self, self._rows.name))
        if self._readings:
            self._take_up_edits(by_values)
        # A checkpoint's rerun must compute from what its first run did.
        is_late_rerun = self._outlived and not is_dynamo_compiling() and is_in_backward()
        if is_late_rerun or _was_edited(self._rows.tensor, self._version_held):
            raise _modified(self._rows.name)
        for name, origin, version in self._origins:
            if _was_edited(origin, version):
                raise _modified(name)
        rows = self._rows
        for is_own_form in (True, False) if self._readings else ():
            for reading in self._readings:
                is_blind = reading.version is None or is_dynamo_compiling()
                is_turn = is_own_form == (reading.rows.is_logits == rows.is_logits)
                if is_blind and is_turn and reading.is_reusable:
                    rows = _with_edits(rows.plain(), self._rows.plain(), reading.rows)
        return rows

    def _read(self, as_logits: bool) -> Tensor:
        if self._given_up:
            if as_logits == self._rows.is_logits:
                # On this error, a module looks among its parameters and buffers.
                raise AttributeError(f"{self._rows.name} was deleted")
            return _normalized(self._stored(), as_logits, self.param_shape)
        # To hand the same tensor out again, there is no need to look at all its values.
        is_made = any(each.rows.is_logits == as_logits for each in self._readings)
        rows = self._stored(by_values=not is_made or len(self._readings) > 1)
        if self._public and as_logits == rows.is_logits:
            return rows.tensor
        is_blind = is_dynamo_compiling()
        may_reuse = is_blind or is_plain_eager()
        for reading in self._readings if may_reuse else ():
            if reading.is_reusable and reading.rows.is_logits == as_logits:
                return reading.rows.tensor
        made = _normalized(rows, as_logits, self.param_shape)
        needs_gradient = any(each.requires_grad for each in rows.tensors)
        if is_blind and not (self._built_by_compiler and made.requires_grad == needs_gradient):
            return made  # it belongs to this call of the compiled code alone
        attribute, values = Rows(made, as_logits, dtype=rows.dtype), None
        if may_reuse and not is_blind and _can_compare(made):
            values = copy_of(made.detach())
            guard(made, attribute.name, self._bypassed)
        versions = _version_of(made), _version_of(rows.tensor)
        new = Reading(attribute, *versions, may_reuse, made.requires_grad, values)
        kept = [each for each in self._readings if each.is_reusable]
        watched = [each for each in self._readings if not each.is_reusable]
        self._readings = (*kept, *watched[-_WATCHED:], new)
        return made

    def _take_up_edits(self, by_values: bool) -> None:
        if is_dynamo_compiling():
            return
        source = self._rows
        for reading in self._readings:
            if reading.was_edited(by_values):
                return self._hold(reading.rows, public=True)
            refuse_watchers(reading.rows.tensor, reading.rows.name, reading.is_guarded())
        if _was_edited(source.tensor, self._version_held):
            # The tensor that was given has moved on, but a copy of it is as good as torch's.
            for reading in self._readings:
                if reading.is_reusable and reading.rows.is_logits == source.is_logits:
                    self._hold(reading.rows, public=True)
                    self._outlived = True
                    return
        is_outside = is_plain_eager()
        self._readings = tuple(
            each
            for each in self._readings
            if (each.is_reusable or not is_outside)
            and not _was_edited(source.tensor, each.source_version)
        )


def row_attribute(as_logits: bool) -> Any:
    """The property `logits`, or else `probs`."""

    def assign(self: RowAttributes, given: Tensor) -> None:
        rows = as_rows("logits" if as_logits else "probs", given, as_logits)
        held = vars(self).get("_rows")  # its other options are in the attribute that was read
        self._hold(rows._replace(dtype=None if held is None else held.dtype), public=True)
        if self._given_up:
            del self._given_up
        self._batch_shape = given.shape[:-1]

    def give_up(self: RowAttributes) -> None:
        """Afterwards `_rows` says only which attribute that was, and on what device."""
        empty = self._rows.tensor.new_empty(0, self._num_events)
        self._hold(Rows(empty, as_logits, dtype=self._rows.dtype), public=True)
        self._given_up = True

    return property(lambda self: self._read(as_logits), assign, give_up)


def _modified(name: str) -> RuntimeError:
    return RuntimeError(
        f"the {name} that this distribution was built from {'have' if name[-1] == 's' else 'has'} "
        "been modified by an inplace operation: build it again, or give it a clone"
    )


def _normalized(rows: Rows, as_logits: bool, shape: torch.Size) -> Tensor:
    """Made as it would have been in `__init__`, whatever the mode in which it is read."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _normalized(rows, as_logits, shape)
    with torch.enable_grad():
        rows.require_no_negative_weight()
        if not torch.compiler.is_compiling():
            rows = rows.map(lambda each: each.detach().clone() if each.is_inference() else each)
        dtype = rows.dtype or rows.tensor.dtype
        (result,) = by_row(lambda gated: [_in_form(gated, as_logits).to(dtype)], [rows.plain()])
        return result if result.shape == shape else result.expand(shape)


def _in_form(rows: Rows, as_logits: bool) -> Tensor:
    probs, logs = rows.normalize(rows.working)
    return rows.floored(logs) if as_logits else probs


def _with_edits(rows: Rows, source: Rows, attribute: Rows) -> Rows:
    """Where there is no version to go by, a row was edited if it is no longer what `source` gives.

    Any other keeps the digits of `rows`, which in half precision the attribute has lost.
    """
    found, given = attribute.tensor, source.tensor.detach()
    fresh = _in_form(Rows(given, source.is_logits), attribute.is_logits).to(found.dtype)
    dtype = source.dtype or (None if given.dtype == found.dtype else found.dtype)
    limits = torch.finfo(found.dtype)
    relative = limits.eps + 8 * torch.finfo(source.working).eps
    absolute = relative if attribute.is_logits else limits.tiny
    allowed = fresh.abs().clamp(max=limits.max) * relative + absolute
    untouched = ((found == fresh) | ((found - fresh).abs() <= allowed)).all(-1, keepdim=True)
    if attribute.is_logits != source.is_logits:
        edited = Rows(torch.where(untouched, 1.0, found), attribute.is_logits)
        probs, logs = edited.normalize(edited.working)
        converted = logs.masked_fill(edited.tensor == 0, -torch.inf) if source.is_logits else probs
        merged = torch.where(untouched, rows.tensor, converted.to(found.dtype))
        return Rows(merged, rows.is_logits, dtype=dtype)
    # An edit may add a zero that has a gradient, so the gradient always goes by the attribute.
    shift = displacement(found)
    if not source.is_logits:
        shift = (shift * given.sum(-1, keepdim=True, dtype=source.working)).to(found.dtype)
    return Rows(torch.where(untouched, given + shift, found), rows.is_logits, dtype=dtype)


def _can_compare(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_meta or is_recorded():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _version_of(tensor: Tensor) -> int | None:
    return None if is_dynamo_compiling() else version_of(tensor)


def _was_edited(tensor: Tensor, version: int | None) -> bool:
    return version is not None and not is_dynamo_compiling() and version_of(tensor) != version
