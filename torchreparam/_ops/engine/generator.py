"""The `generator=` argument that every draw takes."""

from typing import Any

import torch


def source(generator: torch.Generator | None) -> dict[str, Any]:
    """`generator=` if there is one. Dynamo can't trace None, and an override may not take it."""
    return {} if generator is None else {"generator": generator}


def check_generator(generator: object) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
