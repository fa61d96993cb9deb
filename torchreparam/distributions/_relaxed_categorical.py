"""The relaxed one-hot Categorical, or Concrete distribution, and that of its log."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical

from torchreparam._frame import own_draws, pickling
from torchreparam._frame.arguments import EMPTY, as_shape, check_same_device, common_shape, moved
from torchreparam._frame.family import Family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.noise import has_derivative
from torchreparam._frame.protocol import blank, draw_then_score
from torchreparam._frame.row_options import as_logits
from torchreparam._frame.row_values import check_value
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._frame.temperature import check_temperature, tempered
from torchreparam._frame.transforms import is_exp_alone
from torchreparam._ops.engine.devices import density_dtype
from torchreparam._ops.formulas import concrete
from torchreparam._ops.rows import softmax as ops
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._torch_private import has_saved_tensor_hooks
from torchreparam.distributions._categorical import Categorical


class _ExpRelaxed(ExpRelaxedCategorical):
    """The law of a draw's log. As in torch, it is the `base_dist`, and holds the parameters."""

    _categorical: Categorical

    def __init__(self, temperature: Any, categorical: Categorical, batch_shape: torch.Size) -> None:
        self.temperature, self._categorical = temperature, categorical
        td.Distribution.__init__(self, batch_shape, categorical.param_shape[-1:], False)
        self._validate_args = categorical._validate_args

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_ExpRelaxed":
        categorical = self._categorical.expand(batch_shape)
        return _ExpRelaxed(self.temperature, categorical, categorical.batch_shape)

    def rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        rows, dtype = self._to_draw(as_shape("sample_shape", sample_shape) + self._batch_shape)
        return ops.softmax(
            rows, ops.randomness_for(rows, generator), ops.LOG, _fit(dtype, rows)
        ).to(dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self._density(value, is_log=True, of_logs=True)

    def _held(self) -> tuple[Rows, Any, torch.dtype]:
        """Rows of logits, the temperature, and the dtype of a draw."""
        rows, temperature = self._categorical._held(), self.temperature
        self._categorical._bypass(uses_probs=False)
        check_temperature("temperature", temperature, rows, False)
        dtype = rows.result_dtype
        if isinstance(temperature, Tensor) and temperature.dim():
            dtype = torch.promote_types(dtype, temperature.dtype)
        working = torch.promote_types(dtype, torch.float32)
        rows = rows if rows.is_logits else as_logits(rows).to(working)
        return rows if rows.working == working else rows.to(working), temperature, dtype

    def _to_draw(self, shape: torch.Size) -> tuple[Rows, torch.dtype]:
        rows, temperature, dtype = self._held()
        logits = rows.tensor
        if _is_by_class(temperature):  # Then the logits' offset counts, and torch normalises them.
            logits = rows.normalize(rows.working)[1]
        if logits.shape[:-1] != shape:
            logits = logits.expand(*shape, -1)
        return tempered(Rows(logits, True), temperature), dtype

    def _density(
        self,
        given: Tensor,
        *,
        is_log: bool,
        of_logs: bool = False,
        is_still: bool = False,
        dtype: Any = None,
    ) -> Tensor:
        """As `concrete.log_density`. With `is_still`, the parameters get no gradient from it."""
        check_value(given)
        rows, temperature, own = self._held()
        if _is_by_class(temperature):
            raise ValueError(
                "log_prob needs one temperature for each row, so its last size must be 1, but it "
                f"has shape {tuple(temperature.shape)}"
            )
        check_same_device(value=given, logits=rows.tensor)
        shape = common_shape(value=given.shape, logits=self._batch_shape + self._event_shape)
        dtype = dtype or torch.promote_types(own, given.dtype)
        working = torch.promote_types(dtype, torch.float32)
        if isinstance(temperature, Tensor):
            temperature = moved(temperature.to(working), given.device)
        else:
            temperature = given.new_ones((), dtype=working) * temperature
        parameters = rows.tensor.to(working), temperature.expand(*temperature.shape[:-1], 1)
        logits, temperature = (each.detach() if is_still else each for each in parameters)
        given = given.to(working).expand(shape)
        found = concrete.log_density(logits, temperature, given, is_log, of_logs)
        return found.to(density_dtype(dtype, found))


def _is_by_class(temperature: Any) -> bool:
    return isinstance(temperature, Tensor) and temperature.dim() > 0 and temperature.shape[-1] != 1


def _fit(dtype: torch.dtype, rows: Rows) -> torch.dtype:
    """What the kernel gives, for a result that is to be in `dtype`."""
    return dtype if dtype == rows.tensor.dtype else rows.working


class RelaxedOneHotCategorical(
    Sampling, Family, td.RelaxedOneHotCategorical, Lacking, parameters=("logits", "probs")
):
    """A drop-in for torch's class of this name, whose draw is that of `gumbel_softmax`.

    The `*_and_log_prob` methods take the log-prob from the draw's log, so it is right where the
    draw underflows. So is `log_prob` of a draw that this distribution returned.

    >>> q = RelaxedOneHotCategorical(1e-3, logits=torch.tensor([0.0, 9.0]))
    >>> value = q.rsample()
    >>> value, q.log_prob(value).isfinite()
    (tensor([0., 1.]), tensor(True))
    """

    base_dist: _ExpRelaxed
    #: An object that stands for these parameters in the draws' records.
    _maker: object

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        categorical = Categorical(probs, logits, validate_args)
        check_temperature(
            "temperature", temperature, categorical._held(), categorical._validate_args
        )
        if isinstance(temperature, Tensor) and temperature.dim() > 1:
            shape = common_shape(temperature=temperature.shape[:-1], batch=categorical.batch_shape)
            if shape != categorical.batch_shape:
                categorical = categorical.expand(shape)
        self._hold(_ExpRelaxed(temperature, categorical, categorical.batch_shape), set())
        self._start(categorical.batch_shape, self.base_dist.event_shape, validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        new = blank(self, RelaxedOneHotCategorical, _instance)
        new._hold(self.base_dist.expand(batch_shape), self._maker)
        return self._expanded(new, new.base_dist.batch_shape, self._event_shape)

    def log_rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """The log of a draw, which does not underflow. `base_dist.log_prob` scores it."""
        return self._base().rsample(sample_shape, generator=generator)

    def log_prob(self, value: Tensor) -> Tensor:
        base = self._base()
        own = self._own_logs(base, value) if own_draws.may_be_draw(value) else None
        if own is None:
            if self._validate_args:
                self._validate_sample(value)
            return base._density(value, is_log=False)
        logs, is_own = own
        if self._validate_args and not is_own:
            self._validate_sample(value)
        if has_derivative(value) and value.itemsize > 2:  # Half precision would lose the gradient.
            logs = concrete.behind(value, logs)
        # A branch would wait for a GPU, and a checkpoint's rerun might take the other one.
        is_zero = value == 0
        by_value = value.to(logs.dtype).masked_fill(is_own | is_zero, 1).log()
        logs = torch.where(is_own, logs, by_value.masked_fill(is_zero, -torch.inf))
        return base._density(logs, is_log=True, dtype=value.dtype)

    def __getstate__(self) -> dict[str, Any]:
        arguments = {"temperature": self.temperature, "categorical": self.base_dist._categorical}
        own = "base_dist", "transforms", "_maker", "_event_shape"
        return pickling.state_of(self, arguments, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "RelaxedOneHotCategorical", state)
        self._hold(
            _ExpRelaxed(state["temperature"], state["categorical"], self._batch_shape), set()
        )
        self._event_shape = self.base_dist.event_shape

    def _hold(self, base: _ExpRelaxed, maker: object) -> None:
        self.base_dist, self.transforms, self._maker = base, [td.ExpTransform()], maker

    def _shown(self) -> dict[str, object]:
        given = self.temperature
        shown = given.shape if isinstance(given, Tensor) and given.numel() != 1 else given
        return {"temperature": shown, **self.base_dist._categorical._shown()}

    def _validate_parameters(self) -> None:
        """The constructor has done so."""

    def _base(self) -> _ExpRelaxed:
        """What the methods compute from."""
        base = self.base_dist
        if not isinstance(base, _ExpRelaxed) or not is_exp_alone(self.transforms):
            raise TypeError(
                "a RelaxedOneHotCategorical must keep its base_dist and its transforms: use a "
                "TransformedDistribution for any others"
            )
        return base

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        asked.refuse_noise(type(self))
        if asked.is_scored and self._overrides(asked.method, "log_prob"):
            return draw_then_score(self, asked)
        base, shape = self._base(), as_shape("sample_shape", asked.sample_shape)
        rows, dtype = base._to_draw(shape + self._batch_shape)
        rows = rows.detach() if asked.method == "sample" else rows
        randomness = ops.randomness_for(rows, asked.generator)
        value = ops.softmax(rows, randomness, ops.SOFT, _fit(dtype, rows)).to(dtype)
        if own_draws.can_remember(*rows.tensors):
            own_draws.remember(value, self._maker, randomness, *_given(base))
        if not asked.is_scored:
            return value, None
        logs = ops.softmax(rows, randomness, ops.LOG, rows.working)
        if asked.path_only:
            logs = concrete.behind(value, logs)
        return value, base._density(logs, is_log=True, is_still=asked.path_only, dtype=dtype)

    def _own_logs(self, base: _ExpRelaxed, value: Tensor) -> tuple[Tensor, Tensor] | None:
        """If `value` may be a draw of this distribution: its logs, and whether it is one."""
        shape, (numbers, given) = self._batch_shape + self._event_shape, _given(base)
        if value.shape[max(value.dim() - len(shape), 0) :] != shape:
            return None
        rows, dtype = base._to_draw(value.shape[:-1])
        if value.dtype != dtype or not own_draws.can_remember(*given):
            return None
        rows = rows if has_derivative(value) else rows.detach()
        origin = own_draws.origin_of(value, self._maker, numbers, given)
        if origin is None and not has_saved_tensor_hooks():
            return None
        # A checkpoint's rerun must save what its first run did, whether or not it finds the record.
        randomness = ops.any_randomness(rows) if origin is None else origin.randomness
        logs = ops.softmax(rows, randomness, ops.LOG, rows.working)
        if origin is None:
            return logs, value.new_zeros((), dtype=torch.bool)
        again = ops.softmax(rows.detach(), randomness, ops.SOFT, _fit(dtype, rows)).to(dtype)
        return logs, own_draws.is_unchanged(origin, value, again, given)


def _given(base: _ExpRelaxed) -> tuple[Any, list[Tensor]]:
    """The numbers and the tensors that a draw depends on."""
    rows, temperature = base._categorical._held().tensor, base.temperature
    return (
        ((), [rows, temperature]) if isinstance(temperature, Tensor) else ((temperature,), [rows])
    )
