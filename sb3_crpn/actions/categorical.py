"""Choices: Discrete, MultiDiscrete and MultiBinary actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Bernoulli
from torch.nn.functional import logsigmoid

from sb3_crpn.actions.base import TEMPERATURE, Exploring, Imitation, LocalModel, Outputs
from sb3_crpn.actions.choices import Choices
from sb3_crpn.parts import Settings
from sb3_crpn.policies.distributions import FORBIDDEN
from sb3_crpn.policies.shapes import choice_sizes

CUT = 0.5  # a return runs on through an action by this power of its probability over the likeliest one's
N_DRAWS = 3  # of the other choices, at each state
ANCHOR = 3.0  # times the draws' scatter
NEWTON_STEPS = 8
GREED, MAX_WEIGHT = 2.0, 20.0  # a logged choice counts by the exponential of so many times its standardized advantage
# What trying each value of a choice may cost, as a share of what uniform play would. It falls after the first steps.
FIRST_REGRET, LAST_REGRET, FIRST_STEPS = 0.05, 0.01, 8192
MAX_TRIED = 6  # values of a choice, beyond which they share that


class CategoricalActions:
    """
    The network gives a term that all actions share, and one for each logit. ``Q`` is the mean of the
    shared term and the chosen ones. Where there are several choices it also takes them all, one-hot, so that each term
    can depend on the others.
    """

    heads: tuple[str, ...] = ("state_value",)

    def __init__(self, policy: ActorCriticPolicy):
        self.choices = Choices(choice_sizes(policy.action_space), policy.device)
        n_logits, self.joint = len(self.choices.owners), len(self.choices.starts) > 1
        self.n_inputs, self.n_outputs = n_logits * self.joint, n_logits + 1

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        names = "CategoricalDistribution", "BernoulliDistribution"  # SB3's and sb3-contrib's
        return type(policy.action_dist).__name__.endswith(names)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.choices.one_hot(actions.long()) if self.joint else actions[:, :0].float()

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return th.nn.functional.pad(1 + self.choices.starts + actions.long(), (1, 0))

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        picks = self.choices.draw(log_probs_of(distribution), rng)
        return picks.float() if isinstance(distribution, list | Bernoulli) else picks[:, 0]

    def state_values(self, outputs: Outputs, distribution: Any, rng: np.random.Generator) -> dict[str, th.Tensor]:
        log_probs = log_probs_of(distribution) / TEMPERATURE
        if self.joint:
            picks = self.choices.draw(log_probs, rng)
            return dict(value=outputs.expanded(outputs(self.encode(picks)).gather(1, self.columns(picks)).mean(1)))
        return dict(value=(log_probs.softmax(1) * self.alternatives(outputs, log_probs)).sum(1))

    def corrections(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        """What exploration costs would set states apart by chance, so it is left out of returns."""
        log_probs, choices = log_probs_of(distribution), self.choices
        return (log_probs - choices.maximum(log_probs)).gather(1, choices.starts + actions.long()).sum(1).mul(CUT).exp()

    def listed_values(self, outputs: Outputs, distribution: Any) -> th.Tensor:
        return self.alternatives(outputs, self.choices.best(log_probs_of(distribution)))

    def alternatives(self, outputs: Outputs, picks: th.Tensor) -> th.Tensor:
        """(n, logits): ``Q`` with that value chosen, and the other choices as in ``picks``."""
        if self.joint:
            return outputs.expanded(outputs.with_each_swapped(self.choices.starts + picks, self.choices.owners))
        found = outputs(self.encode(picks))
        return outputs.expanded((found[:, :1] + found[:, 1:]) / 2)

    def _losses(self, values: th.Tensor, legal: th.Tensor) -> th.Tensor:
        return (self.choices.maximum(values.masked_fill(~legal, -th.inf)) - values) * legal

    def _wanted(
        self, tables: th.Tensor, probs: th.Tensor, uniform: th.Tensor, exploring: Exploring, settings: Settings
    ) -> tuple[th.Tensor, th.Tensor, float]:
        """
        The probabilities to move towards, each value's loss plus the level of ``inverse_gap``, and the pull to the policy.

        :param tables: (draws, n, logits): the ``alternatives`` to some draws from the policy
        :param uniform: The probabilities of uniform play over the legal values
        """
        choices, n_choices, values = self.choices, len(self.choices.starts), tables.mean(0)
        # The target is not linear in the values, and would follow the majority of noisy draws rather than their mean.
        # So it is held near the policy as far as they disagree, which leaves its fixed point where it was.
        scatter = float((uniform * choices.centered(tables - values, uniform) ** 2).sum(2).mean()) / n_choices
        losses, anchor = self._losses(values, uniform > 0), ANCHOR * scatter**0.5
        share = max(FIRST_REGRET * min(FIRST_STEPS / max(exploring.experience, 1), 1.0), LAST_REGRET)
        regret = (min(len(choices.owners) / n_choices, MAX_TRIED) * share + settings.ent_coef) / n_choices
        wanted, level = inverse_gap(choices, losses, regret * uniform + anchor * probs)
        return wanted, losses + level, anchor

    def local_model(
        self, outputs: Outputs, distribution: Any, exploring: Exploring, settings: Settings, imitation: Imitation | None = None
    ) -> LocalModel:
        """
        The outputs are log-probabilities. Within each choice, the cost is their cross-entropy to ``inverse_gap`` of the
        critic's values. Between choices it has the curvature of ``-E Q``, in the same units.
        """
        log_probs, choices = log_probs_of(distribution), self.choices
        with th.no_grad():
            probs, legal = log_probs.exp(), log_probs > FORBIDDEN / 2
            uniform = legal / choices.total(legal.to(probs))
            n_draws = N_DRAWS if self.joint else 1
            picks = [choices.draw(log_probs, settings.rng) for _ in range(n_draws)]
            tables = th.stack([self.alternatives(outputs, each) for each in picks])

        def fisher(v: th.Tensor) -> th.Tensor:
            return probs * choices.centered(v, probs)

        # The unit is what uniform play loses in one choice, given the others. At a saddle, it loses nothing on average.
        lost = sum((uniform * self._losses(each, legal)).sum(1).mean() for each in tables)
        unit = float(lost) / n_draws / len(choices.starts)

        def slopes_to(wanted: th.Tensor) -> th.Tensor:
            if imitation is None:
                return probs - wanted
            logged = choices.one_hot(imitation.actions.long())
            advantages = choices.total(logged * choices.centered(tables.mean(0), probs))
            weights = (GREED * advantages / (advantages.square().mean().sqrt() + 1e-30)).exp().clamp(max=MAX_WEIGHT)
            return th.lerp(probs - wanted, weights / weights.mean() * (probs - logged), imitation.weight)

        if unit < 1e-30:
            return LocalModel(log_probs, slopes_to(probs), fisher, 0 * probs[:, :1])
        tables /= unit
        wanted, gaps, anchor = self._wanted(tables, probs, uniform, exploring, settings)
        # The cross-entropy's slopes are those of -E Q and the barrier, each over its own gap
        scale = len(choices.starts) / (probs * gaps).sum(1, keepdim=True)
        if not self.joint or settings.hessian is None:
            return LocalModel(log_probs, slopes_to(wanted), fisher, scale / unit)
        between = curvature_between(choices, probs, th.stack([choices.one_hot(each) for each in picks]), -scale * tables)
        return LocalModel(log_probs, slopes_to(wanted), lambda v: (1 - anchor * scale) * fisher(v) + between(v), scale / unit)


def log_probs_of(distribution: Any) -> th.Tensor:
    """(n, logits), laid out as masks are."""
    if isinstance(distribution, Bernoulli):
        return th.stack([logsigmoid(-distribution.logits), logsigmoid(distribution.logits)], dim=2).flatten(1)
    return th.cat([part.logits for part in distribution], dim=1) if isinstance(distribution, list) else distribution.logits


def inverse_gap(choices: Choices, losses: th.Tensor, weights: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """
    The probabilities that minimize ``sum p losses - sum weights log p``, which are ``weights / (losses + level)``, and that
    level. An action is tried in inverse proportion to what it loses (Foster and Rakhlin, 2020), and so is never given up.
    """
    level = choices.maximum(weights)  # too low, and from below Newton's method on 1 / total never overshoots
    for _ in range(NEWTON_STEPS):
        probs = weights / (losses + level)
        total = choices.total(probs)
        level = level + (total - 1) * total / choices.total(probs / (losses + level))
    return probs / total, level


def curvature_between(
    choices: Choices, probs: th.Tensor, picks: th.Tensor, costs: th.Tensor
) -> Callable[[th.Tensor], th.Tensor]:
    """
    Products with the blocks between choices of the expected cost's Hessian in the logits, without bias. Such a block is
    the covariance of one choice's slopes, given the others, with another choice's score.

    :param picks: (draws, n, logits): actions that the policy drew, one-hot
    :param costs: The same shape: the cost with that value chosen, and the other choices as drawn
    """
    slopes, scores = probs * choices.centered(costs - costs.mean(0), probs) / (len(picks) - 1), picks - probs

    def of_others(terms: th.Tensor) -> th.Tensor:
        return terms.sum(-1, keepdim=True) - choices.total(terms)

    return lambda v: (slopes * of_others(scores * v) + scores * of_others(slopes * v)).sum(0) / 2
