"""What all elementwise ops share: the choice of back end, dtypes, shapes and event sums."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import ByHand
from torchreparam._ops.engine.chance import Chance
from torchreparam._ops.engine.devices import density_dtype, together, working_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.domains import Domain
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.forms import Forms, Positive
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.left_out import by_element
from torchreparam._ops.engine.noise import drawn_noise
from torchreparam._ops.engine.saving import savable
from torchreparam._ops.engine.shards import TERMS, Shards, runs_on_shards

Formula = Callable[..., tuple[Tensor, ...]]
#: One call among many of an op: its forms, its shape and its event dimensions.
Call = tuple[Forms, Sequence[int], int]

OPS: list["Op"] = []


def as_inputs(
    arguments: Sequence[Tensor], forms: Forms, domains: Iterable[Domain], dtype: torch.dtype
) -> list[Any]:
    """The arguments as a formula takes them."""
    inputs: list[Any] = []
    for at, (argument, domain) in enumerate(zip(together(arguments), domains, strict=True)):
        tensor = savable(argument) if argument.dtype == dtype else argument.to(dtype)
        form = forms[at] if at < len(forms) else None
        if domain.is_chance:
            inputs.append(Chance(tensor, form))
        else:
            inputs.append(Positive(tensor, form) if domain.is_positive else tensor)
    return inputs


class Op:
    """An elementwise op: the kernel of this name, or else the formula.

    The formula takes the noise, if the op has a kind of that, and then the arguments, all in the
    working dtype. One with a keyword `dtype` is told that of the results. `summed` is the output
    that is summed over event dimensions, and `sequel` is as `followed_by` in csrc/math/formula.h.
    `unformed` takes this op's place where no argument has a form. `by_hand` stands for the formula
    in eager mode. A draw `is_linear` if it is so in each of its arguments.
    """

    def __init__(
        self,
        family: str,
        method: str,
        formula: Formula,
        domains: Mapping[str, Domain],
        *,
        noise: int | None = None,
        summed: int | None = None,
        sequel: "Op | None" = None,
        unformed: "Op | None" = None,
        by_hand: ByHand | None = None,
        is_linear: bool = False,
    ) -> None:
        self.family, self.name = family, f"{family}_{method}"
        self.formula, self.domains, self.by_hand = formula, domains, by_hand
        self.noise, self.summed, self.sequel, self.unformed = noise, summed, sequel, unformed
        self.is_linear = is_linear
        self._takes_dtype = formula.__code__.co_kwonlyargcount > 0
        FORMULAS[self.name] = partial(self.plain, is_alone=True)  # a sequel has a node of its own
        OPS.append(self)

    def __call__(
        self,
        arguments: Sequence[Tensor],
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int = 0,
        generator: torch.Generator | None = None,
        randomness: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """The outputs, in `dtype` and in the broadcast of `shape` and the arguments' shapes.

        The arguments are floating-point. `randomness` takes the generator's place: it is the noise,
        or what the method of that name gave.
        """
        if generator is not None:
            check_generator(generator)
        given = arguments if randomness is None else (*arguments, randomness)
        is_learned = randomness is not None and randomness.requires_grad
        kernels = None if is_learned else kernels_for(*given, dims=len(shape), part=self.family)
        if kernels is not None:
            source = generator if randomness is None else [randomness]
            return getattr(kernels, self.name)(arguments, forms, shape, dtype, event_dims, source)
        if randomness is None:
            (noise,) = drawn_noise([shape], dtype, arguments, generator, self.noise)
            return self.plain(forms, shape, dtype, event_dims, noise, *arguments, is_drawn=True)
        return self.plain(forms, shape, dtype, event_dims, savable(randomness), *arguments)

    def randomness(
        self,
        arguments: Sequence[Tensor],
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        generator: torch.Generator | None,
    ) -> Tensor:
        """What a call would take from the generator: a key for the kernels, or else the noise."""
        check_generator(generator)
        kernels = kernels_for(*arguments, dims=len(shape), part=self.family)
        if kernels is not None:
            return kernels.draw_key(arguments, generator)
        return drawn_noise([shape], dtype, arguments, generator, self.noise)[0]

    def over(
        self,
        arguments: Sequence[Tensor],
        calls: Sequence[Call],
        dtype: torch.dtype,
        generator: torch.Generator | None = None,
        randomness: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """Each call's unsummed output, if the op has one, then the total of the summed ones.

        `arguments` holds those of each call in turn. On the kernels it is one autograd node.
        """
        check_generator(generator)
        shapes = [call[1] for call in calls]
        kernels = kernels_for(*arguments, *randomness, dims=max(map(len, shapes)), part=self.family)
        if kernels is not None:
            return kernels.run_members(self.name, arguments, calls, dtype, randomness or generator)
        values, terms, count = [], [], len(self.domains)
        noises = randomness or drawn_noise(shapes, dtype, arguments, generator, self.noise)
        for index, (forms, shape, event_dims) in enumerate(calls):
            own, noise = arguments[count * index : count * (index + 1)], noises[index]
            if randomness and not randomness[index].is_floating_point():
                noise = self.noise_of(randomness[index], own, shape, dtype)
            outputs = self.plain(forms, shape, dtype, event_dims, noise, *own, for_total=True)
            if self.summed is not None:
                terms.append(outputs.pop())
            values += outputs
        if terms:
            total = torch.stack([*together(terms)]).sum(0)
            values.append(total.to(density_dtype(dtype, total)))
        return values

    def noise_of(
        self, key: Tensor, arguments: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """What the kernel would draw from this key."""
        in_double = working_dtype(dtype, arguments) == torch.float64
        return torch.ops.torchreparam.noise(key, shape, in_double, self.noise)

    def plain(
        self,
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int,
        noise: Tensor | None,
        *arguments: Tensor,
        for_total: bool = False,
        is_alone: bool = False,
        is_drawn: bool = False,
    ) -> list[Tensor]:
        """The op in plain torch. For a total, the summed output is left in the working dtype.

        `is_drawn` says that the noise is our own, and so finite.
        """
        given = forms, shape, dtype, event_dims, noise
        if runs_on_shards(*arguments, *(() if noise is None else (noise,))):
            outputs = self._on_shards(*given, arguments, for_total)
        else:
            outputs = self._by_formula(*given, arguments, for_total, is_alone, is_drawn)
        if self.sequel is not None and not is_alone:
            (zero,) = self.sequel.plain(*given, *arguments, outputs[0], for_total=for_total)
            outputs[-1] = outputs[-1] + zero
        return outputs

    def _on_shards(
        self,
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int,
        noise: Tensor | None,
        arguments: Sequence[Tensor],
        for_total: bool,
    ) -> list[Tensor]:
        """Each rank runs the op on its own part of DTensors, with the kernel where that serves."""
        tensors = [*arguments] if noise is None else [*arguments, noise]
        shards = Shards.following(
            tensors, torch.broadcast_shapes(shape, *(each.shape for each in tensors))
        )
        parts, own = [*map(shards.local, tensors)], shards.local_shape
        sources = [*tensors, *parts]
        noise = noise if noise is None else parts.pop()
        # A sum in half precision is rounded once, after the ranks' terms have been added.
        is_coarse = dtype != working_dtype(dtype, arguments)
        stays_wide = is_coarse and (for_total or bool(shards.cutting(event_dims)))
        if stays_wide or self.sequel is not None:  # a sequel has to hang on the DTensor
            found: Sequence[Tensor] = self.plain(
                forms, own, dtype, event_dims, noise, *parts, for_total=stays_wide, is_alone=True
            )
        else:
            found = self(parts, forms, own, dtype, event_dims, None, noise)
        outputs = []
        for position, part in enumerate(found):
            is_summed = position == self.summed
            output = shards.without(event_dims if is_summed else 0, TERMS).result(part, sources)
            if is_summed and stays_wide and not for_total:
                totals = shards.without(event_dims)
                output = totals.joined(totals.local(output).to(density_dtype(dtype, part)))
            outputs.append(output)
        return outputs

    def _by_formula(
        self,
        forms: Forms,
        shape: Sequence[int],
        dtype: torch.dtype,
        event_dims: int,
        noise: Tensor | None,
        arguments: Sequence[Tensor],
        for_total: bool,
        is_alone: bool,
        is_drawn: bool,
    ) -> list[Tensor]:
        working = working_dtype(dtype, arguments)
        inputs = as_inputs(arguments, forms, self.domains.values(), working)
        inputs = inputs if noise is None else [noise, *inputs]
        outputs = []
        formula = partial(self.formula, dtype=dtype) if self._takes_dtype else self.formula
        found: Sequence[Tensor]
        if self.is_linear and is_drawn and not any(forms):
            found = formula(*inputs)  # Its derivatives are 1 and the noise, so it needs no gates.
        elif self.by_hand is None or is_alone:
            found = by_element(formula, inputs)
        else:
            found = self.by_hand(formula, inputs, noise)
        for position, output in enumerate(found):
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
