"""Weighted steps, as the estimators read them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from scipy.linalg.lapack import dtbtrs
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.policies.shapes import flat_size

CHUNK_STEPS = 8192
CHUNK_NUMBERS = 2**21


def map_obs(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dictionaries of them."""
    if isinstance(first, dict):
        return {key: function(first[key], *(other[key] for other in others)) for key in first}
    return function(first, *others)


def to_tensor(array: np.ndarray, device: th.device) -> th.Tensor:
    """Floats become float32 before they reach the device, which may have no float64. Torch hardly supports wide unsigned."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    return th.as_tensor(array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array, device=device)


def leaves(obs: Any) -> list[Any]:
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def chunk_size(space: spaces.Space) -> int:
    """How many observations to put through a network at once. A choice counts at its one-hot width."""
    return max(1, min(CHUNK_STEPS, CHUNK_NUMBERS // flat_size(space)))


def in_chunks(obs: PyTorchObs, space: spaces.Space) -> Iterator[PyTorchObs]:
    size = chunk_size(space)
    return (map_obs(lambda x, start=start: x[start : start + size], obs) for start in range(0, len(leaves(obs)[0]), size))


def in_time_order(array: np.ndarray) -> np.ndarray:
    """(steps, environments, ...) to one environment's steps after another's."""
    return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])


def discounted_sums(values: np.ndarray, rate: float | np.ndarray, starts: np.ndarray, future: bool) -> np.ndarray:
    """``sum_k rate^|k - t| values_k`` over step t and its episode's future, or its past. ``rate`` may be one for each link."""
    bands = np.ones((2, len(values)), order="F")
    bands[1, :-1] = -rate * ~starts[1:]
    return dtbtrs(bands, values.astype(np.float64), uplo="L", trans="T" if future else "N", diag="U")[0]


@dataclass(frozen=True)
class Batch:
    """
    Steps, with each episode's in a row. An "episode" may be the piece of one that a rollout saw.

    :param starts: Whether each step begins an episode; true for the first
    :param weights: The paper's Psi: the cost-to-go less its baseline, in float64
    :param masks: Which actions were legal, if the environment says
    """

    obs: PyTorchObs
    actions: th.Tensor
    starts: np.ndarray
    weights: np.ndarray
    masks: th.Tensor | None = None
    chunk_size: int = CHUNK_STEPS

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice | np.ndarray) -> "Batch":
        obs, masks = map_obs(lambda x: x[index], self.obs), None if self.masks is None else self.masks[index]
        starts = np.concatenate([[True], self.starts[index][1:]])
        return Batch(obs, self.actions[index], starts, self.weights[index], masks, self.chunk_size)

    @property
    def episodes(self) -> np.ndarray:
        """Each step's episode number."""
        return np.cumsum(self.starts) - 1

    @property
    def n_episodes(self) -> int:
        return int(self.starts.sum())

    def chunks(self) -> Iterator["Batch"]:
        size = self.chunk_size
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample_steps(self, count: int, rng: np.random.Generator) -> "Batch":
        """``count`` steps, picked at random: a fixed stride would fall in step with the environments or the episodes."""
        return self if count >= len(self) else self[np.sort(rng.choice(len(self), count, replace=False))]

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
