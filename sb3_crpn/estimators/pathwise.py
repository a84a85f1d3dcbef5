"""
The pathwise estimator: derivatives of the cost ``-Q(s, mu + sigma eps)``, by differentiating the critic. With the
policy's outputs ``o = (mu, log sigma)`` and their Jacobian ``J`` in theta:

    g = mean J^T dc/do        H v = mean J^T (d^2c/do^2) J v

The network's own second derivative is left out, as in Gauss-Newton.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch as th

from sb3_crpn.critics.action_value import ActionValues
from sb3_crpn.critics.base import Signal
from sb3_crpn.estimators.base import Damping, Estimate, sampling_error
from sb3_crpn.parts import Part, Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.rollout import Rollout
from sb3_crpn.solvers.model import Operator

DAMPING = Damping(overall=0.02, outputs=0.05)
GAIN = 1.5  # the root mean square that the critic's slope in the action is scaled to
OUT_OF_BOUNDS = 1.5
PRIOR = 0.15  # within the bounds, this share of that stiffness draws the mean to the middle, where the critic has data
ENTROPY_PULL = 0.05
FINAL_NOISE = 0.18
BOLD_STEPS = 3 * 2**15


def target_noise(dimensions: int, experience: int = 0) -> float:
    """
    As a share of half the action range. The critic needs more of it to tell the effects of many actions apart, until
    its ``experience``, in steps, makes up for that. Kept so high, it would leave the policy no choice but to brace itself.
    """
    return max(min(0.02 * dimensions, 0.35) * BOLD_STEPS / max(experience, BOLD_STEPS), FINAL_NOISE)


class _Half:
    """The graphs of one part of the sample: from theta to the outputs, and from those to the cost."""

    def __init__(self, actor: Actor, signal: ActionValues, part: slice, curved: bool):
        steps, units = signal.steps[part], signal.units
        normal = actor.distribution(steps.obs, steps.actions)
        self.actor = actor
        self.outputs = th.stack([(normal.loc - units.center) / units.radius, (normal.scale / units.radius).log()])
        self.leaf = self.outputs.detach().requires_grad_()
        mean, log_std = self.leaf
        noise = ((steps.actions - normal.loc) / normal.scale).detach()
        values = signal.values_at(part)((mean + log_std.exp() * noise).clamp(units.low, units.high))
        (self.slopes,) = th.autograd.grad(-values.sum(), self.leaf, create_graph=curved)
        # Beyond the bounds the critic is flat, so a quadratic pulls the mean back
        excess = (mean - mean.clamp(units.low, units.high)).detach()
        self.penalty_slope, self.penalty_curvature = excess + PRIOR * mean.detach(), (excess != 0) + PRIOR

    def pull_back(self, slopes: th.Tensor) -> th.Tensor:
        """``J^T u``."""
        return self.actor.gradient(self.outputs, slopes)

    @cached_property
    def _linear_map(self) -> tuple[th.Tensor, th.Tensor]:
        dummy = th.zeros_like(self.outputs, requires_grad=True)
        return self.actor.gradient(self.outputs, dummy, create_graph=True), dummy

    def push_forward(self, vector: th.Tensor) -> th.Tensor:
        """``J v``: the derivative of ``v . J^T u`` in ``u``."""
        return th.autograd.grad(*self._linear_map, vector, retain_graph=True)[0]

    def hessian(self, scale: float, stiffness: float, size: int) -> Operator:
        def product(vector: th.Tensor) -> th.Tensor:
            change = self.push_forward(vector)
            curvature = scale * th.autograd.grad(self.slopes, self.leaf, change, retain_graph=True)[0]
            curvature[0] += stiffness * self.penalty_curvature * change[0]
            return self.pull_back(curvature / size)

        return product


@dataclass
class PathwiseEstimator(Part):
    """It keeps no state."""

    def estimate(self, actor: Actor, signal: Signal, rollout: Rollout, now: Settings) -> Estimate:
        assert isinstance(signal, ActionValues)
        size, curved = len(signal.steps), now.hessian is not None
        parts = [slice(size // 2), slice(size // 2, size)]
        halves = [_Half(actor, signal, part, curved) for part in parts]
        slopes = th.cat([half.slopes.detach() for half in halves], dim=1)
        steepness = float(slopes[0].square().sum(1).mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, OUT_OF_BOUNDS / math.sqrt(slopes.shape[2])

        slopes = scale * slopes
        slopes[0] += stiffness * th.cat([half.penalty_slope for half in halves])
        # Each dimension's temperature cancels the critic's mean wish for less noise, and leaves a pull to the target entropy
        log_std = th.cat([half.leaf[1].detach() for half in halves]).mean(0)
        pull = ENTROPY_PULL * (log_std - self._target(actor, signal)) * bool(steepness)
        slopes[1] += pull - slopes[1].mean(0) - now.ent_coef

        terms = [half.pull_back(slopes[:, part] / size) for half, part in zip(halves, parts, strict=True)]
        hessians = [half.hessian(scale, stiffness, size) for half in halves if curved]
        return Estimate(terms[0] + terms[1], signal.steps, hessians, 0.5, DAMPING, sampling_error(terms, 0.5))

    @staticmethod
    def _target(actor: Actor, signal: ActionValues) -> th.Tensor:
        """Of the log standard deviation. A lower ``log_std_init`` is the user's choice, and is not undone."""
        chosen = (actor.policy.log_std_init or math.inf) - signal.units.radius.log()
        return chosen.clamp(max=math.log(target_noise(signal.steps.actions.shape[1], signal.experience)))
