"""Asking an environment which actions are legal, by sb3-contrib's convention."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.patching import overriding
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.distributions import MaskError, MaskLayoutError, checked_masks, has_custom_distribution
from sb3_crpn.policies.prediction import MASK_SOURCE


def _own_method(env: Any) -> Callable[[], Any] | None:
    """``action_masks`` of the vector environment itself, or of one that it wraps."""
    while env is not None and inspect.getattr_static(env, "action_masks", None) is None:
        env = inspect.getattr_static(env, "venv", None)
    return env.action_masks if env is not None and callable(env.action_masks) else None


def _has_masks(env: VecEnv) -> bool:
    try:
        return _own_method(env) is not None or env.has_attr("action_masks")
    except (NotImplementedError, AttributeError):  # an adapter round a simulator need not give access to attributes
        return False


def read_masks(env: VecEnv, first: int | None = 0) -> np.ndarray:
    """``first`` is the index of ``env``'s first environment among all, or None if a row may have no legal action."""
    try:
        masks = method() if (method := _own_method(env)) else env.env_method("action_masks")
    except EOFError as error:
        raise MaskError(
            "A worker process ended while its action_masks() was called, and printed the cause above. That method must "
            "take no argument. Fix it, or pass use_masking=False to learn(), and make the environments again."
        ) from error
    try:
        array = np.array(masks)
    except ValueError as error:
        raise MaskLayoutError("The action masks are not arrays of one shape.") from error
    return checked_masks(array, env.action_space, env.num_envs, first)


def offers_masks(env: VecEnv, policy: ActorCriticPolicy) -> bool:
    """Whether ``env``, which has been reset, has masks that ``policy`` can use. It warns of any others."""
    if not _has_masks(env):
        return False
    try:
        read_masks(env)
        if not has_custom_distribution(policy) or Actor.of(policy).shows_distribution:
            return True
        problem = f"{type(policy).__name__}.evaluate_actions does not use self.action_dist."
    except (MaskLayoutError, TypeError, NotImplementedError) as error:
        problem = str(error)
    warnings.warn(
        f"Training without masks, although the environment has action_masks. {problem} Lay them out as for MaskablePPO, "
        "or pass use_masking=False to learn().",
        stacklevel=3,
    )
    return False


def masks_if_any(env: VecEnv) -> np.ndarray | None:
    return read_masks(env, None) if _has_masks(env) else None


@contextmanager
def masking_evaluations(callback: BaseCallback) -> Iterator[None]:
    """While SB3's ``EvalCallback`` plays, however deep it lies in ``callback``, ``predict`` has its environment's masks."""

    def masked(evaluation: EvalCallback, on_step: Callable[[], bool]) -> bool:
        token = MASK_SOURCE.set(partial(masks_if_any, evaluation.eval_env))  # type: ignore[arg-type]
        try:
            return on_step()
        finally:
            MASK_SOURCE.reset(token)

    with ExitStack() as stack:
        waiting: list[Any] = [callback]
        while waiting:
            if isinstance(each := waiting.pop(), EvalCallback):
                stack.enter_context(overriding(each, "on_step", partial(masked, each, each.on_step)))
            if isinstance(each, BaseCallback):
                waiting += [*getattr(each, "callbacks", ()), *(getattr(each, name, None) for name in _CHILDREN)]
        yield


_CHILDREN = ("callback", "callback_on_new_best")
