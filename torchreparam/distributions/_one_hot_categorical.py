"""The one-hot Categorical, with and without a straight-through gradient."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame import pickling
from torchreparam._frame.arguments import EMPTY
from torchreparam._frame.family import Family
from torchreparam._frame.kl import divergence, register
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.noise import has_derivative
from torchreparam._frame.protocol import blank, draw, draw_then_score
from torchreparam._frame.row_values import check_value
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.rows import softmax as ops
from torchreparam._ops.rows.row import Rows
from torchreparam.distributions._categorical import Categorical


class OneHotCategorical(Family, td.OneHotCategorical, Lacking, parameters=("logits", "probs")):
    """A drop-in for `torch.distributions.OneHotCategorical`, on the kernels of `Categorical`.

    `unimix` makes the probabilities `(1 - unimix) * p + unimix / classes`, for every method and
    attribute. A seed draws the classes that it draws from a `Categorical`.

    >>> OneHotCategorical(torch.tensor([1.0, 0.0]), unimix=0.1).probs
    tensor([0.9500, 0.0500])
    """

    _categorical: Categorical
    _unimix = 0.0
    #: The mixed probabilities that the Categorical was given, which need no normalising.
    _mixed: Tensor | None = None
    _instead = dict.fromkeys(
        ("rsample", "rsample_and_log_prob"),
        "use OneHotCategoricalStraightThrough, or sample_and_log_prob and torchreparam.reinforce",
    )

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        unimix: float = 0.0,
    ) -> None:
        if isinstance(unimix, bool) or not isinstance(unimix, float | int | numbers.Real):
            raise TypeError(f"unimix must be a number, not {type(unimix).__name__}")
        if not 0 <= unimix <= 1:
            raise ValueError(f"unimix must be from 0 to 1, but is {unimix}")
        inner = self._categorical = Categorical(probs, logits, validate_args)
        if unimix > 0:
            given = inner._held()
            mixed = Rows(_shares(given, float(unimix)), False, dtype=given.result_dtype)
            inner._hold(mixed, public=False)
            inner._watch({given.name: given.tensor})
            self._unimix, self._mixed = unimix, mixed.tensor
        self._start(inner.batch_shape, torch.Size((inner._num_events,)), validate_args)

    @property
    def mode(self) -> Tensor:
        inner = self._categorical
        return _one_hot(inner.mode, inner._held())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        new = blank(self, OneHotCategorical, _instance)
        new._unimix, new._mixed = self._unimix, self._mixed
        new._categorical = self._categorical.expand(batch_shape)
        return self._expanded(new, new._categorical.batch_shape, self._event_shape)

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        inner = self._categorical
        return _one_hot(inner.sample(sample_shape, generator=generator), inner._held())

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """One-hot rows, and their log-probs, which carry the score-function gradient."""
        if self._overrides("sample", "log_prob"):
            return draw_then_score(self, DrawRequest("sample", True, sample_shape, generator))
        inner = self._categorical
        index, log_prob = inner.sample_and_log_prob(sample_shape, generator=generator)
        return _one_hot(index, inner._held()), log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        """As in torch, it is that of the largest entry's class, and `value` gets no gradient."""
        if self._validate_args:
            self._validate_sample(value)
        check_value(value)
        if value.shape[-1:] != self._event_shape:
            raise RuntimeError(
                f"value must end in the {self._event_shape[0]} classes, but has shape "
                f"{tuple(value.shape)}"
            )
        return self._categorical.log_prob(value.detach().max(-1).indices)

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def __getstate__(self) -> dict[str, Any]:
        arguments = {"unimix": self._unimix, "categorical": self._categorical}
        own = "_unimix", "_mixed", "_categorical", "_event_shape"
        return pickling.state_of(self, arguments, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "OneHotCategorical", state)
        self._unimix, self._categorical = state["unimix"], state["categorical"]
        self._event_shape = self._categorical.param_shape[-1:]

    def _shown(self) -> dict[str, object]:
        shown = self._categorical._shown()
        return {**shown, "unimix": self._unimix} if self._unimix else shown

    def _validate_parameters(self) -> None:
        """The Categorical has done so."""


class OneHotCategoricalStraightThrough(OneHotCategorical, td.OneHotCategoricalStraightThrough):
    """A drop-in for torch's class of this name: `rsample` has the gradient of `probs`.

    >>> logits = torch.zeros(2, requires_grad=True)
    >>> value = OneHotCategoricalStraightThrough(logits=logits).rsample()
    >>> value[0].backward()
    >>> logits.grad
    tensor([ 0.2500, -0.2500])
    """

    def rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Exactly one-hot, and the draw that `sample` gives."""
        if self._overrides("sample"):
            value = draw(self, DrawRequest("sample", False, sample_shape, generator))[0]
            return value + displacement(self._categorical.probs)
        return self._carrying(self._categorical.sample(sample_shape, generator=generator))

    def rsample_and_log_prob(
        self,
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """No gradient goes from a log-prob to its draw, so with `path_only` it is a constant."""
        is_own = type(self).rsample is OneHotCategoricalStraightThrough.rsample
        if self._overrides("sample", "log_prob") or not is_own or "rsample" in vars(self):
            asked = DrawRequest("rsample", True, sample_shape, generator, None, path_only)
            return draw_then_score(self, asked)
        index, log_prob = self._categorical.sample_and_log_prob(sample_shape, generator=generator)
        value = self._carrying(index)
        # It stays in the graph, so that a loss of the log-prob alone has a backward.
        return value, log_prob.detach() + 0 * value[..., 0] if path_only else log_prob

    def _carrying(self, index: Tensor) -> Tensor:
        inner = self._categorical
        rows = inner._held()
        if not (is_recorded() or has_derivative(rows.tensor)):
            return _one_hot(index, rows)
        inner._bypass(uses_probs=True)
        is_mixed = rows.tensor is self._mixed and not inner._public
        shares = rows.tensor if is_mixed else _shares(rows, 0.0)
        return ops.straight_through(shares, index).to(rows.result_dtype)


def _shares(rows: Rows, unimix: float) -> Tensor:
    """The probabilities, in the working dtype."""
    if rows.is_logits:
        return ops.softmax(rows, None, ops.SOFT, rows.working, unimix)
    rows.require_no_negative_weight()
    (probs,) = by_row(lambda own: own.normalize(own.working)[:1], [rows])
    return probs * (1 - unimix) + unimix / probs.shape[-1] if unimix else probs


def _one_hot(index: Tensor, rows: Rows) -> Tensor:
    zeros = index.new_zeros((), dtype=rows.result_dtype).expand(*index.shape, rows.tensor.shape[-1])
    return zeros.scatter(-1, index.unsqueeze(-1), 1.0)


def _kl(p: td.OneHotCategorical, q: td.OneHotCategorical) -> Tensor:
    return divergence(p._categorical, q._categorical)


register(OneHotCategorical, td.OneHotCategorical, _kl)
