"""The KL rules, registered with torch's `kl_divergence`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import (
    FLOATS,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._frame.protocol import sum_events
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.formulas import normal_kl as ops
from torchreparam._runtime._torch_private import kl_rule, run_while_tracing
from torchreparam.distributions._independent import Independent, unwrapped
from torchreparam.distributions._normal import Normal
from torchreparam.distributions._tanh_normal import TanhNormal

#: The KL of these is known to be the rule below. A subclass may have registered its own.
PLAIN_NORMALS: list[type] = [Normal, td.Normal]
_FOUND_RULES = SimpleNamespace()


def divergence(p: td.Distribution, q: td.Distribution) -> Tensor:
    """torch's `kl_divergence`, in a form that compiles."""
    if torch.compiler.is_compiling():
        rule = getattr(_FOUND_RULES, _find_rule(type(p), type(q)))
        if rule is not NotImplemented:
            return rule(p, q)
    return td.kl_divergence(p, q)


@run_while_tracing
def _find_rule(p: type, q: type) -> str:
    """Dynamo can't trace torch's search, nor call a function that it was handed as a constant. So
    this gives a name, under which it can read the rule."""
    rule = kl_rule(p, q)
    name = f"rule_{id(rule)}"
    setattr(_FOUND_RULES, name, rule)
    return name


def kl_op(p_is_log: bool, q_is_log: bool) -> tuple[Op, int]:
    """The op for two Normals, and its `logs`."""
    logs = p_is_log << 1 | q_is_log << 3
    return ops.of_logs if logs else ops.of_scales, logs


def _held(normal: td.Normal) -> tuple[Tensor, Tensor, bool]:
    return normal._held() if isinstance(normal, Normal) else (normal.loc, normal.scale, False)


def _normal_kl(p: td.Normal, q: td.Normal, event_dims: int = 0) -> Tensor:
    shapes = p.batch_shape + p.event_shape, q.batch_shape + q.event_shape
    return _kl_over(p, q, *shapes, event_dims)


def _tanh_normal_kl(p: TanhNormal, q: TanhNormal, event_dims: int = 0) -> Tensor:
    """The same map squashes both, which leaves the KL as it was."""
    message = "the KL of two TanhNormals needs the same low and high in p and q"
    common_shape(p=p.batch_shape, q=q.batch_shape)
    for ours, theirs in zip(p._held()[2:4], q._held()[2:4], strict=True):
        if ours.is_floating_point() and theirs.is_floating_point():
            coarser = ours.dtype if ours.dtype.itemsize < theirs.dtype.itemsize else theirs.dtype
            ours, theirs = ours.to(coarser), theirs.to(coarser)
        if not validate.holds(ours == theirs, message):
            raise NotImplementedError(
                f"{message}: estimate it from `p.rsample_and_log_prob` and `q.log_prob`"
            )
    return _kl_over(p._unsquashed(), q._unsquashed(), p.batch_shape, q.batch_shape, event_dims)


def _kl_over(
    p: td.Normal, q: td.Normal, shape: torch.Size, q_shape: torch.Size, event_dims: int
) -> Tensor:
    p_loc, p_spread, p_is_log = _held(p)
    q_loc, q_spread, q_is_log = _held(q)
    arguments: tuple[Tensor, ...] = (p_loc, p_spread, q_loc, q_spread)
    dtype = p_loc.dtype
    if dtype not in FLOATS or not all(each.dtype == dtype and each.is_cpu for each in arguments):
        named = dict(zip(("p.loc", "p.scale", "q.loc", "q.scale"), arguments, strict=True))
        check_same_device(**named)
        batched = (len(shape) > 0,) * 2 + (len(q_shape) > 0,) * 2
        dtype = result_dtype(*zip((each.dtype for each in arguments), batched, strict=True))
        arguments = tuple(floating(name, each, dtype) for name, each in named.items())
    if q_shape and q_shape != shape:
        shape = common_shape(p=shape, q=q_shape)
    op, logs = kl_op(p_is_log, q_is_log)
    return op(arguments, logs, shape, dtype, event_dims)[0]


def independent_kl(p: td.Independent, q: td.Independent) -> Tensor:
    (p_base, dims), (q_base, q_dims) = unwrapped(p), unwrapped(q)
    if dims != q_dims:
        raise NotImplementedError(
            f"p and q must sum as many event dimensions, but they sum {dims} and {q_dims}"
        )
    if type(p_base) in PLAIN_NORMALS and type(q_base) in PLAIN_NORMALS:
        return _normal_kl(p_base, q_base, dims)
    if type(p_base) is type(q_base) is TanhNormal:
        return _tanh_normal_kl(p_base, q_base, dims)
    return sum_events(divergence(p_base, q_base), dims)


def register(ours: type, theirs: type, rule: Callable[[Any, Any], Tensor]) -> None:
    """For our class on either side, and on both, without which torch warns of an ambiguity."""
    for p, q in ((ours, ours), (ours, theirs), (theirs, ours)):
        td.register_kl(p, q)(rule)


register(Normal, td.Normal, _normal_kl)
td.register_kl(TanhNormal, TanhNormal)(_tanh_normal_kl)
register(Independent, td.Independent, independent_kl)
