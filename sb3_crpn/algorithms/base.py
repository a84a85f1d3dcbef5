"""What the three algorithms share: the loop, the rollout, and updates that happen whole or not at all."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map_only

from sb3_crpn import migrations, policies
from sb3_crpn.actions.gaussian import set_noise
from sb3_crpn.actions.ranges import narrow_range, widen_range
from sb3_crpn.algorithms import recipes, settings
from sb3_crpn.algorithms.advice import Adviser
from sb3_crpn.algorithms.checkpoints import Checkpointed
from sb3_crpn.algorithms.statistics import Statistics, clipped_share, record
from sb3_crpn.critics.base import Critic
from sb3_crpn.critics.replay import Replay
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies import prediction
from sb3_crpn.policies.actor import Actor, holding, uncompiled
from sb3_crpn.policies.building import build_policy
from sb3_crpn.policies.scaling import scale_to_action_range, scaling_of
from sb3_crpn.policies.shapes import has_images
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.acting import Weights
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.callback_locals import CallbackLocals
from sb3_crpn.rollouts.collector import Collector
from sb3_crpn.rollouts.masks import masking_evaluations, offers_masks
from sb3_crpn.rollouts.noise import Noise
from sb3_crpn.rollouts.originals import Originals, originals_for
from sb3_crpn.rollouts.recorders import check_size, make_recorder
from sb3_crpn.rollouts.rollout import Buffer, Quota, Rollout, Step, buffer_class
from sb3_crpn.rollouts.workers import play_in_workers, ray_env_in
from sb3_crpn.solvers.model import NumericalError

SelfPolicyGradient = TypeVar("SelfPolicyGradient", bound="PolicyGradient")

MAX_FAILED_UPDATES = 3


@dataclass
class Parts(Part):
    """The stages of the update that have a state."""

    KIND = "parts"

    critic: Critic


class PolicyGradient(Checkpointed):
    """Subclasses assign their own settings, and then pass on those that all three algorithms have."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {name: getattr(policies, name) for name in policies.__all__}
    #: The published recipe
    PAPER_KWARGS: ClassVar[dict[str, Any]]

    rollout_buffer: Buffer
    n_hessian_episodes: int | Schedule | None = None
    use_critic: bool = False
    replay_buffer: Replay | None = None
    _parts: Parts

    def __init__(
        self,
        *,
        n_episodes: int | Schedule | None,
        max_episode_steps: int,
        max_rollout_bytes: int,
        act_in_workers: bool,
        discount_from_start: bool | None,
        normalize_advantage: bool | str | None,
        normalize_observations: bool,
        scale_actions: bool,
        noise: float | Schedule | str,
        memory: bool | Sequence[float],
        _init_setup_model: bool,
        unknown: dict[str, Any],
        **sb3_arguments: Any,
    ):
        settings.check_names(type(self).__name__, unknown, settings.argument_names(type(self)))
        if isinstance(policy := sb3_arguments["policy"], str) and "Lstm" in policy:
            raise ValueError(
                f"There is no {policy}. For a policy with memory, use {policy.replace('Lstm', '')} and memory=True."
            )
        super().__init__(
            **sb3_arguments | settings.parse(sb3_arguments),
            vf_coef=0.0,
            max_grad_norm=0.0,
            sde_sample_freq=-1,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.n_episodes = n_episodes
        self.max_episode_steps = max_episode_steps
        self.max_rollout_bytes = max_rollout_bytes
        self.act_in_workers = act_in_workers
        self.discount_from_start = discount_from_start
        self.normalize_advantage = normalize_advantage
        self.normalize_observations = normalize_observations
        self.scale_actions = scale_actions
        self.noise = noise
        self.memory = memory
        self._default_n_steps: int | None = None
        self._converged = False
        self._narrowed = False
        self._use_masking = True
        self._format_version = migrations.FORMAT_VERSION
        vars(self).update(settings.parse(vars(self)))
        if _init_setup_model:
            self._setup_model()
            check_size(self.rollout_buffer, self._quota(None), (self._now("n_steps") or 0) * self.n_envs)
            if self.act_in_workers and self.env is not None:
                ray_env_in(self.env)

    def _setup_model(self) -> None:
        """Also for ``load``, which bypasses the constructor. Stored settings are checked only once they are used."""
        migrations.upgrade_attributes(vars(self))
        passed, stored = vars(self).pop("_passed", {}), vars(self).get("_recipe")
        vars(self).update(passed)
        guards.check_space(self.observation_space, "observation")
        guards.check_space(self.action_space, "action")
        self.set_random_seed(self.seed)
        self._setup_lr_schedule()
        spaces_ = self.observation_space, self.action_space
        self.policy = build_policy(self.policy_class, *spaces_, self.lr_schedule, self.policy_kwargs, self.memory).to(
            self.device
        )
        self._maybe_recommend_cpu("MlpPolicy")
        migrations.format_2.upgrade_policy(vars(self))

        if isinstance(stored, dict):
            vars(self).update(recipes.at_load(Recipe(**stored), vars(self), passed, self.policy))
        else:
            self._recipe = self._resolve_recipe()
        self._fill_defaults()
        if stored is None or passed.keys() & settings.PARSERS.keys():
            self._check_settings()
        if self.scale_actions:
            scale_to_action_range(self.policy, None if "log_std_init" in self.policy_kwargs else self._recipe.initial_noise)

        space = self.policy.observation_space
        self.rollout_buffer = buffer_class(space)(
            1, space, self.action_space, self.device, self.gae_lambda, self.gamma, self.n_envs
        )
        with suppress(ValueError):  # a stored model still loads, and predicts, if its rollout is over the limit
            make_recorder(self.rollout_buffer, self._quota(None), self.n_envs)
        self._collector = Collector(self.n_envs, Noise(self._rng))
        self._parts = self._build_parts(recipes.CRITICS[self._recipe.critic].critic.build(self.policy, self._recipe))
        self._follow_parts()
        self._actor: Actor | None = None
        self._failed_updates = 0
        self._adviser = Adviser()
        if stored is None:
            self._apply_noise()

    @abstractmethod
    def _resolve_recipe(self) -> Recipe:
        """For a new model."""

    def _fill_defaults(self) -> None:
        """Also before each rollout: a callback may have set something to "auto"."""
        recipe = self._recipe
        vars(self).update(recipes.filled(recipe, vars(self)))
        if self.n_steps == self._default_n_steps:
            default = max(recipe.batch_steps // self.n_envs, recipe.min_steps)
            self.n_steps = self._default_n_steps = default if self.n_episodes is None else None  # type: ignore[assignment]

    def _check_settings(self) -> None:
        """Refuse those that conflict. Also called before each rollout, since a callback may have changed them."""
        if names := recipes.contradictions(self._recipe, vars(self)):
            changes = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
            raise ValueError(
                f"{changes} needs another critic than this model's, and the defaults that go with it. Undo that change. "
                f"To switch, save the model, and pass the setting to {type(self).__name__}.load."
            )
        if self.n_steps is not None and self.n_episodes is not None:
            raise ValueError("n_steps and n_episodes are two ways to size a batch. Set one of them to None.")
        if self.noise != "auto" and not scaling_of(uncompiled(self.policy)).has_gaussian_head:
            raise ValueError(
                'noise sets the log_std of a Gaussian policy, which this one lacks. Leave it "auto", and use ent_coef.'
            )

    def _build_parts(self, critic: Critic) -> Parts:
        return Parts(critic)

    def _follow_parts(self) -> None:
        """Called before each rollout, to take up a change of ``model.norm`` or ``model.replay_buffer``."""

    def _apply_noise(self) -> None:
        if (noise := self._now("noise")) != "auto":
            set_noise(uncompiled(self.policy), noise)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_rng"):
            self._rng = np.random.default_rng(np.random.randint(2**31))

    def _now(self, name: str) -> Any:
        """The current value of a setting, which may be a schedule."""
        if name == "learning_rate":
            return float(self.lr_schedule(self._current_progress_remaining))
        value, rule = settings.PARSERS[name](name, getattr(self, name)), settings.SCHEDULES.get(name)
        return rule.at(name, value, self._current_progress_remaining) if rule else value

    def _settings(self) -> Settings:
        """Read afresh for each update, since a callback may have changed them."""
        names = [field.name for field in fields(Settings) if getattr(self, field.name, None) is not None]
        costly = has_images(self.observation_space)
        ours = "gamma" not in self._recipe.given and self.gamma == self._recipe.defaults.get("gamma")
        return Settings(
            rng=self._rng, costly_products=costly, gamma_is_default=ours, **{name: self._now(name) for name in names}
        )

    def learn(
        self: SelfPolicyGradient,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> SelfPolicyGradient:
        """
        As in SB3, except that logs are written after each update, and always after the last.

        :param use_masking: Obey the environment's ``action_masks()``, if it has them
        """
        with guards.protecting(self._vec_normalize_env):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
            )
            self._check_start()
        assert self.env is not None
        policy, self._use_masking = uncompiled(self.policy), use_masking
        scaling_of(policy).needs_masks.fill_(use_masking and offers_masks(self.env, policy))
        iteration, self._converged = 0, False
        self._current_progress_remaining = 1 - self.num_timesteps / max(total_timesteps, 1)
        callback.on_training_start(CallbackLocals(locals()), globals())
        with masking_evaluations(callback):
            while self.num_timesteps < total_timesteps and not self._converged:
                start = self.num_timesteps
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self._now("n_steps")):
                    break
                iteration += 1
                # The last batch keeps its own share of the run, so that a schedule that ends at zero stays positive
                remaining = max(total_timesteps - self.num_timesteps, self.num_timesteps - start)
                self._current_progress_remaining = min(remaining / total_timesteps, 1.0)
                self.train()
                if log_interval and iteration % log_interval == 0:
                    self.dump_logs(iteration)
        if log_interval and iteration % log_interval:
            self.dump_logs(iteration)
        callback.on_training_end()
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3, with MaskablePPO's ``action_masks``, and with RecurrentPPO's ``state`` if the model has memory."""
        policy = uncompiled(self.policy)
        if isinstance(policy, prediction.Predicting) and action_masks is None:  # a subclass may have added to it
            return policy.predict(observation, state, episode_start, deterministic)
        return prediction.predict(policy, observation, state, episode_start, deterministic, action_masks)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """An environment may refill what it reports of an episode."""
        super()._update_info_buffer(
            [{**info, "episode": deepcopy(info["episode"])} if "episode" in info else info for info in infos], dones
        )

    def _check_start(self) -> None:
        obs, self._last_obs = map_obs(np.array, self._last_obs), None
        guards.check_finite(obs, np.zeros(1), self.num_timesteps, self._vec_normalize_env)
        self._last_obs = obs

    def _quota(self, n_steps: int | None) -> Quota:
        episodes = self._now("n_episodes"), self._now("n_hessian_episodes")
        return Quota(n_steps or self._now("n_steps"), *episodes, self.max_episode_steps, self.max_rollout_bytes)

    def _playing_weights(self) -> Weights:
        """Those that play the next rollout where they are not the policy's own, which callbacks see."""
        return dict

    def _play(self, env: VecEnv, quota: Quota, weights: Weights) -> Iterator[Step]:
        policy, noise = uncompiled(self.policy), self._collector.noise
        noise.rng, noise.max_hold, masked = self._rng, self._recipe.max_hold, bool(scaling_of(policy).needs_masks)
        if self.act_in_workers:
            return play_in_workers(env, policy, quota, noise, masked, weights)
        return self._collector.play(env, policy, self._last_obs, self._last_episode_starts, masked, weights)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int | None
    ) -> bool:
        """Fill the buffer with ``n_rollout_steps`` of each environment, or whole episodes. False if a callback stops it."""
        assert isinstance(rollout_buffer, Buffer)
        self._fill_defaults()
        self._check_settings()
        self._follow_parts()
        self._apply_noise()
        policy = uncompiled(self.policy)
        policy.set_training_mode(False)
        quota, start = self._quota(n_rollout_steps), self.num_timesteps
        recorder = make_recorder(rollout_buffer, quota, env.num_envs)
        callback.on_rollout_start()
        if self.replay_buffer is None:
            rollout_buffer.originals = Originals()
        else:
            rollout_buffer.originals = originals_for(env, self._last_obs, policy.observation_space)
        weights, n_steps = self._playing_weights(), 0
        steps = self._play(env, quota, weights)
        try:
            with guards.protecting(self._vec_normalize_env):
                while not recorder.full:
                    step = next(steps)
                    self.num_timesteps += step.n_stepped
                    guards.check_step(step, self.num_timesteps, self._vec_normalize_env)
                    callback.update_locals(locals() | step._asdict())
                    keep_going = callback.on_step()
                    self._update_info_buffer(step.infos, step.dones)
                    recorder.add(step)
                    self._last_obs, self._last_episode_starts = step.new_obs, step.dones
                    n_steps += 1
                    if not keep_going:
                        self._last_obs = None if self.act_in_workers else self._last_obs  # workers are ahead of it
                        return False
        except BaseException:
            self._last_obs = None  # the environments may be ahead of it, so the next `learn` resets them
            raise
        rollout_buffer.gamma, rollout_buffer.gae_lambda = self.gamma, self.gae_lambda
        with holding(weights()), th.no_grad():
            rollout_buffer.fill(*self._parts.critic.advantages(rollout_buffer, policy, self._settings()))
        self._adviser.after_rollout(rollout_buffer.rewards.size, self.num_timesteps - start, env.num_envs)
        callback.update_locals(locals() | step._asdict())
        callback.on_rollout_end()
        return True

    def train(self) -> Statistics:  # type: ignore[override]
        """Update on the rollout buffer. After any failure or interruption, the model is as it was before."""
        policy, rollout = uncompiled(self.policy), Rollout.from_buffer(self.rollout_buffer)
        policy.set_training_mode(False)  # the update must differentiate the function that acted
        before = tree_map_only(th.Tensor, th.clone, self.get_parameters())
        try:
            fits_range = self.scale_actions and "log_std_init" not in self.policy_kwargs
            if fits_range and narrow_range(policy, rollout):
                statistics, self._narrowed = Statistics(), True
            else:
                statistics = self._update(actor := self._find_actor(rollout.steps), rollout, self._settings())
                if self._narrowed:
                    widen_range(actor, rollout.steps)
            self._apply_noise()
            self._failed_updates = 0
            self._n_updates += 1
        except BaseException as error:
            self.set_parameters(before)
            if not isinstance(error, NumericalError | ArithmeticError | th.linalg.LinAlgError):
                raise
            statistics = Statistics(update_skipped=1)
            self._failed_updates += 1
            if self._failed_updates >= MAX_FAILED_UPDATES:
                raise ValueError(
                    f"{self._failed_updates} updates in a row found no usable step ({error}), and none was applied. Take "
                    "smaller steps (a larger alpha, a target_kl, or for REINFORCE a smaller learning_rate), or rescale "
                    "the rewards and observations."
                ) from error
        if scaling_of(policy).has_gaussian_head:
            statistics = replace(statistics, std=policy.log_std.exp().mean().item())
        statistics = replace(statistics, clipped_action_share=clipped_share(rollout.steps, policy))
        self._converged = statistics.stationary
        self._adviser.after_update(rollout, statistics, policy)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        record(self.logger, statistics)
        return statistics

    @abstractmethod
    def _update(self, actor: Actor, rollout: Rollout, now: Settings) -> Statistics:
        """Move the policy, or raise ``NumericalError``."""

    def _find_actor(self, steps: Batch) -> Actor:
        policy = uncompiled(self.policy)
        if self._actor is None or not self._actor.describes(policy):
            sample = steps[: min(steps.chunk_size, 64)]
            actor = Actor(policy, sample.obs, sample.actions)
            self._check_actor(actor, sample)
            self._actor = actor
        return self._actor

    def _check_actor(self, actor: Actor, sample: Batch) -> None:
        """Called before the first update, and again if parameters are frozen or thawed."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "lr_schedule", "_actor", "_adviser", "_collector", "_rng"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_parts"], []
