"""Plain behaviour cloning, as a baseline for learning from logs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

N_BATCHES, BATCH_SIZE = 5000, 256


def fit(policy: ActorCriticPolicy, obs: th.Tensor, actions: th.Tensor) -> None:
    """By maximum likelihood."""
    optimizer = th.optim.Adam(policy.parameters(), 3e-3)
    decay = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, N_BATCHES)
    for batch in th.randint(len(obs), (N_BATCHES, BATCH_SIZE)):
        optimizer.zero_grad()
        policy.get_distribution(obs[batch]).log_prob(actions[batch]).mean().neg().backward()
        optimizer.step()
        decay.step()


class Clone:
    """SB3's MlpPolicy, fitted to standardized observations and to actions in [-1, 1]."""

    def __init__(self, env: Any, episodes: Sequence[dict[str, Any]], seed: int):
        th.manual_seed(seed)
        self.space, self.action_space = env.observation_space, env.action_space
        self.continuous = isinstance(self.action_space, spaces.Box)
        obs = np.array([spaces.flatten(self.space, each) for episode in episodes for each in episode["observations"][:-1]])
        actions = np.concatenate([episode["actions"] for episode in episodes])
        self.mean, self.std = obs.mean(0), obs.std(0) + 1e-8
        if self.continuous:
            low, high = self.action_space.low, self.action_space.high
            self.center, self.radius = (high + low) / 2, (high - low) / 2
            actions = np.float32((actions - self.center) / self.radius)
        self.policy = ActorCriticPolicy(spaces.Box(-np.inf, np.inf, self.mean.shape), self.action_space, lambda _: 0.0)
        fit(self.policy, self._inputs(obs), th.as_tensor(actions))

    def _inputs(self, flat: np.ndarray) -> th.Tensor:
        return th.as_tensor((flat - self.mean) / self.std, dtype=th.float32)

    @th.no_grad()
    def __call__(self, obs: Any) -> Any:
        action = self.policy.get_distribution(self._inputs(spaces.flatten(self.space, obs)[None])).mode()[0].numpy()
        return self.center + self.radius * action.clip(-1, 1) if self.continuous else action
