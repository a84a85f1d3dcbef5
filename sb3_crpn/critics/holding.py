"""Whether the exploration noise should last, judged from the replay."""

import numpy as np
from gymnasium import spaces

from sb3_crpn.critics.replay import Replay
from sb3_crpn.critics.returns import STEP
from sb3_crpn.policies.shapes import part, parts_of
from sb3_crpn.rollouts.batch import leaves

N_ROWS = 1024
MAX_NUMBERS = 2**19
MIN_CORRELATION = 0.5
ENOUGH = 16  # ends, and rewards


def noise_should_last(replay: Replay) -> bool:
    """
    Where a step changes little, independent noise cancels out and finds nothing. Where it changes much, noise that lasts
    only throws the agent about. And once episodes both pay and end, the search is over, and such noise only ends them early.
    """
    n_found = min(replay.n_terminals(), int(np.count_nonzero(replay.rows.rewards[: replay.size()])))
    return replay.size() > 1 and n_found < ENOUGH and _correlation(replay) > MIN_CORRELATION


def _correlation(replay: Replay) -> float:
    """Of the latest observations with the next ones: the mean over the Box features that vary, or 1 if there is none."""
    width = sum(array[0].size for array in leaves(replay.rows.obs))
    rows = replay.at(np.arange(min(N_ROWS, replay.size(), MAX_NUMBERS // width + 2))[::-1])
    goes_on, correlations = rows.kinds[:-1] == STEP, [np.zeros(0)]
    for key, space in parts_of(replay.observation_space).items():
        if isinstance(space, spaces.Box) and goes_on.any():
            features = part(rows.obs, key).reshape(len(rows.kinds), -1)
            features = features[:, features.min(0) < features.max(0)].astype(float)
            correlations.append(1 - np.square(np.diff(features, axis=0)[goes_on]).mean(0) / (2 * features.var(0)))
    found = np.concatenate(correlations)
    return float(found.mean()) if len(found) else 1.0
