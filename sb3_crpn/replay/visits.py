"""What was chosen before in the very same states, where states recur."""

import numpy as np

from sb3_crpn.policies.shapes import choice_sizes
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.batch import leaves

MAX_ROWS, MAX_NUMBERS = 2**18, 2**23  # of the latest, which are searched


def choice_counts(replay: Store, ids: np.ndarray) -> np.ndarray:
    """(steps, logits): how often each value was chosen on the observation of each of those steps."""
    width, sizes = sum(each[0].size for each in leaves(replay.rows.obs)), choice_sizes(replay.action_space)
    past = replay.steps(recent=min(MAX_ROWS, MAX_NUMBERS // width + 1, replay.end - replay.current))
    rows, rng = replay.at(np.append(ids, past)), np.random.default_rng(0)
    parts = (each.reshape(len(each), -1) for each in leaves(rows.obs))
    hashes = np.sum([np.einsum("ij,j->i", each, rng.random(each.shape[1])) for each in parts], axis=0)
    distinct, places = np.unique(hashes[: len(ids)], return_inverse=True)
    nearest = np.searchsorted(distinct, hashes[len(ids) :]).clip(max=len(distinct) - 1)
    there = distinct[nearest] == hashes[len(ids) :]
    cells = nearest[there, None] * sum(sizes) + np.cumsum([0, *sizes[:-1]]) + rows.actions[len(ids) :][there].astype(int)
    return np.bincount(cells.ravel(), minlength=len(distinct) * sum(sizes)).reshape(len(distinct), -1)[places]
