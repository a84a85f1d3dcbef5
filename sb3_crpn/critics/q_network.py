"""The network of the action-value critic."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_crpn.policies.layers import full_precision
from sb3_crpn.policies.moments import Moments, Standardizers
from sb3_crpn.policies.shapes import flat_size, flattened, parts_of

N_CHANGES = 32
SWAPPED_ROWS = 2048  # at once


class QNetwork(nn.Module):
    """
    Smooth in the action, since its second derivative there is the Hessian. The first layer's inputs are a state's
    features, the age of the step, and the action as its action model encodes it. Outputs are in the units of ``values``.

    With continuous actions and flat features, a second head predicts how those change in the step, along some fixed
    directions. Each step then shows the hidden layers what actions do, even where no reward does.
    With any continuous actions, another predicts the return over a short horizon, in the units of ``short_values``.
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
        normalize_images: bool = True,
    ):
        super().__init__()
        self.space, self.extractor, self.layers, self.normalize_images = space, extractor, list(layers), normalize_images
        self.observations, self.values = Standardizers(space, flat=extractor is None), Moments(())
        self.n_features = flat_size(space) if extractor is None else int(extractor.features_dim)
        #: A product with a one-hot row only picks one column
        self.looks_up = extractor is None and isinstance(space, spaces.Discrete)
        self.first = nn.Linear(self.n_features + 1 + n_actions, layers[0])
        rest = [each for sizes in pairwise(layers) for each in (nn.Linear(*sizes), nn.LayerNorm(sizes[1]), nn.SiLU())]
        self.body = nn.Sequential(nn.LayerNorm(layers[0]), nn.SiLU(), *rest)
        self.head = nn.Linear(layers[-1], n_outputs)
        predicts_changes = n_outputs == 1 and extractor is None and not self.looks_up
        self.change_head = nn.Linear(layers[-1], N_CHANGES) if predicts_changes else None
        if self.change_head is not None:
            directions = np.random.default_rng(0).standard_normal((self.n_features, N_CHANGES), np.float32)
            self.register_buffer("directions", th.from_numpy(directions) / self.n_features**0.5, persistent=False)
            self.change_head.weight.data *= 0.1
        self.short_head = nn.Linear(layers[-1], 1) if n_outputs == 1 else None
        if self.short_head is not None:
            self.short_values = Moments(())
            self.short_head.weight.data *= 0.1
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

    def _in_unit_range(self, obs: Any) -> Any:
        """Images that are read flat, so that pixels that are only off or on stay as they are."""
        images = [key for key, space in parts_of(self.space).items() if is_image_space(space) and self.extractor is None]
        for key in images:
            obs = obs / 255 if key is None else obs | {key: obs[key] / 255}
        return obs

    def observe(self, obs: Any) -> None:
        """Merge some observations into their statistics."""
        self.observations.observe(self._in_unit_range(obs), keep_whole=self.extractor is not None)

    def prepare(self, obs: Any) -> PyTorchObs:
        """The part of the work on observations that has no weights, and so is done once for a round of minibatches."""
        if self.extractor is not None:
            return self.observations(preprocess_obs(obs, self.space, self.normalize_images))
        return (
            obs.long().flatten() if self.looks_up else flattened(self.space, self.observations(self._in_unit_range(obs)), th)
        )

    def hidden_layers(self) -> list[tuple[Any, Any]]:
        """Each one's Linear and LayerNorm, which a SiLU follows."""
        modules = [self.first, *self.body]
        return list(zip(modules[::3], modules[1::3], strict=True))

    def heads(self) -> list[nn.Linear]:
        return [head for head in (self.head, self.change_head, self.short_head, self.variance_head) if head is not None]

    def scales(self) -> list[Moments]:
        """Of the values over each horizon."""
        return [self.values] if self.short_head is None else [self.values, self.short_values]

    def of_states(self, features: th.Tensor) -> th.Tensor:
        """The first layer's sums, without the age and the action."""
        weight = self.first.weight[:, : self.n_features]
        if self.looks_up:
            return weight.T.contiguous().index_select(0, features).add_(self.first.bias)
        return th.addmm(self.first.bias, features, weight.T)

    @th.no_grad()
    def at(self, prepared: Any, ages: th.Tensor | float = 0.0) -> "AtStates":
        sums = self.of_states(prepared if self.extractor is None else full_precision(self.extractor(prepared)))
        return AtStates(self, sums.add_(ages * self.first.weight[:, self.n_features]))


class AtStates(NamedTuple):
    """The ``Outputs`` at some states, whose share of the first layer's ``sums`` is worked out once."""

    network: QNetwork
    sums: th.Tensor

    def __call__(self, actions: th.Tensor) -> th.Tensor:
        network = self.network
        hidden = network.body(th.addmm(self.sums, actions, network.action_weights().detach().T))
        return th.cat([head(hidden) for head in (network.head, network.short_head) if head is not None], 1)

    def with_each_swapped(self, chosen: th.Tensor, owners: th.Tensor) -> th.Tensor:
        """A swap changes one term of the first layer's sums, and one of the head's, so its cost is the same for any action."""
        network, size, found = self.network, max(SWAPPED_ROWS // len(owners), 1), []
        head = th.column_stack([network.head.weight, network.head.bias])
        inputs = network.action_weights().T.contiguous()

        def swapped(start: th.Tensor, terms: th.Tensor, picks: th.Tensor) -> th.Tensor:
            own = terms[picks]
            return ((start + own.sum(1))[:, None] - own).index_select(1, owners).add_(terms)

        for sums, picks in zip(self.sums.split(size), chosen.split(size), strict=True):
            hidden, weights = network.body(swapped(sums, inputs, picks)), swapped(head[0], head[1:-1], picks)
            found.append(hidden.mul_(weights[..., :-1]).sum(2) + weights[..., -1])
        return th.cat(found) / (chosen.shape[1] + 1)
