"""Continuous actions, ``a = mu(s) + sigma eps``, and every rule about ``sigma``."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim

from sb3_crpn.actions.base import Experience, LocalModel, Outputs
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.scaling import UNBOUNDED, ActionUnits, scaling_of

# Noise is a share of half the action range
INITIAL_NOISE = 0.3
SEARCH_LENGTH = 0.7  # the least length of the noise, as a vector, while the critic warms up
MAX_NOISE = 0.5
MIN_NOISE = 1e-3
NOISE_TIMES_COST = 0.48  # the target is this over the noise's cost
MIN_SPREAD = 0.25  # of the values at the states of a step, in units of all targets' spread
MAX_EPISODES = 10  # that the horizon of the cost may span
COST_DECAY = 0.95
NOISE_PULL = 0.3
SMOOTHING = 0.3  # the share of the noise that the policy's cost allows for, since a deployed policy plays its mean

GAIN = 1.5  # the root mean square that the critic's slope in the action is scaled to
MAX_MOVE = 0.2  # of the mean in one step, as a share of half the range
OUT_OF_BOUNDS = 1.5
ON_POLICY = 1.5  # the mean squared distance from the policy's mean, in deviations, beyond which lambda falls
DAMPING = 0.02


@dataclass
class GaussianActions(Part):
    """
    The network takes the action, in units of order 1, and gives its value.

    :param ceiling: The logarithm of each dimension's largest noise
    :param noise_cost: A moving average of what the noise takes from a state's value, in units of the values' spread
    """

    KIND = "gaussian"

    ceiling: th.Tensor | None = None
    noise_cost: float = NOISE_TIMES_COST / INITIAL_NOISE

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        space = policy.action_space
        bounded = isinstance(space, spaces.Box) and (space.high.astype(np.float64) / 2 - space.low / 2 < UNBOUNDED).all()
        return bool(bounded) and type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        noise = _initial_noise(get_action_dim(policy.action_space))
        return Recipe("action_value", dict(target_kl=1.4, averaging=0.92), initial_noise=noise, max_hold=16)

    @classmethod
    def build(cls, policy: ActorCriticPolicy) -> "GaussianActions":
        model = cls()
        model.n_inputs, model.n_outputs = get_action_dim(policy.action_space), 1
        return model

    def __post_init__(self) -> None:
        self.n_inputs = self.n_outputs = 0

    def follow(self, policy: ActorCriticPolicy) -> None:
        self.units = ActionUnits.of(policy)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.units.clipped(actions)

    def predictions(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return outputs

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return distribution.loc + distribution.scale * _normal(distribution.loc, rng)

    def appraise(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, known: th.Tensor, can_end: bool, now: Settings
    ) -> tuple[th.Tensor, th.Tensor]:
        """Long traces hold the values to an older policy's. Where episodes can end, that is what keeps one critic wary."""
        values = outputs(self.encode(self.draw(distribution, now.rng)))[:, 0]
        if can_end:
            return values, th.ones_like(values)
        deviations = (self.encode(actions) - self.encode(distribution.loc)) * self.units.radius / distribution.scale
        return values, (ON_POLICY / deviations.square().mean(1)).clamp(max=1)

    def max_kl(self, distribution: Any) -> float:
        """Or high noise would buy steps across much of the range."""
        return float((MAX_MOVE * self.units.radius / distribution.scale.detach()).square().sum(1).mean()) / 2

    def local_model(self, outputs: Outputs, distribution: Any, experience: Experience, now: Settings) -> LocalModel:
        """
        The outputs are (n, 2, dimensions): ``mu`` and ``log sigma``. The mean's cost is ``-Q`` near it, scaled,
        and a penalty beyond the bounds, where the critic is flat. The noise's is a pull to its target.
        """
        units = self.units
        both = th.stack([(distribution.loc - units.center) / units.radius, (distribution.scale / units.radius).log()], dim=1)
        mean, log_std = both.detach().unbind(1)
        noise = log_std.exp() * _normal(mean, now.rng)

        def value(actions: th.Tensor) -> th.Tensor:
            return outputs(actions.clamp(units.low, units.high))[:, 0]

        leaf = mean.clone().requires_grad_()
        (downhill,) = th.autograd.grad(-value(leaf + SMOOTHING * noise).sum(), leaf, create_graph=now.hessian is not None)
        steepness = float(downhill.detach().square().sum(1).mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, OUT_OF_BOUNDS / math.sqrt(self.n_inputs)
        excess = mean - mean.clamp(units.low, units.high)

        pull = NOISE_PULL * (now.noise == "auto" and steepness > 0)
        if self.ceiling is None:  # noise that is not ours was chosen by the user, or learned elsewhere, and is never exceeded
            ours = (log_std.mean(0) - math.log(_initial_noise(self.n_inputs))).abs() < 1e-3
            self.ceiling = th.where(ours, math.log(SEARCH_LENGTH), log_std.mean(0))
        if steepness:
            with th.no_grad():  # a second difference: -tr(Sigma hess Q) / 2, at the noise's own scale
                plain = value(inside := mean - excess)
                cost = float((plain - (value(inside + noise) + value(inside - noise)) / 2).mean()) / _spread(plain)
            cost /= max(1 - now.gamma, 1 / (MAX_EPISODES * experience.episode_length), 1e-3)
            self.noise_cost += (1 - COST_DECAY) * experience.trust * (cost - self.noise_cost)
        wanted = min(NOISE_TIMES_COST / max(self.noise_cost, 1e-6), MAX_NOISE)
        least = SEARCH_LENGTH / math.sqrt(self.n_inputs) if experience.amount < 1 else MIN_NOISE
        target = self.ceiling.to(mean).clamp(max=math.log(max(wanted, least)))
        slopes = [scale * downhill.detach() + stiffness * excess, pull * (log_std - target) - now.ent_coef]

        def curvature(change: th.Tensor) -> th.Tensor:
            (bend,) = th.autograd.grad(downhill, leaf, change[:, 0], retain_graph=True)
            return th.stack([scale * bend + stiffness * (excess != 0) * change[:, 0], pull * change[:, 1]], dim=1)

        return LocalModel(both, th.stack(slopes, dim=1), curvature, DAMPING, self.noise_cost)


def _initial_noise(n_dimensions: int) -> float:
    return min(max(INITIAL_NOISE, SEARCH_LENGTH / math.sqrt(n_dimensions)), MAX_NOISE)


def _spread(values: th.Tensor) -> float:
    """From the quartiles, so that states which the policy has left behind do not make all noise look cheap."""
    low, high = np.percentile(values.cpu().numpy(), [25, 75])
    return max(float(high - low) / 1.35, MIN_SPREAD)


def _normal(like: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.as_tensor(rng.standard_normal(like.shape, np.float32)).to(like)


@th.no_grad()
def set_noise(policy: ActorCriticPolicy, share: float) -> None:
    policy.log_std.copy_((share * ActionUnits.of(policy).radius).log())


def noise_floor(policy: ActorCriticPolicy) -> th.Tensor | None:
    """Of ``log_std``. A KL limit is relative to the noise, so steps of that size could shrink it without end."""
    if not scaling_of(policy).has_gaussian_head:
        return None
    return th.minimum(policy.log_std.detach(), (MIN_NOISE * ActionUnits.of(policy).radius).log())
