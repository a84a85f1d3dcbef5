"""Stepping a vector environment with a policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.rollouts.acting import make_sampler, to_env_actions
from sb3_crpn.rollouts.rollout import Step


class Collector:
    """Plays in this process. Its state describes live environments, so it is not saved with the model."""

    def __init__(self, n_envs: int):
        self.ages = np.zeros(n_envs, dtype=int)

    def play(self, env: VecEnv, policy: ActorCriticPolicy, obs: Any, starts: Any, rng: np.random.Generator) -> Iterator[Step]:
        """
        Steps from ``obs`` on, for as long as they are asked for.

        :param starts: Whether each environment is at the start of an episode
        :param rng: Not a global generator, which an environment's ``reset`` may seed again and again
        """
        # A model that was loaded in mid-episode has lost the count
        self.ages = np.where(np.asarray(starts), 0, self.ages.clip(min=1))
        sample = make_sampler(policy, rng)
        while True:
            actions = sample(obs)
            clipped_actions = to_env_actions(policy, actions)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            step = Step(obs, self.ages, actions, clipped_actions, new_obs, rewards, np.asarray(dones, dtype=bool), infos)
            obs, self.ages = new_obs, (self.ages + 1) * ~step.dones
            yield step
