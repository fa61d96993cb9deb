"""What all elementwise ops share: the choice of back end, dtypes, shapes and event sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import density_dtype, together
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.left_out import MODERATE, Watched, by_element
from torchreparam._ops.engine.noise import standard_normals
from torchreparam._ops.engine.saving import savable


class Spread(NamedTuple):
    """An argument that is a `scale` or a `log_scale`."""

    tensor: Tensor
    is_log: bool

    def detach(self) -> "Spread":
        return Spread(self.tensor.detach(), self.is_log)

    def scale(self) -> Tensor:
        return self.tensor.exp() if self.is_log else self.tensor

    def log_scale(self) -> Tensor:
        return self.tensor if self.is_log else self.tensor.log()

    def watched(self) -> list[Watched]:
        if self.is_log:
            return [(self.tensor, -math.log(MODERATE), math.log(MODERATE))]
        return [(self.tensor, 1 / MODERATE, MODERATE)]

    def divide(self, x: Tensor) -> Tensor:
        """`x / scale`, also for a scale that is out of the dtype's range."""
        if not self.is_log:
            return x / self.tensor
        # Kept finite, so that 0 / scale is 0. Past the cap, any other quotient's square overflows.
        cap = 709 if self.tensor.dtype == torch.float64 else 88
        inverse_root = (self.tensor * -0.5).clamp(max=cap).exp()
        return x * inverse_root * inverse_root

    def standardize(self, value: Tensor, loc: Tensor) -> Tensor:
        """`(value - loc) / scale`, also where the difference alone overflows."""
        # Halving loses a subnormal's last bit, which can't matter beside a scale above 1.
        large = self.tensor.detach() > (0 if self.is_log else 1)
        half = torch.add(self.tensor.new_ones(()), large, alpha=-0.5)
        return self.divide(value * half - loc * half) / half


class Member(NamedTuple):
    """One call among many of an op, with the fields that `Op.__call__` takes."""

    arguments: Sequence[Tensor]
    logs: int
    shape: Sequence[int]
    event_dims: int


def working_dtype(dtype: torch.dtype, tensors: Sequence[Tensor]) -> torch.dtype:
    """The dtype in which a result of `dtype` is computed from these tensors."""
    wide = dtype == torch.float64 or any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32


OPS: list["Op"] = []


class Op:
    """An elementwise op: the kernel of the formula's name, or the formula itself.

    The formula takes the noise, if the op draws, and then the arguments, all in the working dtype.
    `spreads` are the positions of those that it takes as a `Spread`, and `summed` is the output
    that is summed over event dimensions. `sequel` is as `followed_by` in csrc/math/formula.h. A
    formula that is `routed` also takes `least`, the smallest stretch of a draw that can carry a
    gradient.
    """

    def __init__(
        self,
        formula: Callable[..., tuple[Tensor, ...]],
        *,
        spreads: tuple[int, ...],
        draws: bool = False,
        summed: int | None = None,
        sequel: "Op | None" = None,
        routed: bool = False,
    ) -> None:
        self.name = formula.__name__
        self.formula = formula
        self.spreads = spreads
        self.draws = draws
        self.summed = summed
        self.sequel = sequel
        self.routed = routed
        FORMULAS[self.name] = self._alone
        OPS.append(self)

    def __call__(
        self,
        arguments: Sequence[Tensor],
        logs: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int = 0,
        generator: torch.Generator | None = None,
        randomness: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """The outputs, in `dtype` and in the broadcast of `shape` and the arguments' shapes.

        The arguments are floating-point, and `logs` has a bit for each that is a `log_scale`.
        `randomness`, from the method of that name, takes the generator's place.
        """
        if generator is not None:
            check_generator(generator)
        if randomness is not None and randomness.is_floating_point():
            return self.plain(logs, shape, dtype, event_dims, savable(randomness), *arguments)
        kernels = kernels_for(*arguments, dims=len(shape))
        if kernels is not None:
            source = generator if randomness is None else randomness
            return getattr(kernels, self.name)(arguments, logs, shape, dtype, event_dims, source)
        (noise,) = self._noises([Member(arguments, logs, shape, event_dims)], dtype, generator)
        return self.plain(logs, shape, dtype, event_dims, noise, *arguments)

    def randomness(
        self,
        arguments: Sequence[Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        generator: torch.Generator | None,
    ) -> Tensor | None:
        """What a call would take from the generator: a key for the kernels, or else the noise."""
        check_generator(generator)
        kernels = kernels_for(*arguments, dims=len(shape))
        if kernels is not None:
            return kernels.draw_key(arguments, generator)
        return self._noises([Member(arguments, 0, shape, 0)], dtype, generator)[0]

    def blank_randomness(
        self, arguments: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Zeros, of the kind that `randomness` would give."""
        like = next((each for each in arguments if not each.is_cpu), arguments[0])
        if kernels_for(*arguments, dims=len(shape)) is not None:
            return like.new_zeros(4, dtype=torch.int64)
        return like.new_zeros(shape, dtype=working_dtype(dtype, arguments))

    def over(
        self, members: Sequence[Member], dtype: torch.dtype, generator: torch.Generator | None
    ) -> Sequence[Tensor]:
        """Each member's unsummed output, if the op has one, then the total of the summed ones.

        On the kernels that is one call and one autograd node.
        """
        check_generator(generator)
        tensors = [tensor for member in members for tensor in member.arguments]
        kernels = kernels_for(*tensors, dims=max([len(member.shape) for member in members]))
        if kernels is not None:
            rest = [member[1:] for member in members]
            return kernels.run_members(self.name, tensors, rest, dtype, generator)
        values, terms = [], []
        noises = self._noises(members, dtype, generator)
        for (arguments, logs, shape, event_dims), noise in zip(members, noises, strict=True):
            outputs = self.plain(logs, shape, dtype, event_dims, noise, *arguments, for_total=True)
            if self.summed is not None:
                terms.append(outputs.pop())
            values += outputs
        if terms:
            total = torch.stack([*together(terms)]).sum(0)
            values.append(total.to(density_dtype(dtype, total)))
        return values

    def _noises(
        self, members: Sequence[Member], dtype: torch.dtype, generator: torch.Generator | None
    ) -> Sequence[Tensor | None]:
        if not self.draws:
            return [None] * len(members)
        tensors = [tensor for member in members for tensor in member.arguments]
        shapes = [member.shape for member in members]
        return standard_normals(shapes, working_dtype(dtype, tensors), tensors, generator)

    def plain(
        self,
        logs: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int,
        noise: Tensor | None,
        *arguments: Tensor,
        for_total: bool = False,
    ) -> list[Tensor]:
        """The op in plain torch. For a total, the summed output is left in the working dtype."""
        constants = logs, shape, dtype, event_dims, noise
        outputs = self._alone(*constants, *arguments, for_total=for_total)
        if self.sequel is not None:
            (zero,) = self.sequel._alone(*constants, *arguments, outputs[0], for_total=for_total)
            outputs[-1] = outputs[-1] + zero
        return outputs

    def _alone(
        self,
        logs: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int,
        noise: Tensor | None,
        *arguments: Tensor,
        for_total: bool = False,
    ) -> list[Tensor]:
        working = working_dtype(dtype, arguments)
        inputs: list[Tensor | Spread] = [] if noise is None else [noise]
        for position, argument in enumerate(together(arguments)):
            tensor = savable(argument) if argument.dtype == working else argument.to(working)
            is_spread = position in self.spreads
            inputs.append(Spread(tensor, bool(logs >> position & 1)) if is_spread else tensor)
        outputs = []
        formula = self.formula
        if self.routed:  # as `passes_through_draw` in csrc/math/formula.h
            formula = partial(formula, least=2.0 ** (-10 if dtype == torch.float16 else -40))
        for position, output in enumerate(by_element(formula, inputs)):
            # A size that is 1 while a trace is made may be larger when it runs.
            if output.shape != tuple(shape) or torch.jit.is_tracing():
                # A copy, not a view, so that the result can be edited in place.
                wider = torch.broadcast_tensors(output, output.new_empty(()).expand(shape))[0]
                is_same = wider.shape == output.shape and not torch.jit.is_tracing()
                output = output if is_same else wider.clone()
            if position == self.summed and event_dims > 0:
                output = output.sum(tuple(range(-event_dims, 0)))
            if dtype != working and not (for_total and position == self.summed):
                output = output.to(
                    density_dtype(dtype, output) if position == self.summed else dtype
                )
            outputs.append(output)
        return outputs
