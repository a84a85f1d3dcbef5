"""
No step is ever taken from a clock's last reading, so the value there is a guess from the step before. That step's return is
its reward plus the guess. Left alone, the two raise each other until the last reward counts as if it came at every step.
"""

from typing import Any

import numpy as np

from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.batch import map_obs

N_STEPS = 32
EVEN = 0.01  # of a tick, the rounding that it may have


class Clocks:
    """The features that change by the same amount in each of the steps ``ids``, and their readings in all steps."""

    def __init__(self, replay: Store, ids: np.ndarray):
        def bounds(array: np.ndarray) -> np.ndarray:
            """(4, clocks): the place among the flat features, the tick, the first reading and the last."""
            flat, some = array.reshape(len(array), -1), ids[:: -(-len(ids) // N_STEPS)]
            changes = flat[replay.places(replay.following(some))].astype(np.float32) - flat[replay.places(some)]
            (places,) = np.nonzero(np.ptp(changes, axis=0) < EVEN * np.abs(changes[0]))
            ticks, readings = changes[0, places], flat[:, places].compress(replay.rows.gaps > 0, axis=0)
            ends = np.array([readings.min(0), readings.max(0)])
            return np.array([places, ticks, *np.where(ticks > 0, ends, ends[::-1])], dtype=float)

        self._bounds = map_obs(bounds, replay.rows.obs)

    def rewound(self, rows: Rows) -> Any:
        """Their observations. Where an episode was cut off past a clock's last reading, the task goes on from its first."""

        def rewind(obs: np.ndarray, bounds: np.ndarray) -> np.ndarray:
            flat, (places, ticks, first, last) = obs.reshape(len(obs), -1), bounds
            readings = flat[:, places.astype(int)]
            flat[:, places.astype(int)] = np.where(
                (rows.gaps[:, None] == 0) & ((readings - last) / ticks > 0.5), first, readings
            )
            return flat.reshape(obs.shape)

        return map_obs(rewind, rows.obs, self._bounds)
