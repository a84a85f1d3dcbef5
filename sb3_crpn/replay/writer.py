"""From the steps of a rollout to the replay."""

from typing import Any

import numpy as np

from sb3_crpn.replay.buffer import Replay
from sb3_crpn.replay.checks import clipped
from sb3_crpn.replay.store import Steps
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.guards import is_finite
from sb3_crpn.rollouts.normalization import Normalization
from sb3_crpn.rollouts.rollout import Step

MAX_HELD_INFOS = 64  # they may be large until it is known what is read of them


class Writer:
    """For one rollout, from the row ``offset`` of its buffer on. Steps wait for ``flush``, since one write is far cheaper."""

    def __init__(self, replay: Replay, offset: int):
        self.replay, self._offset = replay, offset
        self._waiting: list[Steps] = []
        #: For each row of the buffer: the steps' ids once they are written, the rewards as it has them, and their units
        self._ids: list[np.ndarray] = []
        self._rewards: list[np.ndarray] = []
        self._units: list[np.ndarray] = []

    def start(self, obs: Any, normalization: Normalization) -> None:
        """``obs`` is where the environments stand."""
        self._obs, self._normalization = normalization.to_env(obs), normalization

    def add(self, step: Step) -> None:
        next_obs = new_obs = self._normalization.to_env(step.new_obs)
        terminated = step.dones
        if ended := step.dones.nonzero()[0].tolist():
            next_obs, terminated = map_obs(np.array, new_obs), step.dones.copy()
            terminated[list(step.timeouts)] = False
        for env in ended:
            map_obs(lambda rows, row, env=env: rows.__setitem__(env, row[0]), next_obs, self._last_obs(step, env))
        if not self._waiting:
            self._in_mid_episode = step.ages > 0
        self._rewards.append(step.rewards.astype(np.float32))
        self._units.append(self._normalization.reward_units(len(terminated)))
        rewards = self._rewards[-1] * self._units[-1]
        extras = step.action_masks, self.replay.held_infos(step.infos)
        self._waiting.append(Steps(self._obs, next_obs, step.actions, rewards, terminated, step.dones, *extras))
        self._obs = new_obs
        if self.replay.goal_env is not None and len(self._waiting) * len(terminated) >= MAX_HELD_INFOS:
            self._write()

    def _last_obs(self, step: Step, env: int) -> Any:
        """Of an episode that has ended, as a batch of one. Where a simulator has blown up, the one before stands in."""
        before = map_obs(lambda rows: rows[env, None], self._obs)
        if (last := step.infos[env].get("terminal_observation")) is None:
            return before
        with np.errstate(over="ignore", invalid="ignore"):
            last = map_obs(lambda like, x: x.astype(like.dtype), before, self._normalization.last_to_env(last, env))
        return last if is_finite(last) else before

    def _write(self) -> None:
        steps, self._waiting = Steps.stack(self._waiting), []
        steps = steps._replace(actions=clipped(self.replay.action_space, steps.actions.reshape(*steps.ended.shape, -1)))
        self._ids.extend(self.replay.record(steps, self._in_mid_episode, played=True))

    def flush(self, buffer_rewards: np.ndarray) -> None:
        """The replay also follows the rewards in the buffer's rows so far, which a callback may have changed."""
        if self._waiting:
            self._write()
        rewards = buffer_rewards[self._offset : self._offset + len(self._ids)]
        if len(rewards):
            ids, before, units = (np.array(each[: len(rewards)]) for each in (self._ids, self._rewards, self._units))
            self.replay.set_rewards(ids[rewards != before], (rewards * units)[rewards != before])
            self._rewards[: len(rewards)] = rewards.copy()
