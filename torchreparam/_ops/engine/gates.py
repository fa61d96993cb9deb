"""Two gates around a formula, which keep the NaNs of its unused results out of its gradients.

The exit sees which results are used, and tells the entrance through the gradient of a *token* that
joins the two. The entrance drops the NaNs of the others, before any sum over a broadcast mixes them
with the rest. It changes no other number, so higher derivatives stay right where an upstream
gradient only happens to be 0.
"""

from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.distributed import is_distributed
from torchreparam._runtime import _torch_private


def enter(in_rows: bool, *tensors: Tensor) -> list[Tensor]:
    """The token, which has an element for each element or row, and then the formula's inputs."""
    positions = [at for at, each in enumerate(tensors) if is_tracked(each)]
    # `new_zeros` keeps a dimension that `vmap` hides, which is a broadcast like any other.
    zeros = [
        each.new_zeros((*each.shape[:-1], 1) if in_rows else each.shape, dtype=torch.float32)
        for each in tensors
    ]
    token, inputs = sum(zeros[1:], zeros[0]), list(tensors)
    if positions and not _torch_private.is_functionalizing():
        widened = [tensors[at] - token.to(tensors[at].dtype) for at in positions]
        token, *gated = _Entrance.apply(None, token, *widened)
        for at, each in zip(positions, gated, strict=True):
            inputs[at] = each
    return [token, *inputs]


def leave(output: Tensor, token: Tensor) -> Tensor:
    return _exit(output, token, None) if is_tracked(token) and is_tracked(output) else output


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd or any enclosing transform may send it a gradient."""
    return any(each.requires_grad for each in _torch_private.layers(tensor))


@_torch_private.run_while_tracing
def hide_from_dynamo() -> None:
    """Dynamo can't trace a Function that has a `jvp`, but the stage after it can.

    This waits for a compiler to ask, because it imports Dynamo.
    """
    torch.compiler.allow_in_graph([enter, leave])


def _exit(output: Tensor, token: Tensor, is_used: Tensor | None) -> Tensor:
    return _Exit.apply(*torch.broadcast_tensors(output, token), is_used)


def _without_unused_nans(tensor: Tensor, is_used: Tensor) -> Tensor:
    return torch.where(is_used | (tensor == tensor), tensor, 0.0)


class _Entrance(torch.autograd.Function):
    """`is_used` is None where it is the token's gradient that will tell."""

    generate_vmap_rule = True

    @staticmethod
    def forward(is_used: Tensor | None, *token_and_inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in token_and_inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(output[0], inputs[0])
        ctx.save_for_forward(output[0], inputs[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        token, known = ctx.saved_tensors
        if is_distributed(token):  # autograd fills in a missing gradient with ordinary zeros
            gradients = tuple(
                each if is_distributed(each) else token.new_zeros(each.shape, dtype=each.dtype)
                for each in gradients
            )
        is_used = gradients[0] != 0 if known is None else known
        kept = [_without_unused_nans(each, is_used) for each in gradients[1:]]
        if torch.is_grad_enabled():
            # A second derivative comes back into the formula this way, so it is an exit too.
            kept = [_exit(each, token, is_used) for each in kept]
        return None, None, *kept

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        return _Entrance.apply(ctx.saved_tensors[1], *tangents[1:])


class _Exit(torch.autograd.Function):
    """Where it is a gradient that leaves, `is_used` says which results it is the gradient of."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, token: Tensor, is_used: Tensor | None) -> Tensor:
        # A tangent may be NaN where the gradient that it belongs to is not.
        return output.clone() if is_used is None else _without_unused_nans(output, is_used)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (gradient,), (token, was_used) = gradients, ctx.saved_tensors
        is_used = gradient != 0 if was_used is None else (gradient != 0) & was_used
        if was_used is not None and torch.is_grad_enabled():
            # `torch.autograd.functional.hvp` differentiates to this gradient.
            gradient = _Entrance.apply(was_used, token, gradient)[1]
        return gradient, is_used.to(token.dtype), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        # Any other op here would hide the tangent from an enclosing forward mode.
        token, is_used = ctx.saved_tensors
        return _Exit.apply(tangents[0], token + tangents[1], is_used)
