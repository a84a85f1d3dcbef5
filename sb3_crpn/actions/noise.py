"""The noise of continuous actions, from the critic's curvature. All lengths are shares of half the action range."""

import math
from dataclasses import dataclass

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.crowding import by_count
from sb3_crpn.parts import Part, stored_or
from sb3_crpn.policies.scaling import ActionUnits, scaling_of

INITIAL_NOISE = 0.07
NEWTON_SHARE = 0.3
ERROR_SHARE = 0.15  # of the critic's error: what the noise's variance times the curvature comes to at least
MIN_ERROR = 0.04
DECAY = 0.85  # of the two averages, in each update
MIN_NOISE, MAX_NOISE = 1e-3, 0.45
MAX_LENGTH, CROWDED_LENGTH = 1.3, 0.85  # of the noise, as a vector
WIDE_LENGTH = 0.7  # the same, for the scout and for a wide start
PLAIN_SHARE = 0.4  # of the largest noise, without curvature


def noise_floor(policy: ActorCriticPolicy) -> th.Tensor | None:
    """Of ``log_std``. A KL limit is relative to the noise, so steps of that size could shrink it without end."""
    if not scaling_of(policy).has_gaussian_head:
        return None
    return th.minimum(policy.log_std.detach(), (MIN_NOISE * ActionUnits.of(policy).radius).log())


@th.no_grad()
def widen_noise(policy: ActorCriticPolicy, least: th.Tensor) -> None:
    """To at least these shares of half the range, unless it depends on the state or the user has frozen it."""
    if scaling_of(policy).has_gaussian_head and policy.log_std.requires_grad:
        policy.log_std.clamp_(min=(least.to(policy.log_std) * ActionUnits.of(policy).radius).log())


@dataclass
class NewtonNoise(Part):
    """
    Each action's noise follows the length of its Newton step, which is how far from its best value the critic takes it to be.
    A step in the Fisher norm is then a Newton step in each action, whatever range was declared for it.
    The noise also stays wide enough to show through the critic's error, or a wrong optimum would hold the policy for good.

    :param slope: For each action, the moving average of the mean size of the cost's slope, and ``curvature`` of its curvature
    :param error: The same of the critic's error
    :param max_noise: Each action's, if the user has set one
    """

    KIND = "newton noise"

    slope: th.Tensor | None = None
    curvature: th.Tensor | None = None
    error: float = 0.0
    max_noise: th.Tensor | None = None

    def observe(self, slope: th.Tensor, curvature: th.Tensor, error: float) -> None:
        """All are divided by one number first, so that each update counts alike whatever the scale of the values."""
        unit = float(slope.norm())
        self.error += (1 - DECAY) * (math.hypot(error, MIN_ERROR) / unit - self.error)
        self.slope = (slope / unit).lerp(stored_or(self.slope, 0 * slope), DECAY)
        self.curvature = (curvature / unit).lerp(stored_or(self.curvature, 0 * slope), DECAY)

    def target(self, noise: th.Tensor, width: float, curved: bool) -> th.Tensor:
        """
        For each action, whose noise is now ``noise``.

        :param width: From 0 to 1, how wide the noise is to be at least
        """
        if not curved:
            wanted = th.full_like(noise, PLAIN_SHARE * _largest(len(noise)))
        elif self.slope is None or self.curvature is None:
            wanted = noise
        else:
            curvature = self.curvature.to(noise).clamp(min=1e-6)
            wanted = th.hypot(NEWTON_SHARE * self.slope.to(noise) / curvature, (ERROR_SHARE * self.error / curvature).sqrt())
        return self.bounded(wanted, width)

    def bounded(self, wanted: th.Tensor, width: float) -> th.Tensor:
        wanted = wanted.clamp(max=_largest(len(wanted))).clamp(min=max(width * WIDE_LENGTH / len(wanted) ** 0.5, MIN_NOISE))
        return wanted.minimum(stored_or(self.max_noise, wanted))


def _largest(n_amounts: int) -> float:
    return min(MAX_NOISE, by_count(n_amounts, MAX_LENGTH, CROWDED_LENGTH) / math.sqrt(n_amounts))
