"""What a critic does, and the one that learns nothing."""

from dataclasses import dataclass, field

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.outliers import RewardCeiling
from sb3_crpn.parts import Part, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.distributions import evaluate
from sb3_crpn.rollouts.batch import Batch, discounted_sums
from sb3_crpn.rollouts.rollout import Buffer, Rollout


@dataclass(frozen=True)
class CriticFit:
    """Each field is logged under its name."""

    learning_rate: float
    value_loss: float
    explained_variance: float


@dataclass(frozen=True)
class Signal:
    """
    A critic's verdict on a rollout.

    :param steps: Where the policy is to be differentiated, with a weight for each step
    :param spread: The advantages' standard deviation, or 0 where it says nothing about how far the task is solved
    :param readiness: The share of the KL limit that the critic is good for
    """

    steps: Batch
    spread: float
    fit: CriticFit | None = None
    readiness: float = 1.0


@dataclass
class MonteCarloCritic(Part):
    """Weighs each step by its return. Other critics override ``_advantages`` and ``assess``."""

    ceiling: RewardCeiling = field(default_factory=RewardCeiling)

    @th.no_grad()
    def complete(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> None:
        """Fill in the buffer's log-probabilities, values, advantages and returns, for callbacks to see. No state changes."""
        log_probs = th.cat([evaluate(policy, part.obs, part.actions, part.masks) for part in buffer.as_stored().chunks()])
        buffer.log_probs[:] = log_probs.cpu().numpy().reshape(buffer.log_probs.shape)
        values, advantages = (array.reshape(buffer.n_envs, -1).T for array in self._advantages(buffer, policy, now))
        buffer.values[:], buffer.advantages[:], buffer.returns[:] = values, advantages, advantages + values

    def _advantages(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages, in time order."""
        returns = discounted_sums(buffer.in_time_order("rewards"), now.gamma, buffer.starts(), future=True)
        return np.zeros_like(returns), returns

    def assess(self, rollout: Rollout, actor: Actor, now: Settings) -> Signal:
        """Learn from the rollout, and judge it."""
        self.ceiling = self.ceiling.after(rollout.rewards)
        usual = np.abs(rollout.rewards).max() <= self.ceiling.limit
        return Signal(rollout.steps, float(rollout.steps.weights.std()) if usual else 0.0)
