"""Eager plain torch, with a formula's gradient written by hand.

A formula that autograd differentiates takes many steps to keep each derivative in range, and runs
between gates. So an op that is common may also have a `ByHand`, which is one autograd node for
each output. Like a kernel, it gives first derivatives in eager mode. The formula gives the rest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.nn import Parameter

from torchreparam._ops.engine.fallback import gradients_of
from torchreparam._ops.engine.inputs import tensor_of, with_tensor
from torchreparam._ops.engine.left_out import Formula, Input, by_element, by_row
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._runtime import _torch_private

#: The outputs, and what backward needs: inputs, tensors that are no output, or None.
Forward = tuple[Sequence[Tensor], Sequence[Any]]
#: For each input, a function that makes its gradient before any sum over a broadcast: the output's
#: gradient itself, or else a new tensor. It is None for a constant, and for a gradient of 0.
Backward = Sequence[Callable[[], Tensor] | None]

# Up to this many elements, masking a gradient takes less time than looking at it.
_FEW = 2**12


class ByHand:
    """It must be right for any values, and need not see to what the loss leaves out.

    `forward` takes the formula's inputs. `backward` has a function for each output, which takes
    that output's gradient and then what `forward` kept, or None for an output that is a constant.
    `constants` are the places of the inputs that it has no gradient for.
    """

    def __init__(
        self,
        forward: Callable[..., Forward],
        backward: Sequence[Callable[..., Backward] | None],
        constants: Sequence[int] = (),
        in_rows: bool = False,
    ) -> None:
        self.forward, self.backward = forward, backward
        self.constants, self.in_rows = constants, in_rows

    def __call__(
        self, formula: Formula, inputs: Sequence[Input], noise: Tensor | None = None
    ) -> Sequence[Tensor]:
        """`formula(*inputs)`. `noise` says which input is that."""
        tensors = [tensor_of(each) for each in inputs]
        if not _are_ordinary(tensors):
            return self.by_formula(formula, inputs)
        learned = [each.requires_grad for each in tensors]
        if not (any(learned) and torch.is_grad_enabled()):
            return self.forward(*inputs)[0]
        if any(learned[at] for at in self.constants):
            return self.by_formula(formula, inputs)
        with torch.no_grad():
            outputs, kept = self.forward(*inputs)
        # Backward gets copies, since the caller may edit an input where torch would have saved a
        # result made from it, such as `value - loc`. Noise and classes are saved by torch too.
        copies = {
            id(each): each.clone()
            for each in tensors
            if each is not noise and each.is_floating_point()
        }
        tensors = [copies.get(id(each), each) for each in tensors]
        pairs = [(each, tensor_of(each)) for each in kept]
        kept = [with_tensor(each, copies.get(id(own), own)) for each, own in pairs]
        # With one node for all, a hook on an unused output would be called with None.
        return [
            output
            if self.backward[at] is None
            else _Node.apply((self, formula, at, inputs, output, kept), *tensors)
            for at, output in enumerate(outputs)
        ]

    def by_formula(self, formula: Formula, inputs: Sequence[Input]) -> Sequence[Tensor]:
        return (by_row if self.in_rows else by_element)(formula, inputs)


def can_look(tensor: Tensor) -> bool:
    """Whether a `ByHand` may take a short way by its values, with no wait for a device."""
    return tensor.is_cpu and not is_compiling()


def is_finite(tensor: Tensor) -> bool:
    """A look. It may be False for finite values, if they are huge."""
    return math.isfinite(tensor.sum().item())


def _are_ordinary(tensors: Sequence[Tensor]) -> bool:
    if is_recorded() or _torch_private.is_in_transform():
        return False
    for each in tensors:
        if type(each) not in (Tensor, Parameter) or not _torch_private.has_storage(each):
            return False
        if unpack_dual(each).tangent is not None:
            return False
    return True


class _Node(torch.autograd.Function):
    """It ties an output, which has been made, to the inputs."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        ctx.by_hand, ctx.formula, ctx.place, inputs, output, kept = made
        ctx.inputs = [with_tensor(each, None) for each in inputs]
        ctx.kept = [with_tensor(each, None) for each in kept]
        ctx.shapes = [each.shape for each in tensors]
        ctx.save_for_backward(*map(tensor_of, kept), *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed, by_hand = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.by_hand
        # Compiled autograd traces this very function.
        if torch.is_grad_enabled() or not (is_compiling() or _are_ordinary(upstream)):

            def output(*tensors: Tensor) -> Sequence[Tensor]:
                inputs = [*map(with_tensor, ctx.inputs, tensors)]
                return [by_hand.by_formula(ctx.formula, inputs)[ctx.place]]

            return None, *gradients_of(output, saved[len(ctx.kept) :], needed, upstream)
        kept = [with_tensor(each, saved[at]) for at, each in enumerate(ctx.kept)]
        makers = by_hand.backward[ctx.place](*upstream, *kept)
        wanted = [makers[at] if need else None for at, need in enumerate(needed)]
        found = [None if make is None else make() for make in wanted]
        return None, *_finished(found, needed, ctx.shapes, upstream[0], by_hand.in_rows)


def _finished(
    found: Sequence[Tensor | None],
    needed: Sequence[bool],
    shapes: Sequence[torch.Size],
    upstream: Tensor,
    in_rows: bool,
) -> Iterator[Tensor | None]:
    """The inputs' gradients, to which what the loss leaves out adds 0, and not 0 × NaN."""
    left_out = None
    for each, need, shape in zip(found, needed, shapes, strict=True):
        if each is None or each is upstream:
            yield upstream.new_zeros(shape) if need and each is None else each
        elif each.numel() > _FEW and can_look(each) and is_finite(total := each.sum_to_size(shape)):
            yield total
        else:
            if left_out is None:
                left_out = upstream.logical_not()
                if in_rows and left_out.shape[-1] != 1:
                    left_out = left_out.all(-1, keepdim=True)
            yield each.masked_fill_(left_out, 0)
