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

from sb3_crpn.actions.base import ActionModel
from sb3_crpn.critics import heads
from sb3_crpn.policies.layers import full_precision
from sb3_crpn.policies.moments import NO_CLIP, Moments, Standardizers
from sb3_crpn.policies.shapes import flat_size, flattened, parts_of

N_FACTORS = 16  # of each side of the products
FACTOR_BOUND = 12.0
INPUT_KNEE = 4.0  # deviations
VALUE_KNEE = 4.0
SWAPPED_ROWS = 2048  # at once


class QNetwork(nn.Module):
    """
    Smooth in the action, since its second derivative there is the Hessian. The first layer's inputs are a state's features,
    the step's age and the encoded action. Most of its sums go on through the hidden layers. The last few, ``l`` and ``r``,
    give the heads ``l r`` and ``r r``: LayerNorm flattens large inputs, and these grow as a quadratic cost does.

    :param extractor: The user's, or None to read observations flat
    :ivar values: The returns' mean and deviation, by which they are standardized
    :ivar knees: Beyond these many deviations, flat features and values are compressed
    """

    knees: th.Tensor

    def __init__(
        self,
        space: spaces.Space,
        extractor: BaseFeaturesExtractor | None,
        layers: Sequence[int],
        actions: ActionModel,
        normalize_images: bool = True,
    ):
        super().__init__()
        self.space, self.extractor, self.layers, self.normalize_images = space, extractor, list(layers), normalize_images
        self.observations, self.values = Standardizers(space, flat=extractor is None), Moments(())
        self.register_buffer("knees", th.tensor([INPUT_KNEE, VALUE_KNEE]))
        self.n_features = flat_size(space) if extractor is None else int(extractor.features_dim)
        #: A product with a one-hot row only picks one column
        self.looks_up = extractor is None and isinstance(space, spaces.Discrete)
        self.first = nn.Linear(self.n_features + 1 + actions.n_inputs, layers[0] + 2 * N_FACTORS)
        rest = [each for sizes in pairwise(layers) for each in (nn.Linear(*sizes), nn.LayerNorm(sizes[1]), nn.SiLU())]
        self.body = nn.Sequential(nn.LayerNorm(layers[0]), nn.SiLU(), *rest)
        widths = dict(value=actions.n_outputs, variance=1) | dict.fromkeys(actions.heads, 1)
        self.heads: Any = nn.ModuleDict({name: nn.Linear(layers[-1] + 2 * N_FACTORS, widths[name]) for name in widths})
        for parameter in self.heads.parameters():  # a critic that has been fitted to nothing prefers no action
            nn.init.zeros_(parameter)
        self.eval()  # as the policy is

    @property
    def value_knee(self) -> float:
        return float(self.knees[1])

    def in_reward_units(self, values: th.Tensor) -> np.ndarray:
        """From standardized ones. An untrained network adds nothing to the level."""
        scale = self.values
        return float(scale.mean) + float(scale.std) * bool(scale.count) * values.cpu().numpy().astype(float)

    def action_weights(self) -> th.Tensor:
        return self.first.weight[:, self.n_features + 1 :]

    def _in_unit_range(self, obs: Any) -> Any:
        """Images that are read flat, so that pixels that are only off or on stay as they are."""
        images = [key for key, space in parts_of(self.space).items() if is_image_space(space) and self.extractor is None]
        for key in images:
            obs = obs / 255 if key is None else obs | {key: obs[key] / 255}
        return obs

    @th.no_grad()
    def observe(self, new: Any, recent: Any) -> None:
        """
        Follow the observations' statistics. Where their units narrow, the first layer takes up the change, or it would
        magnify the values' errors.
        """
        seen_before = all(each.count for each in self.observations)
        self.observations.observe(self._in_unit_range(new), keep_whole=self.extractor is not None)
        self.observations.focus(self._in_unit_range(recent))
        if self.extractor is None and seen_before and len(self.observations):
            self.observations.narrow(self.space).absorb(self.first.weight[:, : self.n_features], self.first.bias)
        for standardizer in self.observations.by_key().values():
            standardizer.move(standardizer.units(), share=1.0)
            if self.extractor is None:
                standardizer.clip.fill_(NO_CLIP)  # they are compressed instead

    def prepare(self, obs: Any) -> PyTorchObs:
        """The part of the work on observations that has no weights, and so is done once for a round of minibatches."""
        if self.extractor is not None:
            return self.observations(preprocess_obs(obs, self.space, self.normalize_images))
        if self.looks_up:
            return obs.long().flatten()
        return heads.compressed(flattened(self.space, self.observations(self._in_unit_range(obs)), th), float(self.knees[0]))

    def points(self, prepared: Any) -> th.Tensor:
        """Where some states lie, for distances between them: their flat features or, if there are none, the first layer."""
        return prepared if self.extractor is None and not self.looks_up else self.at(prepared).sums

    def hidden_layers(self) -> list[tuple[Any, Any]]:
        """Each one's Linear and LayerNorm, which a SiLU follows."""
        modules = [self.first, *self.body]
        return list(zip(modules[::3], modules[1::3], strict=True))

    def of_states(self, features: th.Tensor) -> th.Tensor:
        """The first layer's sums, without the age and the action."""
        weight = self.first.weight[:, : self.n_features]
        if self.looks_up:
            return weight.T.contiguous().index_select(0, features).add_(self.first.bias)
        return th.addmm(self.first.bias, features, weight.T)

    def factors(self, sums: th.Tensor) -> th.Tensor:
        """``l`` and ``r``. They are bounded beyond the edge of the data, or the products could diverge."""
        return FACTOR_BOUND * (sums[..., self.layers[0] :] / FACTOR_BOUND).tanh()

    def last_features(self, sums: th.Tensor) -> th.Tensor:
        """What the heads read."""
        left, right = self.factors(sums).tensor_split(2, -1)
        return th.cat([self.body(sums[..., : self.layers[0]]), left * right, right * right], -1)

    @th.no_grad()
    def at(self, prepared: Any, ages: th.Tensor | None = None) -> "AtStates":
        sums = self.of_states(prepared if self.extractor is None else full_precision(self.extractor(prepared)))
        return AtStates(self, sums if ages is None else sums.addcmul_(ages, self.first.weight[:, self.n_features]))


class AtStates(NamedTuple):
    """The ``Outputs`` at some states, whose share of the first layer's ``sums`` is worked out once."""

    network: QNetwork
    sums: th.Tensor
    #: How many of the action's inputs are in the sums too
    n_given: int = 0

    def given(self, inputs: th.Tensor) -> "AtStates":
        weights = self.network.action_weights().detach()[:, self.n_given : self.n_given + inputs.shape[1]]
        sums = th.addmm(self.sums, inputs, weights.T)
        return AtStates(self.network, sums, self.n_given + inputs.shape[1])

    def heads(self, actions: th.Tensor, *names: str) -> dict[str, th.Tensor]:
        features = self.network.last_features(self.given(actions).sums)
        return {name: self.network.heads[name](features) for name in names}

    def __call__(self, actions: th.Tensor) -> th.Tensor:
        return self.heads(actions, "value")["value"]

    def expanded(self, outputs: th.Tensor) -> th.Tensor:
        return heads.expanded(outputs, self.network.value_knee)

    def with_each_swapped(self, chosen: th.Tensor, owners: th.Tensor) -> th.Tensor:
        """A swap changes one term of the first layer's sums, and one of the head's, so its cost is the same for any action."""
        network, size, found = self.network, max(SWAPPED_ROWS // len(owners), 1), []
        head = th.column_stack([network.heads.value.weight, network.heads.value.bias])
        inputs = network.action_weights()[:, self.n_given :].T.contiguous()

        def swapped(start: th.Tensor, terms: th.Tensor, picks: th.Tensor) -> th.Tensor:
            own = terms[picks]
            return ((start + own.sum(1))[:, None] - own).index_select(1, owners).add_(terms)

        for sums, picks in zip(self.sums.split(size), chosen.split(size), strict=True):
            features, weights = network.last_features(swapped(sums, inputs, picks)), swapped(head[0], head[1:], picks)
            found.append(features.mul_(weights[..., :-1]).sum(2) + weights[..., -1])
        return th.cat(found) / (chosen.shape[1] + 1)
