"""
Memory as the last few observations and actions, and exponential traces of them (after Eberhard et al., 2025). Both are called
traces here. They have no weights, so to the policy, the critics and the replay they are one more part of a Dict observation.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch.utils._pytree import tree_map

from sb3_crpn.policies.shapes import countable, flat_size, flattened, has_images, parts_of

LAGS, DECAYS = 3, (0.9,)  # what memory=True stands for
OBSERVED, TRACES = "observation", "memory traces"


class Memory(spaces.Dict):
    """
    What a policy with memory observes. Saved policies name this class.
    A ``state`` has shape (environments, traces, width of an observation and an action). ``xp`` is NumPy or torch.

    :ivar lags: The first so many traces are the last steps exactly, the latest first
    """

    lags = 0

    def __init__(self, observed: spaces.Space, action_space: spaces.Space, memory: bool | Sequence[float]):
        if has_images(observed):
            raise ValueError("memory cannot keep traces of images. Stack frames with VecFrameStack, and leave memory out.")
        self.lags, decays = (LAGS, [0.0] * LAGS + list(DECAYS)) if isinstance(memory, bool) else (0, list(memory))
        self.observed, self.action_space, self.decays = observed, action_space, np.array(decays, np.float32)[:, None]
        self.state_shape = len(decays), flat_size(observed) + flat_size(action_space)
        traces = spaces.Box(-np.inf, np.inf, (int(np.prod(self.state_shape)),))
        super().__init__(
            [*((key or OBSERVED, countable(each, math.inf)) for key, each in parts_of(observed).items()), (TRACES, traces)]
        )

    def recall(self, obs: Any, state: Any, starts: Any, xp: Any = np) -> tuple[dict[str, Any], Any]:
        """
        The policy's observation, and the state, which starts afresh with each episode. The observation's traces enter as
        differences from it: standardized, those show a velocity that the traces themselves would hide.
        """
        now = flattened(self.observed, obs, xp)
        no_action = xp.zeros_like(state[:, 0, now.shape[1] :])
        fresh = xp.concatenate([now, no_action], 1)[:, None]
        state = xp.where(starts[:, None, None], fresh, state)
        return {
            **(obs if isinstance(obs, dict) else {OBSERVED: obs}),
            TRACES: (state - fresh).reshape(now.shape[0], -1),
        }, state

    def remember(self, obs: Any, actions: Any, state: Any, xp: Any = np) -> Any:
        """The state after the environment was sent ``actions`` on ``obs``."""
        now = xp.concatenate([flattened(self.observed, obs, xp), flattened(self.action_space, actions, xp)], 1)[:, None]
        return self._after(now, state, xp)

    def _after(self, now: Any, state: Any, xp: Any = np) -> Any:
        traces = now + (self.decays if xp is np else state.new_tensor(self.decays.tolist())) * (state - now)
        return xp.concatenate([now, state[:, : self.lags - 1], traces[:, self.lags :]], 1) if self.lags else traces

    def along(self, obs: Any, actions: np.ndarray, next_obs: Any, state: np.ndarray, starts: np.ndarray) -> list[Any]:
        """What ``recall`` gives before and after each of some steps. The arrays' first axes are time and environment."""

        def flat(space: spaces.Space, samples: Any) -> np.ndarray:
            merged = tree_map(lambda x: x.reshape(starts.size, -1), samples)
            return flattened(space, merged).reshape(*starts.shape, 1, -1)

        played = flat(self.action_space, actions)
        fresh, arrived = (np.concatenate([flat(self.observed, each), 0 * played], axis=3) for each in (obs, next_obs))
        taken = np.concatenate([fresh[..., : -played.shape[3]], played], axis=3)
        before, after = np.empty((2, *starts.shape, *self.state_shape), np.float32)
        for t in range(len(starts)):
            before[t] = np.where(starts[t, :, None, None], fresh[t], state)
            after[t] = state = self._after(taken[t], before[t])
        return [
            {**(each if isinstance(each, dict) else {OBSERVED: each}), TRACES: traces.reshape(*starts.shape, -1)}
            for each, traces in [(obs, before - fresh), (next_obs, after - arrived)]
        ]

    def state_behind(self, seen: dict[str, np.ndarray]) -> np.ndarray:
        """The state from which ``recall`` gave these observations."""
        now, state = flattened(self.observed, self.without_traces(seen)), seen[TRACES].reshape(-1, *self.state_shape).copy()
        state[:, :, : now.shape[1]] += now[:, None]
        return state

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, *self.state_shape), np.float32)

    def without_traces(self, obs: dict[str, Any]) -> Any:
        return {key: obs[key] for key in self.observed.spaces} if isinstance(self.observed, spaces.Dict) else obs[OBSERVED]


def memory_in(space: spaces.Space) -> Memory | None:
    return space if isinstance(space, Memory) else None


class MemoryExtractor(BaseFeaturesExtractor):
    """The user's extractor on the observation that it was written for, and the traces beside its features."""

    def __init__(self, space: Memory, extractor_class: Any, extractor_kwargs: dict[str, Any]):
        extractor = extractor_class(space.observed, **extractor_kwargs)
        super().__init__(space, int(extractor.features_dim) + int(np.prod(space.state_shape)))
        self.extractor, self.memory = extractor, space

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat([self.extractor(self.memory.without_traces(observations)), observations[TRACES]], dim=1)


def with_memory(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, for a policy whose observation space is a ``Memory``."""
    extractor_class = policy_kwargs.get("features_extractor_class", FlattenExtractor)
    if extractor_class in (FlattenExtractor, CombinedExtractor):
        return policy_kwargs | dict(features_extractor_class=CombinedExtractor)
    inner = dict(extractor_class=extractor_class, extractor_kwargs=policy_kwargs.get("features_extractor_kwargs") or {})
    return policy_kwargs | dict(features_extractor_class=MemoryExtractor, features_extractor_kwargs=inner)
