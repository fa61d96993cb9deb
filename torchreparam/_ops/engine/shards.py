"""An op on DTensors, as the same op on each rank's ordinary tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchreparam._ops.engine.distributed import gathered, is_distributed
from torchreparam._ops.engine.inputs import tensor_of, with_tensor
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._runtime._torch_private import is_in_transform

#: For each dimension of a mesh, the dimension of a tensor that it cuts, counted from the end, or
#: one of these two: its ranks each have all of the tensor, or each have a term of it.
Cuts = tuple[int, ...]
COPIES, TERMS = 0, 1


def runs_on_shards(*tensors: Tensor) -> bool:
    """Whether some are DTensors, in eager mode. Otherwise DTensor's own rules have to serve."""
    spread: list[Any] = [each for each in tensors if is_distributed(each)]
    if not spread or is_recorded() or is_in_transform():
        return False
    mesh = spread[0].device_mesh
    return (
        mesh.get_coordinate() is not None
        and all(each.device_mesh == mesh for each in spread)
        and all(unpack_dual(each).tangent is None for each in tensors)
    )


class Shards(NamedTuple):
    """How the work of an op over `shape` is shared between the ranks of a mesh."""

    mesh: Any
    shape: torch.Size
    cuts: Cuts

    @classmethod
    def following(cls, tensors: Sequence[Tensor], shape: Sequence[int]) -> "Shards":
        """As the DTensors among these are cut. Where they differ, the largest stays in place."""
        spread: list[Any] = sorted(filter(is_distributed, tensors), key=lambda each: -each.numel())
        mesh = spread[0].device_mesh
        cuts = [COPIES] * mesh.ndim
        for each in spread:
            for at, cut in enumerate(_cuts_of(each)):
                if cuts[at] == COPIES and _spans(each.shape, cut, shape):
                    cuts[at] = cut
        return cls(mesh, torch.Size(shape), tuple(cuts))

    def bounds(self) -> list[range]:
        """This rank's part of each dimension, as `torch.chunk` cuts it. It may be empty."""
        parts = [range(size) for size in self.shape]
        for cut, ranks, own in zip(
            self.cuts, self.mesh.shape, self.mesh.get_coordinate(), strict=True
        ):
            if cut < 0:
                size = -(-len(parts[cut]) // ranks)
                parts[cut] = parts[cut][own * size : (own + 1) * size]
        return parts

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(map(len, self.bounds()))

    def cutting(self, dims: int) -> list[int]:
        """The dimensions of the mesh that cut any of the last `dims`."""
        return [at for at, cut in enumerate(self.cuts) if -dims <= cut < 0]

    def whole_in(self, dims: int) -> "Shards":
        """With the last `dims` dimensions not cut."""
        return self._replace(cuts=tuple(cut if cut < -dims else COPIES for cut in self.cuts))

    def without(self, dims: int, instead: int = COPIES) -> "Shards":
        """Of a result that has lost the last `dims` dimensions."""
        cuts = [cut + dims if cut < -dims else instead if cut < 0 else cut for cut in self.cuts]
        return Shards(self.mesh, self.shape[: len(self.shape) - dims], tuple(cuts))

    def fitted(self, shape: Sequence[int]) -> "Shards":
        """Of a tensor that broadcasts to the shape."""
        cuts = [cut if _spans(shape, cut, self.shape) else COPIES for cut in self.cuts]
        return Shards(self.mesh, torch.Size(shape), tuple(cuts))

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of an argument that broadcasts to the shape."""
        if tensor.dim() == 0 and not (is_distributed(tensor) or tensor.requires_grad):
            return tensor  # it may be on the host
        own = self.fitted(tensor.shape)
        of_gradient = [a if a == b else TERMS for a, b in zip(own.cuts, self.cuts, strict=True)]
        return _Split.apply(_on_mesh(tensor, self.mesh), own, tuple(of_gradient))

    def joined(self, part: Tensor) -> Tensor:
        """The DTensor of which this is this rank's part."""
        of_gradient = tuple(COPIES if cut == TERMS else cut for cut in self.cuts)
        return _Join.apply(part, self, of_gradient)

    def result(self, part: Tensor, sources: Sequence[Tensor]) -> Tensor:
        """The same, for what an op has made. `sources` are its arguments, and their parts."""
        if not part.requires_grad:
            return self.joined(part)
        watched = [each for each in sources if is_distributed(each) and not each.is_inference()]
        parts = [each for each in sources if each.requires_grad and not is_distributed(each)]
        return self.joined(_Tie.apply(watched, part, *parts))

    def summed(self, term: Tensor, dims: int | None = None) -> Tensor:
        """A constant, added in place over the ranks that cut the last `dims` dimensions, or any."""
        for at in self.cutting(len(self.shape) if dims is None else dims):
            torch.distributed.all_reduce(term, group=self.mesh.get_group(at))
        return term

    def all(self, condition: Tensor) -> Tensor:
        """Whether it is true throughout every rank's part."""
        return self.summed((~condition.all()).int()) == 0

    def stacked(self, own: Tensor) -> tuple[Tensor, int]:
        """A constant from each rank that cuts the last dimension, in the order of their parts, and
        this rank's place among them."""
        stack, place = own.unsqueeze(0).contiguous(), 0
        for at in reversed(self.cutting(1)):
            place += len(stack) * self.mesh.get_coordinate()[at]
            parts = [torch.empty_like(stack) for _ in range(self.mesh.size(at))]
            torch.distributed.all_gather(parts, stack, group=self.mesh.get_group(at))
            stack = torch.cat(parts)
        return stack, place

    def placements(self) -> tuple[Any, ...]:
        from torch.distributed.tensor import Partial, Replicate, Shard  # slow to import

        return tuple(
            Shard(len(self.shape) + cut) if cut < 0 else Partial() if cut == TERMS else Replicate()
            for cut in self.cuts
        )


def shard_by_shard(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls an elementwise function that uses an op which some versions of DTensor lack."""
    tensors = [*map(tensor_of, inputs)]
    if not runs_on_shards(*tensors):
        return gathered(function, *inputs)
    shards = Shards.following(tensors, torch.broadcast_shapes(*(each.shape for each in tensors)))
    parts = [*map(shards.local, tensors)]
    return shards.result(function(*map(with_tensor, inputs, parts)), [*tensors, *parts])


def beside(tensor: Tensor, other: Any) -> Tensor:
    """Fit for an op with the other, which may be a DTensor."""
    return _on_mesh(tensor, other.device_mesh) if runs_on_shards(other) else tensor


def _on_mesh(tensor: Tensor, mesh: Any) -> Tensor:
    """An ordinary tensor stands for one that every rank has."""
    if is_distributed(tensor):
        return tensor
    return Shards(mesh, tensor.shape, (COPIES,) * mesh.ndim).joined(tensor)


def _cuts_of(tensor: Any) -> Cuts:
    """Any placement but a plain shard has to be redistributed, and counts as copies."""
    from torch.distributed.tensor import Shard

    return tuple(
        each.dim % tensor.dim() - tensor.dim() if type(each) is Shard else COPIES
        for each in tensor.placements
    )


def _spans(own: Sequence[int], cut: int, shape: Sequence[int]) -> bool:
    return -min(len(own), len(shape)) <= cut < 0 and own[cut] == shape[cut]


class _Tie(torch.autograd.Function):
    """A copy of a result, which depends on all the op's parts, as do its derivatives.

    A formula may go by its values, and so give a gradient of 0 on one rank and none on another.
    They would then disagree about which collectives backward has.

    An edit of a DTensor does not count in the version of its part, by which autograd goes. So the
    result is a copy, and the arguments themselves are `watched`.
    """

    @staticmethod
    def forward(ctx: Any, watched: Sequence[Tensor], result: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts, *watched)
        ctx.count = len(parts)
        return result.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), parts = gradients, ctx.saved_tensors[: ctx.count]
        if not torch.is_grad_enabled():
            return None, gradient, *(None for _ in parts)
        zeros = [_Tie.apply((), torch.zeros_like(each), gradient, *parts) for each in parts]
        return None, gradient, *zeros


# Each of these two is the other's derivative, so they have derivatives of every order. DTensor's
# `to_local` and `from_local` don't promise that.


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, shards: Shards, of_gradient: Cuts) -> Tensor:
        from torch.distributed.tensor import Replicate

        ctx.shards, ctx.of_gradient, ctx.home = shards, of_gradient, None
        if tensor.placements != shards.placements():
            ctx.home = [Replicate() if each.is_partial() else each for each in tensor.placements]
            tensor = tensor.redistribute(placements=shards.placements())
        part = tensor.to_local()
        # The kernels take no subclass, and this is what a collective returns.
        return (part.wait() if hasattr(part, "trigger_wait") else part).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        shards = ctx.shards._replace(cuts=ctx.of_gradient)
        return _Join.apply(gradients[0], shards, ctx.shards.cuts, ctx.home), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shards: Shards, of_gradient: Cuts, home: Any = None) -> Any:
        from torch.distributed.tensor import DTensor

        ctx.set_materialize_grads(False)
        ctx.shards, ctx.of_gradient = shards, of_gradient
        shape = shards.shape
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        joined = DTensor.from_local(
            part.contiguous().detach(),
            shards.mesh,
            shards.placements(),
            run_check=False,
            shape=shape,
            stride=strides,
        )
        return joined if home is None else joined.redistribute(placements=home)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (gradient,), shards = gradients, ctx.shards
        if gradient is None:
            return None, None, None, None
        gradient = _on_mesh(gradient, shards.mesh)  # autograd may fill in ordinary zeros
        part = _Split.apply(gradient, shards._replace(cuts=ctx.of_gradient), shards.cuts)
        return part, None, None, None
