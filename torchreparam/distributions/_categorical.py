"""The Categorical distribution, and its KL."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from torchreparam._frame import pickling
from torchreparam._frame.arguments import EMPTY, as_rows, as_shape, check_same_device, common_shape
from torchreparam._frame.family import Family
from torchreparam._frame.holding import held_rows
from torchreparam._frame.kl import register
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank, draw_then_score
from torchreparam._frame.row_attributes import RowAttributes, row_attribute
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows import categorical_kl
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

    >>> logits = torch.zeros(4, 3, requires_grad=True)
    >>> action, log_prob = Categorical(logits=logits).sample_and_log_prob()
    >>> log_prob.detach(), log_prob.requires_grad
    (tensor([-1.0986, -1.0986, -1.0986, -1.0986]), True)
    """

    logits, probs = row_attribute(True), row_attribute(False)

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        rows = given_rows("probs", probs, logits)
        rows = Rows(held_rows(rows.tensor), rows.is_logits)
        self._hold(rows, public=False)
        self._batch_shape, self._event_shape = rows.tensor.shape[:-1], EMPTY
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
        return filled_to(self._batch_shape, self._held().tensor.argmax(-1))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Categorical":
        new = blank(self, Categorical, _instance)
        tensor, is_logits = self._stored()
        wide = tensor.expand(self.param_shape).expand(*batch_shape, self._num_events)
        new._hold(Rows(wide if self._public else held_rows(tensor), is_logits), self._public)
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

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score(ops.LOG_PROB, value)[0]

    def entropy(self) -> Tensor:
        self._bypass(uses_probs=True)
        return filled_to(self._batch_shape, ops.score(self._held(), ops.ENTROPY, None)[0])

    def log_prob_and_entropy(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Both from one pass over the parameter, and with one backward pass."""
        if self._overrides("log_prob", "entropy"):
            return self.log_prob(value), self.entropy()
        log_prob, entropy = self._score(ops.LOG_PROB | ops.ENTROPY, value)
        return log_prob, filled_to(self._batch_shape, entropy)

    def __getstate__(self) -> dict[str, Any]:
        own = (*self._STATE, "_event_shape")
        return pickling.state_of(self, self._saved_rows(), own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "Categorical", state)
        is_logits = "logits" in state
        self._hold(Rows(state["logits" if is_logits else "probs"], is_logits), state["normalized"])
        self._event_shape = EMPTY

    def _saved_rows(self) -> dict[str, Any]:
        rows = self._stored()
        return {rows.name: rows.tensor, "normalized": self._public}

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
        return (
            Rows(self.logits, True) if "logits" in self._own_parameters else Rows(self.probs, False)
        )

    def _draw(
        self, request: int, sample_shape: Sequence[int], generator: torch.Generator | None
    ) -> Sequence[Tensor]:
        shape = as_shape("sample_shape", sample_shape) + self._batch_shape
        if request:
            self._bypass(uses_probs=False)
        return ops.draw(rows_for(self._held(), shape), request, shape, generator)

    def _score(self, request: int, value: Tensor) -> Sequence[Tensor]:
        if self._validate_args:
            self._validate_sample(value)
        rows = self._held()
        self._bypass(uses_probs=bool(request & ops.ENTROPY))
        index, batch = _as_index(value), rows.tensor.shape[:-1]
        if not (index.is_cpu and rows.tensor.is_cpu):
            check_same_device(**{"value": index, rows.name: rows.tensor})
            index = index.to(rows.tensor.device)
        if index.shape != self._batch_shape:
            index = index.expand(common_shape(value=index.shape, batch=self._batch_shape))
        if index.shape[index.dim() - len(batch) :] == batch:
            return ops.score(rows, request, index)
        # A row serves values along inner dimensions. Those go first, so that it is not repeated.
        padded = (1,) * (index.dim() - len(batch)) + tuple(batch)
        shared = [dim for dim, size in enumerate(padded) if size == 1]
        order = shared + [dim for dim, size in enumerate(padded) if size != 1]
        squeezed = rows.tensor.reshape(*[size for size in batch if size != 1], self._num_events)
        log_prob, *entropy = ops.score(
            Rows(squeezed, rows.is_logits), request, index.permute(order)
        )
        log_prob = log_prob.movedim(list(range(len(order))), order).contiguous()
        return [log_prob, *(each.reshape(batch) for each in entropy)]


def _kl_categorical(p: _TorchCategorical, q: _TorchCategorical) -> Tensor:
    """Σ p(k) (log p(k) - log q(k)), over the classes that are not masked in p."""
    p_rows, q_rows = _rows_of(p), _rows_of(q)
    p_classes, q_classes = p_rows.tensor.shape[-1], q_rows.tensor.shape[-1]
    if p_classes != q_classes:
        raise RuntimeError(
            f"p and q must have the same number of classes, but have {p_classes} and {q_classes}"
        )
    check_same_device(p=p_rows.tensor, q=q_rows.tensor)
    shape = common_shape(p=p.batch_shape, q=q.batch_shape)
    return filled_to(shape, categorical_kl.kl(p_rows, q_rows))


def _rows_of(distribution: _TorchCategorical) -> Rows:
    if isinstance(distribution, Categorical):
        distribution._bypass(uses_probs=True)
        return distribution._held()
    made: dict[str, Any] = distribution.__dict__
    if "probs" in made and made["probs"] is made.get("_param"):
        return Rows(distribution.probs, False)
    logits = distribution.logits
    if "probs" in made and logits._base is not None:
        # torch's `expand` forgets which one was given, and logits made from probs hide the zeros.
        logits = logits.masked_fill(made["probs"] == 0, -math.inf)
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
    tail = shape[len(shape) - len(batch) :]
    return rows if tail == batch else Rows(rows.tensor.expand(*tail, -1), rows.is_logits)


def filled_to(shape: torch.Size, result: Tensor) -> Tensor:
    """A result of rows that were not broadcast. It is no view, so it can be edited in place."""
    return result if result.shape == shape else result.expand(shape).clone()


def check_value(value: Tensor) -> None:
    if not is_tensor_like(value):
        raise ValueError(f"value must be a Tensor, not {type(value).__name__}")
    if value.is_complex():
        raise TypeError(f"value must be real, not {value.dtype}")


def _as_index(value: Tensor) -> Tensor:
    check_value(value)
    if value.dtype == torch.int64:
        return value
    # What NaN becomes as an integer depends on the processor.
    return (value.detach().nan_to_num(-1.0) if value.is_floating_point() else value).long()
