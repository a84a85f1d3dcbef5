"""A policy's distribution of actions: reading it, masking it, and comparing two."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution, MultiCategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn.functional import softplus

from sb3_crpn.policies.shapes import Mixed, choice_sizes, n_amounts

FORBIDDEN = -1e8  # a logit whose probability is exactly 0, and whose products with 0 stay finite


class MixedDistribution(DiagGaussianDistribution):
    """The network gives the amounts' means and then the choices' logits. Its ``distribution`` lists the independent parts."""

    distribution: Any

    def __init__(self, space: Mixed):
        super().__init__(n_amounts(space))
        self.widths = [self.action_dim, *choice_sizes(space)]

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        return nn.Linear(latent_dim, sum(self.widths)), nn.Parameter(th.full((self.action_dim,), float(log_std_init)))

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "MixedDistribution":
        mean, *logits = mean_actions.split(self.widths, 1)
        self.distribution = [Normal(mean, log_std.exp().expand_as(mean)), *(Categorical(logits=each) for each in logits)]
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        values = actions[:, : self.action_dim], *actions[:, self.action_dim :].long().unbind(1)
        return th.column_stack([each.log_prob(value) for each, value in zip(self.distribution, values, strict=True)]).sum(1)

    def entropy(self) -> th.Tensor:
        return th.column_stack([each.entropy() for each in self.distribution]).sum(1)

    def sample(self) -> th.Tensor:
        return th.column_stack([each.sample().float() for each in self.distribution])

    def mode(self) -> th.Tensor:
        normal, *choices = self.distribution
        return th.cat([normal.loc, *(each.logits.argmax(1, keepdim=True).float() for each in choices)], 1)


def has_custom_distribution(policy: ActorCriticPolicy) -> bool:
    """Whether the methods that PPO calls are the user's, so that ``get_distribution`` may not tell the truth."""
    known = ActorCriticPolicy.__module__, __package__, "sb3_contrib.common.maskable.policies"
    return type(policy).forward.__module__ not in known or type(policy).evaluate_actions.__module__ not in known


def _inner(distribution: Any) -> Any:
    """The torch distribution, or a list of them, which sb3-contrib's maskable classes keep under another name."""
    return getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)


def as_evaluated(actions: th.Tensor) -> th.Tensor:
    """Actions from ``forward``, in the shape that ``evaluate_actions`` takes."""
    return actions.flatten(1) if actions.ndim > 1 else actions


@th.no_grad()
def shows_distribution(policy: ActorCriticPolicy, obs: PyTorchObs, actions: th.Tensor) -> bool:
    """Whether ``evaluate_actions`` leaves its distribution in ``action_dist``, as SB3's does and an override need not."""
    if not has_custom_distribution(policy):
        return True
    stale = _inner(policy.action_dist)
    log_prob = policy.evaluate_actions(obs, actions)[1]
    fresh = _inner(policy.action_dist) is not stale
    return fresh and th.allclose(policy.action_dist.log_prob(actions), log_prob, rtol=0, atol=1e-6)


def distribution_of(
    policy: ActorCriticPolicy, obs: PyTorchObs, actions: th.Tensor | None = None, masks: th.Tensor | None = None
) -> Distribution:
    """For a policy that shows its distribution. Any ``actions`` spare a custom policy one pass."""
    if has_custom_distribution(policy):
        policy.evaluate_actions(obs, as_evaluated(policy(obs, deterministic=True)[0]) if actions is None else actions)
        distribution = policy.action_dist
    else:
        distribution = policy.get_distribution(obs)
    if hasattr(distribution, "distributions"):
        parts, distribution = _inner(distribution), MultiCategoricalDistribution(choice_sizes(policy.action_space))
        distribution.distribution = parts
    if masks is not None:
        distribution.distribution = _masked(distribution.distribution, masks)
    return distribution


def evaluate(policy: ActorCriticPolicy, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """Log-probabilities, shape (n,)."""
    if masks is None and has_custom_distribution(policy):
        return policy.evaluate_actions(obs, actions)[1]
    return distribution_of(policy, obs, actions, masks).log_prob(actions)


def _masked(distribution: Any, masks: th.Tensor) -> Any:
    if isinstance(distribution, list) and isinstance(distribution[0], Normal):
        return [distribution[0], *_masked(distribution[1:], masks)]
    if isinstance(distribution, list):
        parts = masks.split([each.logits.shape[1] for each in distribution], dim=1)
        return [_masked(*pair) for pair in zip(distribution, parts, strict=True)]
    if isinstance(distribution, Bernoulli):
        logits = th.where(masks[:, 1::2], distribution.logits, FORBIDDEN)
        return Bernoulli(logits=th.where(masks[:, 0::2], logits, -FORBIDDEN))
    return Categorical(logits=th.where(masks, distribution.logits, FORBIDDEN))


def checked_masks(masks: Any, space: spaces.Space, count: int, first: int | None = None) -> np.ndarray:
    """
    ``count`` rows of booleans, true for any positive number. As in MaskablePPO, a choice with no legal value is free.

    :param first: If the rows are of running environments, which must have something to do: the first one's index
    """
    sizes, array = choice_sizes(space), np.asarray(masks)
    if not sizes or array.size != count * sum(sizes) or array.dtype.kind not in "biuf" or not (array >= 0).all():
        expected = f"{sum(sizes)} booleans or counts for each of {count} environments" if sizes else "none"
        raise MaskLayoutError(f"The action masks are {array.dtype} of shape {array.shape}, but {space} takes {expected}.")
    rows = array.reshape(count, -1).astype(bool)
    if (legal := np.logical_or.reduceat(rows, np.cumsum([0, *sizes[:-1]]), axis=1)).all():
        return rows
    if first is not None and not legal.any(1).all():
        raise MaskError(
            f"The action mask of environment {first + legal.any(1).argmin()} leaves no legal action. "
            "End the episode in such a state, or keep an action that does nothing legal."
        )
    return rows | ~legal.repeat(sizes, axis=1)


class MaskError(ValueError):
    """A mask cannot be obeyed."""


class MaskLayoutError(MaskError):
    """Masks are not laid out as sb3-contrib's are."""


def divergence(old: Any, new: Any) -> th.Tensor:
    """KL(old || new), summed over the batch. It works on logits, where torch's gives infinity on underflow."""
    if isinstance(old, list):
        return th.stack([divergence(*pair) for pair in zip(old, new, strict=True)]).sum()
    if isinstance(old, Categorical):
        return th.where(old.probs > 0, old.probs * (old.logits - new.logits), 0.0).sum()
    if isinstance(old, Bernoulli):
        return (old.probs * (old.logits - new.logits) - softplus(old.logits) + softplus(new.logits)).sum()
    return kl_divergence(old, new).sum()
