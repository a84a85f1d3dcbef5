"""Choices: Discrete, MultiDiscrete and MultiBinary actions. All expectations are exact sums over the legal ones."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Bernoulli
from torch.nn.functional import logsigmoid, pad

from sb3_crpn.actions.base import LocalModel, Outputs
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.distributions import FORBIDDEN
from sb3_crpn.policies.shapes import choice_sizes

FIRST_REGRET = 0.3
LAST_REGRET = 0.05
REGRET_STEPS = 8192
DAMPING = 0.003
GAIN = 1.0
GREEDY = 0.0
CUT = 0.0


@dataclass
class CategoricalActions(Part):
    """
    The network takes no action. It gives a term that all actions share, one for each value of each choice, and the state's
    value. ``Q`` is the mean of the shared term and the chosen ones. Arrays over choices are (n, choices, most values).
    """

    KIND = "categorical"
    RECIPE: ClassVar[Recipe] = Recipe("action_value", dict(target_kl=0.1, averaging=0.8))

    def __post_init__(self) -> None:
        self.n_inputs = self.n_outputs = 0
        self._columns = th.zeros(0, 0, dtype=th.long)

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        names = "CategoricalDistribution", "BernoulliDistribution"  # SB3's and sb3-contrib's
        return type(policy.action_dist).__name__.endswith(names)

    @classmethod
    def build(cls, policy: ActorCriticPolicy) -> "CategoricalActions":
        model, sizes = cls(), th.tensor(choice_sizes(policy.action_space), device=policy.device)
        values = th.arange(int(sizes.max()), device=policy.device)
        model.n_outputs = int(sizes.sum()) + 2
        model._columns = (1 + sizes.cumsum(0) - sizes)[:, None] + th.minimum(values, sizes[:, None] - 1)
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

    def expected_value(self, outputs: Outputs, distribution: Any, known: th.Tensor, rng: np.random.Generator) -> th.Tensor:
        """Where the legal actions are not known, the state's own fitted value stands in, so that no illegal one counts."""
        log_probs = self._log_probs(distribution)
        found = outputs(log_probs.new_zeros(len(log_probs), 0))
        probs = (log_probs * (1 + GREEDY)).softmax(2)
        expected = (found[:, 0] + (probs * found[:, self._columns]).sum((1, 2))) / (1 + len(self._columns))
        return th.where(known, expected, found[:, -1])

    def traces(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        log_probs = self._log_probs(distribution)
        return ((log_probs.gather(2, actions.long()[:, :, None])[:, :, 0] - log_probs.amax(2)).sum(1) * CUT).exp()

    def local_model(self, outputs: Outputs, distribution: Any, experience: int, trust: float, now: Settings) -> LocalModel:
        """
        The outputs are log-probabilities, and a choice's cost is ``-sum pi(a) Q(a) - tau mean log pi(a)``. At its minimum
        an action is tried in inverse proportion to what it loses (Foster and Rakhlin, 2020), and so is never given up.
        That costs about ``tau`` a step, which is set as a share of what uniform play would cost.
        """
        log_probs = self._log_probs(distribution)
        probs, legal = log_probs.detach().exp(), log_probs.detach() > FORBIDDEN / 2
        uniform = legal / legal.sum(2, keepdim=True)
        with th.no_grad():
            values = outputs(probs.new_zeros(len(probs), 0))[:, self._columns]
        losses = (values.masked_fill(~legal, -th.inf).amax(2, keepdim=True) - values) * legal
        regret = float((uniform * losses).sum(2).mean())
        losses = GAIN * losses / regret if regret else losses
        tau = GAIN * (max(FIRST_REGRET * min(REGRET_STEPS / experience, 1.0), LAST_REGRET) + now.ent_coef) * (regret > 0)
        of_losses = probs * (losses - (probs * losses).sum(2, keepdim=True))

        def curvature(change: th.Tensor) -> th.Tensor:
            change = (change - (probs * change).sum(2, keepdim=True)) * legal
            return (of_losses + tau * probs) * change - probs * (of_losses * change).sum(2, keepdim=True)

        return LocalModel(log_probs, of_losses + tau * (probs - uniform), curvature, DAMPING)
