"""Moving the policy's units. That changes what it does, so it is part of the step."""

import math
from typing import Any

import numpy as np
import scipy  # which loads `stats` on first use: that is slow, and seldom needed
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor

from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.layers import plain_class
from sb3_crpn.policies.moments import parts_of
from sb3_crpn.policies.scaling import ActionUnits, is_untrained, scaling_of
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.rollout import Rollout
from sb3_crpn.steps.divergence import KLMeter

UNITS_KL = 0.01  # the limit on a move of the statistics where the step has none
MAX_TRIES = 6
MIN_NOISE = 1e-3  # as a share of half the action range
WIDE_RADIUS = 4.0
ZOOM = 3.0
ZOOM_CORRELATION = 0.7
ZOOM_STEPS = 32  # fewer are no evidence


class Move:
    """
    One update's change to the policy: the step, and then as much of the statistics' move as the same KL limit allows.
    The very first statistics go before the step, so that it is not worked out on raw observations.

    :ivar meter: Measures from the policy that acted
    :ivar spent: Its reading before the step
    """

    def __init__(self, actor: Actor, steps: Batch, now: Settings):
        self.actor, self.steps, self.meter, self.spent = actor, steps, KLMeter(actor, steps), 0.0
        self._follows = now.normalize_observations and len(scaling_of(actor.policy).observations) > 0
        if self._follows and _observe(actor.policy, steps):
            self.spent = _follow(actor.policy, self.meter, 0.0, min(UNITS_KL, now.target_kl or math.inf) / 2)

    def take(self, step: th.Tensor, kl: float, limit: float) -> float:
        """Apply ``step``, which alone would give the divergence ``kl``. The result is the divergence of the whole update."""
        floor = _noise_floor(self.actor.policy) if limit < math.inf else None
        self.actor.move(step)
        if floor is not None and (self.actor.policy.log_std < floor).any():
            self.actor.policy.log_std.data.clamp_(min=floor)
            kl = self.meter.so_far()
        if not self._follows:
            return kl
        if limit < math.inf:
            return _follow(self.actor.policy, self.meter, kl, limit)
        _follow(self.actor.policy, KLMeter(self.actor, self.steps), 0.0, UNITS_KL)
        return self.meter.so_far()


def _noise_floor(policy: ActorCriticPolicy) -> th.Tensor | None:
    """A KL limit is relative to the noise, so steps of that size could shrink it without end."""
    if not scaling_of(policy).has_gaussian_head:
        return None
    return th.minimum(policy.log_std.detach(), (MIN_NOISE * ActionUnits.of(policy).radius).log())


def _observe(policy: ActorCriticPolicy, steps: Batch) -> bool:
    """Merge observations into the statistics, which leaves the policy as it is. True if they are the first."""
    stock = plain_class(policy.pi_features_extractor) in (FlattenExtractor, CombinedExtractor)
    stock = stock and type(policy.mlp_extractor) is MlpExtractor
    first, obs = False, steps.obs
    for key, standardizer in scaling_of(policy).observations.by_key().items():
        space: Any = parts_of(policy.observation_space)[key]
        # To a network of the user's, whole numbers may be ids
        if stock or space.dtype.kind == "f" or standardizer.count:
            first |= not standardizer.count
            for chunk in (obs[str(key)] if isinstance(obs, dict) else obs).split(steps.chunk_size):
                standardizer.observe(chunk)
    return first


def _follow(policy: ActorCriticPolicy, meter: KLMeter, spent: float, limit: float) -> float:
    """
    Move the units in force towards the statistics, as far as ``limit`` allows. An untrained policy hardly depends on
    its input, so it takes the whole move at once; a cloned one takes many updates over it.

    :param spent: The meter's reading before the move. The result is its reading after.
    """
    standardizers = scaling_of(policy).observations.by_key().values()
    starts, share = [standardizer.units() for standardizer in standardizers], 1.0
    for _ in range(MAX_TRIES):
        for standardizer, start in zip(standardizers, starts, strict=True):
            standardizer.move(start, share)
        if (kl := meter.so_far()) < limit:
            return kl
        share *= min(max(0.8 * math.sqrt((limit - spent) / (kl - spent)), 0.1), 0.7)
    for standardizer, start in zip(standardizers, starts, strict=True):
        standardizer.load_state_dict(start._asdict(), strict=False)
    return spent


@th.no_grad()
def zoom_in(policy: ActorCriticPolicy, rollout: Rollout) -> bool:
    """
    Wide bounds may only stand for "unbounded". If an untrained policy's rewards are explained by the sheer size of its
    actions, they are: narrow its range towards zero, and say so, since such a rollout has nothing else to teach.
    """
    scaling, space = scaling_of(policy), policy.action_space
    radius = scaling.action_radius
    if not (isinstance(space, spaces.Box) and scaling.has_gaussian_head and len(rollout.rewards) >= ZOOM_STEPS):
        return False
    low, high = (th.as_tensor(bound.ravel().astype(np.float32)).to(radius) for bound in (space.low, space.high))
    wide = (high - low > 2 * WIDE_RADIUS) & (radius > 1)
    if not (wide.any() and np.ptp(rollout.rewards) and is_untrained(policy, "action_net")):
        return False
    origin = th.zeros_like(radius).clamp(low, high)
    sizes = ((rollout.steps.actions.clamp(low, high) - origin) / radius)[:, wide].norm(dim=1).cpu().numpy()
    if not np.ptp(sizes) or scipy.stats.spearmanr(sizes, rollout.rewards).statistic > -ZOOM_CORRELATION:
        return False
    factor = th.where(wide, radius.clamp(max=ZOOM), 1.0)
    scaling.action_center.copy_(origin + (scaling.action_center - origin) / factor)
    radius /= factor
    policy.log_std.sub_(factor.log())
    return True
