"""How much of a state lasts into the next step."""

import numpy as np
from gymnasium import spaces

from sb3_crpn.policies.shapes import flat_size, part, parts_of
from sb3_crpn.replay.store import Store

N_STEPS = 1024
MAX_NUMBERS = 2**16


def persistence(replay: Store) -> float:
    """
    From 0 to 1. It rises with the largest correlation of a Box's feature with its next value, from 0.4 to 0.6.
    Other observations count as lasting, and nothing lasts beyond a termination.
    """
    ids = replay.latest(N_STEPS)
    ids = ids[:: 1 + len(ids) * flat_size(replay.observation_space) // MAX_NUMBERS]
    pairs, correlations = replay.observations(np.append(ids, replay.following(ids))), [np.zeros(0)]
    for key, space in parts_of(replay.observation_space).items():
        if isinstance(space, spaces.Box):
            features = part(pairs, key).reshape(2 * len(ids), -1)
            features = features[:, features.min(0) < features.max(0)].astype(float)
            correlations.append(1 - np.square(features[len(ids) :] - features[: len(ids)]).mean(0) / (2 * features.var(0)))
    found = np.concatenate(correlations)
    correlation = (found.max() if len(found) else 1.0) * (1 - replay.outcomes(ids)[1].mean())
    return min(max(5 * float(correlation) - 2, 0.0), 1.0)
