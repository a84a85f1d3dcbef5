"""The replay's memory: the latest rows, as many as fit in a number of bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.shapes import choice_sizes, parts_of
from sb3_crpn.rollouts.batch import leaves, map_obs

MIN_ROWS = 16
FIRST_ROWS = 1024
#: Of the limit. Infos vary in size, and without a margin the rows would be laid out anew after every step.
MARGIN = 0.03


class Rows(NamedTuple):
    """
    Arrays of one length, in the environment's own units. A row is an observation and, unless it is the last of its
    episode so far, the step that was taken from it.

    :param gaps: How many rows further on the next observation is, or 0 for a row that is no step
    :param times: How many steps came before it in its episode
    :param played: False for a step that the user added
    :param masks: All false where they are not known, and None if none is
    :param infos: An object array of pickles, which are empty where nothing is kept, and None if nothing ever is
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

    def map(self, function: Callable[..., Any], *others: "Rows") -> "Rows":
        fields = zip(self, *others, strict=True)
        return Rows._make(None if each[0] is None else map_obs(function, *each) for each in fields)

    def arrays(self) -> list[np.ndarray]:
        return [array for field in self if field is not None for array in leaves(field)]


def _no_rows(observation_space: spaces.Space, action_space: spaces.Space) -> Rows:
    obs = {key: np.zeros((0, *(part.shape or (1,))), part.dtype) for key, part in parts_of(observation_space).items()}
    # A Box of integers is sent the policy's numbers as they are, and would round them
    rounds = isinstance(action_space, spaces.Box) and action_space.dtype != np.float64
    actions = np.zeros((0, int(np.prod(action_space.shape or 1))), np.float32 if rounds else action_space.dtype)
    return Rows(obs.get(None, obs), actions, *(np.zeros(0, dtype) for dtype in (np.float32, bool, np.int32, np.int32, bool)))


def info_sizes(infos: np.ndarray) -> np.ndarray:
    """The bytes that each takes beside its place in the array."""
    return np.fromiter((len(each) and each.__sizeof__() for each in infos.flat), int, infos.size)


class Ring:
    """
    Memory is taken as it fills. A row's id counts all the rows before it, so it stays valid from ``first`` up to ``end``.

    :param observation_space: The policy's
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int):
        self.observation_space, self.action_space = observation_space, action_space
        self.rows = _no_rows(observation_space, action_space)
        self._fixed_bytes = sum(array.itemsize * int(np.prod(array.shape[1:])) for array in self.rows.arrays())
        self._fixed_bytes += sum(choice_sizes(action_space))
        #: ``_origin`` is the id of a row that lies, or lay, at the start of the arrays
        self.first = self.end = self._origin = self._info_bytes = 0
        self.resize(max_bytes)

    @property
    def _row_bytes(self) -> int:
        return self._fixed_bytes + (0 if self.rows.infos is None else self.rows.infos.itemsize)

    @property
    def _budget(self) -> int:
        return int(self.max_bytes * (1 if self.rows.infos is None else 1 - MARGIN))

    @property
    def nbytes(self) -> int:
        return len(self.rows.gaps) * self._row_bytes + self._info_bytes

    @property
    def capacity(self) -> int:
        """About how many rows like the present ones fit."""
        return int(self._budget // (self._row_bytes + self._info_bytes / max(self.end - self.first, 1)))

    def resize(self, max_bytes: int, n_envs: int = 1) -> None:
        """Take up another limit, and keep the latest rows that fit."""
        _check_limit(max_bytes, (count := max(MIN_ROWS, 4 * n_envs)) * self._row_bytes, count)
        self.max_bytes = max_bytes
        self._keep_to_limit()

    def replace_rows(self, rows: Rows) -> None:
        """By the latest of ``rows`` that fit, under new ids. The arrays become the ring's own."""
        blank = _no_rows(self.observation_space, self.action_space)
        typed = blank.map(lambda like, array: array.astype(like.dtype, copy=False), rows)
        self.rows = typed._replace(masks=rows.masks, infos=rows.infos)
        self.first = self._origin = self.end
        self.end += len(rows.gaps)
        self._info_bytes = 0 if rows.infos is None else sum(len(each) and each.__sizeof__() for each in rows.infos)
        self._changed(None)
        self._keep_to_limit()

    def places(self, ids: np.ndarray) -> np.ndarray:
        """In the arrays of ``rows``."""
        return (ids - self._origin) % max(len(self.rows.gaps), 1)

    def at(self, ids: np.ndarray) -> Rows:
        places = self.places(ids)
        return self.rows.map(lambda array: array.take(places, axis=0))

    def extend(self, count: int, masks: np.ndarray | None, infos: np.ndarray | None) -> None:
        """By rows that are yet to be written, with those masks and infos. The oldest give way."""
        sizes = np.zeros(0, int) if infos is None else info_sizes(infos)
        _check_limit(self.max_bytes, MIN_ROWS * self._row_bytes + int(np.sort(sizes)[-MIN_ROWS:].sum()), MIN_ROWS)
        length, needed = len(self.rows.gaps), self.end - self.first + count
        if masks is not None and self.rows.masks is None:
            self.rows = self.rows._replace(masks=np.zeros((length, masks.shape[-1]), dtype=bool))
        if sizes.any() and self.rows.infos is None:
            self.rows = self.rows._replace(infos=np.full(length, b"", dtype=object))
        if needed > length and (self.first == self._origin or self.nbytes < (1 - 2 * MARGIN) * self.max_bytes):
            wanted = max(needed, length * 5 // 4, FIRST_ROWS)
            affordable = (self._budget - self._info_bytes) // self._row_bytes
            self._lay_out(max(min(wanted, affordable), length))
        self.end += count
        self.first = max(self.first, self.end - len(self.rows.gaps))

    def write(self, ids: np.ndarray, wanted: np.ndarray | bool, **fields: Any) -> None:
        """Into those ``wanted`` rows that the ring has. A value that is no array goes into all of them."""
        kept = wanted & (ids >= self.first)
        places = self.places(ids[kept])

        def write(target: np.ndarray, values: Any) -> None:
            target[places] = values[kept].reshape(-1, *target.shape[1:]) if isinstance(values, np.ndarray) else values

        self._info_bytes -= self._bytes_of_infos(places)
        for name, values in fields.items():
            if values is not None and getattr(self.rows, name) is not None:
                map_obs(write, getattr(self.rows, name), values)
        self._info_bytes += self._bytes_of_infos(places)
        self._changed(places)

    def _changed(self, places: np.ndarray | None) -> None:
        """Called with the places of rows that were written, or with None if all have moved."""

    def _bytes_of_infos(self, places: np.ndarray) -> int:
        return 0 if self.rows.infos is None else int(info_sizes(self.rows.infos[places]).sum())

    def _keep_to_limit(self) -> None:
        if self.nbytes <= self.max_bytes:
            return
        sizes = np.full(self.end - self.first, self._row_bytes)
        if self.rows.infos is not None:
            sizes += info_sizes(self.rows.infos[self.places(np.arange(self.first, self.end))])
        self._lay_out(int(sizes[::-1].cumsum().searchsorted(self._budget, "right")))

    def _lay_out(self, length: int) -> None:
        """Give the arrays another length, with the latest rows that fit at their start."""
        first, count = max(self.first, self.end - length), min(self.end - self.first, length)
        self._info_bytes -= self._bytes_of_infos(self.places(np.arange(self.first, first)))
        moved = None if first == self._origin else self.places(np.arange(first, self.end))

        def laid_out(array: np.ndarray) -> np.ndarray:
            array = np.require(array, requirements=["C", "O"]) if moved is None else array.take(moved, axis=0)
            array.resize((length, *array.shape[1:]), refcheck=False)  # in place, so that growing takes no second copy
            if array.dtype == object:
                array[count:] = b""
            return array

        self.rows, self.first, self._origin = self.rows.map(laid_out), first, first
        self._changed(None)


def _check_limit(max_bytes: int, needed: int, count: int) -> None:
    if max_bytes < needed:
        raise ValueError(
            f"max_replay_bytes={max_bytes:,} is too small to learn from: {count:,} steps take {needed:,} bytes. Raise it, or "
            'pass critic="value", which keeps no replay.'
        )
