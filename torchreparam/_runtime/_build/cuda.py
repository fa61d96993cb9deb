"""Load a part of the CUDA kernels, for the cards that are present, and have it checked."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from . import cache, cards, loader, parts, prebuilt, verdict
from .errors import BuildError
from .recipe import Recipe, Toolkit
from .toolchain import check_platform
from .toolkit import find_toolkit

_NVCC_FLAGS = (
    "-O2",
    "--extended-lambda",
    "--expt-relaxed-constexpr",
    "--fmad=false",  # Only the source fuses, as on the CPU.
    "-Xcompiler=-fvisibility=hidden",
)


def load_checked(part: str, *, retry: bool) -> ModuleType:
    """The part's module, if its kernels have passed their self-check on each kind of card here."""
    check_platform()  # This comes first, so that nobody is told to install a toolkit in vain.
    recipe = parts.recipe(part)
    module = load(recipe, cards.present(), retry=retry)
    library = Path(str(module.__file__))
    current = torch.cuda.current_device()
    kinds: dict[str, list[str]] = {}
    for index in sorted(range(torch.cuda.device_count()), key=lambda index: index != current):
        kinds.setdefault(torch.cuda.get_device_name(index), []).append(f"cuda:{index}")
    subject = verdict.Subject(recipe.import_name, library, part)
    verdict.require_pass(subject, kinds, _verdict_folder(library), retry=retry)
    return module


def load(recipe: Recipe, capabilities: Sequence[cards.Capability], *, retry: bool) -> ModuleType:
    """The library in the package if that runs on these cards, and else one built for them."""
    built = prebuilt.targets(recipe)
    fits = all(any(cards.runs_on(each, card) for each in built) for card in capabilities)
    if fits and (module := loader.load_prebuilt(recipe)):
        return module
    try:
        return loader.load_or_build(with_toolkit(recipe, cards.targets_for(capabilities)), retry)
    except BuildError as error:
        if not built:
            raise
        raise BuildError(
            "The kernels that were built at install time don't fit these cards or this machine: "
            f"install again with another TORCH_CUDA_ARCH_LIST, or let them be built now. {error}"
        ) from error


def with_toolkit(recipe: Recipe, targets: Sequence[str]) -> Recipe:
    if torch.version.cuda is None:
        raise BuildError("The GPU kernels need an NVIDIA card, and a CUDA build of torch.")
    home, version = find_toolkit(torch.version.cuda)
    return recipe._replace(toolkit=Toolkit(str(home), version, (*_NVCC_FLAGS, *targets)))


def _verdict_folder(library: Path) -> Path:
    """A package's own folder is often read-only, and pip would not remove what we left there."""
    if prebuilt.FOLDER in library.parents:
        with contextlib.suppress(BuildError):
            return cache.writable_entry(library.parent.name)
    return library.parent
