"""The action-value critic: ``Q(s, a)``, fitted to lambda-returns from the replay."""

import copy
import math
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import explained_variance

from sb3_crpn.actions import ACTION_MODELS
from sb3_crpn.critics import fitting
from sb3_crpn.critics.base import CriticFit, Data, Signal
from sb3_crpn.critics.fitting import Examples
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.sampling import MAX_NUMBERS, ReplaySampler
from sb3_crpn.critics.soap import Soap
from sb3_crpn.critics.value_network import SCALE_RATE, fit_values, generalized_advantages, rescale_head
from sb3_crpn.exploration import NOVELTY, Exploration
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor, portable_kernels
from sb3_crpn.policies.building import net_arch_in
from sb3_crpn.policies.distributions import divergence, has_custom_distribution
from sb3_crpn.policies.layers import only_flattens
from sb3_crpn.policies.moments import Moments
from sb3_crpn.policies.shapes import flat_size, has_frames
from sb3_crpn.replay.changes import outdated_before
from sb3_crpn.replay.store import Summary
from sb3_crpn.rollouts.batch import map_obs
from sb3_crpn.rollouts.rollout import Buffer
from sb3_crpn.schedule import UpdateSchedule

MAX_FEATURES = 2**16
WORK = dict(n_critic_updates=64, batch_size=512)
FRAME_WORK = dict(n_critic_updates=8, batch_size=64)
ROUND = 8192  # samples between fresh targets
PASSES = 2  # over each round's examples
LEVEL_ROWS, LEVEL_RATE = 1024, 0.5
MAX_NEW_STEPS = 2048  # a larger rollout earns the critic no more work
WARM_UP_STEPS = 4096
MATURE_STEPS = 2**16  # beyond this new data changes the critic little, so steps shrink
CLEAR_SHARE = 1 / 3  # of the targets' variance, explained
ERROR_MOVE = 0.04  # in one update
FINAL_RATE = 0.5  # of the learning rate, at the end of each update
COST_HORIZON = 50  # the steps over which the noise's cost adds up, where it ends no episode


def _has_own_extractor(policy: ActorCriticPolicy) -> bool:
    return not only_flattens(policy.pi_features_extractor) or any(True for _ in policy.pi_features_extractor.parameters())


def _extractor_like(policy: ActorCriticPolicy) -> BaseFeaturesExtractor:
    """A new one. A network among its arguments is the policy's too, and is copied, or the critic would train the policy."""
    extractor, taken = policy.make_features_extractor(), {*policy.parameters(), *policy.buffers()}
    return copy.deepcopy(extractor) if taken & {*extractor.parameters(), *extractor.buffers()} else extractor


def obstacle(policy: ActorCriticPolicy) -> str | None:
    """Why this critic cannot serve a policy, if it cannot."""
    if not _has_own_extractor(policy) and (width := flat_size(policy.observation_space)) > MAX_FEATURES:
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

    :param action_model: A key of ``ACTION_MODELS``
    :param prior_skill: From 0 to 1, how much the policy had to lose when this critic first saw it
    :param experience: The steps that it has been shown, whether or not the replay still has them
    :param error: A running median of its squared error in standardized units. A sudden rise is news, not noise.
    """

    KEEPS_REPLAY: ClassVar[bool] = True

    action_model: InitVar[str]
    network: QNetwork
    optimizer: Soap
    reward_limit: RewardLimit = field(default_factory=RewardLimit)
    prior_skill: float = 0.0
    experience: int = 0
    error: float = 1.0

    def __post_init__(self, action_model: str) -> None:
        self._action_model = action_model

    @property
    def kind(self) -> str:
        own = "" if self.network.extractor is None else ", own extractor"
        return f"{self._action_model} action values, layers {self.network.layers}{own}"

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        name, model = next((name, model) for name, model in ACTION_MODELS.items() if model.serves(policy))
        net_arch = net_arch_in(settings["policy_kwargs"])
        layers = net_arch.get("qf") or net_arch.get("vf") if isinstance(net_arch, dict) else net_arch
        defaults = dict(critic="action_value", gamma=0.995, normalize_advantage=True, adaptive_kl=False)
        work = FRAME_WORK if has_frames(policy.observation_space) else WORK
        return replace(
            (own := model.recipe(policy)),
            defaults=defaults | dict(momentum=0.0, **work, **own.defaults),
            batch_steps=256,
            min_steps=8,
            action_model=name,
            critic_layers=list(map(int, layers or [128, 128])),
            critic_extractor=_has_own_extractor(policy),
        )

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "ActionValueCritic":
        actions = ACTION_MODELS[str(recipe.action_model)](policy)
        extractor = _extractor_like(policy) if recipe.critic_extractor else None
        sizes = recipe.critic_layers, actions.n_inputs, actions.n_outputs
        network = QNetwork(policy.observation_space, extractor, *sizes, policy.normalize_images).to(policy.device)
        return cls(str(recipe.action_model), network, Soap(network, one_hot=[network.first] * network.looks_up))

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        return generalized_advantages(buffer, policy, self.reward_limit, settings)

    def observe(self, data: Data, actor: Actor, settings: Settings) -> None:
        rollout, replay, network = data.rollout, data.replay, self.network
        assert replay is not None
        if not self.experience:
            self.prior_skill = _skill(actor, data)
        self.experience += len(rollout.rewards)
        new = replay.at(ids := replay.latest(len(rollout.rewards)))
        if data.hindsight is not None:
            data.hindsight.check(ids)
        earlier, self.reward_limit = self.reward_limit, self.reward_limit.after(new.rewards)
        if (start := outdated_before(replay, len(new.rewards))) is not None:
            replay.outdate(start)
            self.experience, self.error, self.reward_limit = replay.summary().size, 1.0, RewardLimit().after(new.rewards)
        # What has set the values' scale may be gone: old rewards, extreme ones, or novelty alone
        if start is not None or self.reward_limit.has_fallen_from(earlier) or self.reward_limit.largest > earlier.largest == 0:
            for moments in network.scales():
                moments.forget()
        if settings.normalize_observations or network.extractor is None:
            network.observe(new.obs)
        for standardizer in network.observations.by_key().values():
            standardizer.move(standardizer.units(), share=1.0)

    def schedule(self, data: Data, actor: Actor, settings: Settings) -> UpdateSchedule:
        replay, skill = data.replay, self.prior_skill
        assert replay is not None
        # A young critic's errors last for many updates, so the more there is to lose, the slower the start
        progress = (replay.end - replay.first) / min(WARM_UP_STEPS * 10**skill, replay.capacity)
        warmth = min(max(progress, 0.1), 1.0) ** (2 + 2 * skill)
        youth = min(MATURE_STEPS / self.experience, 1.0) ** 0.5
        limit = math.inf
        if settings.target_kl is not None:
            sample = data.rollout.steps[:64]
            with th.no_grad():
                longest = ACTION_MODELS[self._action_model](actor.policy).max_kl(
                    actor.distribution(sample.obs, sample.actions)
                )
            # A step that ends episodes also cuts short the data that would correct it
            share = youth * (1 - replay.summary().ending / 2)
            limit = min(settings.target_kl * share * warmth, longest * warmth**skill)
        rate = settings.learning_rate * self._signal_share() * youth
        return UpdateSchedule(settings.gamma, limit, rate, warmth, skill)

    def _signal_share(self) -> float:
        """Under 1 where the targets are mostly noise. The fit then slows and heeds age less, and so averages more."""
        return min(max((1 - self.error) / CLEAR_SHARE, (WARM_UP_STEPS / self.experience) ** 2, 0.1), 1.0)

    def _typical_gain(self, steps: Summary) -> float:
        """About the rewards' mean distance from their mean, which for a rare prize is what it brings in a step."""
        if steps.reward_variance <= (1e-6 * steps.mean_reward) ** 2:
            return abs(steps.mean_reward) / 100 or 1.0
        return steps.reward_variance / max(min(self.reward_limit.largest, self.reward_limit.limit), steps.reward_variance**0.5)

    def _sampler(self, data: Data, actor: Actor, settings: Settings) -> ReplaySampler:
        return ReplaySampler(data, self.network, ACTION_MODELS[self._action_model](actor.policy), actor, settings.rng)

    def fit(self, data: Data, actor: Actor, schedule: UpdateSchedule, settings: Settings) -> CriticFit:
        rollout, sampler, error = data.rollout, self._sampler(data, actor, settings), 0.0
        n_samples = settings.n_critic_updates * min(len(rollout.rewards), MAX_NEW_STEPS)
        n_rounds = math.ceil(n_samples / max(min(ROUND, MAX_NUMBERS // sampler.width), settings.batch_size))
        per_round = max(n_samples // n_rounds, settings.batch_size)
        n_batches, n_examples = round(per_round / settings.batch_size), max(per_round // PASSES, settings.batch_size)
        rates = schedule.learning_rate * np.linspace(1, FINAL_RATE, n_rounds * n_batches, endpoint=False)
        reward_limit = self.reward_limit.limit
        bonus = schedule.novelty * self._typical_gain(sampler.replay.summary(reward_limit))
        # While rewards say little, a prize that was seen once must not be outvoted by the present
        heed_age = self._signal_share() * (1 - schedule.novelty / NOVELTY)
        with portable_kernels(self.network):
            for own_rates in rates.reshape(n_rounds, n_batches).tolist():
                examples, steps, reach = sampler.examples(n_examples, schedule.gamma, settings.gae_lambda, reward_limit, bonus)
                order = np.concatenate([settings.rng.permutation(steps) for _ in range(min(PASSES, n_batches))])
                rows = th.as_tensor(order, device=reach.device)
                examples.inputs[:, 0] *= heed_age
                self._move_level(examples, reach, rows[:LEVEL_ROWS], sampler.ending)
                error = self._fit_round(examples, rows, own_rates)
        self.error += min(max(error - self.error, -ERROR_MOVE), ERROR_MOVE)
        obs, values = sampler.state_values()
        fit_values(actor, obs, values, settings.learning_rate, epochs=1, size=-(-len(values) // 2))
        return CriticFit(error, explained_variance(rollout.values.astype(float), rollout.returns.astype(float)))

    @th.no_grad()
    def _move_level(self, examples: Examples, reach: th.Tensor, rows: th.Tensor, ending: float) -> None:
        """
        Move all values, and so the returns, towards the level at which the mean error is zero (after Naik et al., 2024).
        Left to the fit, it would creep in over hundreds of rounds, and drown the differences between actions.
        Choices have an output of their own for it, so theirs is only set once.
        """
        moments, (sample,) = self.network.values, examples.minibatches(rows, 1)
        if moments.count and self.network.short_head is None:
            return
        errors, share = sample.returns.ravel() - moments.mean, 1.0
        if moments.count:
            outputs = self.network.at(sample.states, sample.inputs[:, :1])(sample.inputs[:, 1:])
            errors, share = errors - moments.std * outputs.gather(1, sample.columns).mean(1), LEVEL_RATE * (1 - ending)
        shift = share * errors.mean() / (1 - reach[rows].mean()).clamp(min=1e-3)
        moments.mean += shift
        examples.returns.add_(reach * shift)
        if self.network.short_head is None:
            examples.extras[:, 0] += shift

    def _fit_round(self, examples: Examples, order: th.Tensor, rates: list[float]) -> float:
        """The values' scale follows the returns, which are then fitted in standardized units."""
        network, moments = self.network, self.network.values
        _follow_scale(network.head, moments, examples.returns[order, 0])
        if moments.std == 0:
            return 0.0
        examples.returns.sub_(moments.mean).div_(moments.std)
        if network.short_head is not None:
            _follow_scale(network.short_head, network.short_values, examples.extras[order, -1])
        last = network.scales()[-1]
        examples.extras[:, -1].sub_(last.mean).div_(float(last.std) or 1.0)
        return fitting.fit(network, self.optimizer, examples, order, rates)

    def local_model(self, data: Data, actor: Actor, fit: CriticFit, exploration: Exploration, settings: Settings) -> Signal:
        sampler = self._sampler(data, actor, settings)
        steps, distribution, outputs, visits = sampler.states()
        targets = exploration.targets(self.experience, settings)
        targets = targets._replace(lead=targets.lead * (1 - sampler.ending), visits=visits)
        local = sampler.actions.local_model(outputs, distribution, targets, settings)
        if self.network.values.std == 0:  # it has been fitted to nothing yet
            local = local._replace(slopes=0 * local.slopes, curvature=th.zeros_like, noise_cost=None)
        # Noise is paid for at every step, but not beyond an episode's end
        horizon = 1 / max(1 - settings.gamma, sampler.replay.summary().termination_rate / 10, 1e-3)
        # An episode that it ends early still teaches in hindsight
        horizon = min(horizon, COST_HORIZON + sampler.ending * (1 - sampler.relabelled_share) * horizon)
        cost = None if local.noise_cost is None else local.noise_cost * horizon
        return Signal(steps, float(data.rollout.steps.weights.std()), local, cost)


def _follow_scale(head: th.nn.Linear, moments: Moments, returns: th.Tensor) -> None:
    if moments.count and moments.std > 0:
        rescale_head(head, moments, returns)
    else:
        moments.update(returns, SCALE_RATE)


@th.no_grad()
def _skill(actor: Actor, data: Data) -> float:
    """``D / (1 + D)``, where D is the mean KL divergence between the policy at one state and at another. A new one has 0."""
    steps = next(data.rollout.steps.chunks())
    others = map_obs(lambda x: x.roll(len(x) // 3, 0), steps.obs)
    between = float(divergence(*(actor.distribution(obs, steps.actions) for obs in (steps.obs, others)))) / len(steps)
    return 1 - 1 / (1 + max(between, 0.0))
