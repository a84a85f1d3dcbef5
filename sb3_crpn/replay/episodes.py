"""Whole episodes with Minari's fields, to the replay's steps and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from torch.utils._pytree import tree_map

from sb3_crpn.policies.distributions import MaskError, checked_masks
from sb3_crpn.policies.shapes import as_masks, choice_sizes, part, parts_of
from sb3_crpn.policies.structure import as_structure, structure_of
from sb3_crpn.replay.checks import checked, checked_actions, clipped
from sb3_crpn.replay.store import Steps, Store
from sb3_crpn.rollouts.batch import map_obs

CALLER = "add_episodes"
FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_NUMBER, _FLAG = spaces.Box(-np.inf, np.inf, (1,)), spaces.MultiBinary(1)


@dataclass(frozen=True)
class Episode:
    """Of n steps, and n + 1 observations. A field can also be read by its name, as from a dictionary."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def _field(episode: Any, name: str) -> Any:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _steps_of(episode: Any, index: int, observation_space: spaces.Space, action_space: spaces.Space) -> Steps:
    """With no axis for the environment, and with masks that are all false if it has none."""
    found, of = {name: _field(episode, name) for name in FIELDS}, f"episode {index}'s"
    if missing := [name for name in FIELDS if found[name] is None]:
        raise ValueError(f"{CALLER} needs the fields {', '.join(FIELDS)}, and episode {index} has no {missing[0]}.")
    if not (count := np.size(found["rewards"])):
        raise ValueError(f"{CALLER} needs a step in each episode, and {of} rewards are empty. Leave it out.")
    obs = checked(
        CALLER, f"{of} observations (one more than its rewards)", found["observations"], observation_space, count + 1
    )
    actions = checked_actions(CALLER, f"{of} actions", found["actions"], action_space, count)
    rewards = checked(CALLER, f"{of} rewards", found["rewards"], _NUMBER, count)[:, 0]
    terminated, truncated = (checked(CALLER, f"{of} {name}", found[name], _FLAG, count)[:, 0] > 0 for name in FIELDS[3:])
    for name, flags in zip(FIELDS[3:], (terminated, truncated), strict=True):
        if flags[:-1].any():
            raise ValueError(f"{CALLER} found that {of} {name} end it at step {flags.argmax()} of {count}. Split it there.")
    masks = np.zeros((count, sum(choice_sizes(action_space))), dtype=bool)
    if (given := _field(episode, "action_masks")) is not None:
        try:
            masks = checked_masks(given[:count] if len(given) == count + 1 else given, action_space, count)
        except MaskError as error:
            raise ValueError(f"{CALLER} cannot use {of} action_masks. {error}") from None
        if (forbidden := (as_masks(action_space, actions) & ~masks).any(1)).any():
            raise ValueError(f"{CALLER} found that {of} action_masks forbid its action at step {forbidden.argmax()}.")
    before, after = map_obs(lambda x: x[:-1], obs), map_obs(lambda x: x[1:], obs)
    return Steps(before, after, actions, rewards, terminated, np.arange(count) == count - 1, masks)


def _infos_of(episode: Any, count: int) -> list[Any]:
    """One for each step. Minari's are a dictionary of arrays, which start with the reset's."""
    infos = _field(episode, "infos")
    if isinstance(infos, Mapping):
        return [tree_map(lambda each, step=step: each[step - count], infos, is_leaf=_is_column) for step in range(count)]
    return [{}] * count if infos is None else list(infos)[-count:]


def _is_column(value: Any) -> bool:
    return not isinstance(value, Mapping)


def as_steps(episodes: Iterable[Any], observation_space: spaces.Space, action_space: spaces.Space, with_infos: bool) -> Steps:
    """As if one environment had played them in turn. An episode whose last step ends nothing was cut off there."""
    if _field(episodes, "rewards") is not None:
        raise ValueError(f"{CALLER} takes several episodes. Put a single one in a list.")
    found, infos = [], []
    for index, episode in enumerate(episodes):
        found.append(_steps_of(episode, index, observation_space, action_space))
        infos += _infos_of(episode, len(found[-1].rewards)) if with_infos else []
    if not found:
        raise ValueError(f"{CALLER} was given no episode.")
    columns = list(zip(*found, strict=True))[:-1]
    steps = Steps(*(map_obs(lambda *parts: np.concatenate(parts)[:, None], *column) for column in columns))
    if np.mean(~np.isclose(inside := clipped(action_space, steps.actions), steps.actions)) > 0.5:
        raise ValueError(
            f"{CALLER} found most actions outside {action_space}: they run from {steps.actions.min():g} to "
            f"{steps.actions.max():g}. Give them in the environment's own units, or clip them if it does."
        )
    masks = steps.masks if np.any(steps.masks) else None
    return steps._replace(actions=inside, masks=masks, infos=np.array(infos, dtype=object)[:, None] if infos else None)


def episode_rows(store: Store) -> list[np.ndarray]:
    """The ids of each episode's rows, the last of which is no step. The episodes are in the order in which they began."""
    ids, heads = store.steps(), np.arange(store.end - store.first)
    heads[store.following(ids) - store.first] = ids - store.first
    while not np.array_equal(heads[heads], heads):
        heads = heads[heads]
    order = heads.argsort(kind="stable")
    return [rows for rows in np.split(order + store.first, np.flatnonzero(np.diff(heads[order])) + 1) if len(rows) > 1]


def episode_at(store: Store, ids: np.ndarray, observed: spaces.Space, obs: Any) -> Episode:
    """``obs`` are those rows' observations, without any traces."""
    steps, space = store.at(ids[:-1]), store.action_space
    shaped = {key: part(obs, key).reshape(len(ids), *each.shape or ()) for key, each in parts_of(observed).items()}
    actions = as_structure(space, steps.actions) if structure_of(space) else steps.actions.reshape(-1, *space.shape or ())
    truncations = (np.arange(len(ids) - 1) == len(ids) - 2) & ~steps.terminated
    masks = steps.masks if steps.masks is not None and steps.masks.any(1).all() else None
    return Episode(shaped.get(None, shaped), actions, steps.rewards, steps.terminated, truncations, masks)
