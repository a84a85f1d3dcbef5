"""The critic that learns nothing, and weighs each step by its return."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics.base import CriticFit, Data, Signal
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.value import ValueCritic
from sb3_crpn.exploration import Exploration
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import discounted_sums
from sb3_crpn.rollouts.rollout import Buffer
from sb3_crpn.schedule import UpdateSchedule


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

    def observe(self, data: Data, actor: Actor, settings: Settings) -> None:
        self.reward_limit = self.reward_limit.after(data.rollout.rewards)

    def schedule(self, data: Data, actor: Actor, settings: Settings) -> UpdateSchedule:
        return UpdateSchedule(settings.gamma, settings.target_kl or math.inf, settings.learning_rate)

    def fit(self, data: Data, actor: Actor, schedule: UpdateSchedule, settings: Settings) -> CriticFit:
        return CriticFit()

    def local_model(self, data: Data, actor: Actor, fit: CriticFit, exploration: Exploration, settings: Settings) -> Signal:
        steps, usual = data.rollout.steps, np.abs(data.rollout.rewards).max() <= self.reward_limit.limit
        return Signal(steps, float(steps.weights.std()) if usual else 0.0)
