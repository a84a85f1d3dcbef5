"""Collecting inside workers: what one does with its environments, and how the learner replays what they send."""

import copy
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecTransposeImage

from sb3_crpn.policies.actor import substituting
from sb3_crpn.policies.memory import memory_in
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.acting import Weights, is_plain_mlp, to_env_actions
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.collector import Collector
from sb3_crpn.rollouts.noise import Holding, Noise
from sb3_crpn.rollouts.recorders import episode_shares
from sb3_crpn.rollouts.rollout import Quota, Step

NOISE_BLOCK = 64  # steps' worth that each environment draws at once


@dataclass(frozen=True)
class Order:
    """What every worker is sent for one rollout."""

    policy: bytes
    quota: Quota
    episodes: np.ndarray
    seed: int
    holding: Holding
    masked: bool
    transposed: bool


class Segment(NamedTuple):
    """
    The steps of some environments that played together. Each array's axes are time and environment.

    :param obs: One longer than the others, since it ends in the observation after the last step
    """

    envs: slice
    obs: Any
    ages: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[list[dict[str, Any]]]
    timeouts: list[dict[int, Any]]


class _Streams:
    """In place of a generator: one for each environment, so that its noise does not depend on who shares its worker."""

    def __init__(self, seed: int, envs: range):
        self._generators = [np.random.default_rng([seed, env]) for env in envs]
        self._drawn: dict[tuple[str, int], list[np.ndarray]] = {}

    def _next(self, method: str, size: int) -> np.ndarray:
        if not self._drawn.get((method, size)):
            self._drawn[method, size] = list(
                np.stack([getattr(each, method)(size=(NOISE_BLOCK, size)) for each in self._generators], 1)
            )
        return self._drawn[method, size].pop()

    def random(self, shape: tuple[int, int]) -> np.ndarray:
        return self._next("random", shape[1])

    def standard_normal(self, shape: tuple[int, int], dtype: type) -> np.ndarray:
        return self._next("standard_normal", shape[1]).astype(dtype)

    def gumbel(self, size: tuple[int, int]) -> np.ndarray:
        return self._next("gumbel", size[1])

    def integers(self, high: int) -> Any:
        (generator,) = self._generators
        return generator.integers(high)


class Player:
    """A worker's side. It follows where its environments stand, whoever steps them."""

    def __init__(self, venv: DummyVecEnv, first: int):
        self.venv, self.first = venv, first
        self.obs: Any = None
        self.ages = np.zeros(venv.num_envs, dtype=int)
        self._collectors: dict[tuple[int, int], Collector] = {}

    def saw(self, obs: Any, dones: Any) -> None:
        self.obs, self.ages = map_obs(np.copy, obs), (self.ages + 1) * ~np.asarray(dones)

    def play(self, order: Order) -> list[Segment]:
        policy = th.load(io.BytesIO(order.policy), "cpu", weights_only=False)
        count = self.venv.num_envs
        # Torch's rounding depends on the size of the batch, and whole episodes end at different times
        size = count if is_plain_mlp(policy) and not order.quota.episodes else 1
        groups = [slice(start, start + size) for start in range(0, count, size)]
        wanted = [group for group in groups if order.quota.n_steps or order.episodes[self.first + group.start]]
        return [self._play_group(order, policy, group) for group in wanted]

    def _play_group(self, order: Order, policy: ActorCriticPolicy, group: slice) -> Segment:
        envs, obs = range(self.first + group.start, self.first + group.stop), map_obs(lambda x: x[group].copy(), self.obs)
        env: Any = DummyVecEnv([lambda each=each: each for each in self.venv.envs[group]])  # type: ignore[misc]
        own = env
        if order.transposed:
            env = VecTransposeImage(env)
            obs = env.transpose_observations(obs)
        collector = Collector(len(envs), Noise(None, row_by_row=True), envs.start)
        collector = self._collectors.setdefault((group.start, group.stop), collector)
        collector.noise.rng, collector.noise.holding = _Streams(order.seed, envs), order.holding
        collector.ages, owed, whole, steps = self.ages[group], order.episodes[envs.start], False, []
        for step in collector.play(env, policy, obs, collector.ages == 0, order.masked):
            steps.append(step)
            whole |= step.ages[0] == 0
            owed -= whole and step.dones[0]
            enough = owed == 0 or step.ages[0] + 1 >= order.quota.max_episode_steps + step.dones[0]
            if (enough if order.quota.episodes else len(steps) == order.quota.n_steps) or not _is_finite(step):
                break  # the learner's own checks name what is wrong, at the step where it is
        map_obs(lambda target, last: target.__setitem__(group, last), self.obs, own._obs_from_buf())
        self.ages[group] = collector.ages
        columns = Step(*zip(*steps, strict=True))  # type: ignore[arg-type]
        return Segment(
            slice(envs.start, envs.stop),
            map_obs(lambda *rows: np.array(rows), *columns.obs, steps[-1].next_obs),
            np.array(columns.ages),
            np.array(columns.action_masks) if order.masked else None,
            np.array(columns.actions),
            np.array(columns.action_log_probs),
            np.array(columns.rewards),
            np.array(columns.dones),
            list(columns.infos),  # type: ignore[arg-type]
            list(columns.timeouts),  # type: ignore[arg-type]
        )


def _is_finite(step: Step) -> bool:
    try:
        guards.check_finite(step.new_obs, step.rewards, 0)
    except guards.NonFiniteSampleError:
        return False
    return True


def ray_env_in(env: VecEnv) -> Any:
    """The ``RayVecEnv`` itself. Wrappers around it run in the learner, where no step is taken."""
    inner = env.venv if isinstance(env, VecTransposeImage) else env
    if hasattr(type(inner), "_play"):
        return inner
    if isinstance(inner, VecEnvWrapper) and hasattr(type(inner.unwrapped), "_play"):
        raise ValueError(
            f"act_in_workers=True cannot use {type(inner).__name__}, since the workers step their environments themselves. "
            "Wrap each environment instead (make_vec_env's wrapper_class), or pass act_in_workers=False. VecNormalize is "
            "not needed: the policy standardizes observations, and the rewards' scale does not matter."
        )
    raise ValueError(
        f"act_in_workers=True needs a sb3_crpn.distributed.RayVecEnv, not a {type(inner.unwrapped).__name__}. Pass "
        "vec_env_cls=RayVecEnv to make_vec_env, or act_in_workers=False."
    )


def _pack(policy: ActorCriticPolicy) -> bytes:
    """Without what only learning needs."""
    light, file = copy.copy(policy), io.BytesIO()
    vars(light).pop("save", None)
    vars(light).update(optimizer=None, _load_state_dict_pre_hooks={}, action_dist=copy.copy(policy.action_dist))
    vars(light.action_dist).update(distribution=None)
    th.save(light, file, pickle_module=cloudpickle)
    return file.getvalue()


def play_in_workers(
    env: VecEnv, policy: ActorCriticPolicy, quota: Quota, noise: Noise, masked: bool, weights: Weights
) -> Iterator[Step]:
    """One round trip, and then the steps as if the environments had taken them together. One that has stopped stands still."""
    transposed = isinstance(env, VecTransposeImage) and not env.skip
    with substituting(weights()):
        packed = _pack(policy)
    order = Order(packed, quota, episode_shares(quota, env.num_envs), noise.seed(), noise.holding, masked, transposed)
    segments: list[Segment] = ray_env_in(env)._play(order)
    length = max(len(segment.dones) for segment in segments)

    def joined(rows: int, *parts: np.ndarray) -> np.ndarray:
        whole = np.zeros((rows, env.num_envs, *parts[0].shape[2:]), parts[0].dtype)
        for segment, part in zip(segments, parts, strict=True):
            whole[: len(part), segment.envs] = part
            if rows > length:
                whole[len(part) :, segment.envs] = part[-1]
        return whole

    columns = Segment(*zip(*segments, strict=True))  # type: ignore[arg-type]
    obs = map_obs(lambda *parts: joined(length + 1, *parts), *columns.obs)
    ages, actions, log_probs, rewards, dones = (
        joined(length, *part) for part in (columns.ages, columns.actions, columns.log_probs, columns.rewards, columns.dones)
    )
    masks: Any = joined(length + 1, *columns.masks) if masked else [None] * (length + 1)  # type: ignore[misc]
    memory = memory_in(policy.observation_space)
    for t in range(length):
        infos: list[dict[str, Any]] = [{} for _ in range(env.num_envs)]
        moving = [segment for segment in segments if t < len(segment.dones)]
        for segment in moving:
            infos[segment.envs] = segment.infos[t]
        timeouts = {segment.envs.start + index: last for segment in moving for index, last in segment.timeouts[t].items()}
        before, after = (map_obs(lambda x, row=row: x[row], obs) for row in (t, t + 1))
        yield Step(
            obs=before,
            ages=ages[t],
            action_masks=masks[t],
            actions=actions[t],
            clipped_actions=to_env_actions(policy, actions[t]),
            action_log_probs=log_probs[t],
            new_obs=after if memory is None else memory.without_traces(after),
            next_obs=after,
            rewards=rewards[t],
            dones=dones[t],
            infos=infos,
            timeouts=timeouts,
            n_stepped=sum(len(segment.infos[t]) for segment in moving),
        )
