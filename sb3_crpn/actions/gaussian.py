"""Continuous actions, ``a = mu(s) + sigma eps``."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions import noise
from sb3_crpn.actions.base import TEMPERATURE, Exploring, Imitation, LocalModel, Outputs
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.scaling import UNBOUNDED, ActionUnits
from sb3_crpn.policies.shapes import amounts_of

GAIN = 0.5  # the root mean square that the critic's slope is scaled to, in units of the noise
NOISE_PULL = 1.0
SMOOTHING_STEPS, WAIT = 2048, 4  # of a wide start: for how long values are averaged over it, and how firmly the mean waits
REACH = 0.6  # under full imitation, how far the critic may draw the mean from the logged actions, in their scatter about it
ON_POLICY = 1.5  # the mean squared distance from the policy's mean, in deviations, beyond which lambda falls
MIN_TRACE = 0.5  # of lambda


class GaussianActions:
    """The network takes the action, in units of order 1, and gives its value."""

    heads: tuple[str, ...] = ()

    def __init__(self, policy: ActorCriticPolicy):
        self.units = ActionUnits.of(policy)
        self.n_inputs, self.n_outputs = len(self.units.radius), 1

    @staticmethod
    def is_bounded(policy: ActorCriticPolicy) -> bool:
        space = amounts_of(policy.action_space)
        return space is not None and bool((space.high.astype(np.float64) / 2 - space.low / 2 < UNBOUNDED).all())

    @classmethod
    def serves(cls, policy: ActorCriticPolicy) -> bool:
        return cls.is_bounded(policy) and type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        return Recipe("action_value", dict(target_kl=1.0, averaging=0.98, gae_lambda=0.8), initial_noise=noise.INITIAL_NOISE)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.units.clipped(actions)

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return actions.new_zeros(len(actions), 1, dtype=th.long)

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return distribution.loc + distribution.scale * _normal(distribution.loc, rng)

    def near(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        """An encoded action at each state, from the policy at its ``TEMPERATURE``."""
        return self.encode(distribution.loc + TEMPERATURE * distribution.scale * _normal(distribution.loc, rng))

    def state_values(self, outputs: Outputs, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return outputs.expanded(outputs(self.near(distribution, rng))[:, 0])

    def corrections(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        """Traces are shortened after an unlikely action, but not cut: long ones offset a single critic's overestimation."""
        deviations = (self.encode(actions) - self.encode(distribution.loc)) * self.units.radius / distribution.scale
        return MIN_TRACE + (1 - MIN_TRACE) * (ON_POLICY / deviations.square().mean(1)).clamp(max=1)

    def listed_values(self, outputs: Outputs, distribution: Any) -> th.Tensor:
        raise ValueError("Continuous actions cannot be listed. Pass those to be valued: model.action_values(obs, actions).")

    def local_model(
        self, outputs: Outputs, distribution: Any, exploring: Exploring, settings: Settings, imitation: Imitation | None = None
    ) -> LocalModel:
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
        smoothing = max(TEMPERATURE, exploring.width * min(SMOOTHING_STEPS / max(exploring.experience, 1), 1.0) ** 2)
        near = (inside + smoothing * std * draws).requires_grad_()
        slopes = slopes_at(near, create_graph=curved)
        steepness = float((std * slopes.detach()).square().sum(1).mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, GAIN / math.sqrt(self.n_inputs) / std
        if curved and steepness:  # at the noise's own scale, by Stein's lemma
            up, down = (slopes_at((inside + sign * std * draws).requires_grad_()) for sign in (1, -1))
            exploring.noise.observe(slopes.detach().abs().mean(0), (draws * (up - down) / (2 * std)).mean(0), exploring.error)
        if settings.noise == "auto":  # the mean waits for a wide noise, or it would settle on whichever peak is nearer
            scale *= float((std.mean(0) / exploring.noise.bounded(0 * std[0], exploring.width)).clamp(max=1).mean()) ** WAIT
        pull = NOISE_PULL * (settings.noise == "auto")
        target = exploring.noise.target(std.mean(0), exploring.width, curved).log()
        of_mean, firmness = scale * slopes.detach() + stiffness * (mean - inside), stiffness * (mean != inside)
        if imitation is not None:
            gaps = inside - self.encode(imitation.actions)
            scatter = gaps.square().mean(0).sqrt().clamp(min=noise.MIN_NOISE)
            spring = imitation.weight * stiffness / (REACH * scatter)
            of_mean, firmness = of_mean + spring * gaps, firmness + spring
            if imitation.offline:
                target = exploring.noise.bounded(scatter, 0.0).log()

        def curvature(change: th.Tensor) -> th.Tensor:
            (bend,) = th.autograd.grad(slopes, near, change[:, 0], retain_graph=True)
            return th.stack([scale * bend + firmness * change[:, 0], pull * change[:, 1]], dim=1)

        found = [of_mean, pull * (log_std - target) - settings.ent_coef]
        return LocalModel(both, th.stack(found, dim=1), curvature, th.full_like(mean[:, :1], scale))


def _normal(like: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like)
