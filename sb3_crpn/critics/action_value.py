"""The action-value critic: ``Q(s, a)``, fitted to lambda-returns from the replay."""

import copy
import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_crpn.actions import ACTION_MODELS
from sb3_crpn.actions.base import ActionModel, Exploring, Imitation
from sb3_crpn.actions.crowding import by_count
from sb3_crpn.actions.noise import INITIAL_NOISE, NewtonNoise
from sb3_crpn.critics.base import CriticReport, Data, Signal
from sb3_crpn.critics.outliers import RewardLimit
from sb3_crpn.critics.q_fit import Lesson, QFit
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.sampling import ReplaySampler
from sb3_crpn.critics.schedule import Schedule, wide_start
from sb3_crpn.critics.soap import Soap
from sb3_crpn.critics.value_network import fit_values, generalized_advantages
from sb3_crpn.parts import Recipe, Settings
from sb3_crpn.policies.actor import Actor, portable_kernels
from sb3_crpn.policies.building import net_arch_in
from sb3_crpn.policies.distributions import divergence, has_custom_distribution
from sb3_crpn.policies.layers import only_flattens
from sb3_crpn.policies.scaling import ActionUnits
from sb3_crpn.policies.shapes import has_frames, n_amounts
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.rollout import Buffer

WORK = dict(n_critic_updates=64, batch_size=512)
FRAME_WORK = dict(n_critic_updates=8, batch_size=64)
WIDTH, CROWDED_WIDTH = 128, 256
BASE_KL, KL_EACH, MAX_KL = 0.2, 0.1, 1.0  # the default target_kl grows with the number of amounts
IMITATED_STEPS = 16_384  # played, over which the pull fades, unless the logs are shorter


def _has_own_extractor(policy: ActorCriticPolicy) -> bool:
    return not only_flattens(policy.pi_features_extractor) or any(True for _ in policy.pi_features_extractor.parameters())


def _extractor_like(policy: ActorCriticPolicy) -> BaseFeaturesExtractor:
    """A new one. A network among its arguments is the policy's too, and is copied, or the critic would train the policy."""
    extractor, taken = policy.make_features_extractor(), {*policy.parameters(), *policy.buffers()}
    return copy.deepcopy(extractor) if taken & {*extractor.parameters(), *extractor.buffers()} else extractor


def _blank(policy: ActorCriticPolicy, actions: ActionModel, layers: Sequence[int], own_extractor: bool) -> QFit:
    extractor = _extractor_like(policy) if own_extractor else None
    network = QNetwork(policy.observation_space, extractor, layers, actions, policy.normalize_images).to(policy.device)
    return QFit(network, Soap(network))


def obstacle(policy: ActorCriticPolicy) -> str | None:
    """Why this critic cannot serve a policy, if it cannot."""
    hidden = has_custom_distribution(policy) and not Actor.of(policy).shows_distribution
    if hidden or not any(model.serves(policy) for model in ACTION_MODELS.values()):
        return "the actions are neither choices nor a bounded Box with SB3's diagonal Gaussian"
    return None


@dataclass
class ActionValueCritic(QFit):
    """
    Of the environment's own rewards. It also teaches the policy's value network what it knows, which fills the buffer's
    values and advantages. The replay is saved apart from the model.

    :param action_model: A key of ``ACTION_MODELS``
    :param prior_skill: From 0 to 1, how much the policy had to lose when this critic first saw it
    :param experience: The played steps that it has been shown, whether or not the replay still has them
    :param imitation: From 1 after pretraining to 0, how far the policy is held to the replay's actions
    """

    KEEPS_REPLAY: ClassVar[bool] = True

    action_model: InitVar[str] = field(kw_only=True)
    reward_limit: RewardLimit = field(default_factory=RewardLimit)
    prior_skill: float = 0.0
    experience: int = 0
    imitation: float = 0.0
    noise: NewtonNoise = field(default_factory=NewtonNoise)

    def __post_init__(self, action_model: str) -> None:
        self._action_model = action_model

    @property
    def kind(self) -> str:
        own = "" if self.network.extractor is None else ", own extractor"
        return f"{self._action_model} action values, layers {self.network.layers}{own}"

    @property
    def caution(self) -> float:
        """From 0 to 1, how much the policy has to lose by exploring widely."""
        return max(self.prior_skill, self.imitation)

    @staticmethod
    def recipe(policy: ActorCriticPolicy, settings: dict[str, Any]) -> Recipe:
        name = next(name for name, model in ACTION_MODELS.items() if model.serves(policy))
        net_arch = net_arch_in(settings["policy_kwargs"])
        layers = net_arch.get("qf") or net_arch.get("vf") if isinstance(net_arch, dict) else net_arch
        defaults = dict(critic="action_value", gamma=0.995, normalize_advantage=True, adaptive_kl=False, shrink_hessian=False)
        work = FRAME_WORK if has_frames(policy.observation_space) else WORK
        count = n_amounts(policy.action_space)
        step = dict(target_kl=round(min(BASE_KL + KL_EACH * count, MAX_KL), 2), gae_lambda=0.8 if count else 0.95)
        return Recipe(
            "action_value",
            defaults=defaults | dict(averaging=0.98, momentum=0.0, **work, **step),
            initial_noise=INITIAL_NOISE,
            batch_steps=256,
            min_steps=8,
            action_model=name,
            critic_layers=list(map(int, layers or [16 * round(by_count(count, WIDTH, CROWDED_WIDTH) / 16)] * 2)),
            critic_extractor=_has_own_extractor(policy),
        )

    @classmethod
    def build(cls, policy: ActorCriticPolicy, recipe: Recipe) -> "ActionValueCritic":
        actions = ACTION_MODELS[str(recipe.action_model)](policy)
        blank = _blank(policy, actions, recipe.critic_layers, recipe.critic_extractor)
        return cls(blank.network, blank.optimizer, action_model=str(recipe.action_model))

    def actions(self, policy: ActorCriticPolicy) -> ActionModel:
        return ACTION_MODELS[self._action_model](policy)

    def blank(self, policy: ActorCriticPolicy) -> QFit:
        """Another of its shape, which has learned nothing."""
        return _blank(policy, self.actions(policy), self.network.layers, self.network.extractor is not None)

    def advantages(self, buffer: Buffer, policy: ActorCriticPolicy, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        return generalized_advantages(buffer, policy, self.reward_limit, settings)

    def update(self, data: Data, actor: Actor, settings: Settings) -> Signal:
        """It needs the replay, and no rollout."""
        replay = data.replay
        assert replay is not None
        offline = data.logged is not None
        new = replay.latest(len(data.steps)) if data.logged is None else np.sort(data.logged)
        if data.hindsight is not None:
            data.hindsight.check(new)
        if not (self.experience or self.imitation):
            self._meet(actor, data.steps, settings)
        if not offline:
            self.experience += len(new)
            self.reward_limit = self.reward_limit.after(replay.outcomes(new)[0])
        elif self.imitation < 1:  # only once, or a glitch would seem to recur
            self.reward_limit = self.reward_limit.after(replay.outcomes(replay.steps())[0])
        n_added = max(replay.size() - replay.summary().n_played, 1)
        self.imitation = 1.0 if offline else max(self.imitation - len(new) / min(n_added, IMITATED_STEPS), 0.0)
        sampler = ReplaySampler(data, self.network, self.actions(actor.policy), actor, settings.rng)
        recent_obs = replay.observations(settings.rng.permutation(sampler.recent)[: sampler.block])
        if settings.normalize_observations or self.network.extractor is None:
            self.network.observe(replay.observations(new), recent_obs)

        # Added steps do not show what the policy's own actions do, so they do not warm the critic up
        known = replay.capacity if offline else (replay.end - replay.first) * replay.summary().n_played // replay.size()
        schedule = Schedule.of(known, replay, self.experience, self.prior_skill, self.error, settings)
        lesson = Lesson(
            lambda segments, _: self.reward_limit.clip(segments.rewards),
            settings.gamma,
            schedule.gae_lambda,
            schedule.learning_rate,
            settings.n_critic_updates * len(new),
            settings.batch_size,
            new[0],
        )
        loss = self.fit(sampler, lesson)
        with portable_kernels(self.network):
            obs, values = sampler.state_values()
        fit_values(actor, obs, values, settings.learning_rate, epochs=1, size=-(-len(values) // 2))

        states = sampler.states()
        n_noisy = n_amounts(replay.action_space) * (settings.noise == "auto")
        start = wide_start(replay, self.experience) * (1 - self.caution) if n_noisy else 0.0
        exploring = Exploring(self.experience, self.error**0.5, start, self.noise)
        imitation = Imitation(states.played, self.imitation, offline) if self.imitation else None
        local = sampler.actions.local_model(states.outputs, states.distribution, exploring, settings, imitation)
        return Signal(
            states.steps,
            self.error**0.5 * float(self.network.values.std),
            (settings.target_kl or math.inf) * schedule.kl_share,
            CriticReport(schedule.learning_rate, loss, 1 - self.error),
            local,
            data.normalization.to_policy(recent_obs),
            self.noise.bounded(th.zeros(n_noisy), start) if start else None,
        )

    @th.no_grad()
    def _meet(self, actor: Actor, steps: Batch, settings: Settings) -> None:
        """The skill is ``D / (1 + D)``, where D is the mean KL divergence between the policy at one state and at another."""
        steps = next(steps.chunks())
        others = map_obs(lambda x: x.roll(len(x) // 3, 0), steps.obs)
        own, other = (actor.distribution(obs, steps.actions) for obs in (steps.obs, others))
        self.prior_skill = 1 - 1 / (1 + max(float(divergence(own, other)) / len(steps), 0.0))
        if isinstance(normal := own[0] if isinstance(own, list) else own, th.distributions.Normal) and settings.keeps_noise:
            self.noise.max_noise = (normal.scale / ActionUnits.of(actor.policy).radius).mean(0)
