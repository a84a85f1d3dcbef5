"""The global minimum, from an eigendecomposition."""

import math

import numpy as np
import torch as th
from scipy.optimize import brentq

from sb3_crpn.solvers.model import CubicModel, CubicSolution, NumericalError

MAX_DENSE_SIZE = 4096


def solve_diagonal(gradient: th.Tensor, eigenvalues: th.Tensor, alpha: float) -> th.Tensor:
    """
    The global minimum for a diagonal Hessian with ascending ``eigenvalues``.

    It is ``-g / (eigenvalues + shift)`` with ``shift = alpha |s| / 2``. The unknown is the logarithm of the shift's
    excess over ``-eigenvalues[0]``, which keeps its relative accuracy however near the hard case the problem is.
    """
    g, least_shift = gradient.numpy(), max(0.0, -float(eigenvalues[0]))
    gaps = eigenvalues.numpy() + least_shift
    highest = math.sqrt(2 * alpha) * math.sqrt(math.hypot(*g))
    if not math.isfinite(highest + gaps[-1]):
        raise NumericalError("The cubic model overflows")
    if highest == 0 and least_shift == 0:
        return th.zeros_like(gradient)
    lowest = max(1e-17 * least_shift if least_shift else highest / 8 * (highest / (gaps[-1] + highest)), 1e-300)

    def overshoot(log_excess: float) -> float:
        excess = math.exp(log_excess)
        length, radius = alpha / 2 * math.hypot(*(g / (gaps + excess))), least_shift + excess
        return 1 - 2 * radius / (length + radius)

    with np.errstate(over="ignore"):
        if overshoot(math.log(lowest)) > 0:
            root = brentq(overshoot, math.log(lowest), math.log(highest), xtol=1e-15, maxiter=500)
            return th.from_numpy(-g / (gaps + math.exp(root)))
        # The hard case: the gradient misses the lowest eigenvector, which makes up the step's length
        step = -g / (gaps + lowest)
        if least_shift:
            step[0] = np.copysign(np.sqrt(max(np.square(2 * least_shift / alpha) - step[1:] @ step[1:], 0.0)), step[0])
    return th.from_numpy(step)


def check_dense_size(size: int) -> None:
    if size > MAX_DENSE_SIZE:
        raise ValueError(
            f"The dense solver builds the whole Hessian and is limited to {MAX_DENSE_SIZE} parameters, "
            f"but there are {size}. Use solver='lanczos', which needs only Hessian-vector products."
        )


class DenseSolver:
    """The global minimum, hard case included. A Hessian given as a function costs one product for each parameter."""

    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        if "eigh" not in model.cache:
            matrix = model.matrix
            if matrix is None:
                check_dense_size(len(model.gradient))
                matrix = th.stack([model.hessian_product(unit) for unit in th.ones_like(model.gradient).diag()])
            model.cache["eigh"] = th.linalg.eigh((matrix + matrix.T) / 2)
        values, vectors = model.cache["eigh"]
        step = solve_diagonal(vectors.T @ model.gradient, values, alpha)
        return model.solution(vectors @ step, alpha, True, vectors @ (values * step), float(values[0]))
