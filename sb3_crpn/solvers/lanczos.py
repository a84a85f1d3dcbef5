"""The global minimum, from Hessian-vector products alone."""

import math
import weakref
from dataclasses import dataclass
from functools import partial

import torch as th

from sb3_crpn.solvers.dense import solve_diagonal
from sb3_crpn.solvers.krylov import EigenProbe, Subspace
from sb3_crpn.solvers.model import CubicModel, CubicSolution


@dataclass(frozen=True)
class LanczosSolver:
    """
    Minimizes the model on a growing Krylov space. That space can miss negative curvature (the hard case), so a second
    Lanczos process, from a random start, must confirm that ``H + (alpha/2)|s| I`` is positive semidefinite.
    Both spaces are kept: solving again with a larger ``alpha`` seldom needs a new product.

    :param max_products: The budget of Hessian-vector products
    :param tolerance: Relative tolerance of both optimality conditions; by default the root of the dtype's epsilon
    """

    max_products: int = 500
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if not self.max_products >= 1 or not (self.tolerance is None or self.tolerance > 0):
            raise ValueError(f"max_products and tolerance must be positive: {self}")

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        gradient, tolerance = model.gradient, self.tolerance or model.precision
        if "krylov" not in model.cache:
            # A strong reference would close a cycle, and keep the bases until the garbage collector came by
            hessian = partial(type(model).hessian_product, weakref.proxy(model))
            model.cache["krylov"] = [kind(hessian, len(gradient)) for kind in (Subspace, EigenProbe)]
        space, probe = model.cache["krylov"]
        while True:
            step, product = _minimize_on(space, gradient, alpha)
            shift = alpha * float(step.norm()) / 2
            residual = gradient + product + shift * step
            stationary = bool(residual.norm() <= tolerance * (gradient.norm() + shift * step.norm()))
            spectrum = [*space.values.tolist(), *probe.values.tolist()]
            bound = -shift - tolerance * max(map(abs, spectrum), default=0.0)
            converged = stationary and probe.rules_out(bound, risk=tolerance)
            if converged or model.n_products >= self.max_products:
                break
            if not stationary and space.add(residual):
                continue
            if len(probe) and probe.values[0] < bound and space.add(probe.lowest_vector()):
                continue
            if probe.exhausted:
                break
            probe.extend()
        return model.solution(step, alpha, converged, product, min(spectrum, default=math.inf))


def _minimize_on(space: Subspace, gradient: th.Tensor, alpha: float) -> tuple[th.Tensor, th.Tensor]:
    """The model's minimum ``s`` within ``space``, and ``Hs``."""
    if len(space) == 0:
        return th.zeros_like(gradient), th.zeros_like(gradient)
    coordinates = space.vectors @ solve_diagonal(space.vectors.T @ (space.basis @ gradient), space.values, alpha)
    return coordinates @ space.basis, coordinates @ space.products
