"""Fast, differentiable random draws for PyTorch."""

from torchreparam._backend import backend, use_backend
from torchreparam._normal import Normal, normal

__all__ = ["Normal", "backend", "normal", "use_backend"]
