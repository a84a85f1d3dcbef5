"""Reading what format 4 stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch.utils._pytree import tree_leaves


def is_parts_state(state: dict[str, Any]) -> bool:
    return "exploration" in state


def parts_state(state: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """
    Exploration was a part of its own. An action-value critic keeps its values, and its optimizer starts afresh.

    :param like: The state of the parts that are to take it
    """
    state = dict(state)
    n_changes, new = state.pop("exploration")["variety"], like["critic"]
    if "norm" in state:  # the search goes on for as long as it would have
        turn = dict(scouting=False, episodes=0.0, steps=0.0)
        state["search"] = dict(kind="search", evidence=2.0 * n_changes, weight=0.0, owed=0.0, longest=0, **turn)
    sizes = state["critic"]["reward_limit"]["sizes"]
    limit = dict(kind="reward limit", sizes=sizes, center=0.0 if sizes else None)
    critic = state["critic"] = state["critic"] | dict(reward_limit=limit)
    if "network" not in critic or critic["kind"] != new["kind"]:
        return state
    kept = {name: critic[name] for name in ("reward_limit", "prior_skill", "experience")}
    network = _network_state(critic["network"], new["network"])
    return state | dict(critic=new | kept | dict(network=network, optimizer=dict(count=0)))


def _network_state(old: dict[str, th.Tensor], like: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """
    Nothing was compressed, and there were no products: they join with
    weights of zero in the heads. Up to format 3, several choices were no inputs either, and join in the same way.
    """
    state = {name: each.clone() for name, each in like.items() if name.startswith(("first.", "heads.", "knees"))}
    state |= {name: each for name, each in old.items() if name.startswith(("extractor.", "observations.", "values.", "body."))}
    first = old["first.weight"]
    state["first.weight"][: len(first)] = th.nn.functional.pad(first, (0, like["first.weight"].shape[1] - first.shape[1]))
    state["first.bias"][: len(first)] = old["first.bias"]
    state["knees"].fill_(1e4)
    for kind in ("weight", "bias"):
        heads = dict(value=old[f"head.{kind}"], variance=old.get(f"variance_head.{kind}"))
        if f"heads.state_value.{kind}" in state:
            heads |= dict(value=old[f"head.{kind}"][:-1], state_value=old[f"head.{kind}"][-1:])
        for name, stored in heads.items():
            if stored is not None and (target := state.get(f"heads.{name}.{kind}")) is not None:
                target.zero_()[tuple(map(slice, stored.shape))] = stored
    return state


def replay_contents(contents: dict[str, Any], checksum: Callable[..., int]) -> dict[str, Any]:
    """One pickle held all rows. Infos were padded to one width, and an episode's last observation could be infinite."""
    rows = dict(contents["rows"])
    arrays = [each for each in tree_leaves(rows) if each is not None]
    if contents["checksum"] not in (None, checksum(arrays, contents["spaces"] or "")):
        raise ValueError("its checksum does not match")
    for array in tree_leaves(rows["obs"]):
        for row in np.flatnonzero(rows["terminated"]) if array.dtype.kind == "f" else ():
            if not np.isfinite(array[last := row + rows["gaps"][row]]).all():
                array[last] = array[row]
    if rows.get("infos") is not None:
        rows["infos"] = rows["infos"].astype(object)
    return contents | dict(rows=rows)
