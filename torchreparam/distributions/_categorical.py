"""The Categorical distribution, and its KL."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    EMPTY,
    after_sample,
    as_rows,
    check_same_device,
    common_shape,
    moved,
)
from torchreparam._frame.family import Family
from torchreparam._frame.holding import held_rows
from torchreparam._frame.kl import register
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank, draw_then_score
from torchreparam._frame.row_attributes import RowAttributes, row_attribute
from torchreparam._frame.row_options import with_options
from torchreparam._frame.row_values import as_index, where_ignored
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine.shards import beside
from torchreparam._ops.engine.validate import holds
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows import categorical_kl, kept, words
from torchreparam._ops.rows.row import Rows

_TorchCategorical = torch.distributions.Categorical


class Categorical(
    RowAttributes, Family, _TorchCategorical, Lacking, parameters=("logits", "probs")
):
    """A drop-in for `torch.distributions.Categorical` that makes no normalised copy.

    log p(k) = logits[k] - logsumexp(logits), or log(probs[k] / sum(probs))

    A `-inf` logit or a zero weight masks its class. The distribution holds the tensor that it was
    given, so editing that in place between calls is an error: build a new one instead. Built with
    gradients off, it is a snapshot that later optimizer steps leave alone.

    The options make one distribution, which every method and attribute describes. They apply in
    the order `mask`, `among`, `temperature`, `top_k`, `top_p`, `min_p`, and make no copy of the
    logits. `dtype` is that of the log-probs, the entropy and the KL.

    >>> Categorical(logits=torch.tensor([1.0, 4.0, 3.0]), top_k=2).kept_classes()
    tensor([1, 2])
    >>> logits = torch.zeros(4, 3, requires_grad=True)
    >>> action, log_prob = Categorical(logits=logits).sample_and_log_prob()
    >>> log_prob.detach(), log_prob.requires_grad
    (tensor([-1.0986, -1.0986, -1.0986, -1.0986]), True)
    """

    logits, probs = row_attribute(True), row_attribute(False)
    _may_be_empty = True  # whether a row of the kept set can be; no filter empties one

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        temperature: float | Tensor = 1.0,
        mask: Tensor | None = None,
        among: Tensor | None = None,
        top_k: int | Tensor | None = None,
        top_p: float | Tensor | None = None,
        min_p: float | Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows = given_rows("probs", probs, logits)
        held = held_rows(rows.tensor)
        rows = rows if held is rows.tensor else Rows(held, rows.is_logits)
        self._hold(rows, public=False)
        self._batch_shape, self._event_shape = rows.tensor.shape[:-1], EMPTY
        is_masked = mask is not None or among is not None
        is_filtered = top_k is not None or top_p is not None or min_p is not None
        is_tempered = type(temperature) is not float or temperature != 1
        if is_masked or is_filtered or is_tempered or dtype is not None:
            validates = self._validate_args if validate_args is None else validate_args
            if validates and not rows.is_logits:  # while they are still weights
                self._validate_parameters()
            limits = top_k, top_p, min_p
            made = with_options(rows, validates, temperature, mask, among, limits, dtype)
            self._hold(made, public=False)
            self._watch({rows.name: rows.tensor, "temperature": temperature})
            self._may_be_empty = is_masked
        if self._own_parameters:
            for name in self._names:
                self.__dict__.pop(name, None)  # where a subclass's lazy property left it
            if rows.name in self._own_parameters:
                setattr(self, rows.name, self._read(rows.is_logits))
        self._start(self._batch_shape, EMPTY, validate_args)

    @property
    def _param(self) -> Tensor:
        return self.logits if self._rows.is_logits else self.probs

    @_param.setter
    def _param(self, _: Tensor) -> None:
        """Code written for torch's class sets this to what it has just assigned."""

    @property
    def mode(self) -> Tensor:
        rows = self._held()
        if self._refuses_empty_rows():
            self._unless_empty(ops.score(rows.detach(), ops.ENTROPY, None)[0])
        return filled_to(self._batch_shape, kept.likeliest(rows))

    def kept_classes(self) -> Tensor:
        """The classes that are not masked, from the likeliest, in int64 of shape `(*batch, K)`.

        K is the most in any row, and -1 pads. Given as `among`, they score over the same set.
        """
        found = kept.in_rank_order(self._held())
        return filled_to(torch.Size((*self._batch_shape, found.shape[-1])), found)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Categorical":
        new = blank(self, Categorical, _instance)
        rows = self._stored()
        wide = rows.tensor.expand(self.param_shape).expand(*batch_shape, self._num_events)
        new._hold(rows.over(wide if self._public else held_rows(rows.tensor)), self._public)
        new._origins = self._origins
        for name in ("logits", "probs"):
            if name in self.__dict__:  # a subclass's lazy property
                setattr(new, name, self.__dict__[name].expand(wide.shape))
        return self._expanded(new, wide.shape[:-1])

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Class indices, in int64."""
        return self._draw(0, sample_shape, generator)[0]

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Class indices, and their log-probs, which carry the score-function gradient."""
        if self._overrides("sample", "log_prob"):
            return draw_then_score(self, DrawRequest("sample", True, sample_shape, generator))
        index, log_prob = self._draw(ops.LOG_PROB, sample_shape, generator)
        return index, log_prob

    def log_prob(self, value: Tensor, *, ignore_index: int | None = None) -> Tensor:
        """Where `value` is `ignore_index`, the result and its gradient are 0, whatever the row."""
        return self._score(ops.LOG_PROB, value, ignore_index)[0]

    def entropy(self) -> Tensor:
        self._bypass(uses_probs=True)
        (entropy,) = ops.score(self._held(), ops.ENTROPY, None)
        return filled_to(self._batch_shape, self._unless_empty(entropy))

    def log_prob_and_entropy(
        self, value: Tensor, *, ignore_index: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both from one pass over the parameter, and with one backward pass.

        A row's entropy is 0 if all its values are `ignore_index`.
        """
        if self._overrides("log_prob", "entropy"):
            log_prob, entropy = _ignoring(
                lambda own: [self.log_prob(own), self.entropy()], value, ignore_index
            )
        else:
            log_prob, entropy = self._score(ops.LOG_PROB | ops.ENTROPY, value, ignore_index)
        return log_prob, entropy

    def __getstate__(self) -> dict[str, Any]:
        own, saved = (*self._STATE, "_event_shape", "_may_be_empty"), self._saved_rows()
        return pickling.state_of(self, saved, own, 2 if "options" in saved else 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "Categorical", state, newest=2)
        is_logits = "logits" in state
        rows = Rows(
            state["logits" if is_logits else "probs"], is_logits, **state.get("options", {})
        )
        self._hold(rows, state["normalized"])
        self._event_shape = EMPTY

    def _saved_rows(self) -> dict[str, Any]:
        rows = self._stored()
        saved = {rows.name: rows.tensor, "normalized": self._public}
        if not rows.has_options and rows.dtype is None:
            return saved
        bools = None if rows.kept is None else words.as_bools(rows.kept, self._num_events)
        return {**saved, "options": {"scale": rows.scale, "kept": bools, "dtype": rows.dtype}}

    def _shown(self) -> dict[str, object]:
        return {self._rows.name: self.param_shape}

    def _validate_parameters(self) -> None:
        rows = self._rows
        if not rows.are_valid():
            constraint = _TorchCategorical.arg_constraints[rows.name]
            raise ValueError(
                f"Expected parameter {rows.name} (Tensor of shape {tuple(rows.tensor.shape)}) of "
                f"distribution {self!r} to satisfy the constraint {constraint!r}, but found "
                "invalid values: a row with no mass, or with NaN, +inf or a negative weight"
            )

    def _validate_sample(self, value: Tensor) -> None:
        """torch's check launches seven kernels, so it gets only the values that are in doubt."""
        batch = self._batch_shape
        fits = isinstance(value, Tensor) and value.shape[value.dim() - len(batch) :] == batch
        if self._own_constraints or not (fits and ops.surely_are_classes(value, self._num_events)):
            super()._validate_sample(value)

    def _new(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._stored().tensor.new(*args, **kwargs)

    def _held(self) -> Rows:
        """What the methods compute from. Its batch shape broadcasts to the distribution's."""
        if not self._own_parameters:
            return self._stored()
        is_logits = "logits" in self._own_parameters
        return Rows(self.logits if is_logits else self.probs, is_logits)

    def _refuses_empty_rows(self) -> bool:
        return self._validate_args and self._rows.kept is not None and self._may_be_empty

    def _unless_empty(self, result: Tensor) -> Tensor:
        """A row with nothing left may be padding, so validation refuses it only when it counts."""
        if self._refuses_empty_rows():
            message = "mask or among leaves no class in a row whose result is asked for"
            if not holds(result == result, message):
                raise ValueError(message)
        return result

    def _draw(
        self, request: int, sample_shape: Sequence[int], generator: torch.Generator | None
    ) -> Sequence[Tensor]:
        shape = after_sample(sample_shape, self._batch_shape)
        if request:
            self._bypass(uses_probs=False)
        return ops.draw(rows_for(self._held(), shape), request, shape, generator)

    def _score(self, request: int, value: Tensor, ignore_index: int | None) -> Sequence[Tensor]:
        if ignore_index is None:
            found = self._score_all(request, value)
        else:
            found = _ignoring(lambda own: self._score_all(request, own), value, ignore_index)
        self._unless_empty(found[0])
        return found

    def _score_all(self, request: int, value: Tensor) -> Sequence[Tensor]:
        found = self._score_rows(request, value)
        return [found[0], filled_to(self._batch_shape, found[1])] if len(found) > 1 else found

    def _score_rows(self, request: int, value: Tensor) -> Sequence[Tensor]:
        if self._validate_args:
            self._validate_sample(value)
        rows = self._held()
        self._bypass(uses_probs=bool(request & ops.ENTROPY))
        index, batch = as_index(value), rows.tensor.shape[:-1]
        if not (index.is_cpu and rows.tensor.is_cpu):
            check_same_device(**{"value": index, rows.name: rows.tensor})
            index = moved(index, rows.tensor.device)
        if index.shape != self._batch_shape:
            index = index.expand(common_shape(value=index.shape, batch=self._batch_shape))
        if index.shape[index.dim() - len(batch) :] == batch:
            return ops.score(rows, request, index)
        # A row serves values along inner dimensions. Those go first, so that it is not repeated.
        padded = (1,) * (index.dim() - len(batch)) + tuple(batch)
        shared = [dim for dim, size in enumerate(padded) if size == 1]
        order = shared + [dim for dim, size in enumerate(padded) if size != 1]
        sizes = [size for size in batch if size != 1]
        squeezed = rows.map(lambda each: each.expand(*batch, -1).reshape(*sizes, each.shape[-1]))
        log_prob, *entropy = ops.score(squeezed, request, index.permute(order))
        log_prob = log_prob.movedim(list(range(len(order))), order).contiguous()
        return [log_prob, *(each.reshape(batch) for each in entropy)]


def _ignoring(
    score: Callable[[Tensor], Sequence[Tensor]], value: Tensor, ignore_index: int | None
) -> Sequence[Tensor]:
    """A log-prob, and perhaps an entropy. What is filled in here is left out of the loss, and so
    has a gradient of 0."""
    if ignore_index is None:
        return score(value)
    is_ignored = where_ignored(value, ignore_index)
    log_prob, *entropy = score(value.masked_fill(is_ignored, 0))
    counts = beside(moved(~is_ignored, log_prob.device), log_prob).expand(log_prob.shape)
    found = [torch.where(counts, log_prob, 0.0)]
    for each in entropy:
        rows = counts if counts.shape == each.shape else counts.sum_to_size(each.shape) != 0
        found.append(torch.where(rows, each, 0.0))
    return found


def _kl_categorical(p: _TorchCategorical, q: _TorchCategorical) -> Tensor:
    """Σ p(k) (log p(k) - log q(k)), over the classes that are not masked in p."""
    p_rows, q_rows = rows_of(p), rows_of(q)
    p_classes, q_classes = p_rows.tensor.shape[-1], q_rows.tensor.shape[-1]
    if p_classes != q_classes:
        raise RuntimeError(
            f"p and q must have the same number of classes, but have {p_classes} and {q_classes}"
        )
    check_same_device(p=p_rows.tensor, q=q_rows.tensor)
    shape = common_shape(p=p.batch_shape, q=q.batch_shape)
    total = categorical_kl.kl(p_rows, q_rows)
    for side in p, q:
        if isinstance(side, Categorical):
            side._unless_empty(total)
    return filled_to(shape, total)


def rows_of(distribution: _TorchCategorical) -> Rows:
    if isinstance(distribution, Categorical):
        distribution._bypass(uses_probs=True)
        return distribution._held()
    made: dict[str, Any] = distribution.__dict__
    if "probs" in made and made["probs"] is made.get("_param"):
        return Rows(distribution.probs, False)
    logits = distribution.logits
    if "probs" in made and logits._base is not None:
        # torch's `expand` forgets which one was given, and logits made from probs hide the zeros.
        # A probability that has only underflowed has a logit far below their floor.
        is_floored = logits > math.log(torch.finfo(logits.dtype).tiny)
        logits = logits.masked_fill((made["probs"] == 0) & is_floored, -math.inf)
    return Rows(logits, True)


register(Categorical, _TorchCategorical, _kl_categorical)


def given_rows(name: str, weights: Tensor | None, logits: Tensor | None) -> Rows:
    """Whichever the caller gave. `name` is that of the weights' argument."""
    if (weights is None) == (logits is None):
        raise ValueError(f"Either `{name}` or `logits` must be specified, but not both.")
    return as_rows(name, weights, False) if logits is None else as_rows("logits", logits, True)


def rows_for(rows: Rows, shape: torch.Size) -> Rows:
    """The rows, broadcast no further than it takes for their batch shape to end `shape`."""
    batch = rows.tensor.shape[:-1]
    tail = shape if len(shape) == len(batch) else shape[len(shape) - len(batch) :]
    return rows if tail == batch else rows.over(rows.tensor.expand(*tail, -1))


def filled_to(shape: torch.Size, result: Tensor) -> Tensor:
    """A result of rows that were not broadcast. It is no view, so it can be edited in place."""
    return result if result.shape == shape else result.expand(shape).clone()
