"""Refusing what an environment offers or returns, before it can do harm."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_crpn.policies.shapes import leaves_of
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.rollout import Step

ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
LARGEST = np.finfo(np.float32).max  # the networks compute in float32


class NonFiniteSampleError(ValueError):
    """An environment returned NaN or infinity."""


def check_env(env: Any) -> None:
    """Before SB3 wraps it, which would fail with no word of the cause."""
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            f"{type(env).__name__} is one of Gymnasium's vector environments, and SB3 has its own. Make the environments with "
            "stable_baselines3.common.env_util.make_vec_env."
        )
    space = getattr(env, "observation_space", None)
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if isinstance(part, spaces.Space) and not isinstance(part, ARRAYS):
            raise ValueError(
                f"The observations hold a {type(part).__name__} space, which SB3's policies cannot read. They take a Box, "
                "Discrete, MultiDiscrete or MultiBinary, or one Dict of those. Convert it with gymnasium.wrappers."
                "FlattenObservation, or if its size varies, pad it with TransformObservation."
            )


def check_action_space(space: spaces.Space) -> None:
    if not (parts := leaves_of(space).values()):
        raise ValueError(f"The action space {space} is empty. Give it a part.")
    for part in parts:
        if not isinstance(part, ARRAYS):
            raise ValueError(
                f"The actions hold a {type(part).__name__} space, which no policy can give. They may be a Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Dict or Tuple of those. Use gymnasium.wrappers.TransformAction."
            )
        if isinstance(part, spaces.Box) and not part.is_bounded():
            raise ValueError(f"The actions hold {part}, which has no bounds. Give it finite ones, as SB3 also asks.")


def check_space(space: spaces.Space, role: str) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for path, part in leaves_of(space).items():
            check_space(part, f"{role} {'/'.join(map(str, path))!r}")
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start != 0):
        raise ValueError(
            f"The {role} space has start={space.start}, but SB3's policies count from 0. Shift it to start=0 with "
            "gymnasium.wrappers.TransformAction or TransformObservation."
        )
    elif len(space.shape or ()) > 1 and (
        isinstance(space, spaces.MultiDiscrete) or (isinstance(space, spaces.MultiBinary) and role == "action")
    ):
        raise ValueError(
            f"The {role} space is a {type(space).__name__} of shape {space.shape}, but SB3's policies need one axis. "
            "Flatten it, and reshape in gymnasium.wrappers.TransformAction or TransformObservation."
        )


def _first_bad(values: Any, what: str) -> str | None:
    if isinstance(values, dict):
        return next(filter(None, (_first_bad(part, f"{what} {key!r}") for key, part in values.items())), None)
    if values.dtype.kind != "f" or np.maximum.reduce(np.abs(values), axis=None, initial=0) <= LARGEST:
        return None
    where = tuple(np.argwhere(~(np.abs(values) <= LARGEST))[0])
    return f"{what} ({values[where]}) from environment {where[0]}"


def is_finite(obs: Any) -> bool:
    return _first_bad(obs, "") is None


def check_finite(obs: Any, rewards: np.ndarray, step: int, vec_normalize: VecNormalize | None = None) -> None:
    problem = _first_bad(rewards, "reward") or _first_bad(obs, "observation")
    if problem is None:
        return
    if vec_normalize is not None:  # its statistics spread one bad value to every environment
        problem = _first_bad(vec_normalize.old_obs, "observation") or _first_bad(vec_normalize.old_reward, "reward") or problem
    raise NonFiniteSampleError(
        f"Non-finite {problem} at step {step}. The model is as it was after its last update, and can be saved. "
        "Fix the environment, or find the cause with stable_baselines3.common.vec_env.VecCheckNan."
    )


def check_step(step: Step, count: int, vec_normalize: VecNormalize | None = None) -> None:
    """All that training reads from one ``env.step``, including the last observation of an episode that timed out."""
    check_finite(step.new_obs, step.rewards, count, vec_normalize)
    for env, last in step.timeouts.items():
        padded = map_obs(lambda x, env=env: np.stack([np.zeros_like(x)] * env + [np.asarray(x)]), last)
        check_finite(padded, np.zeros(1), count)


@contextmanager
def protecting(vec_normalize: VecNormalize | None) -> Iterator[None]:
    """Put VecNormalize's statistics back if a bad sample reaches them."""
    names = [name for name in ("obs_rms", "ret_rms", "returns") if name in getattr(vec_normalize, "__dict__", ())]
    saved = {name: copy.deepcopy(getattr(vec_normalize, name)) for name in names}
    try:
        yield
    except NonFiniteSampleError:
        for name, value in saved.items():
            setattr(vec_normalize, name, value)
        raise
