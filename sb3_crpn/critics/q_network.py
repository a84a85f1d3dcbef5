"""The network of the action-value critic."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_crpn.policies.moments import Moments, Standardizers
from sb3_crpn.policies.shapes import flat_size, flattened

N_CHANGES = 32


class QNetwork(nn.Module):
    """
    Smooth in the action, since its second derivative there is the Hessian. The first layer's inputs are a state's
    features, the age of the step, and the action as its action model encodes it. Outputs are in the units of ``values``.

    If it takes an action and flat features, a second head predicts how those change in the step, along some fixed
    directions. Each step then shows the hidden layers what actions do, even where no reward does.
    The last head predicts the logarithm of the return's variance.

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
        self.n_features = flat_size(space) if extractor is None else int(extractor.features_dim)
        #: A product with a one-hot row only picks one column
        self.looks_up = extractor is None and isinstance(space, spaces.Discrete)
        self.first = nn.Linear(self.n_features + 1 + n_actions, layers[0])
        rest = [each for sizes in pairwise(layers) for each in (nn.Linear(*sizes), nn.LayerNorm(sizes[1]), nn.SiLU())]
        self.body = nn.Sequential(nn.LayerNorm(layers[0]), nn.SiLU(), *rest)
        self.head = nn.Linear(layers[-1], n_outputs)
        self.change_head = nn.Linear(layers[-1], N_CHANGES) if n_actions and extractor is None and not self.looks_up else None
        if self.change_head is not None:
            directions = np.random.default_rng(0).standard_normal((self.n_features, N_CHANGES), np.float32)
            self.register_buffer("directions", th.from_numpy(directions) / self.n_features**0.5, persistent=False)
            self.change_head.weight.data *= 0.1
        self.variance_head = nn.Linear(layers[-1], 1)
        with th.no_grad():
            self.variance_head.weight.zero_()
            self.variance_head.bias.zero_()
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

    def hidden_layers(self) -> list[tuple[Any, Any]]:
        """Each one's Linear and LayerNorm, which a SiLU follows."""
        modules = [self.first, *self.body]
        return list(zip(modules[::3], modules[1::3], strict=True))

    def heads(self) -> list[nn.Linear]:
        return [head for head in (self.head, self.change_head, self.variance_head) if head is not None]

    def of_states(self, features: th.Tensor) -> th.Tensor:
        """The first layer's sums, without the age and the action."""
        weight = self.first.weight[:, : self.n_features]
        if self.looks_up:
            return weight.T.contiguous().index_select(0, features).add_(self.first.bias)
        return th.addmm(self.first.bias, features, weight.T)

    def at(self, prepared: Any) -> Callable[[th.Tensor], th.Tensor]:
        """The values of age zero at some states, as a function of the encoded actions alone."""
        with th.no_grad():
            of_states = self.of_states(prepared if self.extractor is None else self.extractor(prepared))
        weight = self.action_weights().detach()
        return lambda actions: self.head(self.body(th.addmm(of_states, actions, weight.T)))
