"""The forms in which a module hands its arguments to a family."""

import math
from typing import Any

import torch
from torch.distributions import constraints

from torchreparam._frame.arguments import FLOATS
from torchreparam._frame.elementwise import Elementwise
from torchreparam._ops.engine.forms import EXP, LOG, Form
from torchreparam.nn._domains import domain_of, reach

#: As `constrain` has a learned positive value, by its dtype.
GUARDED: dict[torch.dtype, Form] = {
    dtype: (EXP, 1.0, math.log(reach(0, dtype)[0]), math.log(reach(0, dtype)[1]))
    for dtype in FLOATS
}
UNGUARDED: dict[torch.dtype, Form] = dict.fromkeys(FLOATS, LOG)


def takes_forms(family: Any) -> bool:
    """A subclass's own constructor may compute with its arguments, so it gets tensors."""
    return issubclass(family, Elementwise) and family.__init__ is family._family.__init__


def takes_form(family: Any, name: str) -> bool:
    domain = family._ops.parameters.get(name) if takes_forms(family) else None
    return domain is not None and domain.is_positive


def check_is_positive(name: str, constraint: constraints.Constraint | None) -> None:
    """An argument that its family does not constrain, such as a temperature, may have a form."""
    if constraint is None:
        return
    kind, *bounds = domain_of(constraint)
    if kind != "beyond" or bounds[0] < 0 or bounds[1] < 0:
        raise TypeError(
            f"{name} takes no form, as it is not a positive parameter: it is {constraint!r}"
        )
