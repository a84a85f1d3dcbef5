"""Reading what format 3 stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch.utils._pytree import tree_leaves, tree_map

STEP, TERMINAL, CUT_OFF = range(3)


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    for name in ("given", "max_hold"):
        attributes["_recipe"].pop(name, None)
    if "alpha" in attributes:
        attributes["hindsight"] = False  # its environment's compute_reward has never been checked
    attributes["_normalized"] = attributes.get("_last_original_obs") is not None
    if attributes.get("max_replay_bytes") == 2**29:  # the default, which was for float32 rows without episodes' ends
        attributes["max_replay_bytes"] = 2**31


def upgrade_model(model: Any) -> None:
    """Once it is loaded. With memory, the critic's statistics were of VecNormalize's output, and are now taken afresh."""
    if vars(model).pop("_narrowed"):
        model._parts.action_range.stage = "narrowed"
    if model.memory and model._normalized and model.replay_buffer:
        for standardizer in model._parts.critic.network.observations:
            standardizer.count.zero_()


def is_parts_state(state: dict[str, Any]) -> bool:
    return "critic" in state and "action_range" not in state


def parts_state(state: dict[str, Any]) -> dict[str, Any]:
    """The action model had the noise's state, and the critic had the policy's skill as a flag."""
    critic = dict(state["critic"])
    critic.pop("actions", None), critic.pop("level", None)
    critic["reward_limit"] = critic.pop("ceiling") | dict(kind="reward limit")
    if "network" in critic:
        critic["prior_skill"] = float(critic.pop("pretrained"))
    exploration = dict(variety=float(critic.get("experience", 0)))  # a policy that has trained does not start to search
    action_range = dict(kind="action range", stage="untested", wanted=0.0)
    return state | dict(critic=critic, exploration=exploration, action_range=action_range)


def scaling_state(state: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """Whether masks are needed was a number."""
    state = dict(state)
    if (flag := state.pop("needs_masks", None)) is not None:
        state["mask_flag"] = flag.new_zeros(int(flag > 0.5))
    return state


def replay_contents(contents: dict[str, Any], checksum: Callable[..., int], to_env: Callable[[Any], Any]) -> dict[str, Any]:
    """One episode's rows after another's, with none for the observation after a termination. The spaces were not named."""
    fields = [contents[name] for name in ("obs", "actions", "rewards", "kinds", "masks")]
    if contents["checksum"] not in (None, checksum(each for each in tree_leaves(fields) if each is not None)):
        raise ValueError("its checksum does not match")
    obs, actions, rewards, kinds, masks = fields
    if not np.isin(kinds, (STEP, TERMINAL, CUT_OFF)).all():
        raise ValueError("it has rows of an unknown kind")
    if isinstance(obs, dict) and "memory traces" in obs:  # these were kept as VecNormalize gave them
        obs = to_env(obs)
    source = np.repeat(np.arange(len(kinds)), 1 + (kinds == TERMINAL))
    is_step = (kinds[source] != CUT_OFF) & (np.diff(source, prepend=-1) > 0)
    index = np.arange(len(source))
    times = index - np.maximum.accumulate(np.where(np.roll(is_step, 1), 0, index))
    rows = dict(
        obs=tree_map(lambda array: array[source], obs),
        actions=actions[source],
        rewards=rewards[source] * is_step,
        terminated=(kinds[source] == TERMINAL) & is_step,
        gaps=is_step.astype(np.int32),
        times=times.astype(np.int32),
        played=is_step,
        masks=None if masks is None else masks[source],
    )
    return dict(format=4, spaces=None, checksum=None, rows=rows)
