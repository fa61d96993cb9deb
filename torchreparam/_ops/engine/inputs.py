"""An input of a formula is a tensor, or a named tuple that starts with one and describes it."""

from typing import Any

from torch import Tensor


def tensor_of(given: Any) -> Tensor:
    return given[0] if isinstance(given, tuple) else given


def with_tensor(given: Any, tensor: Any) -> Any:
    return type(given)(tensor, *given[1:]) if isinstance(given, tuple) else tensor
