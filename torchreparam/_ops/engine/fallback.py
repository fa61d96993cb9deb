"""Backward through the plain formula, for what the backward kernels can't serve.

The C++ nodes call `differentiate` under `create_graph`, and for a gradient that is batched, is a
subclass or has a tangent.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchreparam._runtime._torch_private import has_storage, is_in_transform, outside_transforms

#: By the kernel's name: a function from its constants and its tensors to its outputs.
FORMULAS: dict[str, Callable[..., Sequence[Tensor]]] = {}
#: For a node that saves its result and not its arguments: a function from its constants, that
#: result and the upstream gradient to the arguments' gradients.
GRADIENTS: dict[str, Callable[..., Sequence[Tensor]]] = {}


def differentiate(
    name: str,
    constants: Sequence[Any],
    arguments: Sequence[Tensor],
    needed: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    if name in GRADIENTS:
        found = GRADIENTS[name](*constants, *arguments, *gradients)
        return [each if need else None for each, need in zip(found, needed, strict=True)]
    return gradients_of(partial(FORMULAS[name], *constants), arguments, needed, gradients)


def gradients_of(
    formula: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor],
    needed: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of each argument that is needed, given those of the outputs."""
    create_graph = torch.is_grad_enabled()
    # The forward pass ran outside any torch.func transform, so its rerun does too.
    with torch.enable_grad(), outside_transforms():
        # Differentiating to aliases keeps an argument made from another from counting twice.
        aliases = [argument.view_as(argument) for argument in arguments]
        outputs = formula(*aliases)
    used = [
        (output, gradient)
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    if not used or not wanted:
        return [None] * len(arguments)
    found = iter(
        torch.autograd.grad(
            [output for output, _ in used],
            wanted,
            [gradient for _, gradient in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needed]


def gradients_by(
    formula: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Tensor | None],
    needed: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Of each argument, of which some may be None."""
    places = [at for at, each in enumerate(arguments) if each is not None and needed[at]]

    def of_needed(*tensors: Tensor) -> Sequence[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        return formula(*[given.get(at, each) for at, each in enumerate(arguments)])

    wanted: list[Any] = [arguments[at] for at in places]
    found = iter(gradients_of(of_needed, wanted, [True] * len(places), upstream))
    return [next(found) if at in places else None for at in range(len(arguments))]


def are_untransformed(tensors: Sequence[Tensor | None]) -> bool:
    """A registered op has no rule for `torch.func`, nor for forward AD."""
    if is_in_transform():
        return False
    return all(each is None or unpack_dual(each).tangent is None for each in tensors)


def needs_formula(upstream: Sequence[Tensor]) -> bool:
    """For a second derivative, and for a gradient that is batched or has a tangent."""
    if torch.is_grad_enabled() or not are_untransformed(upstream):
        return True
    return not (torch.compiler.is_compiling() or all(map(has_storage, upstream)))
