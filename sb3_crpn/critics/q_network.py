"""The network of the action-value critic."""

from collections.abc import Callable

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_crpn.policies.moments import Moments, Standardizers
from sb3_crpn.rollouts.batch import leaves

WIDTH = 128
DEPTH = 2


class QNetwork(nn.Module):
    """
    ``Q(s, a)``, smooth in the action, since its second derivative there is the Hessian. Its inputs are a state's
    features, the age of the step, and the action in units of order 1. Its output is in the units of ``values``.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space):
        super().__init__()
        self.observation_space = observation_space
        self.observations, self.values = Standardizers(observation_space), Moments(())
        self.n_features, n_actions = get_flattened_obs_dim(observation_space), get_action_dim(action_space)
        self.first = nn.Linear(self.n_features + 1 + n_actions, WIDTH)
        rest = [layer for _ in range(DEPTH - 1) for layer in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU())]
        self.body = nn.Sequential(nn.LayerNorm(WIDTH), nn.SiLU(), *rest)
        self.head = nn.Linear(WIDTH, 1)
        with th.no_grad():
            # Or a few actions would be lost among many features
            self.first.weight[:, -n_actions:] *= min(max((self.n_features / n_actions) ** 0.5, 2.0), 5.0)
            self.head.weight *= 0.1

    def features(self, obs: PyTorchObs) -> th.Tensor:
        parts = leaves(self.observations(preprocess_obs(obs, self.observation_space)))
        return th.cat([part.flatten(1) for part in parts], dim=1) if len(parts) > 1 else parts[0].flatten(1)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return self.head(self.body(self.first(inputs)))[:, 0]

    def at(self, features: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
        """Today's values at some states, as a function of the actions alone."""
        weight = self.first.weight.detach()
        of_states = th.addmm(self.first.bias.detach(), features, weight[:, : self.n_features].T)
        return lambda actions: self.head(self.body(th.addmm(of_states, actions, weight[:, self.n_features + 1 :].T)))[:, 0]
