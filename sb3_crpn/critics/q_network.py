"""The network of the action-value critic."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_crpn.policies.moments import Moments, Standardizers
from sb3_crpn.policies.shapes import flattened

N_CHANGES = 32
SAMPLED_CHANGES = 1024
MIN_CHANGE = 0.02


class QNetwork(nn.Module):
    """
    Smooth in the action, since its second derivative there is the Hessian. The first layer's inputs are a state's
    features, the age of the step, and the action as its action model encodes it. Outputs are in the units of ``values``.

    If it takes an action and flat features, a second head predicts how those change in the step, along some fixed
    directions. Each step then shows the hidden layers what actions do, even where no reward does.

    :param extractor: The user's, or None to read observations flat
    """

    directions: th.Tensor

    def __init__(
        self,
        space: spaces.Space,
        extractor: BaseFeaturesExtractor | None,
        layers: Sequence[int],
        n_actions: int,
        n_outputs: int,
    ):
        super().__init__()
        self.space, self.extractor, self.layers = space, extractor, list(layers)
        self.observations, self.values = Standardizers(space), Moments(())
        self.n_features = get_flattened_obs_dim(space) if extractor is None else extractor.features_dim
        #: A product with a one-hot row only picks one column
        self.looks_up = extractor is None and isinstance(space, spaces.Discrete)
        self.first = nn.Linear(self.n_features + 1 + n_actions, layers[0])
        rest = [each for sizes in pairwise(layers) for each in (nn.Linear(*sizes), nn.LayerNorm(sizes[1]), nn.SiLU())]
        self.body = nn.Sequential(nn.LayerNorm(layers[0]), nn.SiLU(), *rest)
        self.head = nn.Linear(layers[-1], n_outputs)
        self.change_head = nn.Linear(layers[-1], N_CHANGES) if n_actions and extractor is None and not self.looks_up else None
        if self.change_head is not None:
            directions = np.random.default_rng(0).standard_normal((self.n_features, N_CHANGES), np.float32)
            self.register_buffer("directions", th.as_tensor(directions) / self.n_features**0.5, persistent=False)
            self.change_head.weight.data *= 0.1
        with th.no_grad():
            # Or a few actions would be lost among many features
            self.action_weights().mul_(min(max((self.n_features / max(n_actions, 1)) ** 0.5, 2.0), 5.0))
            self.head.weight *= 0.1
        self.eval()  # as the policy is

    def action_weights(self) -> th.Tensor:
        return self.first.weight[:, self.n_features + 1 :]

    def prepare(self, obs: Any) -> PyTorchObs:
        """The part of the work on observations that has no weights, and so is done once for a round of minibatches."""
        if self.extractor is not None:
            return self.observations(preprocess_obs(obs, self.space))
        return obs.long().flatten() if self.looks_up else flattened(self.space, self.observations(obs), th)

    def _of_states(self, prepared: Any) -> th.Tensor:
        weight = self.first.weight[:, : self.n_features]
        if self.looks_up:
            return weight.index_select(1, prepared).T + self.first.bias
        return nn.functional.linear(prepared if self.extractor is None else self.extractor(prepared), weight, self.first.bias)

    def forward(self, prepared: Any, ages: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The last hidden layer, which the heads read."""
        if self.looks_up:
            hidden = self._of_states(prepared) + th.cat([ages, actions], 1) @ self.first.weight[:, self.n_features :].T
        else:
            hidden = self.first(th.cat([prepared if self.extractor is None else self.extractor(prepared), ages, actions], 1))
        return self.body(hidden)

    def changes(self, prepared: Any, goes_on: th.Tensor) -> th.Tensor:
        """The targets of ``change_head``, of order 1, for rows in time order. ``goes_on`` is 1 where the next follows."""
        # The scales are from a sample, so that wide observations are read only once
        stride = len(prepared) // SAMPLED_CHANGES + 1
        scales = (goes_on[:-1:stride] * (prepared[1::stride] - prepared[:-1:stride])).square().mean(0).sqrt()
        projected = prepared @ (self.directions / scales.clamp(min=MIN_CHANGE)[:, None])
        return ((projected.roll(-1, 0) - projected) * goes_on).clamp_(-5, 5)

    def at(self, prepared: PyTorchObs) -> Callable[[th.Tensor], th.Tensor]:
        """Today's outputs, those of age zero, at some states, as a function of the encoded actions alone."""
        with th.no_grad():
            of_states = self._of_states(prepared)
        weight = self.action_weights().detach()
        return lambda actions: self.head(self.body(th.addmm(of_states, actions, weight.T)))
