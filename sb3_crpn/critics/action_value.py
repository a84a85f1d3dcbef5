"""The action-value critic: ``Q(s, a)``, fitted to lambda-returns from past rollouts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.utils import explained_variance

from sb3_crpn.actions import ACTION_MODELS
from sb3_crpn.actions.base import ActionModel, Experience, LocalModel
from sb3_crpn.critics.base import CriticFit, Signal
from sb3_crpn.critics.examples import MAX_NUMBERS, Examples, ReplaySampler
from sb3_crpn.critics.outliers import RewardCeiling
from sb3_crpn.critics.q_network import N_CHANGES, QNetwork
from sb3_crpn.critics.replay import Replay, Rows
from sb3_crpn.critics.returns import CUT_OFF, common_level
from sb3_crpn.critics.soap import Soap
from sb3_crpn.critics.value_network import SCALE_RATE, fit_values, generalized_advantages, rescale_head
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor, portable_kernels
from sb3_crpn.policies.distributions import has_custom_distribution
from sb3_crpn.policies.layers import only_flattens
from sb3_crpn.policies.scaling import is_untrained, scaling_of
from sb3_crpn.policies.shapes import has_images
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.rollout import Buffer, Rollout
from sb3_crpn.solvers.model import NumericalError

N_CRITIC_UPDATES = 64
WIDTH = 128  # at that many
BATCH_STEPS = 256
MAX_FEATURES = 2**16
ROUND = 8192  # samples between fresh targets
FIRST_HORIZON = 20
STEPS_PER_HORIZON = 1000
URGENCY = 5  # times as fast, where there is an end to foresee
CAUTION = 0.5  # of the KL limit, where a bad step can end episodes
MAX_NEW_STEPS = 2048  # a larger rollout earns the critic no more work
WARM_UP_STEPS = 4096
PRETRAINED_WARM_UP = 40_960, 4, 1e-5  # for a policy that has something to lose: steps, the power of their share, and a floor
MATURE_STEPS = 2**16  # beyond this new data changes the critic little, so steps shrink
CLEAR_SHARE = 1 / 3  # of the targets' variance, explained
MIN_CLARITY = 0.1
FINAL_RATE = 0.5  # of the learning rate, at the end of each update


@dataclass(frozen=True, kw_only=True)
class ActionValues(Signal):
    """
    Its ``steps`` are states, half of them recent, with actions freshly drawn from the policy. Their weights are unused.

    :param local_model: From the policy's distribution at those states
    """

    local_model: Callable[[Any], LocalModel]


def obstacle(policy: ActorCriticPolicy) -> str | None:
    """Why this critic cannot serve a policy, if it cannot."""
    if has_images(policy.observation_space):
        return "the observations hold images"
    if (width := get_flattened_obs_dim(policy.observation_space)) > MAX_FEATURES:
        return f"the observations have {width:,} features, and it takes at most {MAX_FEATURES:,}"
    hidden = has_custom_distribution(policy) and not Actor.of(policy).shows_distribution
    if hidden or not any(model.serves(policy) for model in ACTION_MODELS.values()):
        return "the actions are neither choices nor a bounded Box with SB3's diagonal Gaussian"
    return None


@dataclass
class ActionValueCritic(Part):
    """
    Peng's Q(lambda), with one network and no target network. It also teaches the policy's value network what it
    knows, which fills the buffer's values and advantages. The replay is saved apart from the model.

    :param pretrained: Whether the policy was trained before this critic was
    :param experience: The steps that it has been shown, whether or not the replay still has them
    :param error: The mean squared error of its last round, in standardized units
    :param level: The replay's ``common_level``, as long as no episode in it terminates
    """

    KEEPS_REPLAY: ClassVar[bool] = True

    actions: ActionModel
    network: QNetwork
    optimizer: Soap
    ceiling: RewardCeiling = field(default_factory=RewardCeiling)
    pretrained: bool = False
    experience: int = 0
    error: float = 1.0
    level: float | None = None

    @property
    def kind(self) -> str:
        own = "" if self.network.extractor is None else ", own extractor"
        return f"{self.actions.kind} action values, layers {self.network.layers}{own}"

    @staticmethod
    def recipe(policy: ActorCriticPolicy, given: dict[str, Any]) -> Recipe:
        """More work for each step goes in equal parts to more samples, a wider network and more frequent updates."""
        name, model = next((name, model) for name, model in ACTION_MODELS.items() if model.serves(policy))
        growth = 1.0 if given["n_critic_updates"] == "auto" else max(given["n_critic_updates"] / N_CRITIC_UPDATES, 1.0) ** 0.5
        growth = min(growth, 4.0)
        net_arch = given["policy_kwargs"].get("net_arch")
        layers = net_arch.get("qf") or net_arch.get("vf") if isinstance(net_arch, dict) else net_arch
        defaults = dict(critic="action_value", gamma=0.995, gae_lambda=0.8, normalize_advantage=True, adaptive_kl=False)
        return replace(
            (own := model.recipe(policy)),
            defaults=defaults | dict(momentum=0.0, n_critic_updates=N_CRITIC_UPDATES, batch_size=256, **own.defaults),
            batch_steps=32 * round(BATCH_STEPS / growth / 32),
            min_steps=8,
            action_model=name,
            critic_layers=list(map(int, layers or [32 * round(WIDTH * growth / 32)] * 2)),
            critic_extractor=not only_flattens(policy.pi_features_extractor),
        )

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "ActionValueCritic":
        actions = ACTION_MODELS[str(recipe.action_model)].build(policy)
        extractor = policy.make_features_extractor() if recipe.critic_extractor else None
        network = QNetwork(policy.observation_space, extractor, recipe.critic_layers, actions.n_inputs, actions.n_outputs)
        return cls(actions, network.to(policy.device), Soap(network, one_hot=[network.first] * network.looks_up))

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, now: Settings) -> tuple[np.ndarray, np.ndarray]:
        return generalized_advantages(buffer, policy, self.ceiling, now)

    def assess(self, rollout: Rollout, replay: Replay | None, actor: Actor, now: Settings) -> ActionValues:
        assert replay is not None
        self._take_in(rollout, replay, actor.policy, now)
        n_terminals = replay.n_terminals()
        if now.gamma_is_default and not self.pretrained:
            now = replace(now, gamma=min(now.gamma, 1 - 1 / self._horizon(n_terminals > 0)))
        sampler = ReplaySampler(replay, self.network, self.actions, actor, rollout, now)
        self._follow_level(None if sampler.can_end else replay, now.gamma)
        n_samples = now.n_critic_updates * min(len(rollout.rewards), MAX_NEW_STEPS)
        per_round = min(ROUND, MAX_NUMBERS // sampler.width)
        n_rounds = math.ceil(n_samples / max(per_round, now.batch_size))
        clarity = self._clarity()
        rate = clarity * now.learning_rate * min(MATURE_STEPS / self.experience, 1.0) ** 0.5
        with portable_kernels(self.network):
            for first, last in pairwise(np.linspace(rate, FINAL_RATE * rate, n_rounds + 1).tolist()):
                examples = sampler.examples(max(n_samples // n_rounds, now.batch_size), self.ceiling.limit)
                self.error = self._fit(examples._replace(ages=clarity * examples.ages), now, first, last)

        steps, outputs, values, visits = sampler.states()
        length = replay.size() / n_terminals if n_terminals else math.inf
        experience = Experience(self.experience / WARM_UP_STEPS, self._kl_share(replay), visits, length)
        fit_values(actor, steps, values / rollout.originals.reward_unit, now.learning_rate, epochs=1, size=-(-len(steps) // 4))
        max_kl = self.actions.max_kl(actor.distribution(steps.obs, steps.actions, steps.masks))
        return ActionValues(
            steps,
            spread=float(rollout.steps.weights.std()),
            fit=CriticFit(rate, self.error, explained_variance(rollout.values.astype(float), rollout.returns.astype(float))),
            kl_share=experience.trust * (CAUTION if sampler.can_end else 1.0),
            max_kl=max_kl * (experience.trust if self.pretrained else 1.0),
            keeps_units=self.pretrained,
            local_model=lambda distribution: self.actions.local_model(outputs, distribution, experience, now),
        )

    def _take_in(self, rollout: Rollout, replay: Replay, policy: ActorCriticPolicy, now: Settings) -> None:
        new, network = Rows.of(rollout), self.network
        replay.extend(new)
        self.actions.follow(policy)
        self.pretrained |= not self.experience and not is_untrained(policy, "action_net")
        self.experience += len(rollout.rewards)
        earlier, self.ceiling = self.ceiling, self.ceiling.after(new.rewards[new.kinds != CUT_OFF])
        if self.ceiling.has_fallen_from(earlier):
            network.values.forget()
            self.level = None
        if now.normalize_observations and not rollout.originals.restores_observations:
            network.observations.take_statistics(scaling_of(policy).observations)
        elif now.normalize_observations or network.extractor is None:
            network.observations.observe(new.obs, keep_whole=network.extractor is not None)
        for standardizer in network.observations.by_key().values():
            standardizer.move(standardizer.units(), share=1.0)

    def _horizon(self, can_end: bool) -> float:
        """With little data, a long one only adds error (Jiang et al., 2015)."""
        return FIRST_HORIZON + self.experience / STEPS_PER_HORIZON * (URGENCY if can_end else 1)

    def _follow_level(self, endless: Replay | None, gamma: float) -> None:
        """Left to the fit, it would creep into the values over hundreds of rounds, and drown their differences."""
        earlier, self.level, moments = self.level, None, self.network.values
        if endless is not None:
            rewards = self.ceiling.clip(endless.rows.rewards[np.flatnonzero(endless.rows.kinds[: endless.size()] != CUT_OFF)])
            self.level = common_level(rewards, gamma)
            if not moments.count:
                moments.mean.fill_(self.level)
            elif earlier is not None:
                moments.mean += self.level - earlier

    def _clarity(self) -> float:
        """Under 1 where the targets are mostly noise. The fit then slows and heeds age less, and so averages more."""
        if self.experience < WARM_UP_STEPS:
            return 1.0
        return min(max((1 - self.error) / CLEAR_SHARE, MIN_CLARITY), 1.0)

    def _kl_share(self, replay: Replay) -> float:
        steps, power, least = PRETRAINED_WARM_UP if self.pretrained else (WARM_UP_STEPS, 2, 0.1**2)
        share = max((replay.size() / min(steps, replay.capacity)) ** power, least)
        return min(share, 1.0, max(2 * MATURE_STEPS / self.experience, 0.5))

    def _fit(self, examples: Examples, now: Settings, first_rate: float, last_rate: float) -> float:
        """One pass, on the squared error, whose minimum is the mean. Gives that error, in standardized units."""
        network, moments = self.network, self.network.values
        if moments.count and moments.std > 0:
            rescale_head(network.head, moments, examples.targets[examples.usable, 0])
        else:
            moments.update(examples.targets[examples.usable, 0], SCALE_RATE)
        if moments.std == 0:
            return 0.0
        targets, errors = (examples.targets - moments.mean) / moments.std, []
        order = th.as_tensor(now.rng.permutation(examples.usable), device=targets.device)
        batches = order.tensor_split(max(round(len(order) / now.batch_size), 1))
        rates = np.linspace(first_rate, last_rate, len(batches), endpoint=False).tolist()
        if network.change_head is not None:
            # Its weight falls with the values' error, so that it never outweighs them
            changes, weights = (
                network.changes(examples.prepared, examples.goes_on),
                examples.goes_on * self.error**0.5 / N_CHANGES,
            )
        for index, rate in zip(batches, rates, strict=True):
            obs, ages, encoded, actions, wanted = (
                map_obs(lambda x, index=index: x.index_select(0, index), each) for each in (*examples[:4], targets)
            )
            hidden = network(obs, ages, encoded)
            found = [self.actions.predictions(network.head(hidden), actions)]
            errors.append(found[0].detach() - wanted[:, : found[0].shape[1]])
            slopes = [errors[-1] / len(index)]
            if network.change_head is not None:
                found.append(network.change_head(hidden))
                slopes.append((found[1].detach() - changes[index]) * (weights[index] / len(index)))
            self.optimizer.step(th.autograd.grad(found, self.optimizer.parameters, slopes, materialize_grads=True), rate)
        if not math.isfinite(loss := float(th.cat(errors)[:, 0].square().mean())):
            raise NumericalError("the critic's loss is not finite")
        return loss
