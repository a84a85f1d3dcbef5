"""Stepping a vector environment with a policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.structure import one_for_each
from sb3_crpn.rollouts.acting import Sampler, Weights, to_env_actions
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.masks import read_masks
from sb3_crpn.rollouts.noise import Noise
from sb3_crpn.rollouts.rollout import Step


class Collector:
    """Plays in this process. Its state describes live environments, so it is not saved with the model."""

    def __init__(self, n_envs: int, noise: Noise, first: int = 0):
        """``first`` is the index of its first environment among all."""
        self.ages, self.noise, self.first = np.zeros(n_envs, dtype=int), noise, first
        self._traces: np.ndarray | None = None

    def play(
        self,
        env: VecEnv,
        policy: ActorCriticPolicy,
        obs: Any,
        starts: Any,
        masked: bool,
        weights: Weights = dict,
        watched: bool = False,
    ) -> Iterator[Step]:
        """
        Steps from ``obs`` on, for as long as they are asked for.

        :param starts: Whether each of those observations begins an episode
        :param watched: Whether the policy may be changed between steps
        """
        # A model that was loaded in mid-episode has lost the count, and its memory
        self.ages = np.where(np.asarray(starts), 0, self.ages.clip(min=1))
        sample, memory = Sampler(policy, self.noise, weights, watched), memory_in(policy.observation_space)
        seen = obs
        if memory is not None:
            lost = self._traces is None
            seen, self._traces = memory.recall(
                obs, memory.blank(env.num_envs) if lost else self._traces, (self.ages == 0) | lost
            )
        while True:
            self.noise.forget(self.ages)
            masks = read_masks(env, self.first) if masked else None
            actions, log_probs = sample(seen, masks)
            clipped_actions = to_env_actions(policy, actions)
            traces = None if memory is None else memory.remember(obs, clipped_actions, self._traces)
            obs, rewards, dones, infos = env.step(one_for_each(policy.action_space, clipped_actions))
            # An environment may refill the arrays that it hands over
            following = obs = map_obs(np.array, obs)
            rewards, dones = np.array(rewards), np.array(dones, dtype=bool)
            timeouts = _timeouts(dones, infos)
            if memory is not None and traces is not None:
                for index, last in timeouts.items():
                    final, _ = memory.recall(map_obs(lambda x: x[None], last), traces[index, None], np.zeros(1, dtype=bool))
                    timeouts[index] = map_obs(lambda x: x[0], final)
                following, self._traces = memory.recall(obs, traces, dones)
            step = Step(
                obs=seen,
                ages=self.ages,
                action_masks=masks,
                actions=actions,
                clipped_actions=clipped_actions,
                action_log_probs=log_probs,
                new_obs=obs,
                next_obs=following,
                rewards=rewards,
                dones=dones,
                infos=infos,
                timeouts=timeouts,
                n_stepped=env.num_envs,
            )
            seen, self.ages = following, (self.ages + 1) * ~dones
            yield step


def _timeouts(dones: np.ndarray, infos: Any) -> dict[int, Any]:
    ended = ((env, infos[env]) for env in dones.nonzero()[0].tolist())
    return {
        env: map_obs(np.array, info["terminal_observation"])
        for env, info in ended
        if info.get("TimeLimit.truncated", False) and info.get("terminal_observation") is not None
    }
