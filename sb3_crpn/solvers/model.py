"""The cubic model, and what a solver of it takes and returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch as th

Operator = Callable[[th.Tensor], th.Tensor]


class NumericalError(ValueError):
    """A gradient, a product or a step is not usable."""


def require_finite(value: th.Tensor, what: str) -> th.Tensor:
    if not value.isfinite().all():
        raise NumericalError(f"{what} is not finite")
    return value


def _as_tensor(values: Any) -> th.Tensor:
    """Where it is, or else on the CPU, whatever torch's default device."""
    return th.as_tensor(values, device=values.device if isinstance(values, th.Tensor) else "cpu")


@dataclass(frozen=True)
class CubicSolution:
    """
    :param step: The step ``s``, with the dtype and device of the gradient
    :param model_value: ``m(s)``; negative when the model predicts an improvement
    :param residual: ``|g + Hs + (alpha/2)|s| s|``, which is zero at a minimum
    :param n_products: Hessian-vector products spent on this model so far
    :param converged: Whether the solver met its own stopping test
    :param min_curvature: The smallest ``v.Hv / v.v`` seen, an upper bound on the smallest eigenvalue
    """

    step: th.Tensor
    model_value: float
    residual: float
    n_products: int
    converged: bool
    min_curvature: float


class CubicModel:
    """
    ``m(s) = g.s + s.Hs/2 + alpha |s|^3/6``, for any ``alpha``. Solvers see it in float64 on the CPU.

    :param gradient: ``g``, shape (n,)
    :param hessian: ``H``: an (n, n) tensor, of which the symmetric part counts, or a symmetric map ``v -> Hv``
    """

    def __init__(self, gradient: th.Tensor, hessian: th.Tensor | Operator):
        gradient = _as_tensor(gradient).detach()
        if gradient.ndim != 1 or len(gradient) == 0:
            raise ValueError(f"gradient must be a vector with at least one entry, but has shape {tuple(gradient.shape)}")
        self._like = gradient if gradient.is_floating_point() else gradient.double()
        self.gradient = require_finite(gradient.cpu().double(), "The gradient")
        self.n_products = 0
        #: Work that a solver wants to reuse when it is called again with another alpha
        self.cache: dict[Any, Any] = {}
        self._min_curvature = math.inf
        self._hessian = hessian if callable(hessian) else self._symmetric(_as_tensor(hessian))

    def _symmetric(self, matrix: th.Tensor) -> th.Tensor:
        size = len(self.gradient)
        if matrix.shape != (size, size):
            raise ValueError(f"hessian must have shape {(size, size)} to match the gradient, not {tuple(matrix.shape)}")
        matrix = require_finite(matrix.detach().cpu().double(), "The Hessian")
        return (matrix + matrix.T) / 2

    @property
    def matrix(self) -> th.Tensor | None:
        """``H``, if it was given as a matrix."""
        return None if callable(self._hessian) else self._hessian

    @property
    def precision(self) -> float:
        """The relative accuracy that it is fair to ask of products in the gradient's dtype."""
        return math.sqrt(th.finfo(self._like.dtype).eps)

    def hessian_product(self, vector: th.Tensor) -> th.Tensor:
        """``Hv``, counted."""
        norm = require_finite(vector.norm(), "The solver's iterate")
        if norm == 0:
            return th.zeros_like(self.gradient)
        # A unit vector cannot overflow or vanish in the caller's dtype
        unit = vector.double() / norm
        product = self._hessian(unit.to(self._like)) if callable(self._hessian) else self._hessian @ unit
        product = require_finite(_as_tensor(product).detach().cpu().double(), "A Hessian-vector product")
        if product.shape != unit.shape:
            raise ValueError(f"hessian(v) must return shape {tuple(unit.shape)}, not {tuple(product.shape)}")
        self.n_products += 1
        self._min_curvature = min(self._min_curvature, float(unit @ product))
        return product * norm

    def value_and_gradient(self, step: th.Tensor, alpha: float, product: th.Tensor | None = None) -> tuple[float, th.Tensor]:
        """``m(s)`` and its gradient. Pass ``product = Hs`` if it is known, to save a product."""
        product = self.hessian_product(step) if product is None else product
        norm = step.norm()
        value = step @ (self.gradient + product / 2) + alpha * norm**3 / 6
        return float(value), self.gradient + product + alpha * norm / 2 * step

    def solution(
        self,
        step: th.Tensor,
        alpha: float,
        converged: bool,
        product: th.Tensor | None = None,
        min_curvature: float = math.inf,
    ) -> CubicSolution:
        """The report on ``step``. ``product`` is ``Hs``, and ``min_curvature`` the lowest curvature found, if known."""
        value, slope = self.value_and_gradient(step, alpha, product)
        lowest = min(min_curvature, self._min_curvature)
        step = require_finite(step.to(self._like), "The step")
        return CubicSolution(
            step, value, float(slope.norm()), self.n_products, converged, lowest if lowest < math.inf else 0.0
        )


@runtime_checkable
class CubicSolver(Protocol):
    """Anything with this method is a solver. It may be called several times on one model, with growing ``alpha``."""

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution: ...


def random_direction(size: int) -> th.Tensor:
    """A unit vector that owes nothing to the problem. Its seed is fixed, so that solves are repeatable."""
    vector = th.randn(size, generator=th.Generator().manual_seed(0x5EED), device="cpu").double()
    return vector / vector.norm()
