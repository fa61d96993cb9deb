"""The Categorical distribution, and `torch.multinomial` with log-probs."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import is_tensor_like

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    FLOATS,
    as_shape,
    check_same_device,
    common_shape,
    floating,
)
from torchreparam._frame.holding import held_rows, yield_to_module
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank, validate_value
from torchreparam._frame.row_attributes import RowAttributes
from torchreparam._ops.engine.generator import source
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows.row import Rows

_TorchCategorical = torch.distributions.Categorical
_EMPTY = torch.Size()


class Categorical(RowAttributes, _TorchCategorical, Lacking):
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

    # A subclass has its own `logits` or `probs`, or its own constraints.
    _own_logits = _own_probs = _own_constraints = False

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Either `probs` or `logits` must be specified, but not both.")
        rows = as_rows("probs", probs, False) if logits is None else as_rows("logits", logits, True)
        rows = Rows(held_rows(rows.tensor), rows.is_logits)
        self._hold(rows, public=False)
        self._batch_shape, self._event_shape = rows.tensor.shape[:-1], _EMPTY
        if self._own_logits or self._own_probs:
            for name in ("logits", "probs"):
                self.__dict__.pop(name, None)  # where a subclass's lazy property left it
            if self._own_logits if rows.is_logits else self._own_probs:
                setattr(self, rows.name, self._read(rows.is_logits))
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args and not rows.are_valid():
            constraint = _TorchCategorical.arg_constraints[rows.name]
            raise ValueError(
                f"Expected parameter {rows.name} (Tensor of shape {tuple(rows.tensor.shape)}) of "
                f"distribution {self!r} to satisfy the constraint {constraint!r}, but found "
                "invalid values: a row with no mass, or with NaN, +inf or a negative weight"
            )
        if self._own_constraints:
            Distribution.__init__(self, self._batch_shape, validate_args=validate_args)
        else:
            super(Distribution, self).__init__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._own_logits = cls.logits is not Categorical.logits
        cls._own_probs = cls.probs is not Categorical.probs
        cls._own_constraints = cls.arg_constraints is not Categorical.arg_constraints
        yield_to_module(cls, "logits", "probs")

    @property  # type: ignore[override]
    def logits(self) -> Tensor:
        return self._read(True)

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self._assign(Rows(as_parameter("logits", logits), True))

    @logits.deleter
    def logits(self) -> None:
        self._give_up(True)

    @property  # type: ignore[override]
    def probs(self) -> Tensor:
        return self._read(False)

    @probs.setter
    def probs(self, probs: Tensor) -> None:
        self._assign(Rows(as_parameter("probs", probs), False))

    @probs.deleter
    def probs(self) -> None:
        self._give_up(False)

    @property
    def _param(self) -> Tensor:
        return self.logits if self._rows.is_logits else self.probs

    @_param.setter
    def _param(self, _: Tensor) -> None:
        """Code written for torch's class sets this to what it has just assigned."""

    @property
    def mode(self) -> Tensor:
        return self._to_batch(self._held().tensor.argmax(-1))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Categorical":
        new = blank(self, Categorical, _instance)
        tensor, is_logits = self._stored()
        wide = tensor.expand(self.param_shape).expand(*batch_shape, self._num_events)
        new._hold(Rows(wide if self._public else held_rows(tensor), is_logits), self._public)
        for name in ("logits", "probs"):
            if name in self.__dict__:  # a subclass's lazy property
                setattr(new, name, self.__dict__[name].expand(wide.shape))
        Distribution.__init__(new, wide.shape[:-1], validate_args=False)
        new._validate_args = self._validate_args
        return new

    def sample(
        self, sample_shape: Sequence[int] = _EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Class indices, in int64."""
        return self._draw(0, sample_shape, generator)[0]

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = _EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Class indices, and their log-probs, which carry the score-function gradient."""
        cls = type(self)
        if cls.sample is not Categorical.sample or cls.log_prob is not Categorical.log_prob:
            index = self.sample(sample_shape, **source(generator))
            return index, self.log_prob(index)
        index, log_prob = self._draw(ops.LOG_PROB, sample_shape, generator)
        return index, log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score(ops.LOG_PROB, value)[0]

    def entropy(self) -> Tensor:
        self._bypass(uses_probs=True)
        return self._to_batch(ops.score(self._held(), ops.ENTROPY, None)[0])

    def log_prob_and_entropy(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Both from one pass over the parameter, and with one backward pass."""
        cls = type(self)
        if cls.log_prob is not Categorical.log_prob or cls.entropy is not Categorical.entropy:
            return self.log_prob(value), self.entropy()
        log_prob, entropy = self._score(ops.LOG_PROB | ops.ENTROPY, value)
        return log_prob, self._to_batch(entropy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._rows.name}: {self.param_shape})"

    def __getstate__(self) -> dict[str, Any]:
        own = (*self._STATE, "_event_shape")
        return pickling.state_of(self, self._saved_rows(), own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "Categorical", state)
        is_logits = "logits" in state
        self._hold(Rows(state["logits" if is_logits else "probs"], is_logits), state["normalized"])
        self._event_shape = _EMPTY

    def _saved_rows(self) -> dict[str, Any]:
        rows = self._stored()
        return {rows.name: rows.tensor, "normalized": self._public}

    def _validate_sample(self, value: Tensor) -> None:
        validate_value(self, value, super()._validate_sample)

    def _new(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._stored().tensor.new(*args, **kwargs)

    def _assign(self, rows: Rows) -> None:
        self._hold(rows, public=True)
        if self._given_up:
            del self._given_up
        self._batch_shape = rows.tensor.shape[:-1]

    def _held(self) -> Rows:
        """What the methods compute from. Its batch shape broadcasts to the distribution's."""
        if self._own_logits:
            return Rows(self.logits, True)
        return Rows(self.probs, False) if self._own_probs else self._stored()

    def _to_batch(self, result: Tensor) -> Tensor:
        if result.shape == self._batch_shape:
            return result
        return result.expand(self._batch_shape).clone()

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


class MultinomialDraw(NamedTuple):
    indices: Tensor
    log_prob: Tensor


def multinomial(
    input: Tensor | None = None,
    num_samples: int = 1,
    replacement: bool = False,
    *,
    logits: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> MultinomialDraw:
    """`torch.multinomial`, with the log-probs through which a loss can train the weights.

    Give weights, which need not sum to 1, or `logits`, of shape `(*batch, classes)`. Both results
    have shape `(*batch, num_samples)`. Without replacement, each log-prob is conditional on the
    draws before it, so their sum is the log-prob of the ordered sample.

    >>> indices, log_prob = multinomial(torch.tensor([2.0, 0.0, 2.0]), 2)
    >>> sorted(indices.tolist()), log_prob.exp()
    ([0, 2], tensor([0.5000, 1.0000]))
    """
    if (input is None) == (logits is None):
        raise ValueError("Either `input` or `logits` must be specified, but not both.")
    rows = as_rows("input", input, False) if logits is None else as_rows("logits", logits, True)
    if not isinstance(num_samples, int | torch.SymInt):
        try:
            num_samples = operator.index(num_samples)
        except TypeError:
            raise TypeError(f"num_samples must be an integer, not {num_samples!r}") from None
    if not isinstance(replacement, bool):
        raise TypeError(f"replacement must be True or False, not {replacement!r}")
    classes = rows.tensor.shape[-1]
    if num_samples <= 0:
        raise RuntimeError(f"num_samples must be at least 1, but got {num_samples}")
    if num_samples > classes and not replacement:
        raise RuntimeError(
            f"can't draw num_samples={num_samples} of {classes} classes without replacement"
        )
    is_distinct = num_samples > 1 and not replacement
    request = ops.LOG_PROB | ops.DRAWS_LAST | (ops.DISTINCT if is_distinct else 0)
    shape = (*rows.tensor.shape[:-1], num_samples)
    return MultinomialDraw(*ops.draw(rows, request, shape, generator))


def as_parameter(name: str, tensor: Any) -> Tensor:
    if not is_tensor_like(tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.dim() < 1:
        raise ValueError(f"`{name}` parameter must be at least one-dimensional.")
    if tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} must have at least one class, but has shape {tuple(tensor.shape)}"
        )
    return tensor if tensor.dtype in FLOATS else floating(name, tensor, torch.get_default_dtype())


def as_rows(name: str, tensor: Any, is_logits: bool) -> Rows:
    return Rows(as_parameter(name, tensor), is_logits)


def rows_for(rows: Rows, shape: torch.Size) -> Rows:
    """The rows, broadcast no further than it takes for their batch shape to end `shape`."""
    batch = rows.tensor.shape[:-1]
    tail = shape[len(shape) - len(batch) :]
    return rows if tail == batch else Rows(rows.tensor.expand(*tail, -1), rows.is_logits)


def _as_index(value: Tensor) -> Tensor:
    if not is_tensor_like(value):
        raise ValueError(f"value must be a Tensor, not {type(value).__name__}")
    if value.dtype == torch.int64:
        return value
    if value.is_complex():
        raise TypeError(f"value must be real, not {value.dtype}")
    # What NaN becomes as an integer depends on the processor.
    return (value.detach().nan_to_num(-1.0) if value.is_floating_point() else value).long()
