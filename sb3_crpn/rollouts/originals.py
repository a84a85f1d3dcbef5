"""Undoing VecNormalize, whose units drift: what is stored for long must be in the environment's own."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_crpn.rollouts.batch import in_time_order, map_obs


class Originals:
    """For one rollout. This base class is for an environment that needs nothing undone."""

    reward_unit = 1.0
    restores_observations = False

    def add(self, new_obs: Any, dones: np.ndarray, timeouts: dict[int, Any]) -> None:
        """Called after each step."""

    def restore(self, obs: Any, cut_off_obs: Any, rewards: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        """The rollout's arrays, in the environment's units."""
        return obs, cut_off_obs, rewards

    def as_seen(self, obs: Any) -> Any:
        """The environment's own observations, as the policy would be given them now."""
        return obs


class _Rewards(Originals):
    """It keeps each reward's factor rather than the reward, so that a callback's changes to the buffer still count."""

    def __init__(self, wrapper: VecNormalize):
        self.wrapper = wrapper
        self._factors: list[np.ndarray] = []

    def add(self, new_obs: Any, dones: np.ndarray, timeouts: dict[int, Any]) -> None:
        own = self.wrapper.get_original_reward()
        seen, self.reward_unit = self.wrapper.normalize_reward(own), float(self.wrapper.unnormalize_reward(np.ones(())))
        self._factors.append(np.divide(own, seen, out=np.full(len(own), self.reward_unit), where=seen != 0))

    def restore(self, obs: Any, cut_off_obs: Any, rewards: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        return obs, cut_off_obs, rewards * in_time_order(np.array(self._factors))


class _RewardsAndObservations(_Rewards):
    restores_observations = True

    def __init__(self, wrapper: VecNormalize, obs: Any):
        super().__init__(wrapper)
        self._obs, self._timeouts = [wrapper.unnormalize_obs(obs)], []  # type: ignore[var-annotated]

    def add(self, new_obs: Any, dones: np.ndarray, timeouts: dict[int, Any]) -> None:
        super().add(new_obs, dones, timeouts)
        self._obs.append(self.wrapper.unnormalize_obs(new_obs))
        self._timeouts += map(self.wrapper.unnormalize_obs, timeouts.values())
        self._running = (~dones).nonzero()[0]

    def restore(self, obs: Any, cut_off_obs: Any, rewards: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        *acted_on, last = self._obs
        following = [*self._timeouts, *(map_obs(lambda x, env=env: x[env], last) for env in self._running)]
        return (
            map_obs(lambda like, *rows: in_time_order(np.array(rows)).reshape(like.shape), obs, *acted_on),
            map_obs(lambda like, *rows: np.array(rows).reshape(like.shape), cut_off_obs, *following),
            super().restore(obs, cut_off_obs, rewards)[2],
        )

    def as_seen(self, obs: Any) -> Any:
        return self.wrapper.normalize_obs(obs)


def originals_for(env: VecEnv, obs: Any, space: spaces.Space) -> Originals:
    """Observations that a later wrapper has stacked, or to which the policy's ``space`` adds memory, are left as they are."""
    if (wrapper := unwrap_vec_normalize(env)) is None:
        return Originals()
    undoable = wrapper.norm_obs and wrapper.observation_space == space
    return _RewardsAndObservations(wrapper, obs) if undoable else _Rewards(wrapper)
