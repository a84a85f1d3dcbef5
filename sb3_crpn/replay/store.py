"""Past steps, in the order of time and then of environment, each linked to what followed it in its episode."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.shapes import choice_sizes, parts_of
from sb3_crpn.rollouts.batch import leaves, map_obs

MIN_ROWS = 16
FIRST_ROWS = 1024  # about as many as are allocated at first
LONG_EPISODE = 1000
BLOCK = 2**14  # rows whose totals are kept together


class Rows(NamedTuple):
    """
    Arrays of one length, in the environment's own units. A row is an observation and, unless it is the last of its
    episode so far, the step that was taken from it.

    :param gaps: How many rows further on the next observation is, or 0 for a row that is no step
    :param times: How many steps came before it in its episode
    :param played: False for a step that the user added
    :param masks: All false where they are not known, and None if none is
    :param infos: Pickled, if they are kept
    """

    obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    gaps: np.ndarray
    times: np.ndarray
    played: np.ndarray
    masks: np.ndarray | None = None
    infos: np.ndarray | None = None

    def map(self, function: Any) -> "Rows":
        return Rows(*(None if field is None else map_obs(function, field) for field in self))  # type: ignore[arg-type]

    def arrays(self) -> list[np.ndarray]:
        return [array for field in self if field is not None for array in leaves(field)]


class Summary(NamedTuple):
    """
    Of all steps: their number, the share that are terminations, how many pay anything, the rewards' moments, and the largest
    reward that was no termination's and that was one's.
    """

    size: int
    termination_rate: float
    n_rewards: int
    mean_reward: float
    reward_variance: float
    best_going_on: float
    best_ending: float

    @property
    def ending(self) -> float:
        """From 0 to 1, how far episodes end by termination: the chance of one in a long episode."""
        return 1 - math.exp(-LONG_EPISODE * self.termination_rate)


class Steps(NamedTuple):
    """Consecutive steps of some environments. Each array's first axes are time and environment."""

    obs: Any
    next_obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    masks: np.ndarray | None
    infos: np.ndarray | None = None

    @classmethod
    def stack(cls, steps: list["Steps"]) -> "Steps":
        """From single ones, whose arrays lack the axis of time."""
        columns = zip(*steps, strict=True)
        return cls._make(None if each[0] is None else map_obs(lambda *rows: np.array(rows), *each) for each in columns)


def _no_rows(observation_space: spaces.Space, action_space: spaces.Space) -> Rows:
    obs = {key: np.zeros((0, *(part.shape or (1,))), part.dtype) for key, part in parts_of(observation_space).items()}
    # A Box of integers is sent the policy's numbers as they are, and would round them
    rounds = isinstance(action_space, spaces.Box) and action_space.dtype != np.float64
    actions = np.zeros((0, int(np.prod(action_space.shape or 1))), np.float32 if rounds else action_space.dtype)
    return Rows(obs.get(None, obs), actions, *(np.zeros(0, dtype) for dtype in (np.float32, bool, np.int32, np.int32, bool)))


class Store:
    """
    A ring of the latest rows, as many as fit in ``max_bytes``. Memory is taken as it fills.
    A row's id counts all the rows before it, so it stays valid from ``first`` up to ``end``. Steps before ``current`` are
    of a task that has since changed. They are kept, but are neither drawn nor summarized.

    :param observation_space: The policy's
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int):
        self.observation_space, self.action_space = observation_space, action_space
        self.rows, self.capacity = _no_rows(observation_space, action_space), 1
        self.first = self._current = self.end = 0
        self.resize(max_bytes)

    def resize(self, max_bytes: int) -> None:
        """Take up another limit, and keep the latest rows that fit. Rows also widen, with their infos."""
        row_bytes = sum(array.itemsize * int(np.prod(array.shape[1:])) for array in self.rows._replace(masks=None).arrays())
        row_bytes += sum(choice_sizes(self.action_space))
        if max_bytes < MIN_ROWS * row_bytes:
            raise ValueError(
                f"max_replay_bytes={max_bytes:,} holds fewer than {MIN_ROWS} steps of {row_bytes:,} bytes. Raise it, or "
                'pass critic="value", which keeps no replay.'
            )
        if max_bytes // row_bytes != self.capacity:
            rows, self.capacity = self.at(np.arange(self.first, self.end)), max_bytes // row_bytes
            self.replace_rows(rows, self.current - self.first)
        self.max_bytes = max_bytes

    def replace_rows(self, rows: Rows, n_outdated: int = 0) -> None:
        """By the latest of ``rows`` that fit. The arrays become the store's own."""
        self.end = min(len(rows.gaps), self.capacity)
        blank = _no_rows(self.observation_space, self.action_space)
        kept = rows.map(lambda array: array[len(array) - self.end :])
        fields = [map_obs(_owned, *pair) for pair in zip(kept[:-2], blank, strict=False)]
        self.rows, self.first = Rows._make([*fields, *(None if each is None else each.copy() for each in kept[-2:])]), 0
        self._current = n_outdated + self.end - len(rows.gaps)
        #: For the played and the added steps, the row at which each environment stands, or -1 between episodes
        self._standing: dict[bool, np.ndarray] = {}
        #: For each limit of the rewards that is in use, the totals of those blocks that have not changed since
        self._totals: dict[float, dict[int, list[Any]]] = {}

    @property
    def current(self) -> int:
        return max(self.first, self._current)

    def outdate(self, before: int) -> None:
        self._current, self._totals = before, {}

    def reset(self) -> None:
        """Forget everything, as after a change of task."""
        self.rows.gaps[:], self.first, self._totals = 0, self.end, {}

    def forget_played(self) -> None:
        self.rows.gaps[self.rows.played], self._totals = 0, {}

    def size(self) -> int:
        """The number of steps."""
        return self.summary().size + int(np.count_nonzero(self.rows.gaps[self._places(np.arange(self.first, self.current))]))

    def _places(self, ids: np.ndarray) -> np.ndarray:
        return ids % self.capacity

    def at(self, ids: np.ndarray) -> Rows:
        places = self._places(ids)
        return self.rows.map(lambda array: array.take(places, axis=0))

    def observations(self, ids: np.ndarray) -> Any:
        return map_obs(lambda array: array.take(self._places(ids), axis=0), self.rows.obs)

    def following(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the next observations. A row that is no step is followed by itself."""
        return ids + self.rows.gaps[self._places(ids)]

    def steps(self, recent: int | None = None) -> np.ndarray:
        """The ids of all steps, oldest first, or of those among the ``recent`` last rows."""
        ids = np.arange(max(self.first, self.end - (recent or self.end)), self.end)
        return ids[self.following(ids) > ids]

    def latest(self, count: int) -> np.ndarray:
        """The ids of the last ``count`` steps."""
        return self.steps(recent=min(3 * count, self.end - self.current))[-count:]

    def outcomes(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those steps' rewards, and whether each is a termination."""
        return self.rows.rewards[self._places(ids)], self.rows.terminated[self._places(ids)]

    def summary(self, reward_limit: float = math.inf) -> Summary:
        """Only the blocks that have changed are read, so this stays cheap however long the run."""
        self._totals = {limit: self._totals.get(limit, {}) for limit in (math.inf, reward_limit, *list(self._totals)[1:2])}
        known = self._totals[reward_limit]
        for block in set(range(-(-min(self.end, self.capacity) // BLOCK))) - known.keys():
            part = slice(block * BLOCK, (block + 1) * BLOCK)
            is_step = self.rows.gaps[part] > 0
            is_step &= (self.end - 1 - part.start - np.arange(len(is_step))) % self.capacity < self.end - self.current
            rewards = self.rows.rewards[part][is_step].astype(float).clip(-reward_limit, reward_limit)
            mean = rewards.sum() / max(len(rewards), 1)
            ends = self.rows.terminated[part][is_step]
            best = (rewards.max(where=each, initial=-np.inf) for each in (~ends, ends))
            known[block] = [len(rewards), ends.sum(), np.count_nonzero(rewards), mean, np.square(rewards - mean).sum(), *best]
        totals = np.reshape([known[block] for block in sorted(known)], (-1, 7))
        sizes, terminations, n_rewards, means, scatters = totals[:, :5].T
        size = max(sizes.sum(), 1)
        mean = sizes @ means / size
        variance = (scatters.sum() + sizes @ np.square(means - mean)) / size
        moments = float(mean), float(variance), *totals[:, 5:].max(0, initial=-np.inf).tolist()
        return Summary(int(sizes.sum()), float(terminations.sum() / size), int(n_rewards.sum()), *moments)

    def set_rewards(self, ids: np.ndarray, rewards: np.ndarray) -> None:
        self._write(ids, ids < self.end, rewards=rewards)

    def standing(self, played: bool, count: int) -> np.ndarray:
        """The row at which each of ``count`` environments stands in mid-episode, or else -1."""
        ids = self._standing.get(played, ())
        return np.where(np.less(ids, self.first), -1, ids) if len(ids) == count else np.full(count, -1)

    def append(self, steps: Steps, goes_on: np.ndarray, played: bool) -> np.ndarray:
        """
        Gives the steps' ids.

        :param goes_on: Whether each environment's first step is taken from the row at which it is ``standing``
        """
        starts, clock = np.vstack([~goes_on, steps.ended[:-1]]), np.arange(len(steps.ended))[:, None]
        standing = self.standing(played, len(goes_on))
        earlier = self.rows.times[self._places(standing.clip(min=self.first))] if goes_on.any() else 0
        times = clock - np.maximum.accumulate(np.where(starts, clock, -earlier), axis=0)
        # At each time, a row for each episode that starts, and then one for each next observation
        needed = np.stack([starts, np.ones_like(starts)], axis=1)
        start_ids, next_ids = (self.end - 1 + needed.cumsum().reshape(needed.shape)).swapaxes(0, 1)
        ids = np.where(starts, start_ids, np.vstack([standing, next_ids[:-1]]))
        self._make_room(int(needed.sum()), steps.masks, steps.infos)
        new = dict(gaps=0, terminated=False, masks=False, infos=b"")
        self._write(start_ids, starts, obs=steps.obs, times=0, **new)
        self._write(next_ids, True, obs=steps.next_obs, times=times + 1, **new)
        taken = dict(actions=steps.actions, rewards=steps.rewards, terminated=steps.terminated, masks=steps.masks)
        self._write(ids, True, gaps=next_ids - ids, played=played, infos=steps.infos, **taken)
        self._standing[played] = np.where(steps.ended[-1], -1, next_ids[-1])
        return ids

    def _make_room(self, count: int, masks: np.ndarray | None, infos: np.ndarray | None) -> None:
        self.end += count
        self.first = max(self.first, self.end - self.capacity)
        if len(self.rows.gaps) < (needed := min(self.end, self.capacity)):
            # In halves of the capacity, so that the old rows and their copy together stay within it
            size = self.capacity
            while size // 2 >= max(needed, FIRST_ROWS):
                size //= 2
            self.rows = self.rows.map(lambda array: _lengthened(array, size))
        if masks is not None and self.rows.masks is None:
            self.rows = self.rows._replace(masks=np.zeros((len(self.rows.gaps), masks.shape[-1]), dtype=bool))
        if infos is not None and (self.rows.infos is None or self.rows.infos.itemsize < infos.itemsize):
            wider = np.zeros(len(self.rows.gaps), f"S{infos.itemsize * 5 // 4}")
            if self.rows.infos is not None:
                wider[:] = self.rows.infos
            self.rows = self.rows._replace(infos=wider)

    def _write(self, ids: np.ndarray, wanted: np.ndarray | bool, **fields: Any) -> None:
        """Into those ``wanted`` rows that the ring has."""
        kept = wanted & (ids >= self.first)
        places = self._places(ids[kept])
        for block in set((places // BLOCK).tolist()):
            for known in self._totals.values():
                known.pop(block, None)

        def write(target: np.ndarray, values: Any) -> None:
            target[places] = values[kept].reshape(-1, *target.shape[1:]) if isinstance(values, np.ndarray) else values

        for name, values in fields.items():
            if values is not None and getattr(self.rows, name) is not None:
                map_obs(write, getattr(self.rows, name), values)

    def draw(self, count: int, rng: np.random.Generator, recent: int = 0, recent_share: float = 0.0) -> np.ndarray:
        """The ids of steps picked at random, ``recent_share`` of them from the ``recent`` last rows."""
        found, n_rows = np.zeros(0, dtype=int), self.end - self.current
        while len(found) < count:
            ages = rng.integers(np.where(rng.random(count + 64) < recent_share, min(recent, n_rows), n_rows))
            ids = self.end - 1 - ages
            found = np.append(found, ids[self.following(ids) > ids])
        return found[:count]

    def segments(
        self, drawn: np.ndarray, length: int, rng: np.random.Generator, past_terminations: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        About as many steps as were ``drawn``, in runs of at most ``length`` within an episode, laid end to end. Each run
        ends in a termination, or else in one more row for the next observation. Gives their ids, and which are steps.

        Every step is as likely to be in a run: one starts anywhere with a chance of 1 / ``length``, and always, but with a
        random length, at an episode's start.
        """
        at_start, lots = self.rows.times[self._places(drawn)] == 0, rng.integers(length, size=len(drawn))
        lots[0] = 0  # at least one
        kept = at_start | (lots == 0)
        ids, lengths = drawn[kept], length - lots[kept]
        runs, table = np.arange(len(ids)), np.full((len(ids), length + 1), -1)
        is_step = np.zeros(table.shape, dtype=bool)
        for column in range(length + 1):
            following = self.following(ids)
            table[runs, column] = ids
            is_step[runs, column] = stepping = (following > ids) & (column < lengths[runs])
            going = stepping & (past_terminations | ~self.rows.terminated[self._places(ids)])
            runs, ids = runs[going], following[going]
        return table[table >= 0], is_step[table >= 0]


def _owned(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    return array.astype(like.dtype, copy=array.base is not None and array.nbytes < getattr(array.base, "nbytes", 0))


def _lengthened(array: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros((size, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
