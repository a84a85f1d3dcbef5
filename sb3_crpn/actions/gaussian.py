"""Continuous actions, ``a = mu(s) + sigma eps``."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions import noise
from sb3_crpn.actions.base import TEMPERATURE, Exploring, Imitation, LocalModel, Outputs
from sb3_crpn.actions.crowding import by_count
from sb3_crpn.parts import Settings
from sb3_crpn.policies.scaling import UNBOUNDED, ActionUnits
from sb3_crpn.policies.shapes import amounts_of

GAIN = 0.6  # the root mean square that the critic's slope in an action is scaled to, in units of the noise
NOISE_PULL = 1.0
TURN = 2.0  # the size of the short horizon's slope beside that of the return's
REACH = 0.6  # under full imitation, how far the critic may draw the mean from the logged actions, in their scatter about it


class GaussianActions:
    """
    The network takes the action, in units of order 1, and gives its value. A second head has a short horizon, over which an
    action's effect is far easier to see.
    """

    def __init__(self, policy: ActorCriticPolicy, heads: tuple[str, ...] = ("short_value",)):
        self.units, self.heads = ActionUnits.of(policy), heads
        self.n_inputs, self.n_outputs = len(self.units.radius), 1
        self.temperature = by_count(self.n_inputs, TEMPERATURE, 1.0)

    @staticmethod
    def is_bounded(policy: ActorCriticPolicy) -> bool:
        space = amounts_of(policy.action_space)
        return space is not None and bool((space.high.astype(np.float64) / 2 - space.low / 2 < UNBOUNDED).all())

    @classmethod
    def serves(cls, policy: ActorCriticPolicy) -> bool:
        return cls.is_bounded(policy) and type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.units.clipped(actions)

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return actions.new_zeros(len(actions), 1, dtype=th.long)

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return distribution.loc + distribution.scale * _normal(distribution.loc, rng)

    def near(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        """An encoded action at each state, from the policy at its temperature."""
        return self.encode(distribution.loc + self.temperature * distribution.scale * _normal(distribution.loc, rng))

    def state_values(self, outputs: Outputs, distribution: Any, rng: np.random.Generator) -> dict[str, th.Tensor]:
        found = outputs.heads(self.near(distribution, rng), "value", *self.heads)
        return {name: outputs.expanded(each[:, 0]) for name, each in found.items()}

    def corrections(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        """Traces are left whole: long ones offset a single critic's overestimation."""
        return actions.new_ones(len(actions))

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

        near = (inside + max(self.temperature, exploring.width) * std * draws).requires_grad_()
        slopes = slopes_at(near, create_graph=curved)
        steepness = float((std * slopes.detach()).square().mean().sqrt())
        scale, stiffness = GAIN / steepness if steepness else 0.0, GAIN / std
        if curved and steepness:  # at the noise's own scale, by Stein's lemma
            up, down = (slopes_at((inside + sign * std * draws).requires_grad_()) for sign in (1, -1))
            exploring.noise.observe(slopes.detach().abs().mean(0), (draws * (up - down) / (2 * std)).mean(0), exploring.error)
        pull = NOISE_PULL * (settings.noise == "auto")
        target = exploring.noise.target(std.mean(0), exploring.width, curved).log()
        turned = slopes.detach()
        if self.heads:
            cost = -outputs.heads(near.clamp(units.low, units.high), "short_value")["short_value"].sum()
            guide = std * th.autograd.grad(cost, near)[0]
            turned = turned_towards(std * turned, guide, by_count(self.n_inputs, TURN, 0.0)) / std
        of_mean, firmness = scale * turned + stiffness * (mean - inside), stiffness * (mean != inside)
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


def turned_towards(slopes: th.Tensor, guide: th.Tensor, turn: float) -> th.Tensor:
    """
    ``slopes`` plus ``guide`` at ``turn`` times their size, scaled back to that size. Both are (n, dimensions). The part of the
    guide that opposes a state's slope is left out (Yu et al., 2020), so the result still descends at every state.
    """

    def size(rows: th.Tensor) -> th.Tensor:
        return rows.norm().clamp(min=1e-15)

    unit, guide = slopes / size(slopes), guide / size(guide)
    opposed = (guide * unit).sum(1, keepdim=True).clamp(max=0) / unit.square().sum(1, keepdim=True).clamp(min=1e-30)
    total = unit + turn * (guide - opposed * unit)
    return total * (slopes.norm() / size(total))


def _normal(like: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like)
