"""How far the policy has moved from the one that acted."""

import math
from typing import Any

import torch as th

from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.distributions import divergence
from sb3_crpn.rollouts.batch import Batch


class KLMeter:
    """
    The KL divergence from the policy as it is at construction, averaged over a batch's states. It is exact, unless the
    policy hides its distribution: then it is estimated from the batch's actions, as PPO's is.
    """

    def __init__(self, actor: Actor, batch: Batch):
        self.actor, self.size = actor, len(batch)
        self._chunks = [(chunk, self._read(chunk)) for chunk in batch.chunks()]

    @th.no_grad()
    def _read(self, chunk: Batch) -> Any:
        read = self.actor.distribution if self.actor.shows_distribution else self.actor.log_prob
        return read(chunk.obs, chunk.actions, chunk.masks)

    def entropy(self) -> float:
        """Of the policy that it measures from."""
        if not self.actor.shows_distribution:
            return -sum(float(old.sum()) for _, old in self._chunks) / self.size
        parts = [part for _, old in self._chunks for part in (old if isinstance(old, list) else [old])]
        return sum(float(part.entropy().sum()) for part in parts) / self.size

    def _between(self, old: Any, new: Any) -> float:
        return float(divergence(old, new) if self.actor.shows_distribution else ((new - old).expm1() - (new - old)).sum())

    def so_far(self) -> float:
        """To the policy as it is now. Infinity if that is broken."""
        try:
            total = sum(self._between(old, self._read(chunk)) for chunk, old in self._chunks)
        except ValueError:  # torch.distributions refuses NaN parameters
            return math.inf
        return max(total / self.size, 0.0) if math.isfinite(total) else math.inf

    def after(self, step: th.Tensor) -> float:
        """To the policy that ``step`` would give."""
        with self.actor.moved(step):
            return self.so_far() if step.isfinite().all() else math.inf
