"""Standard Normal noise for the plain-torch formulas.

Where the kernels exist, `torch.compile`, `torch.func` and forward AD get the kernels' own stream
through a registered op, a pure function of a key. Programs that must run without this package
(exported or traced) and other devices get `torch.randn`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam import _backend
from torchreparam._ops.generator import source


def standard_normal(
    shape: Sequence[int], dtype: torch.dtype, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Noise in `dtype`, float32 or float64, for a formula whose first argument is `like`."""
    if like.device.type == "cpu" and _has_own_stream():
        key = torch.randint(2**32, (4,), device=like.device, **source(generator))
        return torch.ops.torchreparam.noise(key, shape, dtype == torch.float64)
    # torch draws in the dtype of `loc`. Half precision would lose the tails.
    drawn = like.dtype if like.dtype == torch.float32 else dtype
    return torch.randn(shape, dtype=drawn, device=like.device, **source(generator)).to(dtype)


def _has_own_stream() -> bool:
    if torch.jit.is_tracing():
        return False
    if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack() > 0:
        return False
    # Reading the mode here makes Dynamo guard on it.
    return _backend.mode() != "torch" and _may_use_extension()


def _may_use_extension() -> bool:
    # Asked here, untraced, because Dynamo in torch 2.11 takes `is_exporting` to be always true.
    return not torch.compiler.is_exporting() and _backend.extension() is not None


# Dynamo calls this function, and so builds, instead of tracing it. `assume_constant_result` sets
# the same mark, but imports Dynamo to do it.
_may_use_extension._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _noise(key: Tensor, shape: Sequence[int], in_double: bool) -> Tensor:
    extension = _backend.extension()
    if extension is None:
        raise RuntimeError(
            "this program was compiled for torchreparam's kernels, which are not in use now: "
            "run it under the back end that it was compiled with"
        )
    return extension.noise(key, shape, in_double)


def _noise_on_meta(key: Tensor, shape: Sequence[int], in_double: bool) -> Tensor:
    return key.new_empty(shape, dtype=torch.float64 if in_double else torch.float32)


def _noise_of_each_key(
    _info: object, in_dims: Sequence[int], keys: Tensor, shape: Sequence[int], in_double: bool
) -> tuple[Tensor, int]:
    keys = keys.movedim(in_dims[0], 0)
    if len(keys) == 0:
        return _noise_on_meta(keys, (0, *shape), in_double), 0
    return torch.stack([torch.ops.torchreparam.noise(key, shape, in_double) for key in keys]), 0


_library = torch.library.Library("torchreparam", "DEF")
_library.define("noise(Tensor key, SymInt[] shape, bool in_double) -> Tensor")
_library.impl("noise", _noise, "CPU")
_library.impl("noise", _noise_on_meta, "Meta")
torch.library.register_vmap("torchreparam::noise", _noise_of_each_key, lib=_library)
