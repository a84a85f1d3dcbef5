"""The action-value critic: ``Q(s, a)``, fitted to lambda-returns from the replay."""

import copy
import math
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn.actions import ACTION_MODELS
from sb3_crpn.actions.base import Exploring
from sb3_crpn.actions.noise import NewtonNoise
from sb3_crpn.critics import fitting, scale, targets
from sb3_crpn.critics.base import CriticReport, Data, Signal
from sb3_crpn.critics.heads import Examples
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.sampling import MAX_NUMBERS, ReplaySampler, Seen
from sb3_crpn.critics.schedule import Schedule
from sb3_crpn.critics.soap import Soap
from sb3_crpn.critics.value_network import fit_values, generalized_advantages
from sb3_crpn.exploration.search import Search
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor, portable_kernels
from sb3_crpn.policies.building import net_arch_in
from sb3_crpn.policies.distributions import divergence, has_custom_distribution
from sb3_crpn.policies.layers import only_flattens
from sb3_crpn.policies.scaling import ActionUnits
from sb3_crpn.policies.shapes import flat_size, has_frames
from sb3_crpn.replay.store import Segments
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.rollout import Buffer

MAX_FEATURES = 2**16
WORK = dict(n_critic_updates=64, batch_size=512)
FRAME_WORK = dict(n_critic_updates=8, batch_size=64)
ROUND = 8192  # samples between fresh targets
PASSES = 2  # over each round's examples
PROBED_ROWS = 1024
MAX_NEW_STEPS = 2048  # a larger rollout earns the critic no more work
ERROR_MOVE = 0.1  # in one update
FINAL_RATE = 0.5  # of the learning rate, at the end of each update
SKILLED_UNITS_SHARE = 1e-6  # of the move of the policy's statistics, under full prior skill
FOCUS_STEPS, FOCUS_EPISODES = 1024, 8  # the least that shows where the policy now plays


class Latest(NamedTuple):
    """The ids of the first step that has not been fitted yet, and of the first that shows where the policy now plays."""

    new: int
    recent: int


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
    :param error: A running median of its squared error on steps that it has not been fitted to, in standardized units
    :param value_range: What the rewards so far allow. An estimate beyond it is an error, which is not passed on.
    """

    KEEPS_REPLAY: ClassVar[bool] = True

    action_model: InitVar[str]
    network: QNetwork
    optimizer: Soap
    reward_limit: RewardLimit = field(default_factory=RewardLimit)
    prior_skill: float = 0.0
    experience: int = 0
    error: float = 0.0
    value_range: tuple[float, float] = (math.inf, -math.inf)
    noise: NewtonNoise = field(default_factory=NewtonNoise)
    search: Search = field(default_factory=Search)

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
        network = QNetwork(policy.observation_space, extractor, recipe.critic_layers, actions, policy.normalize_images)
        network.to(policy.device)
        return cls(str(recipe.action_model), network, Soap(network, one_hot=[network.first] * network.looks_up))

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        return generalized_advantages(buffer, policy, self.reward_limit, settings)

    def update(self, data: Data, actor: Actor, settings: Settings) -> Signal:
        """It needs the replay, whose last steps are the new ones, and no rollout."""
        replay = data.replay
        assert replay is not None
        new = replay.latest(len(data.steps))
        if data.hindsight is not None:
            data.hindsight.check(new)
        if not self.experience:
            self._meet(actor, data.steps, settings)
        self.experience += len(new)
        self.reward_limit = self.reward_limit.after(replay.outcomes(new)[0])
        sampler = ReplaySampler(data, self.network, ACTION_MODELS[self._action_model](actor.policy), actor, settings.rng)
        recent = replay.recent_steps(FOCUS_STEPS, FOCUS_EPISODES)
        recent_obs = replay.observations(settings.rng.choice(recent, min(len(recent), sampler.block), replace=False))
        if settings.normalize_observations or self.network.extractor is None:
            self.network.observe(replay.observations(new), recent_obs)

        schedule = Schedule.of(
            replay.end - replay.first, replay.capacity, self.experience, self.prior_skill, self.error, settings
        )
        self.search = self.search.after(replay, new, schedule.warm_up * (1 - self.prior_skill))
        loss = self._fit(sampler, schedule, Latest(new[0], recent[0]), min(len(new), MAX_NEW_STEPS), settings)

        states = sampler.states()
        width = self.search.width(replay, self.experience) * (1 - self.prior_skill)
        exploring = Exploring(self.experience, self.error**0.5, width, self.noise, states.visits)
        local = sampler.actions.local_model(states.outputs, states.distribution, exploring, settings)
        kl_limit = math.inf
        if settings.target_kl is not None:
            kl_limit = min(settings.target_kl * schedule.kl_share, local.max_kl * schedule.warm_up**self.prior_skill)
        return Signal(
            states.steps,
            self.error**0.5 * float(self.network.values.std),
            kl_limit,
            CriticReport(schedule.learning_rate, loss, 1 - self.error, self.search.weight),
            local,
            SKILLED_UNITS_SHARE**self.prior_skill,
            data.normalization.to_policy(recent_obs),
        )

    @th.no_grad()
    def _meet(self, actor: Actor, steps: Batch, settings: Settings) -> None:
        """The skill is ``D / (1 + D)``, where D is the mean KL divergence between the policy at one state and at another."""
        steps = next(steps.chunks())
        others = map_obs(lambda x: x.roll(len(x) // 3, 0), steps.obs)
        own, other = (actor.distribution(obs, steps.actions) for obs in (steps.obs, others))
        self.prior_skill = 1 - 1 / (1 + max(float(divergence(own, other)) / len(steps), 0.0))
        if isinstance(own, th.distributions.Normal) and (respect := 1.0 if settings.keeps_noise else self.prior_skill):
            self.noise.max_noise = (own.scale / ActionUnits.of(actor.policy).radius).mean(0) ** respect

    def _fit(self, sampler: ReplaySampler, schedule: Schedule, latest: Latest, n_new: int, settings: Settings) -> float:
        """In rounds, each with fresh targets. Gives the last one's mean squared error."""
        n_samples, size = settings.n_critic_updates * n_new, settings.batch_size
        n_rounds = math.ceil(n_samples / max(min(ROUND, MAX_NUMBERS // sampler.width), size))
        per_round = max(n_samples // n_rounds, size)
        n_batches, loss = round(per_round / size), 0.0
        rates = schedule.learning_rate * np.linspace(1, FINAL_RATE, n_rounds * n_batches, endpoint=False)
        with portable_kernels(self.network):
            for own_rates in rates.reshape(n_rounds, n_batches).tolist():
                segments = sampler.segments(max(per_round // PASSES, size))
                if found := self._examples(sampler, segments, settings.gamma, schedule.gae_lambda, latest):
                    examples, steps = found
                    order = np.concatenate([settings.rng.permutation(steps) for _ in range(min(PASSES, n_batches))])
                    loss = fitting.fit(self.network, self.optimizer, examples, sampler.tensor(order), own_rates)
                latest = latest._replace(new=sampler.replay.end)
        obs, values = sampler.state_values()
        fit_values(sampler.actor, obs, values, settings.learning_rate, epochs=1, size=-(-len(values) // 2))
        return loss

    def _rewards(self, sampler: ReplaySampler, segments: Segments, seen: Seen) -> np.ndarray:
        """With wild ones clipped, and with the search's bonus."""
        limit = self.reward_limit
        rewards = limit.clip(segments.rewards)
        if self.search.weight:
            bonus = self.search.bonus(sampler.replay.summary(limit.bounds), min(limit.largest, limit.limit))
            rewards += bonus * segments.goes_on * sampler.novelty(seen)
        return rewards

    @th.no_grad()
    def _examples(
        self, sampler: ReplaySampler, segments: Segments, gamma: float, gae_lambda: float, latest: Latest
    ) -> tuple[Examples, np.ndarray] | None:
        """
        And the places of the steps among their rows, unless all returns have been equal so far. The values' level and unit
        follow the returns first, and the error on new steps is measured.
        """
        network, values = self.network, self.network.values
        seen, steps = sampler.look_at(segments), np.flatnonzero(segments.is_step)
        segments = segments._replace(rewards=self._rewards(sampler, segments, seen))
        self.value_range = targets.value_range(self.value_range, segments.rewards[steps], segments.terminated[steps], gamma)
        found = sampler.returns(segments, seen, gamma, gae_lambda, self.value_range)
        # While rewards are sparse the age is hidden, so that a prize that was seen once still counts
        heed_age = 1 - self.search.need

        if values.count and values.std:
            examples = sampler.examples(segments, seen, found, heed_age)
            rows = sampler.rng.permutation(steps)[:PROBED_ROWS]
            errors = fitting.errors_of(network, examples.at(sampler.tensor(rows)))
            shift = scale.level_shift(errors, sampler.tensor(found.reach[rows, None]), float(values.std))
            if len(new := steps[segments.ids[steps] >= latest.new][:PROBED_ROWS]) > 1:
                error = min(float(fitting.errors_of(network, examples.at(sampler.tensor(new))).each.var()), 1.0)
                self.error += min(max(error - self.error, -ERROR_MOVE), ERROR_MOVE)
        else:
            shift = (found.returns - found.state_values)[steps].mean() / max(1 - found.reach[steps].mean(), 1e-3)
        shift = float(np.clip(float(values.mean) + shift, *self.value_range)) - float(values.mean)
        values.mean += shift
        found = found._replace(returns=found.returns + shift * found.reach, state_values=found.state_values + shift)
        scale.follow_returns(network, found.returns[steps], found.returns[steps[segments.ids[steps] >= latest.recent]])
        return (sampler.examples(segments, seen, found, heed_age), steps) if values.std else None
