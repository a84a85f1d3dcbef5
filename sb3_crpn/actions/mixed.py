"""Amounts and choices in one action. Each kind is treated as it is alone, with the other kind as the policy would play it."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.actions.base import TEMPERATURE, Exploring, Imitation, LocalModel, Outputs
from sb3_crpn.actions.categorical import N_DRAWS, CategoricalActions, log_probs_of
from sb3_crpn.actions.gaussian import GaussianActions
from sb3_crpn.parts import Settings
from sb3_crpn.policies.distributions import MixedDistribution


class _GivenChoices(NamedTuple):
    """The critic as a function of the amounts alone."""

    outputs: Outputs
    inputs: th.Tensor
    columns: th.Tensor

    def __call__(self, amounts: th.Tensor) -> th.Tensor:
        return self.outputs(th.cat([amounts, self.inputs], 1)).gather(1, self.columns).mean(1, keepdim=True)


class MixedActions:
    """An action is its amounts and then its choices, and a distribution the list of a Normal and the Categoricals."""

    heads = CategoricalActions.heads

    def __init__(self, policy: ActorCriticPolicy):
        self.amounts, self.choices = GaussianActions(policy, heads=()), CategoricalActions(policy)
        self.n_amounts = self.amounts.n_inputs
        self.n_inputs, self.n_outputs = self.amounts.n_inputs + self.choices.n_inputs, self.choices.n_outputs

    @staticmethod
    def serves(policy: ActorCriticPolicy) -> bool:
        return isinstance(policy.action_dist, MixedDistribution) and GaussianActions.is_bounded(policy)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        amounts, picks = actions.tensor_split([self.n_amounts], 1)
        return th.cat([self.amounts.encode(amounts), self.choices.encode(picks)], 1)

    def columns(self, actions: th.Tensor) -> th.Tensor:
        return self.choices.columns(actions[:, self.n_amounts :])

    def draw(self, distribution: Any, rng: np.random.Generator) -> th.Tensor:
        return th.cat([self.amounts.draw(distribution[0], rng), self.choices.draw(distribution[1:], rng)], 1)

    def state_values(self, outputs: Outputs, distribution: Any, rng: np.random.Generator) -> dict[str, th.Tensor]:
        return self.choices.state_values(outputs.given(self.amounts.near(distribution[0], rng)), distribution[1:], rng)

    def corrections(self, distribution: Any, actions: th.Tensor) -> th.Tensor:
        return self.choices.corrections(distribution[1:], actions[:, self.n_amounts :])

    def listed_values(self, outputs: Outputs, distribution: Any) -> th.Tensor:
        return self.choices.listed_values(outputs.given(self.amounts.encode(distribution[0].loc)), distribution[1:])

    def _given(self, outputs: Outputs, picks: th.Tensor) -> Any:
        return _GivenChoices(outputs, self.choices.encode(picks), self.choices.columns(picks))

    def local_model(
        self, outputs: Outputs, distribution: Any, exploring: Exploring, settings: Settings, imitation: Imitation | None = None
    ) -> LocalModel:
        """The outputs are the two kinds' own, side by side."""
        normal, rng, log_probs = distribution[0], settings.rng, log_probs_of(distribution[1:]).detach()
        near, picks = self.amounts.near(normal, rng).detach(), self.choices.choices.draw(log_probs / TEMPERATURE, rng)
        pulls = (
            [imitation._replace(actions=each) for each in imitation.actions.tensor_split([self.n_amounts], 1)]
            if imitation
            else [None] * 2
        )
        first = self.amounts.local_model(self._given(outputs, picks), normal, exploring, settings, pulls[0])
        second = self.choices.local_model(outputs.given(near), distribution[1:], exploring, settings, pulls[1])

        def joined(of_amounts: th.Tensor, of_choices: th.Tensor) -> th.Tensor:
            return th.cat([of_amounts.flatten(1), of_choices], 1)

        between = None if settings.hessian is None else self._between(outputs, near, log_probs, rng)

        def curvature(change: th.Tensor) -> th.Tensor:
            assert between is not None
            of_amounts, of_choices = change.tensor_split([2 * self.n_amounts], 1)
            # Each kind's cost is -Q in a unit of its own. With their geometric mean, a saddle of Q stays a saddle.
            block = (first.scale * second.scale).sqrt()[..., None] * between
            to_mean, to_choices = (block * of_choices[:, None]).sum(2), (block * of_amounts[:, : self.n_amounts, None]).sum(1)
            own = first.curvature(of_amounts.view_as(first.outputs)) + th.stack([to_mean, 0 * to_mean], 1)
            return joined(own, second.curvature(of_choices) + to_choices)

        slopes = joined(first.slopes, second.slopes)
        return LocalModel(joined(first.outputs, second.outputs), slopes, curvature, first.scale)

    def _between(self, outputs: Outputs, amounts: th.Tensor, log_probs: th.Tensor, rng: np.random.Generator) -> th.Tensor:
        """
        The second derivative of ``-E Q`` in the amounts and the logits, (n, amounts, logits), without bias: the covariance
        of the amounts' slopes with the choices' scores.
        """
        choices, amounts = self.choices.choices, amounts.clone().requires_grad_()
        draws = [choices.draw(log_probs, rng) for _ in range(N_DRAWS)]
        slopes = th.stack([th.autograd.grad(-self._given(outputs, each)(amounts).sum(), amounts)[0] for each in draws])
        scores = th.stack([choices.one_hot(each) for each in draws])
        return th.einsum("kna,knl->nal", slopes - slopes.mean(0), scores) / (N_DRAWS - 1)
