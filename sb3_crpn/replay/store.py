"""Past steps, in the order of time and then of environment, each linked to what followed it in its episode."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_crpn.replay.ring import Ring
from sb3_crpn.rollouts.batch import map_obs

BLOCK = 2**14  # rows whose totals are kept together


class Summary(NamedTuple):
    """
    Of all steps: their number, how many were played and not added, the rewards' moments, and the largest reward that was
    no termination's and that was one's.
    """

    size: int
    n_played: int
    mean_reward: float
    reward_variance: float
    best_going_on: float
    best_ending: float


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


class Segments(NamedTuple):
    """
    Runs of rows within episodes, laid end to end. Each run ends in a termination, or else in a row that is only there for its
    observation.

    :param goals: The id of the row whose achieved goal stands in for each row's desired one, or -1
    """

    ids: np.ndarray
    is_step: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    goals: np.ndarray

    @property
    def goes_on(self) -> np.ndarray:
        return self.is_step & ~self.terminated


class Store(Ring):
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int):
        #: For the played and the added steps, the row at which each environment stands, or -1 between episodes
        self._standing: dict[bool, np.ndarray] = {}
        #: Of those blocks that have not changed since
        self._totals: dict[int, list[Any]] = {}
        super().__init__(observation_space, action_space, max_bytes)

    def _changed(self, places: np.ndarray | None) -> None:
        for block in list(self._totals) if places is None else np.unique(places // BLOCK).tolist():
            self._totals.pop(block, None)

    def reset(self) -> None:
        """Forget everything, as after a change of task."""
        self._lay_out(0)

    def forget_played(self) -> None:
        self.rows.gaps[self.rows.played], self._totals = 0, {}

    def size(self) -> int:
        """The number of steps."""
        return self.summary().size

    def observations(self, ids: np.ndarray) -> Any:
        return map_obs(lambda array: array.take(self.places(ids), axis=0), self.rows.obs)

    def following(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the next observations. A row that is no step is followed by itself."""
        return ids + self.rows.gaps[self.places(ids)]

    def steps(self, recent: int | None = None) -> np.ndarray:
        """The ids of all steps, oldest first, or of those among the ``recent`` last rows."""
        ids = np.arange(max(self.first, self.end - (recent or self.end)), self.end)
        return ids[self.following(ids) > ids]

    def latest(self, count: int) -> np.ndarray:
        """The ids of the last ``count`` steps."""
        n_rows = 2 * count
        while len(ids := self.steps(recent=n_rows)) < count and n_rows < self.end - self.first:
            n_rows *= 2
        return ids[-count:]

    def outcomes(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those steps' rewards, and whether each is a termination."""
        return self.rows.rewards[self.places(ids)], self.rows.terminated[self.places(ids)]

    def summary(self) -> Summary:
        """Only the blocks that have changed are read, so this stays cheap however long the run."""
        for block in set(range(-(-len(self.rows.gaps) // BLOCK))) - self._totals.keys():
            part = slice(block * BLOCK, (block + 1) * BLOCK)
            is_step = self.rows.gaps[part] > 0
            is_step &= self.places(self.end - 1 - part.start - np.arange(len(is_step))) < self.end - self.first
            rewards, ends = self.rows.rewards[part][is_step].astype(float), self.rows.terminated[part][is_step]
            mean = rewards.sum() / max(len(rewards), 1)
            largest = (rewards.max(where=each, initial=-np.inf) for each in (~ends, ends))
            self._totals[block] = [
                len(rewards),
                self.rows.played[part][is_step].sum(),
                mean,
                np.square(rewards - mean).sum(),
                *largest,
            ]
        totals = np.reshape([self._totals[block] for block in sorted(self._totals)], (-1, 6))
        sizes, n_played, means, scatters = totals[:, :4].T
        size = max(sizes.sum(), 1)
        mean = sizes @ means / size
        variance = (scatters.sum() + sizes @ np.square(means - mean)) / size
        best = totals[:, 4:].max(0, initial=-np.inf).tolist()
        return Summary(int(sizes.sum()), int(n_played.sum()), float(mean), float(variance), *best)

    def set_rewards(self, ids: np.ndarray, rewards: np.ndarray) -> None:
        self.write(ids, ids < self.end, rewards=rewards)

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
        earlier = self.rows.times[self.places(standing.clip(min=self.first))] if goes_on.any() else 0
        times = clock - np.maximum.accumulate(np.where(starts, clock, -earlier), axis=0)
        # At each time, a row for each episode that starts, and then one for each next observation
        needed = np.stack([starts, np.ones_like(starts)], axis=1)
        start_ids, next_ids = (self.end - 1 + needed.cumsum().reshape(needed.shape)).swapaxes(0, 1)
        ids = np.where(starts, start_ids, np.vstack([standing, next_ids[:-1]]))
        self.extend(int(needed.sum()), steps.masks, steps.infos)
        new = dict(gaps=0, terminated=False, masks=False, infos=b"")
        self.write(start_ids, starts, obs=steps.obs, times=0, **new)
        self.write(next_ids, True, obs=steps.next_obs, times=times + 1, **new)
        taken = dict(actions=steps.actions, rewards=steps.rewards, terminated=steps.terminated, masks=steps.masks)
        self.write(ids, True, gaps=next_ids - ids, played=played, infos=steps.infos, **taken)
        self._standing[played] = np.where(steps.ended[-1], -1, next_ids[-1])
        self._keep_to_limit()
        return ids

    def draw(self, count: int, rng: np.random.Generator, recent: int = 0, recent_share: float = 0.0) -> np.ndarray:
        """The ids of steps picked at random, ``recent_share`` of them from the ``recent`` last rows."""
        found, n_rows = np.zeros(0, dtype=int), self.end - self.first
        while len(found) < count:
            ages = rng.integers(np.where(rng.random(count + 64) < recent_share, min(recent, n_rows), n_rows))
            ids = self.end - 1 - ages
            found = np.append(found, ids[self.following(ids) > ids])
        return found[:count]

    def segments(self, drawn: np.ndarray, length: int, rng: np.random.Generator, past_terminations: bool = False) -> Segments:
        """
        About as many steps as were ``drawn``, in runs of at most ``length``.

        Every step is as likely to be in a run: one starts anywhere with a chance of 1 / ``length``, and always, but with a
        random length, at an episode's start.
        """
        at_start, lots = self.rows.times[self.places(drawn)] == 0, rng.integers(length, size=len(drawn))
        lots[0] = 0  # at least one
        kept = at_start | (lots == 0)
        ids, lengths = drawn[kept], length - lots[kept]
        runs, table = np.arange(len(ids)), np.full((len(ids), length + 1), -1)
        is_step = np.zeros(table.shape, dtype=bool)
        for column in range(length + 1):
            following = self.following(ids)
            table[runs, column] = ids
            is_step[runs, column] = stepping = (following > ids) & (column < lengths[runs])
            going = stepping & (past_terminations | ~self.rows.terminated[self.places(ids)])
            runs, ids = runs[going], following[going]
        ids = table[table >= 0]
        return Segments(ids, is_step[table >= 0], *self.outcomes(ids), np.full(len(ids), -1))
