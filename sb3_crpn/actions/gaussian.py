"""Continuous actions, ``a = mu(s) + sigma eps``."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.base import LocalModel, Outputs
from sb3_crpn.exploration import Targets, initial_noise
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.scaling import UNBOUNDED, ActionUnits
from sb3_crpn.policies.shapes import flat_size

GAIN = 1.5  # the root mean square that the critic's slope in the action is scaled to
MAX_MOVE = 0.2  # of the mean in one step, as a share of half the range
OUT_OF_BOUNDS = 1.5
NOISE_PULL = 0.3
MIN_SPREAD = 0.25  # of the values at the states of a step, in units of all targets' spread
ON_POLICY = 1.5  # the mean squared distance from the policy's mean, in deviations, beyond which lambda falls


class GaussianActions:
    """The network takes the action, in units of order 1, and gives its value over the whole horizon and a short one."""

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
        noise = initial_noise(flat_size(policy.action_space))
        return Recipe("action_value", dict(target_kl=1.4, averaging=0.98, gae_lambda=0.8), initial_noise=noise)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.units.clipped(actions)

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return actions.new_zeros(len(actions), 1, dtype=th.long)

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return distribution.loc + distribution.scale * _normal(distribution.loc, rng)

    def state_values(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, ending: float, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """Long traces hold the values to an older policy's. Where episodes end, that is what keeps one critic wary."""
        values = outputs(self.encode(self.draw(distribution, rng)))
        deviations = (self.encode(actions) - self.encode(distribution.loc)) * self.units.radius / distribution.scale
        return values, ending + (1 - ending) * (ON_POLICY / deviations.square().mean(1)).clamp(max=1)

    def max_kl(self, distribution: Any) -> float:
        """Or high noise would buy steps across much of the range."""
        return float((MAX_MOVE * self.units.radius / distribution.scale.detach()).square().sum(1).mean()) / 2

    def local_model(self, outputs: Outputs, distribution: Any, targets: Targets, settings: Settings) -> LocalModel:
        """
        The outputs are (n, 2, dimensions): ``mu`` and ``log sigma``. The mean's cost is ``-Q`` near it, scaled,
        and a penalty beyond the bounds, where the critic is flat. The noise's is a pull to its target.
        """
        units = self.units
        both = th.stack([(distribution.loc - units.center) / units.radius, (distribution.scale / units.radius).log()], dim=1)
        mean, log_std = both.detach().unbind(1)
        noise = log_std.exp() * _normal(mean, settings.rng)

        def value(actions: th.Tensor) -> th.Tensor:
            return outputs(actions.clamp(units.low, units.high))[:, 0]

        leaf, curved = mean.clone().requires_grad_(), settings.hessian is not None
        whole, short = -outputs((leaf + targets.smoothing * noise).clamp(units.low, units.high)).sum(0)
        (downhill,) = th.autograd.grad(whole, leaf, create_graph=curved, retain_graph=True)
        if targets.lead:
            downhill = downhill + lead(downhill.detach(), th.autograd.grad(short, leaf, retain_graph=True)[0], targets.lead)
        steepness = float(downhill.detach().square().sum(1).mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, OUT_OF_BOUNDS / math.sqrt(self.n_inputs)
        excess = mean - mean.clamp(units.low, units.high)

        pull, target = (NOISE_PULL, targets.log_std.to(mean)) if targets.log_std is not None and steepness else (0.0, log_std)
        slopes = [scale * downhill.detach() + stiffness * excess, pull * (log_std - target) - settings.ent_coef]

        def curvature(change: th.Tensor) -> th.Tensor:
            (bend,) = th.autograd.grad(downhill, leaf, change[:, 0], retain_graph=True)
            return th.stack([scale * bend + stiffness * (excess != 0) * change[:, 0], pull * change[:, 1]], dim=1)

        with th.no_grad():  # a second difference: -tr(Sigma hess Q) / 2, at the noise's own scale
            plain, up, down = (value(mean - excess + sign * noise) for sign in (0, 1, -1))
            cost = float((plain - (up + down) / 2).mean()) / _spread(plain)
        return LocalModel(both, th.stack(slopes, dim=1), curvature, cost if steepness else None)


def lead(whole: th.Tensor, short: th.Tensor, share: float) -> th.Tensor:
    """
    What to add to the whole horizon's slopes: the short one's direction, which is learned sooner, at ``share`` of their
    length. That is under 1, so at each state the sum never points against the whole slope, and is zero where that is.
    """
    return share * whole.norm(dim=1, keepdim=True) * th.nn.functional.normalize(short, dim=1, eps=1e-20)


def _spread(values: th.Tensor) -> float:
    """From the quartiles, so that states which the policy has left behind do not make all noise look cheap."""
    low, high = np.percentile(values.cpu().numpy(), [25, 75])
    return max(float(high - low) / 1.35, MIN_SPREAD)


def _normal(like: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like)
