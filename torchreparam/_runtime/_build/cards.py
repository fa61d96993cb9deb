"""Which cards a build is for. A target is an nvcc flag that names one kind of code."""

import re
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from .. import _torch_private
from .errors import BuildError

Capability = tuple[int, int]

_OLDEST = (7, 0)  # for __grid_constant__


def present() -> list[Capability]:
    return [*map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))]


def targets_for(capabilities: Iterable[Capability]) -> list[str]:
    cards = sorted(set(capabilities))
    if cards[0] < _OLDEST:
        raise BuildError(
            "The GPU kernels need compute capability 7.0 or later, and a card here has "
            f"{cards[0][0]}.{cards[0][1]}. CUDA_VISIBLE_DEVICES can hide it."
        )
    return [f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in cards]


def known_to(toolkit: Path) -> list[Capability]:
    """What its nvcc builds for. Each release adds cards, and some drop the oldest."""
    told = subprocess.check_output([toolkit / "bin" / "nvcc", "--list-gpu-arch"], text=True)
    return [divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", told)]


def listed_targets(known: Collection[Capability]) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, but for cards that are too old, or not `known`."""
    try:
        listed = _torch_private.listed_cuda_targets()
    except (ValueError, IndexError) as error:  # the latter for "native" with no card
        raise BuildError(f"torch finds no cards in TORCH_CUDA_ARCH_LIST: {error}.") from error
    usable = [card for card in known if card >= _OLDEST]
    if targets := [each for each in listed if _read(each)[1] in usable]:
        return targets
    raise BuildError(
        "TORCH_CUDA_ARCH_LIST has no compute capability of 7.0 or later that nvcc builds for."
    )


def runs_on(target: str, card: Capability) -> bool:
    """Machine code runs on later cards of its generation, and the driver compiles PTX for any."""
    is_ptx, built, is_for_one_card = _read(target)
    if is_for_one_card:
        return card == built
    return card >= built and (is_ptx or card[0] == built[0])


def _read(target: str) -> tuple[bool, Capability, bool]:
    ((kind, number, suffix),) = re.findall(r"code=(sm|compute)_(\d+)(a?)", target)
    return kind == "compute", divmod(int(number), 10), bool(suffix)
