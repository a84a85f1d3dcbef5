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

    directions: th.Tensor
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
        names = [name for name in actions.heads if name != "changes" or (extractor is None and not self.looks_up)]
        widths = dict(value=actions.n_outputs) | {name: heads.WIDTHS[name] for name in ("variance", *names)}
        linears = {name: nn.Linear(layers[-1] + 2 * N_FACTORS, width) for name, width in widths.items()}
        self.heads: Any = nn.ModuleDict(linears)
        if "changes" in widths:
            directions = np.random.default_rng(0).standard_normal((self.n_features, heads.N_CHANGES), np.float32)
            self.register_buffer("directions", th.from_numpy(directions) / self.n_features**0.5, persistent=False)
        with th.no_grad():
            # Or a few actions would be lost among many features
            self.action_weights().mul_(min(max((self.n_features / max(actions.n_inputs, 1)) ** 0.5, 2.0), 5.0))
            for name, head in linears.items():
                head.weight *= 0.1 * (name in names)  # a critic that has been fitted to nothing prefers no action
                head.bias.zero_()
        self.eval()  # as the policy is

    @property
    def value_knee(self) -> float:
        return float(self.knees[1])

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
        """Where some states lie, for distances between them: their features or, if that is narrower, the first layer."""
        narrow = self.extractor is None and not self.looks_up and self.n_features <= self.layers[0]
        return prepared if narrow else self.at(prepared).sums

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

    def heads(self, actions: th.Tensor, *names: str) -> dict[str, th.Tensor]:
        network = self.network
        features = network.last_features(th.addmm(self.sums, actions, network.action_weights().detach().T))
        return {name: network.heads[name](features) for name in names}

    def __call__(self, actions: th.Tensor) -> th.Tensor:
        return self.heads(actions, "value")["value"]

    def expanded(self, outputs: th.Tensor) -> th.Tensor:
        return heads.expanded(outputs, self.network.value_knee)

    def with_each_swapped(self, chosen: th.Tensor, owners: th.Tensor) -> th.Tensor:
        """A swap changes one term of the first layer's sums, and one of the head's, so its cost is the same for any action."""
        network, size, found = self.network, max(SWAPPED_ROWS // len(owners), 1), []
        head = th.column_stack([network.heads.value.weight, network.heads.value.bias])
        inputs = network.action_weights().T.contiguous()

        def swapped(start: th.Tensor, terms: th.Tensor, picks: th.Tensor) -> th.Tensor:
            own = terms[picks]
            return ((start + own.sum(1))[:, None] - own).index_select(1, owners).add_(terms)

        for sums, picks in zip(self.sums.split(size), chosen.split(size), strict=True):
            features, weights = network.last_features(swapped(sums, inputs, picks)), swapped(head[0], head[1:], picks)
            found.append(features.mul_(weights[..., :-1]).sum(2) + weights[..., -1])
        return th.cat(found) / (chosen.shape[1] + 1)
