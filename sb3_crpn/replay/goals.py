"""Asking an environment about goals, by Gymnasium-Robotics' ``GoalEnv`` and SB3's ``HerReplayBuffer``."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_crpn.policies.shapes import ACHIEVED, DESIRED, flat_size, has_goals
from sb3_crpn.replay import infos
from sb3_crpn.replay.store import Steps

REMEDY = "Fix it, or pass hindsight=False."


class Goals(NamedTuple):
    """The arguments of ``compute_reward``, for a batch of steps."""

    achieved: np.ndarray
    desired: np.ndarray
    infos: np.ndarray


def serves(env: VecEnv | None, space: spaces.Space) -> bool:
    try:
        return env is not None and has_goals(space) and env.has_attr("compute_reward")
    except (NotImplementedError, AttributeError):  # an adapter round a simulator need not give access to attributes
        return False


class GoalEnv:
    """The first of a vector environment's environments, whose methods may run in another process."""

    def __init__(self, env: VecEnv):
        self.env = env
        # GoalEnv's own compute_terminated takes no batch, or is not implemented. In a worker, finding out would end it.
        self._knows_ends = isinstance(env.unwrapped, DummyVecEnv) and env.has_attr("compute_terminated")
        self._read: set[infos.Path] = set()

    def check_goals(self) -> None:
        outer, inner = (each.observation_space for each in (self.env, self.env.unwrapped))
        if has_goals(inner) and flat_size(outer[DESIRED]) != flat_size(inner[DESIRED]):  # type: ignore[index]
            raise ValueError(
                "Hindsight needs goals as compute_reward takes them, but a wrapper such as VecFrameStack has stacked them. "
                "Use memory=True in place of the stacking, or pass hindsight=False."
            )

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.env.env_method(method, *arguments, indices=[0])[0]

    def rewards(self, goals: Goals) -> np.ndarray:
        count = len(goals.achieved)
        try:
            rewards = np.ravel(self._call("compute_reward", *goals) if count else []).astype(np.float32)
        except Exception as error:
            raise ValueError(
                "For hindsight, compute_reward is given a batch of goals and an array of infos, as by SB3's HerReplayBuffer. "
                f"What it reads of those must be picklable. It failed: {error!r}. {REMEDY}"
            ) from error
        if len(rewards) != count or not np.isfinite(rewards).all():
            raise ValueError(
                f"For hindsight, compute_reward must give a finite reward for each row of a batch of goals (use axis=-1, and "
                f"stack no frames). For {count} goals it gave {rewards[:3].tolist()}, {len(rewards)} in all. {REMEDY}"
            )
        return rewards

    def ends(self, goals: Goals) -> np.ndarray | None:
        """Whether each goal ends its episode, if ``compute_terminated`` says so for a batch."""
        if self._knows_ends and (count := len(goals.achieved)):
            # More rows than a goal has parts, so that an answer for each part cannot pass for one for each row
            rows = np.arange(max(count, goals.achieved[0].size + 1)) % count
            try:
                return np.reshape(self._call("compute_terminated", *(each[rows] for each in goals)), len(rows))[:count] > 0
            except Exception:
                self._knows_ends = False
        return None

    def packed_infos(self, steps: Steps) -> np.ndarray:
        """What the two methods read of those steps' infos: under their own goal, the one they reached, and another."""
        assert steps.infos is not None
        achieved, desired = (steps.next_obs[key].reshape(steps.infos.size, *self._shape(key)) for key in (ACHIEVED, DESIRED))
        watched = np.array([infos.Watched(each) for each in steps.infos.flat] * 3, dtype=object)
        goals = Goals(np.concatenate([achieved] * 3), np.concatenate([desired, achieved, achieved[::-1]]), watched)
        try:
            self.rewards(goals)
            self.ends(goals)
            self.env.set_attr("_take_read_paths", infos.take_read_paths, indices=[0])
            self._read |= self._call("_take_read_paths")
        except Exception:  # the steps are kept whole, and the update then names any fault of compute_reward
            return infos.packed(steps.infos, {()})
        return infos.packed(steps.infos, self._read)

    def _shape(self, key: str) -> tuple[int, ...]:
        return self.env.observation_space[key].shape or (1,)  # type: ignore[index]
