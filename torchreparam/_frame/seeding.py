"""How `generator=` reaches a distribution whose sampling methods do not take one.

It gives a seed to a new generator, from which the distribution then draws. torch's own families
are handed that generator. Any other code is lent its state through the default generator: it may
draw by any means, or save that state to draw the same again, as a checkpoint does.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from torchreparam._ops.engine.generator import check_generator
from torchreparam._runtime._torch_private import GAMMA_SAMPLERS

# Every random function that torch.distributions calls.
_SAMPLERS = frozenset(
    (
        *GAMMA_SAMPLERS,
        torch.bernoulli,
        torch.binomial,
        torch.multinomial,
        torch.normal,
        torch.poisson,
        torch.rand,
        torch.randn,
        Tensor.cauchy_,
        Tensor.exponential_,
        Tensor.multinomial,
        Tensor.normal_,
        Tensor.uniform_,
    )
)
_lending = threading.RLock()


def seeded_from(
    generator: torch.Generator, distribution: object
) -> contextlib.AbstractContextManager[Any]:
    """A block in which the distribution's draws depend on `generator` alone."""
    check_generator(generator)
    device = generator.device
    seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
    seeded = torch.Generator(device).manual_seed(seed)
    # A trace would keep the generator as a constant, which not every exporter can write.
    if not torch.jit.is_tracing() and _is_all_torchs(distribution, device.type):
        return _DrawingFrom(seeded)
    return _lent_to_default(seeded)


def _is_all_torchs(distribution: object, device_type: str) -> bool:
    """Whether it holds only torch's own distributions and transforms, on that type of device."""
    waiting, seen = [distribution], set()
    while waiting:
        held = waiting.pop()
        if isinstance(held, Tensor):
            if type(held) not in (Tensor, Parameter) or held.device.type != device_type:
                return False
        elif isinstance(held, list | tuple):
            waiting += held
        elif type(held).__module__.startswith("torch.distributions."):
            if id(held) not in seen:  # A transform and its inverse hold each other.
                seen.add(id(held))
                waiting += vars(held).values()
        elif not (held is None or isinstance(held, int | float | weakref.ref)):
            return False
    return True


class _DrawingFrom(TorchFunctionMode):
    """Such a mode holds in one thread, and the others never notice it."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _SAMPLERS:
            kwargs = {**(kwargs or {}), "generator": self.generator}
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _lent_to_default(seeded: torch.Generator) -> Iterator[None]:
    """Threads take turns, so that none puts the state back while another is drawing."""
    device, state = seeded.device, seeded.get_state()
    on_cpu = device.type == "cpu"
    with _lending, torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        if on_cpu:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _renew_lock() -> None:
    """A fork copies a held lock, but not the thread that would release it."""
    global _lending
    _lending = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
