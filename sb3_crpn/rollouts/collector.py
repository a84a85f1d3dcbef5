"""Stepping a vector environment with a policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.rollouts.acting import Noise, make_sampler, to_env_actions
from sb3_crpn.rollouts.masks import read_masks
from sb3_crpn.rollouts.rollout import Step


class Collector:
    """Plays in this process. Its state describes live environments, so it is not saved with the model."""

    def __init__(self, n_envs: int, noise: Noise, first: int = 0):
        """``first`` is the index of its first environment among all."""
        self.ages, self.noise, self.first = np.zeros(n_envs, dtype=int), noise, first

    def play(self, env: VecEnv, policy: ActorCriticPolicy, obs: Any, starts: Any, masked: bool) -> Iterator[Step]:
        """Steps from ``obs`` on, for as long as they are asked for. ``starts`` is whether each of those begins an episode."""
        # A model that was loaded in mid-episode has lost the count
        self.ages = np.where(np.asarray(starts), 0, self.ages.clip(min=1))
        sample = make_sampler(policy, self.noise)
        while True:
            self.noise.forget(self.ages == 0)
            masks = read_masks(env, self.first) if masked else None
            actions = sample(obs, masks)
            clipped_actions = to_env_actions(policy, actions)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            dones = np.asarray(dones, dtype=bool)
            step = Step(obs, self.ages, masks, actions, clipped_actions, new_obs, rewards, dones, infos, env.num_envs)
            obs, self.ages = new_obs, (self.ages + 1) * ~dones
            yield step
