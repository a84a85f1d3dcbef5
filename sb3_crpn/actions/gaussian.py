"""Continuous actions, ``a = mu(s) + sigma eps``."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions import noise
from sb3_crpn.actions.base import Exploring, LocalModel, Outputs
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.scaling import UNBOUNDED, ActionUnits
from sb3_crpn.policies.shapes import flat_size

GAIN = 0.5  # the root mean square that the critic's slope is scaled to, in units of the noise
MAX_MOVE = 0.2  # of the mean in one step, as a share of half the range
NOISE_PULL = 1.0
SMOOTHING = 0.3  # the share of the noise over which values are averaged: they are to be those of the policy that is deployed
SMOOTHING_STEPS = 2048
ON_POLICY = 1.5  # the mean squared distance from the policy's mean, in deviations, beyond which lambda falls
MIN_TRACE = 0.5  # of lambda


class GaussianActions:
    """The network takes the action, in units of order 1, and gives its value."""

    heads: tuple[str, ...] = ("changes",)

    def __init__(self, policy: ActorCriticPolicy):
        self.units = ActionUnits.of(policy)
        self.n_inputs, self.n_outputs = flat_size(policy.action_space), 1

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        space = policy.action_space
        bounded = isinstance(space, spaces.Box) and (space.high.astype(np.float64) / 2 - space.low / 2 < UNBOUNDED).all()
        return bool(bounded) and type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        return Recipe("action_value", dict(target_kl=1.0, averaging=0.98, gae_lambda=0.8), initial_noise=noise.INITIAL_NOISE)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.units.clipped(actions)

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return actions.new_zeros(len(actions), 1, dtype=th.long)

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return distribution.loc + distribution.scale * _normal(distribution.loc, rng)

    def state_values(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """Traces are shortened after an unlikely action, but not cut: long ones offset a single critic's overestimation."""
        near = distribution.loc + SMOOTHING * distribution.scale * _normal(distribution.loc, rng)
        values = outputs.expanded(outputs(self.encode(near))[:, 0])
        deviations = (self.encode(actions) - self.encode(distribution.loc)) * self.units.radius / distribution.scale
        return values, MIN_TRACE + (1 - MIN_TRACE) * (ON_POLICY / deviations.square().mean(1)).clamp(max=1)

    def listed_values(self, outputs: Outputs, distribution: Any) -> th.Tensor:
        raise ValueError("Continuous actions cannot be listed. Pass those to be valued: model.action_values(obs, actions).")

    def local_model(self, outputs: Outputs, distribution: Any, exploring: Exploring, settings: Settings) -> LocalModel:
        """
        The outputs are (n, 2, dimensions): ``mu`` and ``log sigma``. The mean's cost is ``-Q`` near it, scaled, and a penalty
        beyond the bounds, where the critic is flat. The noise's is a pull to its target.
        """
        units, curved = self.units, settings.hessian is not None
        both = th.stack([(distribution.loc - units.center) / units.radius, (distribution.scale / units.radius).log()], dim=1)
        mean, log_std = both.detach().unbind(1)
        std, draws, inside = log_std.exp(), _normal(mean, settings.rng), mean.clamp(units.low, units.high)

        def slopes_at(actions: th.Tensor, create_graph: bool = False) -> th.Tensor:
            cost = -outputs(actions.clamp(units.low, units.high)).sum()
            return th.autograd.grad(cost, actions, create_graph=create_graph)[0]

        # At first the value is averaged over all of a wide noise, so that the higher of two peaks wins
        smoothing = max(SMOOTHING, exploring.width * min(SMOOTHING_STEPS / exploring.experience, 1.0) ** 2)
        near = (free := mean + smoothing * std * draws).clamp(units.low, units.high).requires_grad_()
        slopes = slopes_at(near, create_graph=curved)
        slopes = slopes * (slopes * (free - near) >= 0)  # beyond a bound, only a slope that leads back counts
        steepness = float((std * slopes.detach()).square().sum(1).mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, GAIN / math.sqrt(self.n_inputs) / std
        if curved and steepness:  # at the noise's own scale, by Stein's lemma
            up, down = (slopes_at((inside + sign * std * draws).requires_grad_()) for sign in (1, -1))
            exploring.noise.observe(slopes.detach().abs().mean(0), (draws * (up - down) / (2 * std)).mean(0), exploring.error)
        pull = NOISE_PULL * (settings.noise == "auto")
        target = exploring.noise.target(std.mean(0), exploring.width, curved).log()

        def curvature(change: th.Tensor) -> th.Tensor:
            (bend,) = th.autograd.grad(slopes, near, change[:, 0], retain_graph=True)
            return th.stack([scale * bend + stiffness * (mean != inside) * change[:, 0], pull * change[:, 1]], dim=1)

        found = [scale * slopes.detach() + stiffness * (mean - inside), pull * (log_std - target) - settings.ent_coef]
        return LocalModel(both, th.stack(found, dim=1), curvature, float((MAX_MOVE / std).square().sum(1).mean()) / 2)


def _normal(like: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like)
