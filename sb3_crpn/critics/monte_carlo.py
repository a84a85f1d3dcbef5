"""The critic that learns nothing, and weighs each step by its return."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.base import Signal
from sb3_crpn.critics.outliers import RewardCeiling
from sb3_crpn.critics.replay import Replay
from sb3_crpn.critics.value import ValueCritic
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import discounted_sums
from sb3_crpn.rollouts.rollout import Buffer, Rollout


@dataclass
class MonteCarloCritic(Part):
    KIND = "episode returns"
    KEEPS_REPLAY: ClassVar[bool] = False

    ceiling: RewardCeiling = field(default_factory=RewardCeiling)

    @staticmethod
    def recipe(policy: ActorCriticPolicy, given: dict[str, Any]) -> Recipe:
        return replace(ValueCritic.recipe(policy, given), critic="monte_carlo")

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "MonteCarloCritic":
        return cls()

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> tuple[np.ndarray, np.ndarray]:
        returns = discounted_sums(buffer.in_time_order("rewards"), now.gamma, buffer.starts(), future=True)
        return np.zeros_like(returns), returns

    def assess(self, rollout: Rollout, replay: Replay | None, actor: Actor, now: Settings) -> Signal:
        self.ceiling = self.ceiling.after(rollout.rewards)
        usual = np.abs(rollout.rewards).max() <= self.ceiling.limit
        return Signal(rollout.steps, float(rollout.steps.weights.std()) if usual else 0.0)
