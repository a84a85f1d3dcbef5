"""``model.replay_buffer``: the store, with SB3's ``add`` and ``sample``, and with memory's traces."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn.policies.distributions import checked_masks
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.policies.shapes import as_masks
from sb3_crpn.policies.structure import as_structure
from sb3_crpn.replay.checks import checked, checked_actions, clipped
from sb3_crpn.replay.episodes import Episode, as_steps, episode_at, episode_rows
from sb3_crpn.replay.goals import GoalEnv
from sb3_crpn.replay.infos import snapshot
from sb3_crpn.replay.store import Steps, Store
from sb3_crpn.rollouts.batch import leaves, map_obs, to_tensor


class Replay(Store):
    """Its observations are the environment's, to which it adds the traces if the policy has memory."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, max_bytes: int, device: th.device):
        super().__init__(observation_space, action_space, max_bytes)
        self.device, self.memory = device, memory_in(observation_space)
        #: With hindsight, the environment that says what is to be kept of each step's info
        self.goal_env: GoalEnv | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(goal_env=None)

    @property
    def observed(self) -> spaces.Space:
        """The environment's observation space."""
        return self.memory.observed if self.memory else self.observation_space

    def held_infos(self, infos: Any) -> np.ndarray | None:
        """For ``record``."""
        return None if self.goal_env is None else np.array([snapshot(dict(info)) for info in infos], dtype=object)

    def _observed(self, obs: Any) -> Any:
        return obs if self.memory is None else self.memory.without_traces(obs)

    def record(self, steps: Steps, may_go_on: np.ndarray, played: bool) -> np.ndarray:
        """As ``append``. A step goes on from its environment's last one if it starts where that one arrived."""
        if steps.infos is not None:
            steps = steps._replace(infos=None if self.goal_env is None else self.goal_env.packed_infos(steps))
        standing = self.standing(played, len(may_go_on))
        goes_on, last = may_go_on & (standing >= 0), None
        if goes_on.any():
            last = self.observations(standing.clip(min=self.first))
            for same in leaves(map_obs(lambda stored, new: _equal_rows(stored, new[0]), self._observed(last), steps.obs)):
                goes_on &= same
        if (memory := self.memory) is not None:
            state = memory.blank(len(goes_on)) if last is None else memory.state_behind(last)
            obs, next_obs = memory.along(
                steps.obs, steps.actions, steps.next_obs, state, np.vstack([~goes_on, steps.ended[:-1]])
            )
            steps = steps._replace(obs=obs, next_obs=next_obs)
        return self.append(steps, goes_on, played)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any, action_masks: Any = None) -> None:
        """
        One step of each of some environments, as for SB3's buffers, such as a controller's. All is in the environment's
        own units, the action too. With memory, add whole episodes in order. After an error the replay is as it was.

        :param action_masks: Those at ``obs``. Without them, a masked model knows only that ``action`` was legal.
        """
        count, space = max(np.size(reward), 1), self.observed
        obs, next_obs = (
            checked("replay_buffer.add", "obs", obs, space, count),
            checked("replay_buffer.add", "next_obs", next_obs, space, count),
        )
        action = clipped(self.action_space, checked_actions("replay_buffer.add", "action", action, self.action_space, count))
        reward = checked("replay_buffer.add", "reward", reward, spaces.Box(-np.inf, np.inf, (1,)), count)[:, 0]
        done = checked("replay_buffer.add", "done", done, spaces.MultiBinary(1), count)[:, 0] > 0
        infos = [infos] if isinstance(infos, dict) else infos
        if np.shape(infos) != (count,) or not all(isinstance(info, dict) for info in infos):
            raise ValueError(f"replay_buffer.add needs an info dictionary for each of {count} rewards, not {infos!r}.")
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        if action_masks is not None:
            action_masks = checked_masks(action_masks, self.action_space, count)
            if (as_masks(self.action_space, action) & ~action_masks).any():
                raise ValueError(f"replay_buffer.add was given the action {action.tolist()}, which its action_masks forbid.")
        step = Steps(obs, next_obs, action, reward, done & ~truncated, done, action_masks, self.held_infos(infos))
        self.record(Steps.stack([step]), np.ones(count, dtype=bool), played=False)

    def add_episodes(self, episodes: Iterable[Any]) -> None:
        """
        Whole episodes, such as a Minari dataset's, in the environment's own units. After an error the replay is as it was.

        :param episodes: Objects or dictionaries. One of n steps has n + 1 ``observations``, and n ``actions``, ``rewards``,
            ``terminations`` and ``truncations``. It may have ``action_masks``, and ``infos`` for ``compute_reward``.
        """
        steps = as_steps(episodes, self.observed, self.action_space, with_infos=self.goal_env is not None)
        if (n_rows := len(steps.ended) + int(steps.ended.sum())) > self.capacity:
            raise ValueError(
                f"add_episodes was given {len(steps.ended):,} steps, which need max_replay_bytes of at least "
                f"{n_rows * self.max_bytes // self.capacity + 1:,}. Build the model with that, or add fewer."
            )
        self.record(steps, np.zeros(1, dtype=bool), played=False)

    def episodes(self) -> list[Episode]:
        """All steps, played or added, as ``add_episodes`` takes them. An unfinished episode counts as truncated."""
        return [episode_at(self, ids, self.observed, self._observed(self.observations(ids))) for ids in episode_rows(self)]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Steps picked at random, as from SB3's buffers: in the environment's own units, or normalized by ``env``."""
        if not self.size():
            raise ValueError("The replay is empty. Call learn(), or replay_buffer.add(...), before sampling from it.")
        ids = self.draw(batch_size, np.random.default_rng(np.random.randint(2**31)))
        rows = self.at(ids)
        obs, next_obs = self._observed(rows.obs), self._observed(self.observations(self.following(ids)))
        rewards = rows.rewards[:, None]
        if env is not None:
            obs, next_obs, rewards = env.normalize_obs(obs), env.normalize_obs(next_obs), env.normalize_reward(rewards)
        fields = obs, rows.actions, next_obs, rows.terminated[:, None].astype(np.float32), rewards
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        found = samples(*(map_obs(lambda x: to_tensor(x, self.device), field) for field in fields))
        return found._replace(actions=as_structure(self.action_space, found.actions))


class NoReplayError(AttributeError, ValueError):
    """A replay was asked of a model that keeps none."""


class NoReplay:
    """The ``replay_buffer`` of a model that keeps none. It is false, and says so when it is used."""

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise NoReplayError(
            f"This model keeps no replay, so there is no replay_buffer.{name}. Only the action-value critic of CRPN and "
            'ACRPN learns from past steps: pass critic="action_value".'
        )


def _equal_rows(stored: np.ndarray, new: np.ndarray) -> np.ndarray:
    return (stored.reshape(len(stored), -1) == new.reshape(len(stored), -1).astype(stored.dtype, copy=False)).all(1)
