"""What collection produces: single steps, SB3's buffer of them, and the frozen rollout that an update reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.rollouts.batch import Batch, chunk_size, in_time_order, map_obs, to_tensor


class Quota(NamedTuple):
    """The size of a rollout: steps from each environment, or whole episodes for the gradient and for the Hessian."""

    n_steps: int | None = None
    n_episodes: int | None = None
    n_hessian_episodes: int | None = None
    max_episode_steps: int = 0
    max_bytes: float = math.inf

    @property
    def episodes(self) -> int:
        """The larger of the two samples is the whole batch."""
        return max(self.n_episodes or 0, self.n_hessian_episodes or 0)


class Step(NamedTuple):
    """
    One step of a vector environment, under SB3's names.

    :param obs: As the policy saw it, with the traces of its memory. So are ``next_obs`` and ``timeouts``, but not ``new_obs``.
    :param ages: How many steps came before this one in each episode
    :param action_log_probs: Under the weights that acted
    :param timeouts: The last observation, where it is known, of each environment whose episode hit a time limit
    :param n_stepped: How many environments took it. In workers, those that have played their share stand still.
    """

    obs: Any
    ages: np.ndarray
    action_masks: np.ndarray | None
    actions: np.ndarray
    clipped_actions: np.ndarray
    action_log_probs: np.ndarray
    new_obs: Any
    next_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    timeouts: dict[int, Any]
    n_stepped: int


class CutOffs(NamedTuple):
    """The last steps, by their place in time order, of episodes that did not really end, and what each saw next."""

    places: np.ndarray
    obs: PyTorchObs


class Buffer(RolloutBuffer):
    """
    SB3's buffer, which callbacks see and may edit, with what that lacks.

    :ivar unfinished: For each episode that was cut short: its last step's (row, column), and the next observation
    """

    quota = Quota()

    def reset(self) -> None:
        super().reset()
        self.ages = np.zeros((self.buffer_size, self.n_envs), dtype=int)
        self.action_masks: np.ndarray | None = None
        self.unfinished: list[tuple[tuple[int, int], Any]] = []
        if isinstance(self.action_space, spaces.Box):  # an integer or half-precision Box would round the sampled action
            self.actions = self.actions.astype(np.float32, copy=False)

    def in_time_order(self, name: str) -> Any:
        """``get``, which a callback may have called, leaves some of the arrays in that order already."""
        if self.generator_ready and name not in ("rewards", "episode_starts", "ages", "action_masks"):
            return getattr(self, name) if name in ("observations", "actions") else getattr(self, name).ravel()
        return map_obs(in_time_order, getattr(self, name))

    def starts(self) -> np.ndarray:
        starts = self.in_time_order("episode_starts") > 0
        starts[:: self.buffer_size] = True
        return starts

    def cut_offs(self) -> CutOffs:
        def stack(stored: np.ndarray, *rows: Any) -> th.Tensor:
            shape = stored.shape[1 if self.generator_ready else 2 :]
            return to_tensor(np.array(rows, dtype=stored.dtype).reshape(len(rows), *shape), self.device)

        index = np.array([column * self.buffer_size + row for (row, column), _ in self.unfinished], dtype=int)
        return CutOffs(index, map_obs(stack, self.observations, *(obs for _, obs in self.unfinished)))

    def fill(self, values: np.ndarray, advantages: np.ndarray) -> None:
        """From arrays in time order."""
        values, advantages = (array.reshape(self.n_envs, -1).T for array in (values, advantages))
        self.values[:], self.advantages[:], self.returns[:] = values, advantages, advantages + values

    def _batch(self, read: Callable[[str], Any], starts: np.ndarray) -> Batch:
        obs, actions = (map_obs(lambda x: to_tensor(x, self.device), read(name)) for name in ("observations", "actions"))
        actions = actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else actions.float()
        masks = None if self.action_masks is None else to_tensor(read("action_masks"), self.device)
        return Batch(obs, actions, starts, -read("advantages").astype(float), masks, chunk_size(self.observation_space))

    def steps(self) -> Batch:
        """In time order, weighted by their negative advantages."""
        return self._batch(self.in_time_order, self.starts())

    def as_stored(self) -> Batch:
        """The steps row by row, with no copy and no episodes: for what is computed on each step alone."""
        alone = np.ones(self.rewards.size, dtype=bool)
        return self._batch(lambda name: map_obs(lambda x: x.reshape(-1, *x.shape[2:]), getattr(self, name)), alone)


class DictBuffer(Buffer, DictRolloutBuffer):  # type: ignore[misc]
    """The same for Dict observations."""


def buffer_class(observation_space: spaces.Space) -> type[Buffer]:
    return DictBuffer if isinstance(observation_space, spaces.Dict) else Buffer


@dataclass(frozen=True)
class Rollout:
    """
    A finished buffer in time order: one environment's steps after another's.

    :param steps: Weighted by their negative advantages
    """

    steps: Batch
    rewards: np.ndarray
    values: np.ndarray
    returns: np.ndarray
    ages: np.ndarray
    cut_offs: CutOffs
    quota: Quota
    n_envs: int

    @classmethod
    def from_buffer(cls, buffer: Buffer) -> "Rollout":
        rewards, values, returns, ages = map(buffer.in_time_order, ("rewards", "values", "returns", "ages"))
        return cls(buffer.steps(), rewards, values, returns, ages, buffer.cut_offs(), buffer.quota, buffer.n_envs)
