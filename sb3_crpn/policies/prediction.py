"""``predict``, with action masks and memory."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_crpn.policies.distributions import (
    as_evaluated,
    checked_masks,
    distribution_of,
    has_custom_distribution,
    shows_distribution,
)
from sb3_crpn.policies.memory import Memory, memory_in
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import Mixed
from sb3_crpn.policies.structure import one_for_each, structure_of

#: Gives the masks of the environment that an evaluation loop plays, while one runs that passes none
MASK_SOURCE: ContextVar[Callable[[], Any] | None] = ContextVar("mask_source", default=None)
STATELESS_CALLS = 3  # in a row, before a warning


def predict(
    policy: ActorCriticPolicy,
    observation: Any,
    state: Any = None,
    episode_start: Any = None,
    deterministic: bool = False,
    action_masks: Any = None,
) -> tuple[np.ndarray, Any]:
    """As in SB3, with MaskablePPO's ``action_masks``, and with RecurrentPPO's ``state`` if the policy has memory."""
    if action_masks is None and scaling_of(policy).needs_masks and (action_masks := _offered_masks()) is None:
        raise ValueError(
            "This model was trained under action masks, and would pick illegal actions without them. Pass action_masks to "
            "predict, and evaluate with sb3_contrib.common.maskable.evaluation.evaluate_policy. Masks that are all true "
            "allow every action."
        )
    if (memory := memory_in(policy.observation_space)) is None:
        actions, state = _act(policy, observation, state, episode_start, deterministic, action_masks)
        return _as_given(policy, actions), state

    obs, vectorized = _as_batch(memory, observation)
    starts = np.asarray(episode_start, dtype=bool)
    if state is None and action_masks is not None and episode_start is not None and not starts.all():
        state = vars(policy).get("_last_state")  # sb3-contrib's evaluate_policy drops it whenever it passes masks
    _count_stateless(policy, state is None and not starts.all())
    features, traces = _recall(memory, obs, state, episode_start)
    actions = _act(policy, features, None, None, deterministic, action_masks)[0]
    vars(policy)["_last_state"] = state = (memory.remember(obs, actions, traces),)
    return _as_given(policy, actions if vectorized else actions.squeeze(0)), state


def _as_given(policy: ActorCriticPolicy, actions: Any) -> Any:
    """One action or a batch, in the structure of the user's space."""
    if structure_of(space := policy.action_space) is None:
        return actions
    return one_for_each(space, actions) if actions.ndim > 1 else one_for_each(space, actions[None])[0]


def _recall(memory: Memory, obs: Any, state: Any, episode_start: Any) -> tuple[dict[str, Any], Any]:
    count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    starts = np.broadcast_to(np.asarray(episode_start, dtype=bool).ravel(), count)
    traces = memory.blank(count) if state is None else np.asarray(state[0], np.float32)
    if traces.shape != (count, *memory.state_shape):
        raise ValueError(
            f"The state has shape {traces.shape}, but {count} observations need {(count, *memory.state_shape)}. "
            "Pass the state that the last call to predict returned, or None at first."
        )
    return memory.recall(obs, traces, starts | (state is None))


def with_traces(policy: ActorCriticPolicy, observation: Any, state: Any, episode_start: Any) -> Any:
    """What ``predict`` would show the policy's networks: one observation, or a batch."""
    if (memory := memory_in(policy.observation_space)) is None:
        return observation
    obs, vectorized = _as_batch(memory, observation)
    return {key: each if vectorized else each[0] for key, each in _recall(memory, obs, state, episode_start)[0].items()}


class Predicting:
    """A base of the policies whose own method is that function."""

    predict = predict


def _offered_masks() -> Any:
    return source() if (source := MASK_SOURCE.get()) else None


def _as_batch(memory: Memory, observation: Any) -> tuple[Any, bool]:
    def batched(sample: Any, space: Any) -> tuple[np.ndarray, bool]:
        return np.reshape(sample, (-1, *space.shape)), is_vectorized_observation(np.asarray(sample), space)

    if not isinstance(observation, dict):
        return batched(observation, memory.observed)
    parts = {key: batched(observation[key], space) for key, space in memory.observed.items()}  # type: ignore[attr-defined]
    return {key: pair[0] for key, pair in parts.items()}, any(pair[1] for pair in parts.values())


def _count_stateless(policy: ActorCriticPolicy, stateless: bool) -> None:
    if (calls := vars(policy).get("_stateless_calls", 0)) < STATELESS_CALLS:
        vars(policy)["_stateless_calls"] = calls = (calls + 1) * stateless
        if calls == STATELESS_CALLS:
            warnings.warn(
                "This model has memory, but predict is called again and again with no state, so it forgets at each step. "
                "Write: action, state = model.predict(obs, state, episode_start).",
                stacklevel=4,
            )


@th.no_grad()
def _act(
    policy: ActorCriticPolicy, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> tuple[np.ndarray, Any]:
    if action_masks is None:
        # A class of the user's may have its own. This package's classes get here from theirs.
        plain = BasePolicy if isinstance(policy, Predicting) else type(policy)
        return plain.predict(policy, observation, state, episode_start, deterministic)
    policy.set_training_mode(False)
    obs, vectorized = policy.obs_to_tensor(observation)
    count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    masks = th.as_tensor(checked_masks(action_masks, policy.action_space, count), device=policy.device)
    if has_custom_distribution(policy) and not shows_distribution(policy, obs, as_evaluated(policy(obs)[0])):
        raise ValueError(f"{type(policy).__name__} cannot be masked: its evaluate_actions does not use self.action_dist.")
    actions = distribution_of(policy, obs, masks=masks).get_actions(deterministic).cpu().numpy()
    if isinstance(space := policy.action_space, Mixed):
        actions = actions.clip(space.low, space.high)
    return actions if vectorized else actions.squeeze(0), state
