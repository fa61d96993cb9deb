"""The Multinomial distribution."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    EMPTY,
    FLOATS,
    as_shape,
    check_same_device,
    common_shape,
    moved,
    result_dtype,
)
from torchreparam._frame.family import Family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank, draw_then_score
from torchreparam._frame.row_values import check_value
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine.devices import density_dtype
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.validate import holds, require
from torchreparam._ops.rows import counts as ops
from torchreparam._ops.rows.row import Rows
from torchreparam.distributions._categorical import Categorical, filled_to, rows_for

_TorchMultinomial = torch.distributions.Multinomial
_BAD_TOTAL = "total_count must be a whole number from 0 to 2**53"


class Multinomial(Family, _TorchMultinomial, Lacking, parameters=("logits", "probs")):
    """A drop-in for `torch.distributions.Multinomial`, whose time does not grow with the count.

    log p(counts) = log n! + Σ (counts[k] log probs[k] - log counts[k]!), with n = Σ counts[k]

    `total_count` is an integer, or a tensor of them that broadcasts with the batch shape. Counts
    come in the parameter's dtype, so they are exact up to 2²⁴ in float32 and 2⁵³ in float64.

    >>> counts = Multinomial(torch.tensor([3, 4_000_000]), torch.tensor([0.25, 0.75])).sample()
    >>> counts.sum(-1).long()
    tensor([      3, 4000000])
    """

    total_count: int | Tensor  # type: ignore[assignment]
    _categorical: Categorical

    def __init__(
        self,
        total_count: int | Tensor = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        categorical = Categorical(probs, logits, validate_args)
        if isinstance(total_count, Tensor):
            if total_count.is_complex():
                raise TypeError(f"total_count must be real, not {total_count.dtype}")
            rows = categorical._held()
            check_same_device(**{"total_count": total_count, rows.name: rows.tensor})
            shape = common_shape(total_count=total_count.shape, batch=categorical.batch_shape)
            if shape != categorical.batch_shape:
                categorical = categorical.expand(shape)
        elif not isinstance(total_count, numbers.Integral | torch.SymInt):
            # torch's exception.
            raise NotImplementedError(
                f"total_count must be an integer or a Tensor, not {type(total_count).__name__}"
            )
        self.total_count, self._categorical = total_count, categorical
        self._start(categorical.batch_shape, torch.Size((categorical._num_events,)), validate_args)

    @property
    def mean(self) -> Tensor:
        return self._over_trials(lambda probs: probs)

    @property
    def variance(self) -> Tensor:
        return self._over_trials(lambda probs: probs * (1 - probs))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Multinomial":
        new = blank(self, Multinomial, _instance)
        new.total_count, new._categorical = self.total_count, self._categorical.expand(batch_shape)
        return self._expanded(new, new._categorical.batch_shape, self._event_shape)

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        rows = self._held()
        return self._draw(rows, sample_shape, generator).to(rows.tensor.dtype)

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Counts, and their log-prob, which carries the score-function gradient. It is that of the
        exact counts, even where the dtype rounds them."""
        if self._overrides("sample", "log_prob"):
            return draw_then_score(self, DrawRequest("sample", True, sample_shape, generator))
        rows = self._held()
        counts, dtype = self._draw(rows, sample_shape, generator), rows.tensor.dtype
        log_prob = ops.log_prob(rows_for(rows, counts.shape[:-1]), counts)
        return counts.to(dtype, copy=True), log_prob.to(density_dtype(dtype, counts))

    def log_prob(self, value: Tensor) -> Tensor:
        """As in torch, the number of trials is the sum of `value`, and not `total_count`."""
        if self._validate_args:
            self._validate_sample(value)
        check_value(value)
        rows = self._held()
        self._categorical._bypass(uses_probs=False)
        check_same_device(**{"value": value, rows.name: rows.tensor})
        shape = common_shape(**{"value": value.shape, rows.name: self.param_shape})
        if shape[-1] != self._event_shape[0]:
            raise RuntimeError(f"value has {shape[-1]} counts in a row, but there is 1 class")
        counted = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        dtype = result_dtype((rows.tensor.dtype, True), (counted, value.dim() > 0))
        counts = moved(value, rows.tensor.device).expand(shape)
        return ops.log_prob(rows_for(rows, shape[:-1]), counts).to(density_dtype(dtype, counts))

    def entropy(self) -> Tensor:
        """Exact, so its time and memory grow with `total_count`."""
        rows, totals = self._held(), self._totals()
        most = None if isinstance(self.total_count, Tensor) else self.total_count
        dtype = density_dtype(rows.tensor.dtype, rows.tensor)
        return filled_to(self._batch_shape, ops.entropy(rows, totals, most).to(dtype))

    def __getstate__(self) -> dict[str, Any]:
        arguments = {"total_count": self.total_count, **self._categorical._saved_rows()}
        return pickling.state_of(self, arguments, ("total_count", "_categorical", "_event_shape"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "Multinomial", state)
        self.total_count, self._categorical = state["total_count"], Categorical.__new__(Categorical)
        self._categorical.__setstate__({**state, "attributes": {}})
        self._event_shape = self._categorical.param_shape[-1:]

    def _shown(self) -> dict[str, object]:
        total = self.total_count
        shown = total.shape if isinstance(total, Tensor) and total.numel() != 1 else total
        return {"total_count": shown, self._categorical._rows.name: self.param_shape}

    def _validate_parameters(self) -> None:
        total, is_count = self.total_count, _is_count(self.total_count)
        if not (holds(is_count, _BAD_TOTAL) if isinstance(total, Tensor) else is_count):
            raise ValueError(f"{_BAD_TOTAL}, but got {total}")

    def _validate_sample(self, value: Tensor) -> None:
        if isinstance(value, Tensor) and value.dtype in FLOATS and value.dtype != torch.float64:
            # Counts that the dtype has rounded may sum to a little more than `total_count`.
            shrink = 1 - torch.finfo(value.dtype).eps / 2
            value = value.detach().to(self._held().widest) * shrink
        super()._validate_sample(value)

    def _held(self) -> Rows:
        if "logits" in self._own_parameters:
            return Rows(self.logits, True)
        if "probs" in self._own_parameters:
            return Rows(self.probs, False)
        return self._categorical._held()

    def _over_trials(self, moment: Callable[[Tensor], Tensor]) -> Tensor:
        """In the working dtype, since a count may be too large for half precision."""
        rows, totals = self._held(), self._totals()
        (probs,) = by_row(lambda gated: gated.normalize(gated.working)[:1], [rows])
        # Beside a DTensor, an ordinary tensor must stay 0-dim.
        trials = totals.unsqueeze(-1) if totals.dim() else totals
        return (moment(probs.expand(self.param_shape)) * trials).to(rows.tensor.dtype)

    def _totals(self) -> Tensor:
        """`total_count` in int64, on the parameter's device."""
        total, device = self.total_count, self._categorical._rows.tensor.device
        if isinstance(total, Tensor):
            require(_is_count(total), _BAD_TOTAL)
            return moved(total.detach().long(), device)
        if not _is_count(total):
            raise RuntimeError(f"{_BAD_TOTAL}, but got {total}")
        return torch.full((), total, dtype=torch.int64, device=device)

    def _draw(
        self, rows: Rows, sample_shape: Sequence[int], generator: torch.Generator | None
    ) -> Tensor:
        shape = as_shape("sample_shape", sample_shape) + self._batch_shape
        return ops.draw(rows_for(rows, shape), self._totals().expand(shape), generator)


def _is_count(total: int | Tensor) -> Any:
    if not isinstance(total, Tensor):
        return 0 <= total <= ops.MAX_TOTAL
    whole = total.detach().long()
    return (whole == total) & (whole >= 0) & (whole <= ops.MAX_TOTAL)
