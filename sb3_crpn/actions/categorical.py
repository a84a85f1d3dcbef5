"""Choices: Discrete, MultiDiscrete and MultiBinary actions. All expectations are exact sums over the legal ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Bernoulli
from torch.nn.functional import logsigmoid, pad

from sb3_crpn.actions.base import Experience, LocalModel, Outputs
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.distributions import FORBIDDEN
from sb3_crpn.policies.shapes import choice_sizes

# What exploration may cost, as a share of what uniform play would
FIRST_REGRET = 0.1
LAST_REGRET = 0.02
FIRST_EXPERIENCE = 2  # from here on it falls
TABULAR_REGRET = 3  # times as much, since in a table no state learns from another
GREED = 2.0
NEWTON_STEPS = 8
DAMPING = 0.01
TABULAR_DAMPING = 2e-4  # a one-hot input has a tiny variance, where a standardized one has 1


@dataclass
class CategoricalActions(Part):
    """
    The network takes no action. It gives a term that all actions share, one for each value of each choice, and the state's
    value. ``Q`` is the mean of the shared term and the chosen ones. Arrays over choices are (n, choices, most values).
    """

    KIND = "categorical"

    def __post_init__(self) -> None:
        self.n_inputs = self.n_outputs = 0
        self._columns, self._tabular = th.zeros(0, 0, dtype=th.long), False

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        names = "CategoricalDistribution", "BernoulliDistribution"  # SB3's and sb3-contrib's
        return type(policy.action_dist).__name__.endswith(names)

    @staticmethod
    def recipe(policy: ActorCriticPolicy) -> Recipe:
        free_logits = sum(size - 1 for size in choice_sizes(policy.action_space))  # a single one takes all of a step's change
        return Recipe("action_value", dict(target_kl=0.2 if free_logits > 1 else 0.06, averaging=0.8), max_hold=32)

    @classmethod
    def build(cls, policy: ActorCriticPolicy) -> "CategoricalActions":
        model, sizes = cls(), th.tensor(choice_sizes(policy.action_space), device=policy.device)
        values = th.arange(int(sizes.max()), device=policy.device)
        model.n_outputs = int(sizes.sum()) + 2
        model._columns = (1 + sizes.cumsum(0) - sizes)[:, None] + th.minimum(values, sizes[:, None] - 1)
        model._tabular = isinstance(policy.observation_space, spaces.Discrete)
        return model

    def follow(self, policy: ActorCriticPolicy) -> None:
        """Choices have no units."""

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return actions[:, :0]

    def predictions(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        chosen = outputs.gather(1, self._columns[:, 0] + actions.long())
        return th.stack([(outputs[:, 0] + chosen.sum(1)) / (1 + len(self._columns)), outputs[:, -1]], dim=1)

    def _log_probs(self, distribution: Any) -> th.Tensor:
        if isinstance(distribution, Bernoulli):
            return th.stack([logsigmoid(-distribution.logits), logsigmoid(distribution.logits)], dim=2)
        parts, width = distribution if isinstance(distribution, list) else [distribution], self._columns.shape[1]
        return th.stack([pad(part.logits, (0, width - part.logits.shape[1]), value=FORBIDDEN) for part in parts], dim=1)

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        log_probs = self._log_probs(distribution)
        picks = (log_probs + th.as_tensor(rng.gumbel(size=log_probs.shape).astype(np.float32)).to(log_probs)).argmax(2)
        return picks.float() if isinstance(distribution, list | Bernoulli) else picks[:, 0]

    def appraise(
        self, outputs: Outputs, distribution: Any, actions: th.Tensor, known: th.Tensor, can_end: bool, now: Settings
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Where the legal actions are not known, the state's own fitted value stands in, so that no illegal one counts.
        In a table, what exploration costs would set states apart by chance, so it is discounted from values and traces.
        """
        log_probs = self._log_probs(distribution)
        found, traces = outputs(log_probs.new_zeros(len(log_probs), 0)), log_probs.new_ones(len(log_probs))
        terms = found[:, self._columns]
        if self._tabular:
            tilt = -GREED * _losses(terms, log_probs)[0]
            log_probs, traces = log_probs + tilt, tilt.gather(2, actions.long()[:, :, None]).sum((1, 2)).exp()
        expected = (found[:, 0] + (log_probs.softmax(2) * terms).sum((1, 2))) / (1 + len(self._columns))
        return th.where(known, expected, found[:, -1]), traces

    def max_kl(self, distribution: Any) -> float:
        return th.inf

    def _missed_turns(self, states: np.ndarray, past_states: np.ndarray, past_actions: np.ndarray) -> th.Tensor:
        """For each value that a state has never seen chosen, how often uniform play would have chosen it there."""
        distinct, places = np.unique(states, return_inverse=True)
        there, counts = np.isin(past_states, distinct), np.zeros((len(distinct), *self._columns.shape))
        rows = np.searchsorted(distinct, past_states[there])[:, None]
        np.add.at(counts, (rows, np.arange(len(self._columns)), past_actions[there].astype(int)), 1)
        return th.as_tensor((counts.mean(2, keepdims=True) * (counts == 0))[places])

    def local_model(self, outputs: Outputs, distribution: Any, experience: Experience, now: Settings) -> LocalModel:
        """The outputs are log-probabilities, and the cost is their cross-entropy to ``inverse_gap`` of the critic's values."""
        log_probs = self._log_probs(distribution)
        with th.no_grad():
            probs = log_probs.exp()
            losses, uniform = _losses(outputs(probs.new_zeros(len(probs), 0))[:, self._columns], log_probs)
        if experience.visits is not None:
            losses = losses / (1 + self._missed_turns(*experience.visits).to(losses) ** 2)
        regret = max(FIRST_REGRET * min(FIRST_EXPERIENCE / experience.amount, 1.0), LAST_REGRET)
        regret = regret * (TABULAR_REGRET if self._tabular else 1) + now.ent_coef
        wanted = inverse_gap(losses, regret * uniform) if losses.any() else probs
        damping = TABULAR_DAMPING if self._tabular else DAMPING
        return LocalModel(log_probs, probs - wanted, lambda v: probs * (v - (probs * v).sum(2, keepdim=True)), damping)


def _losses(values: th.Tensor, log_probs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """What each legal value loses against the best, in units of uniform play's mean loss, and that play's probabilities."""
    legal = log_probs > FORBIDDEN / 2
    uniform = legal / legal.sum(2, keepdim=True)
    losses = (values.masked_fill(~legal, -th.inf).amax(2, keepdim=True) - values) * legal
    return losses / (uniform * losses).sum(2).mean().clamp(min=1e-30), uniform


def inverse_gap(losses: th.Tensor, weights: th.Tensor) -> th.Tensor:
    """
    The probabilities that minimize ``sum p losses - sum weights log p``: ``weights / (losses + level)``. An action is tried
    in inverse proportion to what it loses (Foster and Rakhlin, 2020), and so is never given up.
    """
    level = weights.amax(2, keepdim=True)  # too low, and from below Newton's method on 1 / total never overshoots
    for _ in range(NEWTON_STEPS):
        probs = weights / (losses + level)
        total = probs.sum(2, keepdim=True)
        level = level + (total - 1) * total / (probs / (losses + level)).sum(2, keepdim=True)
    return probs / total
