"""What the action-value critic says of a user's observations and actions."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.base import ActionModel
from sb3_crpn.critics.q_network import AtStates, QNetwork
from sb3_crpn.policies.distributions import checked_masks, distribution_of
from sb3_crpn.replay.checks import checked_actions, count_actions
from sb3_crpn.rollouts.batch import leaves, map_obs, to_tensor
from sb3_crpn.rollouts.normalization import Normalization


def prepared(network: QNetwork, obs: Any) -> Any:
    """From arrays of the environment's own observations."""
    return network.prepare(map_obs(lambda x: to_tensor(x, network.knees.device), obs))


def at_states(network: QNetwork, obs: Any) -> AtStates:
    return network.at(prepared(network, obs))


def values_of(outputs: AtStates, model: ActionModel, actions: th.Tensor) -> th.Tensor:
    """The standardized value of one action at each state."""
    return outputs.expanded(outputs(model.encode(actions)).gather(1, model.columns(actions)).mean(1))


@th.no_grad()
def action_values(
    network: QNetwork,
    model: ActionModel,
    policy: ActorCriticPolicy,
    normalization: Normalization,
    observation: Any,
    actions: Any,
    masks: Any,
) -> np.ndarray:
    """As ``CRPN.action_values``, for observations as the policy's networks take them."""
    policy.set_training_mode(False)
    obs, vectorized = policy.obs_to_tensor(observation)
    count, space = len(leaves(obs)[0]), policy.action_space
    outputs = at_states(network, normalization.to_env(map_obs(lambda x: x.cpu().numpy(), obs)))
    if actions is not None:
        if not vectorized and (several := count_actions(actions, space)) is not None:
            count, vectorized = several, True
        actions = to_tensor(checked_actions("action_values", "action", actions, space, count), policy.device)
        values = values_of(outputs, model, actions)
    else:
        masks = None if masks is None else to_tensor(checked_masks(masks, space, count), policy.device)
        values = model.listed_values(outputs, distribution_of(policy, obs, masks=masks).distribution)
    found = network.in_reward_units(values)
    if actions is None and masks is not None:
        found[~masks.cpu().numpy()] = -np.inf
    return found if vectorized else found[0]
