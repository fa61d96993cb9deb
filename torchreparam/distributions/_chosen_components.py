"""Draws from the components of a mixture that have been chosen, and not from the others."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import EMPTY
from torchreparam._frame.elementwise import fuses
from torchreparam._frame.protocol import draw, overrides
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine.noise import drawn_noise
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._ops.formulas.triangular import affine
from torchreparam.distributions._dirichlet import Dirichlet
from torchreparam.distributions._independent import without_independents
from torchreparam.distributions._multivariate_normal import MultivariateNormal, operands

_DRAWS = ("sample", "rsample")
# Those of torch's families that can be built again from the attributes which they constrain.
_REBUILT = (
    *(td.Beta, td.Cauchy, td.Dirichlet, td.Exponential, td.Gamma, td.Gumbel, td.HalfCauchy),
    *(td.HalfNormal, td.Laplace, td.LogNormal, td.Normal, td.Pareto, td.Poisson, td.StudentT),
    *(td.Uniform, td.VonMises, td.Weibull),
)
# The most elements of factors that are gathered at once, unless the result has more.
_GATHERED = 2**18


def draw_chosen(components: Any, index: Tensor, generator: torch.Generator | None) -> Tensor:
    """A draw for each index, into the last of the components' batch dimensions. The others
    broadcast to the index's shape. Gradients are off."""
    event, (base, _) = components.event_shape, without_independents(components, *_DRAWS)

    def chosen(tensor: Tensor) -> Tensor:
        return _gathered(tensor, index, components.batch_shape[-1], event)

    is_dirichlet = isinstance(base, Dirichlet) and not base._overrides(*_DRAWS)
    if is_dirichlet or (fuses(base, *_DRAWS) and not base._event_shape):
        tensors, forms = base._held()
        picked = base._family._from_parts([*map(chosen, tensors)], forms, False)
    elif type(base) in _REBUILT and not overrides(base, type(base), *_DRAWS):
        parameters = {name: chosen(getattr(base, name)) for name in base.arg_constraints}
        picked = type(base)(**parameters, validate_args=False)
    elif base is components and _is_multivariate_normal(base):
        return _draw_multivariate_normal(base, index, generator)
    else:
        return chosen(
            draw_filling(components, index.shape + components.batch_shape[-1:], generator)
        )
    return draw(picked, DrawRequest("sample", False, EMPTY, generator))[0]


def draw_filling(distribution: Any, shape: torch.Size, generator: torch.Generator | None) -> Tensor:
    """Independent draws of this shape, to which the batch shape broadcasts."""
    at = len(shape) - len(distribution.batch_shape)
    if shape[at:] != distribution.batch_shape:
        distribution = distribution.expand(shape[at:])
    return draw(distribution, DrawRequest("sample", False, shape[:at], generator))[0]


def _gathered(tensor: Tensor, index: Tensor, count: int, event: torch.Size) -> Tensor:
    """From a tensor that broadcasts to `(*index.shape, count, *event)`, and is not copied."""
    where = index.reshape(*index.shape, 1, *[1] * len(event)).expand(*index.shape, 1, *event)
    tensor = tensor.to(index.device).expand(*index.shape, count, *event)
    return tensor.gather(index.dim(), where).squeeze(index.dim())


def _is_multivariate_normal(base: Any) -> bool:
    if isinstance(base, MultivariateNormal):
        return not base._overrides(*_DRAWS)
    return type(base) is td.MultivariateNormal and not overrides(base, type(base), *_DRAWS)


def _draw_multivariate_normal(
    components: td.MultivariateNormal, index: Tensor, generator: torch.Generator | None
) -> Tensor:
    """A factor is as large as `size` draws, so the chosen ones are gathered a few at a time."""
    loc, factor, dtype = operands(components)
    (count, size), batch, draws = loc.shape[-2:], factor.shape[:-2], index.numel()
    loc = _gathered(loc, index, count, loc.shape[-1:]).reshape(draws, size)
    (noise,) = drawn_noise([loc.shape], loc.dtype, [loc], generator)
    table = factor.reshape(math.prod(batch), size, size)
    if len(table) == 1:
        return affine(loc, table[0], noise).reshape(*index.shape, size).to(dtype)
    places = torch.arange(len(table), device=index.device).reshape(batch)
    whole = loc, _gathered(places, index, count, EMPTY).reshape(draws), noise
    pieces: Iterable[Sequence[Tensor]] = [whole]
    if not is_recorded():  # a recorded program would be held to one number of pieces
        step = max(max(_GATHERED, draws * size) // max(size**2, 1), 1)
        pieces = zip(*[each.split(step) for each in whole], strict=True)
    found = [affine(own, table.index_select(0, where), z) for own, where, z in pieces]
    return torch.cat(found).reshape(*index.shape, size).to(dtype)
