"""Reading the replay buffers of SB3's SAC, TD3 and DQN, with or without HER."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_crpn.replay.store import Steps
from sb3_crpn.rollouts.batch import leaves, map_obs


def steps_in(buffer: ReplayBuffer) -> Steps:
    """Oldest first. An episode also ends where the next step starts elsewhere, as after a second call to ``learn``."""
    size, shares = buffer.buffer_size, buffer.optimize_memory_usage
    # With shared memory, the oldest step's observation has been overwritten by the newest step's next one
    rows = (buffer.pos + np.arange(shares, size)) % size if buffer.full else np.arange(buffer.pos)
    obs = map_obs(lambda x: x[rows], buffer.observations)
    next_obs = buffer.observations[(rows + 1) % size] if shares else map_obs(lambda x: x[rows], buffer.next_observations)
    actions, space = buffer.actions[rows], buffer.action_space
    if isinstance(space, spaces.Box):  # they are stored as from -1 to 1
        low, high = space.low.ravel(), space.high.ravel()
        actions = (low + (actions + 1) / 2 * (high - low)).clip(low, high)
    ended = buffer.dones[rows] > 0
    terminated = ended & (buffer.timeouts[rows] == 0)
    for differs in leaves(map_obs(lambda before, after: before[1:] != after[:-1], obs, next_obs)):
        ended[:-1] |= differs.any(tuple(range(2, differs.ndim)))
    ended[-1:] = True
    infos = buffer.infos[rows] if getattr(buffer, "copy_info_dict", False) else None  # type: ignore[attr-defined]
    return Steps(obs, next_obs, actions, buffer.rewards[rows], terminated, ended, None, infos)
