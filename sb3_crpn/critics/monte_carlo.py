"""The critic that learns nothing, and weighs each step by its return."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.value import ValueCritic
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import discounted_sums
from sb3_crpn.rollouts.rollout import Buffer


@dataclass
class MonteCarloCritic(Part):
    KIND = "episode returns"
    KEEPS_REPLAY: ClassVar[bool] = False

    reward_limit: RewardLimit = field(default_factory=RewardLimit)

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        return replace(ValueCritic.recipe(policy, settings), critic="monte_carlo")

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "MonteCarloCritic":
        return cls()

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        returns = discounted_sums(buffer.in_time_order("rewards"), settings.gamma, buffer.starts(), future=True)
        return np.zeros_like(returns), returns

    def update(self, data: Data, actor: Actor, settings: Settings) -> Signal:
        assert data.rollout is not None
        self.reward_limit = self.reward_limit.after(rewards := data.rollout.rewards)
        usual = (self.reward_limit.clip(rewards) == rewards).all()
        return Signal(data.steps, float(data.steps.weights.std()) if usual else 0.0, settings.target_kl or math.inf)
