"""What a distribution keeps of the tensors that it is built from.

It keeps the caller's own, and computes nothing from them in advance. torch's classes do compute in
advance, and where that shows, these rules make up the difference.
"""

from torch import Tensor

from torchreparam._ops.engine.saving import copy_of, gradients_are_off, is_borrowed, is_recorded

# Up to this many elements, a copy takes about as long as the rest of building a distribution.
_FEW = 2**16


def held_still(tensor: Tensor, is_raw: bool, is_broadcast: bool) -> Tensor:
    """An elementwise parameter, when gradients are off. It is raw if the caller of torch's class
    would have put it through a function first, as a `log_scale` is put through `exp`."""
    if is_raw:
        return copy_of(tensor)
    return tensor.detach() if is_broadcast and tensor.requires_grad else tensor


def held_rows(tensor: Tensor) -> Tensor:
    """Logits or weights, of which torch's class keeps a normalised copy.

    A vocabulary's are too large for that, so an edit of one that is kept is an error. It is copied
    where an edit would go unseen or is to be expected, and where a false alarm costs little to
    rule out.
    """
    is_off = gradients_are_off()
    if tensor.requires_grad and not is_off:
        return tensor
    if is_recorded():
        return tensor.clone() if is_off else tensor  # a compiler drops a copy that it can spare
    is_small = tensor.numel() <= _FEW
    if is_small and (is_off or tensor.is_inference()):
        return tensor.clone()
    if is_learned(tensor) or is_borrowed(tensor, is_small):
        return copy_of(tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def is_learned(tensor: Tensor) -> bool:
    """Whether an optimizer could step it: a leaf that requires grad, or a view of one."""
    return tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf
