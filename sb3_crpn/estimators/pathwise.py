"""
The pathwise estimator: derivatives of a cost that the critic gives as a function of the policy's outputs ``o``.
With their Jacobian ``J`` in theta:

    g = mean J^T dc/do        H v = mean J^T (d^2c/do^2) J v

The network's own second derivative is left out, as in Gauss-Newton.
"""

from functools import cache, partial

import torch as th

from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.estimators.base import Accuracy, Damping, Estimate, sampling_error
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor

DAMPING = Damping(overall=0.03, outputs=0.05, inputs=0.003)
PROBE_EVERY = 8  # with shrink_hessian: its trust changes slowly, and measuring it costs as much as a solve
# Its products pass through the critic, which is no more exact than this
ACCURACY = Accuracy(tolerance=0.1, max_products=2, dense_size=0)


def estimate(actor: Actor, signal: Signal, data: Data, settings: Settings) -> Estimate:
    assert signal.local is not None
    steps, size, local = signal.steps, len(signal.steps), signal.local
    in_first = (th.arange(size, device=local.slopes.device) < size // 2).view(-1, *[1] * (local.slopes.ndim - 1))

    def pull_back(slopes: th.Tensor, rows: th.Tensor | bool = True) -> th.Tensor:
        """``J^T u``, over some rows."""
        return actor.gradient(local.outputs, slopes * rows / size)

    @cache
    def linear_map() -> tuple[th.Tensor, th.Tensor]:
        dummy = th.zeros_like(local.outputs, requires_grad=True)
        return actor.gradient(local.outputs, dummy, create_graph=True), dummy

    def product(vector: th.Tensor, rows: th.Tensor | bool = True) -> th.Tensor:
        # J v is the derivative of v . J^T u in u
        return pull_back(local.curvature(th.autograd.grad(*linear_map(), vector, retain_graph=True)[0]), rows)

    halves, curved, share = (in_first, ~in_first), settings.hessian is not None, size // 2 / size
    terms = [pull_back(local.slopes, rows) for rows in halves]
    return Estimate(
        terms[0] + terms[1],
        steps,
        product if curved else None,
        [partial(product, rows=rows) for rows in halves if curved],
        share,
        DAMPING,
        ACCURACY,
        sampling_error(terms, share),
        PROBE_EVERY,
    )
