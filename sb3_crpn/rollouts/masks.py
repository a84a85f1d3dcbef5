"""Asking an environment which actions are legal, by sb3-contrib's convention."""

import warnings

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.distributions import MaskLayoutError, checked_masks, has_custom_distribution


def read_masks(env: VecEnv, first: int = 0) -> np.ndarray:
    """``first`` is the index of ``env``'s first environment among all."""
    masks = env.env_method("action_masks")
    try:
        array = np.array(masks)
    except ValueError as error:
        raise MaskLayoutError("The action masks are not arrays of one shape.") from error
    return checked_masks(array, env.action_space, env.num_envs, first)


def offers_masks(env: VecEnv, policy: ActorCriticPolicy) -> bool:
    """Whether ``env``, which has been reset, has masks that ``policy`` can use. It warns of any others."""
    try:
        if not env.has_attr("action_masks"):
            return False
    except NotImplementedError:  # a vector environment need not give access to attributes
        return False
    try:
        read_masks(env)
        if not has_custom_distribution(policy) or Actor.of(policy).shows_distribution:
            return True
        problem = f"{type(policy).__name__}.evaluate_actions does not use self.action_dist."
    except (MaskLayoutError, TypeError) as error:
        problem = str(error)
    warnings.warn(
        f"Training without masks, although the environment has action_masks. {problem} Lay them out as for MaskablePPO, "
        "or pass use_masking=False to learn().",
        stacklevel=3,
    )
    return False
