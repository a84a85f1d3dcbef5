"""The action-value critic's memory of past rollouts."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.moments import parts_of
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.rollout import Rollout

MAX_ROWS = 2**18
MIN_ROWS = 64
#: A row is a step that the next row follows, the last step of an episode, or only the observation after a cut-off step
STEP, TERMINAL, CUT_OFF = range(3)


class Rows(NamedTuple):
    """Arrays of one length, in time order. Observations and rewards are the environment's own."""

    obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, rollout: Rollout) -> "Rows":
        originals, places = rollout.originals, rollout.cut_offs.places
        obs, following = (map_obs(lambda x: x.cpu().numpy(), part) for part in (rollout.steps.obs, rollout.cut_offs.obs))
        obs, following, rewards = originals.restore(obs, following, rollout.rewards)
        kinds = np.where(np.append(rollout.steps.starts[1:], True), TERMINAL, STEP)
        kinds[places] = STEP

        def with_cut_offs(array: np.ndarray, inserted: Any) -> np.ndarray:
            return np.insert(array, places + 1, inserted, axis=0)

        return cls(
            map_obs(with_cut_offs, obs, following),
            with_cut_offs(rollout.steps.actions.cpu().numpy(), 0),
            with_cut_offs(rewards, 0),
            with_cut_offs(kinds, CUT_OFF),
        )

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(map_obs(lambda x: x[index], field) for field in self))


class Replay:
    """A ring of the latest rows, as many as fit in ``max_bytes`` and at most 262,144. Memory is taken as it fills."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int):
        def shape(space: spaces.Space) -> tuple[int, ...]:
            return space.shape or (1,)

        size = int(np.prod(shape(action_space)))
        parts = parts_of(observation_space)
        dtypes = {key: np.dtype(np.float32 if np.dtype(part.dtype).kind == "f" else part.dtype) for key, part in parts.items()}
        row_bytes = sum(int(np.prod(shape(part))) * dtypes[key].itemsize for key, part in parts.items()) + 4 * size + 5
        if max_bytes < MIN_ROWS * row_bytes:
            raise ValueError(
                f"max_replay_bytes={max_bytes:,} holds fewer than {MIN_ROWS} steps of {row_bytes:,} bytes. Raise it, or "
                'pass critic="value", which keeps no replay.'
            )
        self.capacity = capacity = min(MAX_ROWS, max_bytes // row_bytes)
        obs = {key: np.zeros((capacity, *shape(part)), dtypes[key]) for key, part in parts.items()}
        self.rows = Rows(
            obs.get(None, obs),
            np.zeros((capacity, size), np.float32),
            np.zeros(capacity, np.float32),
            np.zeros(capacity, np.int8),
        )
        self._added = 0

    def size(self) -> int:
        return min(self._added, self.capacity)

    def reset(self) -> None:
        """Forget everything, as after a change of task."""
        self._added = 0

    def extend(self, rows: Rows) -> None:
        count = min(len(rows.kinds), self.capacity)
        index = (self._added + np.arange(count)) % self.capacity
        for target, values in zip(self.rows, rows, strict=True):
            map_obs(lambda array, new: array.__setitem__(index, new[-count:]), target, values)
        self._added += count

    def at(self, ages: np.ndarray) -> Rows:
        """The rows that came ``ages`` before the newest, which wrap round. The newest is never a ``STEP``."""
        return self.rows.take((self._added - 1 - ages % self.size()) % self.capacity)

    def contents(self) -> dict[str, Any]:
        """Plain arrays, oldest first."""
        return self.at(np.arange(self.size())[::-1])._asdict() if self.size() else self.rows.take(np.arange(0))._asdict()

    def replace(self, contents: dict[str, Any]) -> None:
        def layout(rows: Rows) -> Any:
            return [map_obs(lambda x: x.shape[1:], field) for field in rows[:2]]

        if layout(rows := Rows(**contents)) != layout(self.rows):
            raise ValueError(
                f"That replay's observations and actions have shapes {layout(rows)}, and this model's {layout(self.rows)}. "
                "Load the replay that was saved with this model."
            )
        self.reset()
        if len(rows.kinds):
            self.extend(rows)
