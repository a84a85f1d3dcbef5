"""A rollout in time order, as the estimators read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from scipy.linalg.lapack import dtbtrs
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

CHUNK_STEPS = 8192
CHUNK_NUMBERS = 2**22


def map_obs(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dictionaries of them."""
    if isinstance(first, dict):
        return {key: function(first[key], *(other[key] for other in others)) for key in first}
    return function(first, *others)


def in_time_order(array: np.ndarray) -> np.ndarray:
    """(steps, environments, ...) to one environment's steps after another's."""
    return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])


def discounted_sums(values: np.ndarray, rate: float, starts: np.ndarray, future: bool) -> np.ndarray:
    """``sum_k rate^|k - t| values_k`` over step t and its episode's future, or its past: a bidiagonal solve."""
    bands = np.ones((2, len(values)), order="F")
    bands[1, :-1] = -rate * ~starts[1:]
    return dtbtrs(bands, values.astype(np.float64), uplo="L", trans="T" if future else "N", diag="U")[0]


@dataclass(frozen=True)
class Batch:
    """
    Steps, with each episode's in a row. An "episode" may be the piece of one that a rollout saw.

    :param starts: Whether each step begins an episode; true for the first
    :param weights: The paper's Psi: the cost-to-go less its baseline, in float64
    """

    obs: PyTorchObs
    actions: th.Tensor
    starts: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_buffer(cls, buffer: RolloutBuffer) -> "Batch":
        """The buffer's steps, weighted by their negative advantages."""

        def to_tensor(array: np.ndarray) -> th.Tensor:
            dtype = np.float32 if array.dtype.kind == "f" else array.dtype
            return th.as_tensor(in_time_order(array).astype(dtype, copy=False), device=buffer.device)

        actions = to_tensor(buffer.actions).float()
        if isinstance(buffer.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        starts = in_time_order(buffer.episode_starts) > 0
        starts[:: buffer.buffer_size] = True
        return cls(map_obs(to_tensor, buffer.observations), actions, starts, -in_time_order(buffer.advantages).astype(float))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice | np.ndarray) -> "Batch":
        obs, actions, starts, weights = (map_obs(lambda x: x[index], getattr(self, field.name)) for field in fields(self))
        return Batch(obs, actions, np.concatenate([[True], starts[1:]]), weights)

    @property
    def episodes(self) -> np.ndarray:
        """Each step's episode number."""
        return np.cumsum(self.starts) - 1

    @property
    def n_episodes(self) -> int:
        return int(self.starts.sum())

    @property
    def chunk_size(self) -> int:
        """How many steps to put through the network at once."""
        parts = self.obs.values() if isinstance(self.obs, dict) else [self.obs]
        return max(1, min(CHUNK_STEPS, CHUNK_NUMBERS // sum(part[0].numel() for part in parts)))

    def chunks(self) -> Iterator["Batch"]:
        size = self.chunk_size
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample_episodes(self, count: int) -> "Batch":
        """``count`` episodes, picked at random."""
        if count >= self.n_episodes:
            return self
        return self[np.isin(self.episodes, np.random.choice(self.n_episodes, count, replace=False))]

    def halves(self) -> list["Batch"]:
        """Two nearly independent parts, cut between episodes unless that is too uneven. One step stays whole."""
        if len(self) == 1:
            return [self]
        middle, boundaries = len(self) // 2, np.flatnonzero(self.starts)
        cut = boundaries[np.abs(boundaries - middle).argmin()]
        cut = cut if cut > 0 and abs(cut - middle) <= 0.4 * len(self) else middle
        return [self[:cut], self[cut:]]
