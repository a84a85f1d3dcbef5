"""The action-value critic's memory of past steps."""

import pickle
import zlib
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_crpn.critics.returns import CUT_OFF, STEP, TERMINAL
from sb3_crpn.migrations import format_2
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.shapes import choice_sizes, parts_of
from sb3_crpn.rollouts.batch import leaves, map_obs
from sb3_crpn.rollouts.rollout import Rollout

MAX_ROWS = 2**18
MIN_ROWS = 64


class Rows(NamedTuple):
    """
    Arrays of one length, in time order. Observations, actions and rewards are in the environment's own units.

    :param masks: None if every action was always legal. A row with no legal action is one whose mask is not known.
    """

    obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    kinds: np.ndarray
    masks: np.ndarray | None = None

    @classmethod
    def of(cls, rollout: Rollout) -> "Rows":
        steps, cut_offs = rollout.steps, rollout.cut_offs
        obs, following = (map_obs(lambda x: x.cpu().numpy(), part) for part in (steps.obs, cut_offs.obs))
        obs, following, rewards = rollout.originals.restore(obs, following, rollout.rewards)
        kinds = np.where(np.append(steps.starts[1:], True), TERMINAL, STEP)
        actions, masks = steps.actions.cpu().numpy().reshape(len(steps), -1), steps.masks
        rows = cls(obs, actions, rewards, kinds, None if masks is None else masks.cpu().numpy())
        return rows.with_cut_offs(cut_offs.places, following, cut_offs.masks)

    def with_cut_offs(self, places: np.ndarray, obs: Any, masks: np.ndarray | None) -> "Rows":
        """After each row at ``places``, the observation that followed it."""

        def insert(array: np.ndarray, inserted: Any) -> np.ndarray:
            return np.insert(array, places + 1, inserted, axis=0)

        kinds = self.kinds.copy()
        kinds[places] = STEP
        return Rows(
            map_obs(insert, self.obs, obs),
            insert(self.actions, 0),
            insert(self.rewards, 0),
            insert(kinds, CUT_OFF),
            None if self.masks is None else insert(self.masks, masks),
        )

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(None if field is None else map_obs(lambda x: x[index], field) for field in self))  # type: ignore[arg-type]

    def checksum(self) -> int:
        total = 0
        for array in (array for field in self if field is not None for array in leaves(field)):
            total = zlib.crc32(
                np.ascontiguousarray(array).ravel().data, zlib.crc32(f"{array.dtype}{array.shape}".encode(), total)
            )
        return total


class Replay:
    """
    A ring of the latest rows, as many as fit in ``max_bytes`` and at most 262,144. Memory is taken as it fills.

    :param observation_space: The policy's
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int):
        def shape(space: spaces.Space) -> tuple[int, ...]:
            return space.shape or (1,)

        self.observation_space, self.action_space = observation_space, action_space
        size, parts = int(np.prod(shape(action_space))), parts_of(observation_space)
        dtypes = {key: np.dtype(np.float32 if isinstance(part, spaces.Box) else part.dtype) for key, part in parts.items()}
        row_bytes = sum(int(np.prod(shape(part))) * dtypes[key].itemsize for key, part in parts.items())
        row_bytes += 4 * size + 5 + sum(choice_sizes(action_space))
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
        self.reset()

    def size(self) -> int:
        return min(self._added, self.capacity)

    def n_terminals(self) -> int:
        return int(np.count_nonzero(self.rows.kinds[: self.size()] == TERMINAL))

    def reset(self) -> None:
        """Forget everything, as after a change of task."""
        self._added = 0
        self._traces: np.ndarray | None = None

    def extend(self, rows: Rows) -> None:
        if rows.masks is not None and self.rows.masks is None:
            self.rows = self.rows._replace(masks=np.zeros((self.capacity, rows.masks.shape[1]), dtype=bool))
        count = min(len(rows.kinds), self.capacity)
        index = (self._added + np.arange(count)) % self.capacity
        for target, values in zip(self.rows, rows, strict=True):
            if target is not None and values is None:
                target[index] = False
            elif target is not None:
                map_obs(lambda array, new: array.__setitem__(index, new[len(new) - count :]), target, values)
        self._added += count

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """
        One step of each of some environments, as for SB3's buffers, such as a controller's. All is in the environment's
        own units, the action too. With memory, add whole episodes in order.
        """
        count, memory = np.size(reward), memory_in(self.observation_space)
        space = self.observation_space if memory is None else memory.observed
        obs, next_obs = (_checked(name, each, space, count) for name, each in [("obs", obs), ("next_obs", next_obs)])
        action = _checked("action", action, self.action_space, count)
        reward, done = (
            _checked(*pair, spaces.Box(-np.inf, np.inf, (1,)), count)[:, 0] for pair in [("reward", reward), ("done", done)]
        )
        if len(infos := [infos] if isinstance(infos, dict) else infos) != count:
            raise ValueError(f"replay_buffer.add needs one info for each of {count} rewards, not {len(infos)}.")
        if memory is not None:
            traces = self._traces if self._traces is not None and len(self._traces) == count else np.nan * memory.blank(count)
            seen, traces = memory.recall(obs, traces, np.isnan(traces[:, 0, 0]))
            next_obs, traces = memory.recall(next_obs, memory.remember(obs, action, traces), np.zeros(count, dtype=bool))
            obs, self._traces = seen, np.where(done[:, None, None], np.nan, traces)
        # A step that goes on from the newest row takes its place, so that returns can look further ahead
        if count == 1 and self._added and (last := self.at(np.zeros(1, dtype=int))).kinds[0] == CUT_OFF:
            self._added -= all(leaves(map_obs(np.array_equal, last.obs, obs)))
        places = np.flatnonzero((done == 0) | [bool(info.get("TimeLimit.truncated")) for info in infos])
        rows = Rows(obs, action.reshape(count, -1), reward, np.full(count, TERMINAL))
        self.extend(rows.with_cut_offs(places, map_obs(lambda x: x[places], next_obs), None))

    def at(self, ages: np.ndarray) -> Rows:
        """The rows that came ``ages`` before the newest, which wrap round. The newest is never a ``STEP``."""
        return self.rows.take((self._added - 1 - ages % max(self.size(), 1)) % self.capacity)

    def contents(self) -> dict[str, Any]:
        """Plain arrays, oldest first."""
        return self.at(np.arange(self.size())[::-1])._asdict()

    def holds(self, observation_space: spaces.Space, action_space: spaces.Space) -> bool:
        return (self.observation_space, self.action_space) == (observation_space, action_space)

    def write(self, file: Any) -> None:
        contents = self.contents()
        pickle.dump(contents | dict(checksum=Rows(**contents).checksum()), file, protocol=pickle.HIGHEST_PROTOCOL)

    def read(self, file: Any, name: object) -> None:
        """Replace all rows with a file's. After an error they are as they were."""
        try:
            contents = format_2.replay_contents(pickle.load(file))
            checksum, rows = contents.pop("checksum"), Rows(**contents)
            sound = checksum in (None, rows.checksum()) and _is_sound(rows)
        except Exception as error:  # unpickling a damaged file can raise anything
            raise ValueError(f"{name} is damaged, or is no replay that save_replay_buffer wrote: {error!r}") from error
        if not sound:
            raise ValueError(f"The replay {name} is damaged. Restore it from a copy, or resume without it.")
        if _layout(rows) != _layout(self.rows):
            raise ValueError(
                f"That replay's observations and actions have shapes {_layout(rows)}, and this model's {_layout(self.rows)}. "
                "Load the replay that was saved with this model."
            )
        self.reset()
        self.extend(rows)


def _layout(rows: Rows) -> Any:
    return [map_obs(lambda x: x.shape[1:], field) for field in rows[:2]]


def _is_sound(rows: Rows) -> bool:
    arrays = [array for field in rows if field is not None for array in leaves(field)]
    whole = all(len(array) == len(rows.kinds) and np.isfinite(array).all() for array in arrays)
    return bool(whole and np.isin(rows.kinds, (STEP, TERMINAL, CUT_OFF)).all() and STEP not in rows.kinds[-1:])


def _checked(name: str, values: Any, space: spaces.Space, count: int) -> Any:
    """As arrays with a row for each of ``count`` environments."""
    if isinstance(space, spaces.Dict):
        return {key: _checked(f"{name}[{key!r}]", values[key], each, count) for key, each in space.items()}
    array, shape = np.asarray(values, dtype=np.float32), (count, *(space.shape or (1,)))
    if array.size != np.prod(shape) or not np.isfinite(array).all():
        raise ValueError(f"replay_buffer.add needs {name} as finite numbers of shape {shape}, not {values!r}.")
    array = array.reshape(shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and ((array < 0) | (array >= choice_sizes(space))).any():
        raise ValueError(f"replay_buffer.add needs {name} within {space}, not {values!r}.")
    return array
