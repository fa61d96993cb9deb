"""The multivariate Normal distribution, and its KL."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.overrides import is_tensor_like

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    FLOATS,
    as_shape,
    broadcastable,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._frame.family import Family
from torchreparam._frame.holding import is_learned
from torchreparam._frame.kl import register
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.noise import chosen_noise, has_derivative
from torchreparam._frame.protocol import blank, draw_then_score
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import density_dtype, working_dtype
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.noise import drawn_noise
from torchreparam._ops.engine.saving import copy_of, gradients_are_off, is_recorded, savable
from torchreparam._ops.formulas import multivariate_normal as formulas
from torchreparam._ops.formulas.triangular import (
    affine,
    diagonal_of,
    inverse_factor,
    times_transpose,
)

_MATRICES = ("covariance_matrix", "precision_matrix", "scale_tril")
_PICKLED = {
    "loc": "loc",
    "given": "_given",
    "matrix": "_matrix",
    "factor": "_factor",
    "event_shape": "_event_shape",
}


def _matrix_attribute(name: str, from_factor: Callable[[Tensor], Tensor]) -> Any:
    """It is made at each read, and has its gradient in whatever mode that is, as torch's has."""

    def get(self: "MultivariateNormal") -> Tensor:
        if gradients_are_off() and not is_recorded():
            with torch.inference_mode(False), torch.enable_grad():
                return get(self)
        matrix = self._given_matrix()
        if name != self._given:
            factor = _widened(name, self._unbroadcasted_scale_tril)
            matrix = from_factor(factor).to(result_dtype((matrix.dtype, True)))
        return _broadcast(matrix, self._batch_shape + self._event_shape + self._event_shape)

    return property(get, lambda self, matrix: self._assign(name, matrix))


class MultivariateNormal(Sampling, Family, td.MultivariateNormal, Lacking, parameters=_MATRICES):
    """A drop-in for `torch.distributions.MultivariateNormal` that never repeats a factor.

    A draw is loc + L z, where z is the noise that a Normal would draw, and L Lᵀ is the covariance.

    Give exactly one of the three matrices. One that an optimizer could step is factored at each
    call, so the distribution may be built outside a training loop. Any other is factored once.

    >>> scale_tril = torch.tensor([[2.0, 0.0], [1.0, 0.5]])
    >>> q = MultivariateNormal(torch.zeros(2), scale_tril=scale_tril)
    >>> q.rsample_and_log_prob(noise=torch.ones(2))
    (tensor([2.0000, 1.5000]), tensor(-2.8379))
    """

    scale_tril = _matrix_attribute("scale_tril", lambda factor: factor)
    covariance_matrix = _matrix_attribute("covariance_matrix", times_transpose)
    precision_matrix = _matrix_attribute("precision_matrix", torch.cholesky_inverse)

    #: The name of the matrix that was given, that matrix, and its factor if that is kept.
    _given = "scale_tril"
    _matrix: Tensor
    _factor: Tensor | None = None

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrices = zip(_MATRICES, (covariance_matrix, precision_matrix, scale_tril), strict=True)
        given = [(name, matrix) for name, matrix in matrices if matrix is not None]
        if len(given) != 1:
            raise ValueError(
                "Exactly one of covariance_matrix or precision_matrix or scale_tril may be "
                f"specified, but got {len(given)}."
            )
        name, matrix = given[0]
        shape = _shape_of(loc, name, matrix)
        # torch's class always takes a view of `loc`, so it has no gradient if they are off.
        self.loc = _broadcast(loc.detach() if gradients_are_off() else loc, shape)
        self._hold(name, matrix, self._validate_args if validate_args is None else validate_args)
        self._start(shape[:-1], shape[-1:], validate_args)

    @property
    def _unbroadcasted_scale_tril(self) -> Tensor:  # type: ignore[override]
        """What the methods compute from, as torch's own methods and KL rules do."""
        if self._factor is not None:
            return self._factor
        return self._matrix if self._given == "scale_tril" else _factored(self._given, self._matrix)

    @_unbroadcasted_scale_tril.setter
    def _unbroadcasted_scale_tril(self, factor: Tensor) -> None:
        self._hold("scale_tril", factor, False)

    @_unbroadcasted_scale_tril.deleter
    def _unbroadcasted_scale_tril(self) -> None:
        """A subclass that is a module may then register a buffer of this name."""
        del self._matrix
        self._given, self._factor = "scale_tril", None

    @property
    def variance(self) -> Tensor:
        loc, factor, dtype = operands(self)
        return factor.square().sum(-1).to(dtype).expand(loc.shape)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "MultivariateNormal":
        new = blank(self, MultivariateNormal, _instance)
        new.loc = self.loc.expand(torch.Size(batch_shape) + self._event_shape)
        new._given, new._matrix, new._factor = self._given, self._given_matrix(), self._factor
        return self._expanded(new, new.loc.shape[:-1], self._event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        if not is_tensor_like(value):
            raise TypeError(f"value must be a Tensor, not {type(value).__name__}")
        check_same_device(value=value, loc=self.loc)
        common_shape(value=value.shape, loc=self.loc.shape)
        loc, factor, dtype = operands(self, (value.dtype, value.dim() > 0))
        value = floating("value", value, dtype).to(loc.dtype)
        return _rounded(formulas.log_prob(value, loc, factor), dtype)

    def entropy(self) -> Tensor:
        loc, factor, dtype = operands(self)
        return _rounded(formulas.entropy(loc, factor), dtype)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.named_state(self, _PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore_named(self, "MultivariateNormal", state, _PICKLED)
        if "matrix" in state and is_learned(state["matrix"]):
            vars(self)["_factor"] = None  # it has lost its way back to the matrix

    def _hold(self, name: str, matrix: Tensor, validates: bool) -> None:
        factor = None
        if name != "scale_tril":
            if gradients_are_off():
                matrix = copy_of(matrix.detach())
            if is_recorded() or not is_learned(matrix):
                factor = _factored(name, matrix, validates)
            elif validates:
                _factored(name, matrix.detach(), validates)
        self._given, self._matrix, self._factor = name, matrix, factor

    def _assign(self, name: str, matrix: Tensor) -> None:
        if hasattr(self, "_batch_shape"):  # or else a subclass is still building it
            shape = _shape_of(self.loc, name, matrix)
            self.loc, self._batch_shape = _broadcast(self.loc, shape), shape[:-1]
        self._hold(name, matrix, False)

    def _given_matrix(self) -> Tensor:
        return self._unbroadcasted_scale_tril if self._given == "scale_tril" else self._matrix

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        if asked.is_scored and self._overrides(asked.method, "log_prob"):
            return draw_then_score(self, asked)
        loc, factor, dtype = operands(self)
        noise, score = _noise_for(asked, loc)
        if asked.method == "sample":
            noise = noise.detach()
            value = affine(loc.detach(), factor.detach(), noise).to(dtype)
        else:
            value = affine(loc, factor, noise).to(dtype)
        if not asked.is_scored:
            return value, None
        if asked.path_only:
            log_prob = formulas.log_prob_through(value.to(loc.dtype), noise, factor)
        elif asked.method == "sample" and _may_move(loc, factor):
            log_prob = formulas.log_prob_of_constant(noise, loc, factor)
        else:
            log_prob = formulas.log_prob_of_noise(noise, score, loc, factor)
        return value, _rounded(log_prob, dtype)

    def _noise_parameters(self) -> list[Tensor]:
        """For a Joint: the tensors whose dtype and device its noise is to suit."""
        return [self.loc, self._given_matrix()]

    def _shown(self) -> dict[str, object]:
        shape = self._batch_shape + self._event_shape
        return {"loc": shape, self._given: shape + self._event_shape}

    def _validate_parameters(self) -> None:
        """That a matrix is positive definite has been seen from its factor."""
        name, loc = self._given, _widened("loc", self.loc.detach())
        matrix = _widened(name, self._given_matrix().detach())
        if not validate.all_inside((loc,), (validate.REAL,), "loc must not be NaN"):
            raise _refusal("loc", loc)
        if name == "scale_tril":
            demand = "scale_tril must be lower-triangular, with a positive diagonal and no NaN"
            checked, domains = (matrix, diagonal_of(matrix)), (validate.REAL, validate.POSITIVE)
            is_valid = validate.all_inside(checked, domains, demand)
            is_valid = is_valid and validate.holds(matrix.triu(1) == 0, demand)
        else:
            # These are the tolerances of torch's constraint, whose check branches on the values.
            is_close = (matrix - matrix.mT).abs() <= 1e-6 + 1e-5 * matrix.abs()
            is_valid = validate.holds(is_close, f"{name} must be symmetric")
        if not is_valid:
            raise _refusal(name, matrix)

    def _validate_sample(self, value: Tensor) -> None:
        """One native pass where all is well. Otherwise torch's own check, for its messages."""
        fits = (
            isinstance(value, Tensor)
            and value.dtype in FLOATS
            and value.shape[-1:] == self._event_shape
            and broadcastable(value.shape[:-1], self._batch_shape)
        )
        if self._own_constraints or not (
            fits and validate.all_inside((value,), (validate.REAL,), "value must not be NaN")
        ):
            super()._validate_sample(value)


def _shape_of(loc: Tensor, name: str, matrix: Tensor) -> torch.Size:
    """That of one draw, if the two fit."""
    for label, tensor, dims, word in ("loc", loc, 1, "one"), (name, matrix, 2, "two"):
        if not is_tensor_like(tensor):
            raise TypeError(f"{label} must be a Tensor, not {type(tensor).__name__}")
        if tensor.is_complex():
            raise TypeError(f"{label} must be real, not {tensor.dtype}")
        if tensor.dim() < dims:
            raise ValueError(
                f"{label} must be at least {word}-dimensional, but has shape {tuple(tensor.shape)}"
            )
    size = loc.shape[-1]
    if matrix.shape[-2] != size or matrix.shape[-1] != size:
        raise ValueError(
            f"{name} must end in a {size} × {size} matrix, as loc ends in {size} elements, but has "
            f"shape {tuple(matrix.shape)}"
        )
    check_same_device(**{"loc": loc, name: matrix})
    batches = {"loc's batch": loc.shape[:-1], f"{name}'s batch": matrix.shape[:-2]}
    return common_shape(**batches) + loc.shape[-1:]


def _broadcast(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if not torch.jit.is_tracing() and tensor.shape == shape else tensor.expand(shape)


def _widened(name: str, tensor: Tensor) -> Tensor:
    """LAPACK takes no half precision."""
    tensor = floating(name, tensor, torch.get_default_dtype())
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def _factored(name: str, matrix: Tensor, validates: bool = False) -> Tensor:
    """The compiler in torch 2.11 drops the check that `cholesky` makes, so this has its own."""
    factor_of = torch.linalg.cholesky_ex if name == "covariance_matrix" else inverse_factor
    factor, failures = factor_of(_widened(name, matrix))
    demand = f"{name} must be positive definite"
    if validate.holds(failures == 0, demand):
        return factor
    if validates:
        raise _refusal(name, matrix)
    raise torch.linalg.LinAlgError(f"{demand}, but is:\n{matrix}")  # type: ignore[attr-defined]


def _refusal(name: str, tensor: Tensor) -> ValueError:
    return ValueError(
        f"Expected parameter {name} (Tensor of shape {tuple(tensor.shape)}) of distribution "
        "MultivariateNormal to satisfy the constraint "
        f"{td.MultivariateNormal.arg_constraints[name]!r}, but found invalid values:\n{tensor}"
    )


def _dtypes_of(distribution: td.MultivariateNormal) -> list[tuple[torch.dtype, bool]]:
    is_ours = isinstance(distribution, MultivariateNormal)
    matrix = distribution._given_matrix() if is_ours else distribution._unbroadcasted_scale_tril  # type: ignore[attr-defined]
    return [(distribution.loc.dtype, True), (matrix.dtype, True)]


def operands(
    distribution: td.MultivariateNormal, *others: tuple[torch.dtype, bool]
) -> tuple[Tensor, Tensor, torch.dtype]:
    """`loc` and the factor, in the working dtype of a result, and that result's own dtype.

    `others` are its other operands, as `result_dtype` takes them.
    """
    dtype = result_dtype(*_dtypes_of(distribution), *others)
    working, shape = working_dtype(dtype, ()), distribution.batch_shape + distribution.event_shape
    loc, factor = distribution.loc.to(working), distribution._unbroadcasted_scale_tril.to(working)
    if loc.shape != shape:  # it has been assigned
        loc = loc.expand(common_shape(loc=loc.shape, distribution=shape))
    return loc, factor, dtype


def _noise_for(asked: DrawRequest, loc: Tensor) -> tuple[Tensor, Tensor | None]:
    """And its own log-prob, where that is wanted and comes with it."""
    sample_shape, generator = as_shape("sample_shape", asked.sample_shape), asked.generator
    if asked.noise is not None:
        (noise,) = chosen_noise(asked.noise, sample_shape, [loc.shape], loc.dtype, [loc], generator)
        return savable(noise), None
    if asked.is_scored and not asked.path_only:
        return formulas.scored_noise(sample_shape + loc.shape, loc, generator)
    check_generator(generator)
    return drawn_noise([sample_shape + loc.shape], loc.dtype, [loc], generator)[0], None


def _may_move(*parameters: Tensor) -> bool:
    """Whether a result of these can have a derivative. With gradients off, that is a tangent."""
    return is_recorded() or any(has_derivative(each[..., :0] + 0) for each in parameters)


def _rounded(density: Tensor, dtype: torch.dtype) -> Tensor:
    return density.to(density_dtype(dtype, density))


def _kl_multivariate_normal(p: td.MultivariateNormal, q: td.MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"p and q must have the same event shape, but have {tuple(p.event_shape)} and "
            f"{tuple(q.event_shape)}"
        )
    check_same_device(p=p.loc, q=q.loc)
    common_shape(p=p.batch_shape, q=q.batch_shape)
    p_loc, p_factor, dtype = operands(p, *_dtypes_of(q))
    q_loc, q_factor, _ = operands(q, (dtype, True))
    return _rounded(formulas.kl(p_loc, p_factor, q_loc, q_factor), dtype)


register(MultivariateNormal, td.MultivariateNormal, _kl_multivariate_normal)
