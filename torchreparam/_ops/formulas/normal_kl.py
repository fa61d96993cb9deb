"""The KL of two Normals in plain torch. The twins are in csrc/math/families/normal_kl.h."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.elementwise import Op, Spread
from torchreparam._ops.engine.validate import has_values
from torchreparam._ops.formulas.normal import displacement, is_moderate, z_score


def normal_kl_of_scales(p_loc: Tensor, p: Spread, q_loc: Tensor, q: Spread) -> tuple[Tensor]:
    z = z_score(p_loc, q_loc, q, q.log_scale())
    if z.dtype == torch.float32 and has_values(z, p.tensor) and is_moderate(p) and is_moderate(q):
        # float64 has the digits to spare where the terms cancel, and takes far fewer steps.
        ratio = p.tensor.double() / q.tensor.double()
        excess = ratio - 1
        of_scales = torch.addcmul(excess - ratio.log(), excess, excess, value=0.5)
        return (torch.addcmul(of_scales.float(), z, z, value=0.5),)
    return (_kl(z, log_of_ratio(p.tensor, q.tensor, p.tensor - q.tensor)),)


def normal_kl_of_logs(p_loc: Tensor, p: Spread, q_loc: Tensor, q: Spread) -> tuple[Tensor]:
    q_log_scale = q.log_scale()
    return (_kl(z_score(p_loc, q_loc, q, q_log_scale), p.log_scale() - q_log_scale),)


def log_of_ratio(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    """log(a / b) with all its digits, given `a - b`, also where the ratio is out of range."""
    rough = a.log() - b.log()
    ratio, excess = a.detach() / b.detach(), difference.detach() / b.detach()
    fine = torch.where(excess.abs() < 0.5, excess.log1p(), ratio.log())
    # The value is the better of the two, and every derivative is that of the difference of logs.
    return torch.where(rough.abs() < 80, fine, rough.detach()) + displacement(rough)


def _kl(z: Tensor, log_ratio: Tensor) -> Tensor:
    """z²/2 + (exp(x) - 1 - x) / 2 with x = 2 log_ratio. Near x = 0 the bracket cancels.

    Its series reaches far enough that the rest needs no `expm1`, which ONNX lacks.
    """
    close = log_ratio.abs() < 0.25
    x = torch.where(close, log_ratio * 2, 0.0)
    last = 15 if x.dtype == torch.float64 else 8
    series = x / math.factorial(last)
    for power in range(last - 1, 1, -1):
        series = (series + 1 / math.factorial(power)) * x
    apart = ((log_ratio * 2).exp() - 1) * 0.5 - log_ratio.clamp(max=1000.0)  # not inf - inf
    return (z * 0.5) * z + torch.where(close, series * x * 0.5, apart)


of_scales = Op(normal_kl_of_scales, spreads=(1, 3), summed=0)
of_logs = Op(normal_kl_of_logs, spreads=(1, 3), summed=0)
