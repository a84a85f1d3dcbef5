"""The value critic: generalized advantages from the policy's own value network."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import explained_variance

from sb3_crpn.critics.base import CriticReport, Data, Signal
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.value_network import critic_terms, fit_values, generalized_advantages, predicted_values
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import has_frames
from sb3_crpn.rollouts.batch import discounted_sums
from sb3_crpn.rollouts.rollout import Buffer, Rollout


@dataclass
class ValueCritic(Part):
    """Its network, optimizer and scale are the policy's, and are saved with that."""

    KIND = "episode returns"
    KEEPS_REPLAY: ClassVar[bool] = False

    reward_limit: RewardLimit = field(default_factory=RewardLimit)

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        defaults = dict(
            critic="value",
            gamma=0.995,
            gae_lambda=0.92,
            normalize_advantage=True,
            hessian_trace=0.9,
            discount_from_start=False,
            target_kl=0.04,
            adaptive_kl=True,
            shrink_hessian=True,
            momentum=0.4,
            averaging=0.0,
            n_critic_updates=10,
            batch_size=128,
        )
        # A network for images needs more updates to find its features
        return Recipe("value", defaults, batch_steps=256 if has_frames(policy.observation_space) else 1024)

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "ValueCritic":
        return cls()

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        return generalized_advantages(buffer, policy, self.reward_limit, settings)

    def update(self, data: Data, actor: Actor, settings: Settings) -> Signal:
        assert data.rollout is not None
        policy, rollout, steps = actor.policy, data.rollout, data.steps
        earlier, self.reward_limit = self.reward_limit, self.reward_limit.after(rollout.rewards)
        before = critic_terms(policy, rollout.values.astype(float), steps.starts, rollout.cut_offs, settings)
        targets = critic_targets(rollout, settings.gamma, settings.gae_lambda)
        loss = fit_values(actor, steps.obs, targets, settings.learning_rate, settings.n_critic_updates, settings.batch_size)
        after = critic_terms(policy, predicted_values(policy, steps.obs), steps.starts, rollout.cut_offs, settings)
        if self.reward_limit.has_fallen_from(earlier):
            scaling_of(policy).values.forget()
        report = CriticReport(
            settings.learning_rate, loss, explained_variance(rollout.values.astype(float), targets.astype(float))
        )
        # The old critic has not seen this batch's states, and the new one has fitted some of its noise: use their mean
        revised = replace(steps, weights=steps.weights - (after - before) / 2)
        return Signal(revised, float(steps.weights.std()), settings.target_kl or math.inf, report)


def critic_targets(rollout: Rollout, gamma: float, gae_lambda: float) -> np.ndarray:
    """
    TD(lambda) returns, with a lambda halfway from the advantages' to 1. The critic averages noise over
    many batches, so it can afford less bias than the policy's step, and news of rewards then reaches it sooner.
    """
    returns, starts, critic_lambda = rollout.returns, rollout.steps.starts, (1 + gae_lambda) / 2
    later = discounted_sums(returns - rollout.values, gamma * critic_lambda, starts, future=True)
    following = np.append(later[1:] * ~starts[1:], 0.0)
    return (returns + gamma * (critic_lambda - gae_lambda) * following).astype(returns.dtype)
