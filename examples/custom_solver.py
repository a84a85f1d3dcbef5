"""Plug in a solver of your own: here, L-BFGS on the cubic model."""

import argparse

import torch as th
from scipy.optimize import minimize

from sb3_crpn import CRPN
from sb3_crpn.solvers import CubicModel, CubicSolution


class LBFGSSolver:
    def solve(self, model: CubicModel, alpha: float) -> CubicSolution:
        def objective(step):
            value, gradient = model.value_and_gradient(th.from_numpy(step), alpha)
            return value, gradient.numpy()

        result = minimize(objective, 0 * model.gradient.numpy(), jac=True, method="L-BFGS-B", options=dict(maxiter=10))
        return model.solution(th.from_numpy(result.x), alpha, converged=result.success)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
CRPN("MlpPolicy", "CartPole-v1", solver=LBFGSSolver(), seed=0, verbose=1).learn(parser.parse_args().steps, log_interval=5)
