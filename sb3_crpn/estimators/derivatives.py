"""
The sampled gradient and Hessian of the cost. With scores ``z_t = grad log pi(a_t|s_t)`` and weights ``w_t``:

    g = sum w_t z_t        H v = sum c_t z_t + hess(sum w_t log pi_t) v

where the coefficients ``c`` are made from ``w`` and the slopes ``u_t = z_t . v``, along each episode.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch as th

from sb3_crpn.policies.actor import Actor, portable_kernels
from sb3_crpn.policies.distributions import distribution_of
from sb3_crpn.rollouts.batch import Batch, discounted_sums

Coefficients = Callable[[Batch, np.ndarray], np.ndarray]


def paper_coefficients(batch: Batch, slopes: np.ndarray) -> np.ndarray:
    """The symmetric part of ``(sum w_t z_t)(sum z_t)^T``: Theorem 1."""
    episodes = batch.episodes
    return (
        batch.weights * np.bincount(episodes, slopes)[episodes] + np.bincount(episodes, batch.weights * slopes)[episodes]
    ) / 2


def causal_coefficients(batch: Batch, slopes: np.ndarray, trace: float) -> np.ndarray:
    """``sum w_t (z_t z_t^T + z_t e_t^T + e_t z_t^T)``, with ``e_t = sum_{k<t} trace^(t-k) z_k``."""
    earlier = discounted_sums(slopes, trace, batch.starts, future=False) - slopes
    return batch.weights * earlier + discounted_sums(batch.weights * slopes, trace, batch.starts, future=True)


def policy_gradient(actor: Actor, batch: Batch) -> th.Tensor:
    """``sum w_t z_t``, shape (n_parameters,)."""
    return sum((Graph(actor, part).weighted_scores(part.weights) for part in batch.chunks()), th.zeros(()))


def entropy_gradient(actor: Actor, batch: Batch) -> th.Tensor:
    """The gradient of the entropy, summed over steps."""
    total = th.zeros(())
    for part in batch.chunks():
        with portable_kernels(actor.policy):
            if part.masks is None:
                _, log_prob, entropy = actor.policy.evaluate_actions(part.obs, part.actions)
            else:
                entropy = distribution_of(actor.policy, part.obs, part.actions, part.masks).entropy()
        entropy = -log_prob.square() / 2 if entropy is None else entropy  # the score-function form
        total = total + actor.gradient(entropy, th.ones_like(entropy))
    return total


class Graph:
    """The autograd graph of one chunk of steps."""

    def __init__(self, actor: Actor, chunk: Batch):
        self.actor, self.log_prob = actor, actor.log_prob(chunk.obs, chunk.actions, chunk.masks)
        self.weights = th.from_numpy(chunk.weights).to(self.log_prob).requires_grad_()

    def weighted_scores(self, weights: np.ndarray) -> th.Tensor:
        return self.actor.gradient(self.log_prob, th.from_numpy(weights).to(self.log_prob))

    @cached_property
    def gradient(self) -> th.Tensor:
        return self.actor.gradient(self.log_prob, self.weights, create_graph=True)

    def slopes_and_curvature(self, vector: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """``u`` and ``hess(sum w_t log pi_t) v``: the derivatives of ``g . v`` in ``w`` and in theta (Appendix I)."""
        inputs = [self.weights, *self.actor.parameters]
        slopes, *curvature = th.autograd.grad(self.gradient, inputs, vector, True, allow_unused=True, materialize_grads=True)
        return slopes, self.actor.flatten(curvature)


class SampledHessian:
    """
    The Hessian summed over a batch, as a map ``v -> Hv``: two backward passes, however many episodes there are.
    Only the first chunk's graph is kept, so memory does not grow with the batch. Valid while theta stands still.
    """

    def __init__(self, actor: Actor, batch: Batch, coefficients: Coefficients):
        self.actor, self.batch, self.coefficients = actor, batch, coefficients
        self._first, *self._others = batch.chunks()
        self._kept = Graph(actor, self._first)

    def _graphs(self) -> Iterator[Graph]:
        yield self._kept
        yield from (Graph(self.actor, chunk) for chunk in self._others)

    def gradient(self) -> th.Tensor:
        """``policy_gradient`` of the same batch, reusing the kept graph."""
        return sum((policy_gradient(self.actor, chunk) for chunk in self._others), self._kept.gradient.detach())

    def __call__(self, vector: th.Tensor) -> th.Tensor:
        product, slopes = th.zeros_like(vector), []
        for graph in self._graphs():
            chunk_slopes, curvature = graph.slopes_and_curvature(vector)
            product += curvature
            slopes.append(chunk_slopes)
        coefficients = self.coefficients(self.batch, th.cat(slopes).cpu().double().numpy())
        parts = np.split(coefficients, range(len(self._first), len(self.batch), len(self._first)))
        return sum((graph.weighted_scores(part) for graph, part in zip(self._graphs(), parts, strict=True)), product)
