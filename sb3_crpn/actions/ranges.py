"""Wide bounds may only stand for "unbounded", so the range that a policy works in narrows and widens with the evidence."""

from dataclasses import dataclass

import numpy as np
import scipy  # which loads `stats` on first use: that is slow, and seldom needed
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_crpn.parts import Part
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import action_range, is_untrained, scaling_of
from sb3_crpn.policies.shapes import amounts_of
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.rollouts.rollout import Rollout

WIDE_RADIUS = 4.0
FACTOR = 3.0
CORRELATION = 0.7
TRIAL_NOISE = 0.5  # of the narrowed radius
MIN_STEPS = 32  # fewer are no evidence
LONGEST_WAIT = 2000  # steps of each environment, for an episode to end


@dataclass
class ActionRange(Part):
    """
    If an untrained policy's rewards are explained by the sheer size of its actions, a narrower range is tried before
    learning starts. Acting may cost before it pays, so the trial is judged on whole episodes.

    :param stage: "untested", "narrowing" or "checking", and in the end "narrowed" or "whole"
    :param wanted: The mean reward that a narrowed range must reach: the whole range's, and half of what smaller actions save
    """

    KIND = "action range"

    stage: str = "untested"
    wanted: float = 0.0

    def __post_init__(self) -> None:
        #: The ages, rewards and sizes of the stage's rollouts, each (3, environments, steps)
        self._seen: list[np.ndarray] = []

    @th.no_grad()
    def search(self, policy: ActorCriticPolicy, rollout: Rollout, initial_noise: float) -> bool:
        """Go on with the trial. True if there is one, and so nothing to learn from this rollout."""
        if self.stage in ("narrowed", "whole"):
            return False
        if not (_is_adjustable(policy) and _wide(policy).any() and is_untrained(policy, "action_net")):
            self.stage = "whole" if self.stage == "untested" else "narrowed"
            return False
        rewards, sizes = rollout.rewards, _sizes(policy, rollout.steps.actions)
        if self.stage == "narrowing":
            if _size_explains(sizes, rewards) and (scaling_of(policy).action_radius[_wide(policy)] > 1).any():
                _narrow(policy)
                return True
            self.stage = "checking"
        if self.stage == "untested" and not self._seen and not _size_explains(sizes, rewards):
            self.stage = "whole"
            return False
        if (episodes := self._whole_episodes(rollout, sizes)) is None:
            return True
        rewards, sizes = episodes
        if self.stage == "untested":
            if not _size_explains(sizes, rewards):
                self.stage = "whole"
                return False
            self.stage, self.wanted = "narrowing", float(rewards.mean() + rewards[sizes <= np.median(sizes)].mean()) / 2
            _narrow(policy)
            return True
        # Where rewards still show nothing but the cost of acting, what acting pays has not been found yet
        only_costs = np.ptp(rewards) and np.ptp(sizes) and scipy.stats.spearmanr(sizes, rewards).statistic < -0.99
        if rewards.mean() >= self.wanted and not only_costs:
            self.stage = "narrowed"
            return False
        self.stage = "whole"
        _restore(policy, initial_noise)
        return True

    def _whole_episodes(self, rollout: Rollout, sizes: np.ndarray) -> np.ndarray | None:
        """The rewards and sizes of those that began in this stage, once there are enough."""
        new = np.stack([rollout.ages, rollout.rewards, sizes]).reshape(3, rollout.n_envs, -1)
        self._seen = [*(each for each in self._seen if each.shape[1] == rollout.n_envs), new]
        seen = np.concatenate(self._seen, axis=2)
        begun = np.cumsum(seen[0] == 0, axis=1)
        whole = (begun > 0) & (begun < begun[:, -1:])
        if whole.sum() >= MIN_STEPS:
            found = seen[1:, whole]
        elif seen.shape[2] >= LONGEST_WAIT:
            found = seen[1:, :, LONGEST_WAIT // 2 :].reshape(2, -1)
        else:
            return None
        self._seen = []
        return found

    @th.no_grad()
    def widen(self, actor: Actor, steps: Batch) -> None:
        """Where the mean reaches beyond a narrowed range, widen that, and the noise with it. The mean stays as it is."""
        policy, scaling = actor.policy, scaling_of(actor.policy)
        if self.stage != "narrowed" or not _is_adjustable(policy):
            return
        radius, sample = scaling.action_radius, next(steps.chunks())
        room = _whole_range(policy)[1] / radius
        if not (room > 1).any():
            return
        reach = ((actor.distribution(sample.obs, sample.actions).loc - scaling.action_center) / radius).abs().amax(0)
        if ((factor := (reach**FACTOR).minimum(room).clamp(1, FACTOR)) > 1).any():
            radius *= factor
            policy.log_std.add_(factor.log())
            for parameter in policy.action_net.parameters():
                parameter.div_(factor.view(-1, *[1] * (parameter.ndim - 1)))

    @th.no_grad()
    def set_noise(self, policy: ActorCriticPolicy, share: float) -> None:
        """To a share of half the range: the bounds', unless they have been found to be placeholders."""
        radius = _whole_range(policy)[1] if self.stage in ("untested", "whole") else scaling_of(policy).action_radius
        policy.log_std.copy_((share * radius).log())


def _is_adjustable(policy: ActorCriticPolicy) -> bool:
    gaussian = scaling_of(policy).has_gaussian_head and isinstance(policy.action_net, nn.Linear)
    return gaussian and type(policy.action_space) is spaces.Box and not policy.squash_output


def _whole_range(policy: ActorCriticPolicy) -> tuple[th.Tensor, ...]:
    """The centre, the half-width, and the two bounds. A squashed policy's are those of -1 to 1."""
    space = amounts_of(policy.action_space)
    assert space is not None
    space = spaces.Box(-1, 1, space.shape) if policy.squash_output else space
    arrays = *action_range(space), space.low.ravel(), space.high.ravel()
    return tuple(th.as_tensor(array.astype(np.float32), device=policy.device) for array in arrays)


def _wide(policy: ActorCriticPolicy) -> th.Tensor:
    return _whole_range(policy)[1] > WIDE_RADIUS


def _origin(policy: ActorCriticPolicy) -> th.Tensor:
    center, _, low, high = _whole_range(policy)
    return th.zeros_like(center).clamp(low, high)


def _sizes(policy: ActorCriticPolicy, actions: th.Tensor) -> np.ndarray:
    offsets = (actions.clamp(*_whole_range(policy)[2:]) - _origin(policy)) / scaling_of(policy).action_radius
    return offsets[:, _wide(policy)].norm(dim=1).cpu().numpy()


def _size_explains(sizes: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether rewards fall with the actions' size and little else, and small actions are never the worse."""
    if len(rewards) < MIN_STEPS or not (np.ptp(sizes) and np.ptp(rewards)):
        return False
    after_small, _, after_large = np.array_split(rewards[sizes.argsort()], 3)
    return bool(np.corrcoef(sizes, rewards)[0, 1] < -CORRELATION and np.quantile(after_small, 0.02) >= np.median(after_large))


def _narrow(policy: ActorCriticPolicy) -> None:
    """Towards zero. The noise is kept until it fills the range, so that the trial comes to show all of that."""
    scaling, origin = scaling_of(policy), _origin(policy)
    factor = th.where(_wide(policy), scaling.action_radius.clamp(1, FACTOR), 1.0)
    scaling.action_center.copy_(origin + (scaling.action_center - origin) / factor)
    scaling.action_radius /= factor
    policy.log_std.copy_(
        th.where(factor > 1, policy.log_std.minimum((TRIAL_NOISE * scaling.action_radius).log()), policy.log_std)
    )


def _restore(policy: ActorCriticPolicy, noise: float) -> None:
    scaling, (center, radius, *_) = scaling_of(policy), _whole_range(policy)
    policy.log_std.copy_((noise * radius).log())
    scaling.action_center.copy_(center)
    scaling.action_radius.copy_(radius)
