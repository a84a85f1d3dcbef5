"""How far a step moves the policy."""

import math

import torch as th

from sb3_crpn.policies.actor import Actor, divergence
from sb3_crpn.rollouts.batch import Batch


class KLMeter:
    """The exact KL divergence from the present policy to the one a step would give, averaged over a batch's states."""

    def __init__(self, actor: Actor, batch: Batch):
        self.actor, self.size = actor, len(batch)
        self._chunks = [(chunk, actor.distribution(chunk.obs, chunk.actions)) for chunk in batch.chunks()]

    def __call__(self, step: th.Tensor) -> float:
        """Infinity if the step would break the policy."""
        with self.actor.moved(step), th.no_grad():
            try:
                total = sum(float(divergence(old, self.actor.distribution(c.obs, c.actions))) for c, old in self._chunks)
            except ValueError:  # torch.distributions refuses NaN parameters
                return math.inf
        return max(total / self.size, 0.0) if math.isfinite(total) and step.isfinite().all() else math.inf
