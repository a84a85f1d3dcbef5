"""Choices: Discrete, MultiDiscrete and MultiBinary actions. All expectations are exact sums over the legal ones."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Bernoulli
from torch.nn.functional import logsigmoid

from sb3_crpn.actions.base import LocalModel, Outputs, Visits
from sb3_crpn.actions.choices import Choices
from sb3_crpn.exploration import Targets
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.distributions import FORBIDDEN
from sb3_crpn.policies.shapes import choice_sizes

TABULAR_REGRET = 3  # times as much, since in a table no state learns from another
TABULAR_TILT = 2.0
NEWTON_STEPS = 8
DAMPING = 0.01
TABULAR_DAMPING = 2e-4  # a one-hot input has a tiny variance, where a standardized one has 1


class CategoricalActions:
    """
    The network takes no action. It gives a term that all actions share, one for each logit, and the state's value.
    ``Q`` is the mean of the shared term and the chosen ones.
    """

    def __init__(self, policy: ActorCriticPolicy):
        self.choices = Choices(choice_sizes(policy.action_space), policy.device)
        self.n_inputs, self.n_outputs = 0, len(self.choices.owners) + 2
        self._tabular = isinstance(policy.observation_space, spaces.Discrete)

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        names = "CategoricalDistribution", "BernoulliDistribution"  # SB3's and sb3-contrib's
        return type(policy.action_dist).__name__.endswith(names)

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        free_logits = sum(size - 1 for size in choice_sizes(policy.action_space))  # a single one takes all of a step's change
        return Recipe("action_value", dict(target_kl=0.2 if free_logits > 1 else 0.06, averaging=0.8), max_hold=32)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return actions[:, :0].float()

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return th.nn.functional.pad(1 + self.choices.starts + actions.long(), (1, 0))

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        picks = self.choices.draw(_log_probs(distribution), rng)
        return picks.float() if isinstance(distribution, list | Bernoulli) else picks[:, 0]

    def state_values(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, ending: float, rng: np.random.Generator
    ) -> tuple[th.Tensor, th.Tensor]:
        """In a table, what exploration costs would set states apart by chance, so it is discounted from values and returns."""
        log_probs, choices = _log_probs(distribution), self.choices
        found, corrections, probs = outputs(self.encode(actions)), log_probs.new_ones(len(log_probs)), log_probs.exp()
        if self._tabular:
            tilt = -TABULAR_TILT * self._losses(found[:, 1:-1], log_probs)[0]
            probs, corrections = (
                choices.softmax(log_probs + tilt),
                tilt.gather(1, choices.starts + actions.long()).sum(1).exp(),
            )
        return (found[:, 0] + (probs * found[:, 1:-1]).sum(1)) / (1 + len(choices.starts)), corrections

    def max_kl(self, distribution: Any) -> float:
        return th.inf

    def _missed_turns(self, states: np.ndarray, past_states: np.ndarray, past_actions: np.ndarray) -> th.Tensor:
        """For each value that a state has never seen chosen, how often uniform play would have chosen it there."""
        distinct, places = np.unique(states, return_inverse=True)
        there, width = np.isin(past_states, distinct), len(self.choices.owners)
        cells = np.searchsorted(distinct, past_states[there])[:, None] * width + self.choices.starts.cpu().numpy()
        found = np.bincount((cells + past_actions[there].astype(int)).ravel(), minlength=len(distinct) * width)
        counts = th.from_numpy(found.reshape(-1, width)[places].astype(np.float32)).to(self.choices.starts.device)
        return self.choices.total(counts) / self.choices.total(th.ones_like(counts)) * (counts == 0)

    def _losses(self, values: th.Tensor, log_probs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """What each legal value loses against the best, in units of uniform play's mean loss, and that play's chances."""
        legal = log_probs > FORBIDDEN / 2
        uniform = legal / self.choices.total(legal.to(values))
        losses = (self.choices.maximum(values.masked_fill(~legal, -th.inf)) - values) * legal
        return losses / ((uniform * losses).sum(1).mean() / len(self.choices.starts)).clamp(min=1e-30), uniform

    def local_model(
        self, outputs: Outputs, distribution: Any, targets: Targets, visits: Visits | None, settings: Settings
    ) -> LocalModel:
        """The outputs are log-probabilities, and the cost is their cross-entropy to ``inverse_gap`` of the critic's values."""
        log_probs, choices = _log_probs(distribution), self.choices
        with th.no_grad():
            probs = log_probs.exp()
            losses, uniform = self._losses(outputs(probs[:, :0])[:, 1:-1], log_probs)
        if visits is not None:
            losses = losses / (1 + self._missed_turns(*visits) ** 2)
        regret = targets.regret * (TABULAR_REGRET if self._tabular else 1) + settings.ent_coef
        wanted = inverse_gap(choices, losses, regret * uniform) if losses.any() else probs
        damping = TABULAR_DAMPING if self._tabular else DAMPING
        return LocalModel(log_probs, probs - wanted, lambda v: probs * (v - choices.total(probs * v)), damping)


def _log_probs(distribution: Any) -> th.Tensor:
    """(n, logits), laid out as masks are."""
    if isinstance(distribution, Bernoulli):
        return th.stack([logsigmoid(-distribution.logits), logsigmoid(distribution.logits)], dim=2).flatten(1)
    return th.cat([part.logits for part in distribution], dim=1) if isinstance(distribution, list) else distribution.logits


def inverse_gap(choices: Choices, losses: th.Tensor, weights: th.Tensor) -> th.Tensor:
    """
    The probabilities that minimize ``sum p losses - sum weights log p``: ``weights / (losses + level)``. An action is tried
    in inverse proportion to what it loses (Foster and Rakhlin, 2020), and so is never given up.
    """
    level = choices.maximum(weights)  # too low, and from below Newton's method on 1 / total never overshoots
    for _ in range(NEWTON_STEPS):
        probs = weights / (losses + level)
        total = choices.total(probs)
        level = level + (total - 1) * total / choices.total(probs / (losses + level))
    return probs / total
