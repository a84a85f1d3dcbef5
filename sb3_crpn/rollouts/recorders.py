"""The two ways to fill a rollout buffer: a number of steps, or a number of whole episodes."""

from typing import Any

import numpy as np

from sb3_crpn.policies.shapes import parts_of
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.rollout import Buffer, Quota, Step


def _resize(buffer: Buffer, quota: Quota, steps: int, n_envs: int) -> None:
    buffer.quota, buffer.buffer_size, buffer.n_envs = quota, steps, n_envs
    buffer.reset()


def _allow_floats(buffer: Buffer, obs: Any) -> None:
    """VecNormalize gives floats whatever the type of the space."""

    def retyped(target: np.ndarray, sample: np.ndarray) -> np.ndarray:
        return target.astype(np.float32) if sample.dtype.kind == "f" != target.dtype.kind else target

    buffer.observations = map_obs(retyped, buffer.observations, obs)


def _write(target: np.ndarray, rows: Any, values: np.ndarray) -> None:
    target[rows] = values.reshape(target[rows].shape)


def check_size(buffer: Buffer, quota: Quota, steps: int) -> None:
    """Before that many steps are allocated."""
    parts = parts_of(buffer.observation_space).values()
    step_bytes = sum(int(np.prod(part.shape or 1)) * np.dtype(part.dtype).itemsize for part in parts)
    if (size := steps * (step_bytes + 8 * buffer.action_dim + 32)) > quota.max_bytes:
        remedy = "n_episodes, or use n_steps" if quota.episodes else "n_steps or the number of environments"
        raise ValueError(
            f"A rollout of {steps:,} steps needs {size:,} bytes, which is more than max_rollout_bytes={quota.max_bytes:,}. "
            f"Lower {remedy}, or pass a larger max_rollout_bytes."
        )


def episode_shares(quota: Quota, n_envs: int) -> np.ndarray:
    """Each environment has its own number of episodes to play, since the first to finish would be the short ones."""
    return np.bincount(np.arange(quota.episodes) % n_envs, minlength=n_envs)


class StepRecorder:
    """``n_steps`` from each environment. Values are left for one batched pass afterwards."""

    def __init__(self, buffer: Buffer, quota: Quota, n_envs: int):
        assert quota.n_steps is not None
        check_size(buffer, quota, quota.n_steps * n_envs)
        _resize(buffer, quota, quota.n_steps, n_envs)
        self.buffer, self.quota = buffer, quota
        self._was_cut = False

    @property
    def full(self) -> bool:
        return self.buffer.full

    def add(self, step: Step) -> None:
        buffer, row = self.buffer, self.buffer.pos
        if row == 0:
            _allow_floats(buffer, step.obs)
        map_obs(lambda target, obs: _write(target, row, obs), buffer.observations, step.obs)
        _write(buffer.actions, row, step.actions)
        buffer.rewards[row], buffer.ages[row], buffer.episode_starts[row] = step.rewards, step.ages, step.ages == 0
        if self._was_cut:
            buffer.episode_starts[row] = True
        buffer.log_probs[row] = step.action_log_probs
        if step.action_masks is not None:
            if buffer.action_masks is None:
                buffer.action_masks = np.ones((buffer.buffer_size, *step.action_masks.shape), dtype=bool)
            buffer.action_masks[row] = step.action_masks
        buffer.unfinished += [((row, env), last) for env, last in step.timeouts.items()]
        buffer.pos += 1
        buffer.full, self._was_cut, self.last = buffer.pos == buffer.buffer_size, False, step
        if buffer.full:
            self.cut()

    def cut(self) -> bool:
        """The next step may not follow from the last. Gives whether the recording can go on."""
        for env in () if self._was_cut else (~self.last.dones).nonzero()[0].tolist():
            self.buffer.unfinished.append(((self.buffer.pos - 1, env), map_obs(lambda x, env=env: x[env], self.last.next_obs)))
        self._was_cut = True
        return True


class EpisodeRecorder:
    """
    Whole episodes, laid end to end in a one-column buffer. An environment that is in mid-episode at the start plays it
    out unrecorded: that episode spans two policies, and a reset would hide its steps from Monitor.
    """

    def __init__(self, buffer: Buffer, quota: Quota, n_envs: int):
        self.buffer, self.quota = buffer, quota
        self._owed = episode_shares(quota, n_envs)
        self._recording = np.zeros(n_envs, dtype=bool)
        self._steps: list[tuple[Any, ...]] = []
        self._timeouts: list[tuple[int, Any]] = []
        self._count, self._checked = 0, 0.0

    @property
    def full(self) -> bool:
        return not self._owed.any()

    def cut(self) -> bool:
        """As ``StepRecorder``'s. An episode that is cut off would not be whole."""
        return not self._recording.any()

    def add(self, step: Step) -> None:
        wanted, limit, self.last = self._owed > 0, self.quota.max_episode_steps, step
        self._recording |= (step.ages == 0) & wanted
        envs = self._recording.nonzero()[0]
        if len(envs):
            obs = map_obs(lambda x: x[envs], step.obs)
            masks = None if step.action_masks is None else step.action_masks[envs]
            others = step.actions, step.action_log_probs, step.rewards, step.ages
            self._steps.append((envs, obs, *(array[envs] for array in others), masks))
        for env, last in step.timeouts.items():
            if self._recording[env]:
                self._timeouts.append((self._count + int(envs.searchsorted(env)), last))
        self._count += len(envs)
        if self._count > self._checked:
            check_size(self.buffer, self.quota, self._count)
            self._checked = 1.01 * self._count
        self._owed -= step.dones & self._recording
        self._recording &= ~step.dones
        if (endless := wanted & ~step.dones & (step.ages + 1 >= limit)).any():
            raise ValueError(
                f"An episode in environment {endless.argmax()} has not ended after max_episode_steps={limit} "
                "steps, and n_episodes needs whole episodes. Wrap the environment in gymnasium.wrappers.TimeLimit, "
                "use n_steps instead, or raise max_episode_steps."
            )
        if self.full:
            self._lay_out()

    def _lay_out(self) -> None:
        envs, obs, actions, log_probs, rewards, ages, masks = zip(*self._steps, strict=True)
        self._steps.clear()
        rows = np.concatenate(envs).argsort(kind="stable").argsort()
        places = np.split(rows, np.cumsum([len(part) for part in envs[:-1]], dtype=int))

        def fill(target: np.ndarray, *parts: np.ndarray) -> None:
            for place, part in zip(places, parts, strict=True):
                _write(target, place, part)

        buffer = self.buffer
        _resize(buffer, self.quota, len(rows), 1)
        _allow_floats(buffer, obs[0])
        map_obs(fill, buffer.observations, *obs)
        fill(buffer.actions, *actions)
        fill(buffer.log_probs, *log_probs)
        fill(buffer.rewards, *rewards)
        fill(buffer.ages, *ages)
        if masks[0] is not None:
            buffer.action_masks = np.ones((len(rows), 1, masks[0].shape[1]), dtype=bool)
            fill(buffer.action_masks, *masks)
        buffer.episode_starts[:] = buffer.ages == 0
        buffer.pos, buffer.full = len(rows), True
        buffer.unfinished = [((rows[index], 0), following) for index, following in self._timeouts]


Recorder = StepRecorder | EpisodeRecorder


def make_recorder(buffer: Buffer, quota: Quota, n_envs: int) -> Recorder:
    return (EpisodeRecorder if quota.episodes else StepRecorder)(buffer, quota, n_envs)
