"""The solver of the paper's CR-PN experiments."""

import warnings

import numpy as np
import torch as th
from scipy.optimize import minimize

from sb3_crpn.solvers.model import CubicModel, CubicSolution


class NewtonCGSolver:
    """SciPy's Newton-CG, started at zero. It finds a stationary point of the model, which may not be the global minimum."""

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        norm = float(model.gradient.norm())
        if norm == 0:
            return model.solution(th.zeros_like(model.gradient), alpha, True)
        # SciPy's thresholds are absolute, so it works in units where the gradient and the Hessian-free step have length 1
        length = (2 * norm / alpha) ** 0.5

        def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = model.value_and_gradient(length * th.from_numpy(x), alpha)
            return value / (norm * length), slope.numpy() / norm

        def curvature(x: np.ndarray, v: np.ndarray) -> np.ndarray:
            radius = np.linalg.norm(x)
            cubic = radius * v + x * (x @ v) / radius if radius else 1e-3 * v  # keeps a zero Hessian invertible at the start
            return model.hessian_product(th.from_numpy(v)).numpy() * length / norm + cubic

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a failed line search shows in `converged`
            start, options = np.zeros(len(model.gradient)), dict(xtol=1e-2 * model.precision, maxiter=100)
            result = minimize(value_and_gradient, start, jac=True, hessp=curvature, method="Newton-CG", options=options)
        step = length * th.from_numpy(result.x)
        product = model.hessian_product(step)
        _, slope = model.value_and_gradient(step, alpha, product)
        return model.solution(step, alpha, bool(slope.norm() <= model.precision**0.5 * norm), product)
