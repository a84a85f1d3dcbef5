"""How the training episodes have gone, in windows, and the two signs in them that a run has gone wrong."""

from typing import NamedTuple

import numpy as np

from sb3_crpn.rollouts.rollout import Rollout

WINDOW_EPISODES, WINDOW_STEPS = 10, 1024  # a window has at least these
SHORTER = 0.7  # of the longest window's mean length
QUITTING_WINDOWS = 3
LOST_GAIN, LOST_SIZE = 0.5, 0.1  # of what the best window had gained, and of its return's size
LONG_WINDOWS, LONG_SHARE = 5, 0.25  # a long time is this many windows, and this share of all


class Episode(NamedTuple):
    total: float = 0.0
    length: int = 0
    last_reward: float = 0.0
    terminated: bool = False


class Window(NamedTuple):
    """The means over some episodes, and the deviation of their returns."""

    total: float
    length: float
    last_reward: float
    terminated: float
    deviation: float


class Progress:
    def __init__(self) -> None:
        self.windows: list[Window] = []
        #: Each environment's latest episode, and those that have ended since the last window
        self._open: dict[int, Episode] = {}
        self._ended: list[Episode] = []

    def add(self, rollout: Rollout, reward_unit: float) -> None:
        starts = np.flatnonzero(rollout.steps.starts)
        stops, cut_off = np.append(starts[1:], len(rollout.rewards)), set(rollout.cut_offs.places.tolist())
        rewards = reward_unit * rollout.rewards.astype(float)
        for start, stop, total in zip(starts.tolist(), stops.tolist(), np.add.reduceat(rewards, starts).tolist(), strict=True):
            env = start * rollout.n_envs // len(rewards)
            before = self._open.pop(env, Episode())
            if before.length and not rollout.ages[start]:
                self._ended.append(before)
                before = Episode()
            if before.length == rollout.ages[start]:  # or its start was not seen
                length, terminated = before.length + stop - start, stop - 1 not in cut_off
                self._open[env] = Episode(before.total + total, length, rewards[stop - 1], terminated)
        if len(self._ended) >= WINDOW_EPISODES and sum(each.length for each in self._ended) >= WINDOW_STEPS:
            table, self._ended = np.array(self._ended), []
            self.windows.append(Window(*table.mean(0).tolist(), table[:, 0].std()))  # type: ignore[call-arg]

    def quits(self) -> bool:
        """
        Whether episodes have come to end early, where living costs, at an end that is no goal. A goal pays, or else it costs
        no more than other steps and the first episodes seldom reached it.
        """
        if len(self.windows) <= QUITTING_WINDOWS:
            return False
        longest, easy = max(each.length for each in self.windows), self.windows[0].terminated > 0.9

        def is_quitting(window: Window) -> bool:
            living = (window.total - window.last_reward) / max(window.length - 1, 1)
            no_goal = window.last_reward < -living if easy else window.last_reward < 1.5 * living
            cheaper = window.total > self.windows[0].total
            return window.terminated > 0.9 and window.length < SHORTER * longest and living < 0 and no_goal and cheaper

        return all(map(is_quitting, self.windows[-QUITTING_WINDOWS:]))

    def has_fallen(self) -> bool:
        """Whether the return has been far under its best for a long time."""
        count = max(LONG_WINDOWS, int(LONG_SHARE * len(self.windows)))
        earlier, latest = self.windows[:-count], self.windows[-count:]
        if not earlier:
            return False
        best = max(earlier)
        far = max(LOST_GAIN * (best.total - earlier[0].total), LOST_SIZE * abs(best.total), best.deviation)
        return max(latest).total < best.total - far
