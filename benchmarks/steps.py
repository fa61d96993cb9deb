"""Turns a forward function into a timed step, for each kind of contender."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Step

Forward = Callable[..., tuple[Any, ...]]


def eager_step(forward: Forward, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Step:
    """`forward(*inputs)`, then backward to every input from one upstream gradient per output.

    With no upstream gradients, there is no backward.
    """

    def step() -> Sequence[Tensor]:
        outputs = forward(*inputs)
        return outputs + torch.autograd.grad(outputs, inputs, upstream) if upstream else outputs

    return step


def compiled_step(forward: Forward, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Step:
    # Workloads share functions, and Dynamo would make the second one's shapes dynamic, and slower.
    return eager_step(torch.compile(forward, fullgraph=True, dynamic=False), inputs, upstream)


def jax_step(
    forward: Forward, inputs: Sequence[Tensor], upstream: Sequence[Tensor], *, draws_noise: bool
) -> Step:
    """Forward and backward under one `jax.jit`. With noise, `forward` takes a key first."""
    import jax

    # Arguments rather than captured constants, which XLA would fold.
    primals = tuple(jax.numpy.from_dlpack(x.detach()).copy() for x in inputs)
    cotangents = tuple(jax.numpy.array(x.numpy()) for x in upstream)
    key = jax.random.key(0) if draws_noise else None

    @jax.jit
    def forward_and_backward(key: Any, primals: Any, cotangents: Any) -> tuple[Any, Any]:
        key, *subkey = jax.random.split(key) if draws_noise else [None]
        if not cotangents:
            return key, forward(*subkey, *primals)
        outputs, backward = jax.vjp(lambda *args: forward(*subkey, *args), *primals)
        return key, outputs + backward(cotangents)

    def step() -> Sequence[Any]:
        nonlocal key
        key, results = forward_and_backward(key, primals, cotangents)
        return [x.block_until_ready() for x in results]  # JAX returns before the work is done

    return step


def standard_peers(
    in_torch: Forward,
    in_jax: Forward,
    inputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    *,
    draws_noise: bool,
) -> dict[str, Callable[[], Step]]:
    return {
        "eager": lambda: eager_step(in_torch, inputs, upstream),
        "compile": lambda: compiled_step(in_torch, inputs, upstream),
        "jax": lambda: jax_step(in_jax, inputs, upstream, draws_noise=draws_noise),
    }
