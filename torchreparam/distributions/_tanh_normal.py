"""A Normal squashed between two bounds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchreparam._frame.arguments import as_tensors
from torchreparam._frame.bounded import Bounded
from torchreparam._frame.elementwise import Arguments
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import scale_or_log
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import together, working_dtype
from torchreparam._ops.engine.left_out import by_element
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.formulas.tanh_normal import OPS, squash


class TanhNormal(Bounded, Lacking, ops=OPS):
    """`low + (high - low) * (tanh(u) + 1) / 2` with `u` Normal, elementwise: a SAC policy.

    The `*_and_log_prob` methods take the log-prob from `u`, so it is finite, with the right
    gradient, however saturated the draw is. So does `log_prob` of a draw that this distribution
    returned. Any other value on a bound scores as the nearest one inside. `low` and `high` are
    numbers, tensors or NumPy arrays.

    >>> action, log_prob = TanhNormal(30.0, 1.0, low=0.0, high=2.0).rsample_and_log_prob()
    >>> action, log_prob.isfinite()
    (tensor(2.), tensor(True))
    """

    _takes_log_scale = _has_finite_bounds = True
    _unregistered = ("_loc", "_spread")
    _instead = {
        "mean": "estimate it from draws, or use `median` for a deterministic action",
        "mode": "use `median` for a deterministic action",
        "entropy": "estimate it as minus the mean log-prob of `rsample_and_log_prob`",
    }

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float | Formed | None = None,
        validate_args: bool | None = None,
        *,
        log_scale: Tensor | float | None = None,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
    ) -> None:
        scale, forms = scale_or_log(scale, log_scale)
        self._build_bounded((loc, scale, low, high), validate_args, forms)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.interval(*self._held()[0][2:])

    @property
    def median(self) -> Tensor:
        """The squashed `loc`: a policy's deterministic action."""
        (loc, _, low, high), _, _, dtype = self._to_draw((), False)
        working = working_dtype(dtype, (loc, low, high))
        inputs = [each.to(working) for each in together((self._broadcast(loc), low, high))]
        return by_element(lambda *each: [squash(*each)], inputs)[0].to(dtype)

    @property
    def deterministic_sample(self) -> Tensor:
        """The `median`, under the name that TorchRL looks for."""
        return self.median

    def _upgrade(self) -> None:
        state = vars(self)
        if "_normal" in state:  # which held the first two parameters
            (state["_loc"], state["_spread"]), forms = state.pop("_normal")._held()
            state["_forms"] = (*forms, None, None)
        for name in state.pop("_given_up", ()):
            state.pop(self._slots[self._names.index(name)], None)
        super()._upgrade()

    def _rescoring(self, draw: Tensor, arguments: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        # A gradient of the draw's own would cost a bound that is learned its digits, near it.
        _, _, low, high = arguments
        if draw.requires_grad and (low.requires_grad or high.requires_grad):
            return OPS.rsample_and_log_prob, arguments
        return super()._rescoring(draw, arguments)

    def _to_score(self, value: Tensor) -> Arguments:
        if not (isinstance(value, Tensor) or self._validate_args):
            _, value = as_tensors(low=self._held()[0][2], value=value)
        (value, *parameters), forms, shape, dtype = super()._to_score(value)
        inside = _inside(*together([each.detach() for each in (value, *parameters[2:])]))
        # In the working dtype, so that a gradient that is summed over the bounds is rounded once.
        arguments = (inside + displacement(value.to(working_dtype(dtype, (value,)))), *parameters)
        return arguments, forms, shape, dtype

    @classmethod
    def _check_kl(cls, p: Sequence[Tensor], q: Sequence[Tensor]) -> None:
        message = "the KL of two TanhNormals needs the same low and high in p and q"
        for ours, theirs in zip(p[2:], q[2:], strict=True):
            if ours.is_floating_point() and theirs.is_floating_point():
                coarser = (ours if ours.itemsize < theirs.itemsize else theirs).dtype
                ours, theirs = ours.to(coarser), theirs.to(coarser)
            if not validate.holds(ours == theirs, message):
                raise NotImplementedError(
                    f"{message}: estimate it from `p.rsample_and_log_prob` and `q.log_prob`"
                )


register_family(TanhNormal)


def _inside(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A value on a bound becomes the nearest one inside, and so does one that a rescaling from
    [-1, 1] has left a few roundings outside."""
    limits = torch.finfo(value.dtype)
    roundings = 4 * max(limits.eps, torch.finfo(low.dtype).eps)
    slack = torch.maximum(low.abs(), high.abs()) * roundings
    low, high = low.to(value.dtype), high.to(value.dtype)
    # ONNX has no `nextafter`. A step of just over half an ulp rounds to the same neighbour.
    step, least = limits.eps / 2 * (1 + limits.eps), limits.tiny * limits.eps
    first, last = low + (low.abs() * step + least), high - (high.abs() * step + least)
    nearest = torch.minimum(torch.maximum(value, first), last)
    return torch.where((nearest - value).abs() <= slack, nearest, value)
