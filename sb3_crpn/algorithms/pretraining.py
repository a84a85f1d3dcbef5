"""Learning from the replay alone: what an update is shown in place of a rollout, and how its result compares with the logs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.critics import queries
from sb3_crpn.critics.action_value import ActionValueCritic
from sb3_crpn.critics.base import Data
from sb3_crpn.policies.distributions import distribution_of
from sb3_crpn.policies.scaling import ActionUnits, scaling_of
from sb3_crpn.policies.shapes import n_amounts
from sb3_crpn.replay.episodes import episode_rows
from sb3_crpn.replay.store import Store
from sb3_crpn.replay.views.hindsight import Hindsight
from sb3_crpn.rollouts.batch import Batch, chunk_size, map_obs, to_tensor
from sb3_crpn.rollouts.normalization import Normalization

MAX_UPDATES = 200
N_STEPS = 256  # that stand in for a rollout
JUDGED = 1024  # steps, and episodes


@dataclass(frozen=True)
class LogComparison:
    """
    A policy beside the replay's steps. Returns are discounted, from the start of each episode to where its log ends.

    :param amount_gap: The root mean square of its distance from the logged amounts, as a share of half their range
    :param choice_gap: The share of the logged choices at which it would choose otherwise
    :param estimated_return: The critic's, for the policy
    :param logged_return: What those episodes earned
    """

    amount_gap: float | None
    choice_gap: float | None
    estimated_return: float
    logged_return: float


def default_updates(replay: Store) -> int:
    return min(math.ceil(math.sqrt(replay.size())), MAX_UPDATES)


def _batch(replay: Store, ids: np.ndarray, policy: ActorCriticPolicy, normalization: Normalization) -> Batch:
    """Where a mask is not known, all actions count as legal."""
    rows, masks = replay.at(ids), None
    obs, actions = (
        map_obs(lambda x: to_tensor(x, policy.device), each) for each in (normalization.to_policy(rows.obs), rows.actions)
    )
    actions = actions.long().flatten() if isinstance(policy.action_space, spaces.Discrete) else actions.float()
    if scaling_of(policy).needs_masks and rows.masks is not None:
        masks = to_tensor(rows.masks | ~rows.masks.any(1, keepdims=True), policy.device)
    return Batch(obs, actions, np.ones(len(ids), dtype=bool), np.zeros(len(ids)), masks, chunk_size(policy.observation_space))


def logged_data(
    replay: Store,
    policy: ActorCriticPolicy,
    normalization: Normalization,
    hindsight: Hindsight | None,
    rng: np.random.Generator,
) -> Data:
    """For one update. A VecNormalize follows these steps as it would played ones."""
    ids = replay.draw(N_STEPS, rng)
    normalization.observe(replay.observations(ids))
    return Data(_batch(replay, ids, policy, normalization), normalization, None, replay, hindsight, ids)


@th.no_grad()
def compare(
    replay: Store, policy: ActorCriticPolicy, critic: ActionValueCritic, normalization: Normalization, gamma: float
) -> LogComparison:
    rng, model, network = np.random.default_rng(0), critic.actions(policy), critic.network

    def likeliest(ids: np.ndarray) -> th.Tensor:
        chunks = _batch(replay, ids, policy, normalization).chunks()
        return th.cat(
            [distribution_of(policy, each.obs, each.actions, each.masks).mode().reshape(len(each), -1) for each in chunks]
        )

    def values(ids: np.ndarray) -> Any:
        outputs = queries.at_states(network, replay.observations(ids))
        return network.in_reward_units(queries.values_of(outputs, model, likeliest(ids).float()))

    count, n = min(JUDGED, chunk_size(policy.observation_space)), n_amounts(policy.action_space)
    own, logged = likeliest(ids := replay.draw(count, rng)), to_tensor(replay.at(ids).actions, policy.device)
    amount_gap = choice_gap = None
    if n:
        units = ActionUnits.of(policy)
        amount_gap = float((units.clipped(own[:, :n]) - units.clipped(logged[:, :n])).square().mean().sqrt())
    if n < own.shape[1]:
        choice_gap = float((own[:, n:] != logged[:, n:]).float().mean())

    episodes = episode_rows(replay)
    episodes = episodes[:: -(-len(episodes) // count)]
    outcomes = [replay.outcomes(rows[:-1]) for rows in episodes]
    earned = np.mean([rewards @ gamma ** np.arange(len(rewards)) for rewards, _ in outcomes])
    # The critic's values also count what would have followed an episode that was cut off
    beyond = np.array([gamma ** len(ends) * (not ends[-1]) for _, ends in outcomes])
    first, last = (values(np.array([rows[place] for rows in episodes])) for place in (0, -1))
    return LogComparison(amount_gap, choice_gap, float(np.mean(first - beyond * last)), float(earned))
