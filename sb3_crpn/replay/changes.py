"""Noticing that a task now pays otherwise, and so much less that its old rewards would drown the new ones."""

import numpy as np
import torch as th

from sb3_crpn.policies.shapes import flat_size, flattened
from sb3_crpn.replay.store import Store

MIN_WINDOW = 512  # steps
EARLIER = 8  # windows
SHRUNK = 0.1  # of the replay's deviation
COMPARED_STEPS, COMPARED_NUMBERS = 512, 2**18
MIN_PAIRS, MAJORITY = 64, 0.8


def outdated_before(replay: Store, n_new: int) -> int | None:
    """
    The id of the first step that is known to follow such a change, if there has just been one.

    Small rewards alone are no sign of it, since a policy may have lost its prize or stopped paying its costs. So each of
    the latest steps is compared with the most similar of the recent steps, and of the earlier ones. In an unchanged task
    the closer of the two tells its reward at least as well.
    """
    window = max(MIN_WINDOW, n_new)
    earlier, recent = np.split(replay.latest((1 + EARLIER) * window), [-window])
    variance = replay.outcomes(recent)[0].var(dtype=float) if len(earlier) >= window else 0.0
    if not 0 < variance < SHRUNK**2 * replay.summary().reward_variance:
        return None
    stride = -(-window // min(COMPARED_STEPS, max(COMPARED_NUMBERS // flat_size(replay.observation_space), 2)))
    groups = [each[::stride] for each in (earlier, *np.array_split(recent, 2))]
    rows = replay.at(np.concatenate(groups))
    flat = np.hstack([flattened(replay.observation_space, rows.obs), flattened(replay.action_space, rows.actions)])
    points = th.from_numpy((flat - flat.mean(0)) / np.maximum(flat.std(0), 1e-30))
    sizes = list(map(len, groups))
    (*references, latest), (*their_rewards, rewards) = points.split(sizes), th.from_numpy(rows.rewards).split(sizes)
    old, new = (th.cdist(latest, each).min(1) for each in references)
    old_error, new_error = ((own[each.indices] - rewards).abs() for own, each in zip(their_rewards, (old, new), strict=True))
    is_worse = (old_error > 2 * new_error)[old.values <= new.values + 1e-2]
    return int(recent[0]) if len(is_worse) >= MIN_PAIRS and is_worse.float().mean() > MAJORITY else None
