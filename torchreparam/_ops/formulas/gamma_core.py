"""The latents of the families that draw by way of Gammas: their sampler, and their gradient.

A draw x of rate 1 is held as its relative log, log(x / concentration).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import gathered
from torchreparam._ops.engine.domains import CONCENTRATION, REAL
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.fallback import needs_formula
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.library import can_call_kernels, define_op
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.formulas.gamma_slope import slope
from torchreparam._runtime import _torch_private


def relative_logs(
    parameters: Sequence[Positive],
    shape: Sequence[int],
    generator: torch.Generator | None,
    factor: float = 1.0,
) -> Tensor:
    """Of draws in this shape, or of a stack of them if there are several parameters. Each
    parameter is a constant, and `factor` times it is a concentration."""
    values = [_value(each) if factor == 1 else _value(each) * factor for each in parameters]
    values = [each.expand(shape) for each in values]
    given = values[0] if len(values) == 1 else torch.stack(values)
    return gathered(partial(_relative_logs, generator, len(values) > 1), given)


def _value(parameter: Positive) -> Tensor:
    """The last bit of torch's `exp` depends on an element's place in memory, and a draw must not.
    So a kernel applies the form: the parameter is the Gamma draw of rate 1 whose latent is 0."""
    raw, form = parameter
    kernels = None if form is None else kernels_for(raw, part="gamma")
    if kernels is None:
        return parameter.value()
    arguments = raw, raw.new_ones(()), raw.new_zeros(())
    return kernels.gamma_rsample(arguments, [form], (), raw.dtype, 0, None)[0]


def _relative_logs(
    generator: torch.Generator | None, is_stack: bool, concentration: Tensor
) -> Tensor:
    kernels = kernels_for(concentration)
    if kernels is not None:
        return kernels.relative_logs(kernels.draw_key([concentration], generator), concentration)
    key = key_for(concentration, generator)
    if key is not None:
        return torch.ops.torchreparam.relative_logs(key, concentration)
    if not is_stack:
        return _by_torch(generator, concentration)
    # In the order of torch's Beta, so that a draw does not depend on the elements after it.
    return _by_torch(generator, concentration.movedim(0, -1).contiguous()).movedim(-1, 0)


def _by_torch(generator: torch.Generator | None, concentration: Tensor) -> Tensor:
    """torch's sampler is left only what it gets right: it loses a small concentration's draws."""
    least = 2.0 ** (-900 if concentration.dtype == torch.float64 else -100)
    is_valid = concentration >= 0
    a = concentration.to(widest_dtype(concentration)).masked_fill(~is_valid, 1)
    a = a.clamp(least, 1 / least)
    is_small = a < 1
    uniform = torch.rand(a.shape, dtype=a.dtype, device=a.device, **source(generator))
    drawn = _torch_private.standard_gamma(a + is_small, **source(generator))
    logs = (drawn / a).log() + torch.where(is_small, (-uniform).log1p() / a, 0.0)
    return logs.masked_fill(~is_valid, math.nan).to(concentration.dtype)


def follow(log_a: Tensor, t: Tensor) -> tuple[Tensor]:
    """A draw's relative log, with its gradient to the log of its concentration."""
    log_a, t = torch.broadcast_tensors(log_a, t)
    if torch.jit.is_tracing() or _torch_private.is_exporting():  # which keep torch's ops alone
        return (_by_midpoint(log_a, t),)
    if torch.compiler.is_compiling():
        _hide_from_dynamo()
    return (_followed(log_a, t),)


def _followed(log_a: Tensor, t: Tensor) -> Tensor:
    """A Function's tangent is hidden from an enclosing forward mode."""
    transforms = _torch_private.active_transforms()
    if transforms.count("Jvp") < 2 and "Functionalize" not in transforms:
        return _Follow.apply(log_a, t)
    if transforms.count("Jvp") + transforms.count("Grad") > 2:
        raise NotImplementedError(
            "a Gamma draw has only two derivatives to its concentration under nested forward "
            "modes or `functionalize`: use reverse mode for higher ones"
        )
    return _by_midpoint(log_a, t)


@_torch_private.run_while_tracing
def _hide_from_dynamo() -> None:
    """Dynamo can't trace a Function that has a `jvp`, but the stage after it can."""
    torch.compiler.allow_in_graph(_followed)


def _by_midpoint(log_a: Tensor, t: Tensor) -> Tensor:
    """A step of length 0 along the quantile. Its first two derivatives are right."""
    step, start = displacement(log_a), log_a.detach()
    halfway = t + step * slope(start, t.detach()).nan_to_num(0.0) / 2
    return t + step * slope(start + step / 2, halfway).nan_to_num(0.0)


class _Follow(torch.autograd.Function):
    """The slope is taken at the result, so each derivative of it follows the quantile too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(log_a: Tensor, t: Tensor) -> Tensor:
        return t.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gradient,), (log_a, t) = gradients, ctx.saved_tensors
        if not needs_formula([gradient, log_a]) and can_call_kernels(t, "gamma", t.dim()):
            return torch.ops.torchreparam.gamma_slopes(gradient, log_a, t), gradient
        return gradient * slope(log_a, t), gradient

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0] * slope(*ctx.saved_tensors) + tangents[1]


define_op(
    "gamma_slopes(Tensor gradient, Tensor log_concentration, Tensor logs) -> Tensor",
    "gamma",
    lambda kernels, *given: kernels.gamma_slopes(*given),
    lambda gradient, *_: gradient.new_empty(gradient.shape),
)
FOLLOW = Op(
    "gamma",
    "follow",
    lambda concentration, t: follow(concentration.log(), t),
    {"concentration": CONCENTRATION, "t": REAL},
)
