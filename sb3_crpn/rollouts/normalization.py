"""Undoing and redoing VecNormalize, whose units drift: what is stored for long must be in the environment's own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn.patching import overriding
from sb3_crpn.policies.memory import OBSERVED, TRACES, memory_in
from sb3_crpn.policies.shapes import flat_size, part, parts_of
from sb3_crpn.rollouts.batch import map_obs


class Normalization:
    """
    The wrapper's statistics as they stand at each call. Observations that a later wrapper has stacked stay as they are.

    :param space: The policy's
    """

    def __init__(self, wrapper: VecNormalize | None, space: spaces.Space):
        self.wrapper, self.memory = wrapper, memory_in(space)
        self._parts = parts_of(space if self.memory is None else self.memory.observed)
        self._keys = [key for key, each in self._moments().items() if self._shape(key) == each.mean.shape]
        #: While it is ``watching``: each environment's ``terminal_observation`` of the last step, as the wrapper got it
        self._terminal: dict[int, Any] = {}

    def _shape(self, key: str | None) -> tuple[int, ...] | None:
        return self._parts[key].shape if key in self._parts else None

    def _moments(self) -> dict[str | None, Any]:
        if self.wrapper is None or not self.wrapper.norm_obs:
            return {}
        return {**self.wrapper.obs_rms} if isinstance(self.wrapper.obs_rms, dict) else {None: self.wrapper.obs_rms}

    @property
    def is_whole(self) -> bool:
        """Whether all that the wrapper does to observations can be undone."""
        return len(self._keys) == len(self._moments())

    def _deviation(self, key: str | None) -> np.ndarray:
        assert self.wrapper is not None
        return np.sqrt(self._moments()[key].var + self.wrapper.epsilon)

    def _normalized(self, key: str | None, x: np.ndarray) -> np.ndarray:
        assert self.wrapper is not None
        return self.wrapper._normalize_obs(x, self._moments()[key]).astype(np.float32)

    def _restored(self, originals: Any, key: str | None, seen: np.ndarray) -> np.ndarray:
        """Where these observations were made from ``originals``, those, since they are exact and not clipped."""
        restored = seen * self._deviation(key) + self._moments()[key].mean
        if originals is not None and np.shape(last := part(originals, key)) == seen.shape:
            restored = np.where(self._normalized(key, last) == seen, last, restored)
        return restored if np.dtype(self._parts[key].dtype).kind == "f" else restored.round()

    def _converted(self, obs: Any, convert: Any, power: int) -> Any:
        if not self._keys:
            return obs
        if not isinstance(obs, dict):
            return convert(None, obs)
        obs = obs | {key or OBSERVED: convert(key, obs[key or OBSERVED]) for key in self._keys}
        if self.memory is not None and TRACES in obs:  # they are differences, from which the mean drops out
            units = [
                self._deviation(key).ravel() if key in self._keys else np.ones(flat_size(space))
                for key, space in self._parts.items()
            ]
            unit = np.concatenate([*units, np.ones(flat_size(self.memory.action_space))]).astype(np.float32)
            obs[TRACES] = obs[TRACES] * np.tile(unit, len(self.memory.decays)) ** power
        return obs

    def to_env(self, obs: Any) -> Any:
        """A batch as the policy was given it, in the environment's own units."""
        originals = vars(self.wrapper).get("old_obs") if self.wrapper else None  # it has none before its first reset
        return self._converted(obs, partial(self._restored, originals), 1)

    def last_to_env(self, obs: Any, env: int) -> Any:
        """The ``terminal_observation`` of that environment's last step, as a batch of one."""
        obs, originals = (
            None if each is None else map_obs(lambda x: np.asarray(x)[None], each) for each in (obs, self._terminal.get(env))
        )
        return self._converted(obs, partial(self._restored, originals), 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The wrapper keeps no copy of an episode's last observation, so one is taken on its way in."""
        inner: Any = self.wrapper.venv if self.wrapper and self._keys else None

        def step_wait(own: Any) -> Any:
            *_, dones, infos = result = own()
            self._terminal = {env: infos[env].get("terminal_observation") for env in np.flatnonzero(dones).tolist()}
            return result

        with nullcontext() if inner is None else overriding(inner, "step_wait", partial(step_wait, inner.step_wait)):
            yield

    def observe(self, obs: Any) -> None:
        """Merge a batch of the environment's observations into the statistics, unless those are frozen."""
        for key in self._keys if self.wrapper and self.wrapper.training else ():
            self._moments()[key].update(obs[key or OBSERVED] if isinstance(obs, dict) else obs)

    def to_policy(self, obs: Any) -> Any:
        return self._converted(obs, self._normalized, -1)

    @property
    def reward_unit(self) -> float:
        """What a normalized reward of 1 stands for."""
        return 1.0 if self.wrapper is None else float(self.wrapper.unnormalize_reward(np.ones(())))

    def reward_units(self, count: int) -> np.ndarray:
        """The same for each of the last step's rewards, which may have been clipped."""
        if self.wrapper is None:
            return np.ones(count)
        seen = self.wrapper.normalize_reward(own := self.wrapper.get_original_reward())
        return np.divide(own, seen, out=np.full(count, self.reward_unit), where=seen != 0)
