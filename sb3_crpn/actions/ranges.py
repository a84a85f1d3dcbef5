"""Wide bounds may only stand for "unbounded", so the range that a policy works in narrows and widens with the evidence."""

import numpy as np
import scipy  # which loads `stats` on first use: that is slow, and seldom needed
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import action_range, is_untrained, scaling_of
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.rollout import Rollout

WIDE_RADIUS = 4.0
FACTOR = 3.0
CORRELATION = 0.7
MIN_STEPS = 32  # fewer are no evidence


def _is_adjustable(policy: ActorCriticPolicy) -> bool:
    gaussian = scaling_of(policy).has_gaussian_head and isinstance(policy.action_net, nn.Linear)
    return gaussian and isinstance(policy.action_space, spaces.Box) and not policy.squash_output


@th.no_grad()
def narrow_range(policy: ActorCriticPolicy, rollout: Rollout) -> bool:
    """
    If an untrained policy's rewards are explained by the sheer size of its actions, and small ones are never the worse,
    narrow its range towards zero. Then say so, since such a rollout has nothing else to teach.
    """
    if not (_is_adjustable(policy) and len(rollout.rewards) >= MIN_STEPS):
        return False
    scaling, space, rewards = scaling_of(policy), policy.action_space, rollout.rewards
    assert isinstance(space, spaces.Box)
    radius = scaling.action_radius
    low, high = (th.as_tensor(bound.ravel().astype(np.float32)).to(radius) for bound in (space.low, space.high))
    wide = (high - low > 2 * WIDE_RADIUS) & (radius > 1)
    if not (wide.any() and np.ptp(rewards) and is_untrained(policy, "action_net")):
        return False
    origin = th.zeros_like(radius).clamp(low, high)
    sizes = ((rollout.steps.actions.clamp(low, high) - origin) / radius)[:, wide].norm(dim=1).cpu().numpy()
    if not np.ptp(sizes) or scipy.stats.spearmanr(sizes, rewards).statistic > -CORRELATION:
        return False
    after_small, _, after_large = np.array_split(rewards[sizes.argsort()], 3)
    if np.quantile(after_small, 0.02) < np.median(after_large):
        return False
    factor = th.where(wide, radius.clamp(max=FACTOR), 1.0)
    scaling.action_center.copy_(origin + (scaling.action_center - origin) / factor)
    radius /= factor
    policy.log_std.sub_(factor.log())
    return True


@th.no_grad()
def widen_range(actor: Actor, steps: Batch) -> None:
    """Where the policy's mean reaches beyond a narrowed range, widen that, and the noise with it. The mean stays as it is."""
    policy, scaling = actor.policy, scaling_of(actor.policy)
    if not _is_adjustable(policy):
        return
    assert isinstance(policy.action_space, spaces.Box)
    radius, sample = scaling.action_radius, next(steps.chunks())
    room = th.as_tensor(action_range(policy.action_space)[1]).to(radius) / radius
    if not (room > 1).any():
        return
    reach = ((actor.distribution(sample.obs, sample.actions).loc - scaling.action_center) / radius).abs().amax(0)
    if ((factor := th.where(reach > 1, room.clamp(1, FACTOR), 1.0)) > 1).any():
        radius *= factor
        policy.log_std.add_(factor.log())
        for parameter in policy.action_net.parameters():
            parameter.div_(factor.view(-1, *[1] * (parameter.ndim - 1)))
