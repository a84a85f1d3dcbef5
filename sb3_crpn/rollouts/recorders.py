"""The two ways to fill a rollout buffer: a number of steps, or a number of whole episodes."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_crpn.rollouts.batch import map_obs


def _resize(buffer: RolloutBuffer, steps: int, n_envs: int) -> None:
    buffer.buffer_size, buffer.n_envs = steps, n_envs
    buffer.reset()
    if isinstance(buffer.action_space, spaces.Box):  # an integer or half-precision Box would round the sampled action
        buffer.actions = buffer.actions.astype(np.float32, copy=False)


def timed_out(dones: np.ndarray, infos: list[dict[str, Any]]) -> list[int]:
    """The environments whose episode was cut short by a time limit, and whose last observation is known."""
    return [
        env
        for env in dones.nonzero()[0].tolist()
        if infos[env].get("TimeLimit.truncated", False) and infos[env].get("terminal_observation") is not None
    ]


class StepRecorder:
    """
    ``n_steps`` from each environment. Values and log-probabilities are left for one batched pass afterwards.

    :ivar unfinished: For each episode that was cut short: its last step's (row, column) in the buffer, and what came next
    :ivar ages: For each step in the buffer, how many came before it in its episode
    """

    def __init__(self, buffer: RolloutBuffer, n_steps: int, n_envs: int):
        _resize(buffer, n_steps, n_envs)
        self.buffer, self.ages = buffer, np.zeros((n_steps, n_envs), dtype=int)
        self.unfinished: list[tuple[tuple[int, int], Any]] = []
        self._blank = th.zeros(n_envs)

    @property
    def full(self) -> bool:
        return self.buffer.full

    def add(
        self, obs: Any, ages: np.ndarray, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        row = self.buffer.pos
        self.ages[row] = ages
        self.buffer.add(obs, actions, rewards, ages == 0, self._blank, self._blank)
        self.unfinished += [((row, env), infos[env]["terminal_observation"]) for env in timed_out(dones, infos)]

    def finish(self, last_obs: Any, dones: np.ndarray) -> None:
        for env in (~dones).nonzero()[0].tolist():
            self.unfinished.append(((self.buffer.pos - 1, env), map_obs(lambda x, env=env: x[env], last_obs)))


class EpisodeRecorder:
    """
    ``n_episodes`` whole episodes, laid end to end in a one-column buffer, with the attributes of ``StepRecorder``.

    Each environment has a quota, since the first episodes to finish would be the short ones. One that is in mid-episode
    at the start plays it out unrecorded: that episode spans two policies, and a reset would hide its steps from Monitor.
    """

    def __init__(self, buffer: RolloutBuffer, n_episodes: int, n_envs: int, max_episode_steps: int):
        self.buffer, self.max_episode_steps = buffer, max_episode_steps
        self.ages = np.zeros((0, 1), dtype=int)
        self.unfinished: list[tuple[tuple[int, int], Any]] = []
        self._quota = np.bincount(np.arange(n_episodes) % n_envs, minlength=n_envs)
        self._recording = np.zeros(n_envs, dtype=bool)
        self._steps: list[tuple[Any, ...]] = []
        self._timeouts: list[tuple[int, Any]] = []
        self._count = 0

    @property
    def full(self) -> bool:
        return not self._quota.any()

    def add(
        self, obs: Any, ages: np.ndarray, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        wanted = self._quota > 0
        self._recording |= (ages == 0) & wanted
        envs = self._recording.nonzero()[0]
        if len(envs):
            self._steps.append((envs, map_obs(lambda x: x[envs], obs), actions[envs], rewards[envs], ages[envs]))
        for env in timed_out(dones & self._recording, infos):
            self._timeouts.append((self._count + int(envs.searchsorted(env)), infos[env]["terminal_observation"]))
        self._count += len(envs)
        self._quota -= dones & self._recording
        self._recording &= ~dones
        if (endless := wanted & ~dones & (ages + 1 >= self.max_episode_steps)).any():
            raise ValueError(
                f"An episode in environment {endless.argmax()} has not ended after max_episode_steps={self.max_episode_steps} "
                "steps, and n_episodes needs whole episodes. Wrap the environment in gymnasium.wrappers.TimeLimit, "
                "use n_steps instead, or raise max_episode_steps."
            )

    def finish(self, last_obs: Any, dones: np.ndarray) -> None:
        envs, obs, actions, rewards, ages = zip(*self._steps, strict=True)
        self._steps.clear()
        rows = np.concatenate(envs).argsort(kind="stable").argsort()
        places = np.split(rows, np.cumsum([len(part) for part in envs[:-1]], dtype=int))

        def fill(target: np.ndarray, *parts: np.ndarray) -> None:
            for place, part in zip(places, parts, strict=True):
                target[place] = part.reshape(len(part), *target.shape[1:])

        buffer, self.ages = self.buffer, np.zeros((len(rows), 1), dtype=int)
        _resize(buffer, len(rows), 1)
        map_obs(fill, buffer.observations, *obs)
        fill(buffer.actions, *actions)
        fill(buffer.rewards, *rewards)
        fill(self.ages, *ages)
        buffer.episode_starts[:] = self.ages == 0
        buffer.pos, buffer.full = len(rows), True
        self.unfinished = [((rows[index], 0), following) for index, following in self._timeouts]
