"""What was chosen before in the very same states, where states recur."""

import numpy as np

from sb3_crpn.policies.shapes import choice_sizes
from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.store import Store
from sb3_crpn.rollouts.batch import leaves

MAX_ROWS, MAX_NUMBERS = 2**18, 2**23  # of the latest, which are searched


def choice_counts(replay: Store, ids: np.ndarray) -> np.ndarray:
    """
    (steps, logits): how often each value was played on the observation of each of those steps. All are 0 if no observation
    recurs among them, and for a step that was added, since its state may be out of reach and its other actions illegal.
    """
    own, sizes = replay.at(ids), choice_sizes(replay.action_space)
    distinct, places = np.unique(_hashes(own), return_inverse=True)
    if len(distinct) == len(np.unique(ids)):
        return np.zeros((len(ids), sum(sizes)), dtype=int)
    width = sum(each[0].size for each in leaves(own.obs))
    past = replay.at(replay.steps(recent=min(MAX_ROWS, MAX_NUMBERS // width + 1, replay.end - replay.first)))
    nearest = np.searchsorted(distinct, hashes := _hashes(past)).clip(max=len(distinct) - 1)
    there = (distinct[nearest] == hashes) & past.played
    cells = nearest[there, None] * sum(sizes) + np.cumsum([0, *sizes[:-1]]) + past.actions[there, -len(sizes) :].astype(int)
    counts = np.bincount(cells.ravel(), minlength=len(distinct) * sum(sizes)).reshape(len(distinct), -1)
    return counts[places] * own.played[:, None]


def _hashes(rows: Rows) -> np.ndarray:
    rng, parts = np.random.default_rng(0), (each.reshape(len(each), -1) for each in leaves(rows.obs))
    return np.sum([np.einsum("ij,j->i", each, rng.random(each.shape[1])) for each in parts], axis=0)
