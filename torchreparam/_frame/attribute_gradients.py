"""Refuses to give `logits` or `probs` a gradient that lacks the part of the methods.

torch's methods compute from `logits` and `probs`. Ours compute from the tensor that was given, so
only a caller's own use of an attribute sends it a gradient.
"""

import weakref
from collections.abc import Collection

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from torchreparam._runtime._torch_private import hook_count, will_run


def guard(attribute: Tensor, name: str, bypassed: Collection[str]) -> None:
    """`bypassed` comes to hold the attributes that torch's methods would have computed from."""
    if attribute.grad_fn is None:
        return
    # There is none behind a view that was taken with gradients off.
    upstream = next(
        (node for node, _ in attribute.grad_fn.next_functions if node is not None), None
    )
    own = weakref.ref(attribute)

    @unserializable_hook
    def check(_: Tensor) -> None:
        # A backward pass that stops at the attribute was asked for its gradient.
        tensor = own()
        if name in bypassed and tensor is not None:
            if upstream is not None and not will_run(upstream):
                raise _refusal(name)
            refuse_watchers(tensor, name, True)

    attribute.register_hook(check)


def refuse_watchers(attribute: Tensor, name: str, is_guarded: bool) -> None:
    """A caller's hook, `retain_grad` or `requires_grad_`."""
    is_variable = attribute.requires_grad and attribute.is_leaf
    if is_variable or attribute.retains_grad or hook_count(attribute) > is_guarded:
        raise _refusal(name)


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"the methods don't compute from `{name}`, so its gradient would miss theirs: ask for that "
        "of the tensor which this distribution was built from"
    )
