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
    return "critic" in state and "exploration" not in state


def parts_state(state: dict[str, Any]) -> dict[str, Any]:
    """The action model had the noise's state, and the critic neither its last heads nor the policy's as a number."""
    critic = dict(state["critic"])
    actions, _ = critic.pop("actions", {}), critic.pop("level", None)
    exploration = dict(kind="exploration", max_log_std=actions.get("ceiling"), noise_cost=actions.get("noise_cost", 1.6))
    exploration["variety"] = float(critic.get("experience", 0))  # a policy that has trained does not start to search
    critic["reward_limit"] = critic.pop("ceiling") | dict(kind="reward limit")
    if "network" in critic:
        width = critic["network"]["head.weight"].shape[1]
        heads, added = ["variance_head"], {}
        if len(critic["network"]["head.weight"]) == 1:
            heads.append("short_head")
            added = {f"short_values.{name}": th.zeros(()) for name in ("count", "mean", "std")}
        for head in heads:
            added |= {f"{head}.weight": th.zeros(1, width), f"{head}.bias": th.zeros(1)}
        optimizer = dict(critic["optimizer"])
        for name in {"first_moments", "second_moments"} & optimizer.keys():
            optimizer[name] = th.nn.functional.pad(optimizer[name], (0, len(heads) * (width + 1)))
        critic |= dict(network=critic["network"] | added, optimizer=optimizer, prior_skill=float(critic.pop("pretrained")))
    action_range = dict(kind="action range", stage="untested", wanted=0.0)
    return state | dict(critic=critic, exploration=exploration, action_range=action_range)


def with_choices_as_inputs(state: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """
    Several choices only added up. As inputs of weight zero they give the same values, and the optimizer starts afresh.

    :param like: The state of the parts that are to take it
    """
    critic = state["critic"]
    if "network" not in critic or critic["kind"] != like["critic"]["kind"] or not critic["kind"].startswith("categorical"):
        return state
    weight = critic["network"]["first.weight"]
    if (added := like["critic"]["network"]["first.weight"].shape[1] - weight.shape[1]) <= 0:
        return state
    network = critic["network"] | {"first.weight": th.nn.functional.pad(weight, (0, added))}
    return state | dict(critic=critic | dict(network=network, optimizer=dict(count=0)))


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
    return dict(format=4, spaces=None, checksum=None, rows=rows, n_outdated=0)
