"""How much of a state lasts."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_crpn.policies.shapes import flat_size, part, parts_of
from sb3_crpn.replay.store import Store

LAG = 8  # steps
N_STEPS = 1024
MAX_NUMBERS = 2**16


def lasting(before: th.Tensor, after: th.Tensor) -> th.Tensor:
    """Each feature's correlation with itself ``LAG`` steps on, as one step suggests it. From two (n, features) arrays."""
    variance = th.cat([before, after]).var(0, correction=0)
    correlation = 1 - (after - before).square().mean(0) / (2 * variance + 1e-30)
    return (correlation.clamp(min=0.1) * (variance > 0)) ** LAG


def persistence(replay: Store) -> float:
    """From 0 to 1: that of the most lasting feature. Discrete observations count as lasting, and a termination as not."""
    ids = replay.latest(N_STEPS)
    ids = ids[:: 1 + len(ids) * flat_size(replay.observation_space) // MAX_NUMBERS]
    pairs, found = replay.observations(np.append(ids, replay.following(ids))), 0.0
    for key, space in parts_of(replay.observation_space).items():
        if isinstance(space, spaces.Box):
            found = max(found, float(lasting(*th.from_numpy(part(pairs, key).reshape(2, len(ids), -1).astype(float))).max()))
    return (found or 1.0) * (1 - float(replay.outcomes(ids)[1].mean()))
