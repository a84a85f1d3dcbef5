"""From the arguments that the three algorithms share to a model, and to the settings of each update."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_crpn import migrations, policies
from sb3_crpn.actions.ranges import ActionRange
from sb3_crpn.algorithms import recipes, settings
from sb3_crpn.algorithms.advice import Adviser
from sb3_crpn.algorithms.checkpoints import Checkpointed
from sb3_crpn.critics.base import Critic
from sb3_crpn.parts import Part, Recipe, Settings
from sb3_crpn.policies.actor import Actor, uncompiled
from sb3_crpn.policies.boards import check_board
from sb3_crpn.policies.building import build_policy
from sb3_crpn.policies.scaling import scale_to_action_range, scaling_of
from sb3_crpn.policies.shapes import has_frames
from sb3_crpn.replay.buffer import NoReplay, Replay
from sb3_crpn.replay.writer import Writer
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.collector import Collector
from sb3_crpn.rollouts.noise import Noise
from sb3_crpn.rollouts.recorders import Recorder, check_size, make_recorder
from sb3_crpn.rollouts.rollout import Buffer, Quota, buffer_class
from sb3_crpn.rollouts.workers import ray_env_in


@dataclass
class Parts(Part):
    """The stages of the update that have a state."""

    KIND = "parts"

    critic: Critic
    action_range: ActionRange = field(default_factory=ActionRange, kw_only=True)


class Configured(Checkpointed):
    """Subclasses assign their own settings, and then pass on those that all three algorithms have."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {name: getattr(policies, name) for name in policies.__all__}
    #: The published recipe
    PAPER_KWARGS: ClassVar[dict[str, Any]]

    rollout_buffer: Buffer
    n_hessian_episodes: int | Schedule | None = None
    use_critic: bool = False
    replay_buffer: Replay | NoReplay = NoReplay()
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
            supported_action_spaces=None,
        )
        if "action_space" in vars(self):
            guards.check_action_space(self.action_space)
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
        self._normalized = False  # whether it last trained on observations from VecNormalize
        self._use_masking = True
        self._format_version = migrations.FORMAT_VERSION
        vars(self).update(settings.parse(vars(self)))
        if _init_setup_model:
            self._setup_model()
            check_size(self.rollout_buffer, self._quota(None), (self._current("n_steps") or 0) * self.n_envs)
            if self.act_in_workers and self.env is not None:
                ray_env_in(self.env)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        guards.check_env(env)
        return Checkpointed._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        """Also for ``load``, which bypasses the constructor. Stored settings are checked only once they are used."""
        migrations.upgrade_attributes(vars(self))
        stored = vars(self).get("_recipe")
        guards.check_space(self.observation_space, "observation")
        guards.check_space(self.action_space, "action")
        if stored is None:
            check_board(self.policy_class, self.observation_space, self.policy_kwargs)
        self.set_random_seed(self.seed)
        self._setup_lr_schedule()
        spaces_ = self.observation_space, self.action_space
        self.policy = build_policy(self.policy_class, *spaces_, self.lr_schedule, self.policy_kwargs, self.memory).to(
            self.device
        )
        self._maybe_recommend_cpu("MlpPolicy")
        self._recipe = self._resolve_recipe() if stored is None else Recipe(**stored)
        self._fill_defaults()
        if stored is None:
            self._check_settings()
        if self.scale_actions:
            scale_to_action_range(self.policy, None if "log_std_init" in self.policy_kwargs else self._recipe.initial_noise)
        self._parts = self._build_parts(recipes.CRITICS[self._recipe.critic].critic.build(self.policy, self._recipe))
        self._setup_training()
        if stored is None:
            self._apply_noise()

    def _setup_training(self) -> None:
        """All that is not saved."""
        space = self.policy.observation_space
        self.rollout_buffer = buffer_class(space)(
            1, space, self.policy.action_space, self.device, self.gae_lambda, self.gamma, self.n_envs
        )
        with suppress(ValueError):  # a stored model still loads, and predicts, if its rollout is over the limit
            make_recorder(self.rollout_buffer, self._quota(None), self.n_envs)
        self._collector = Collector(self.n_envs, Noise(self._rng))
        #: Those of a rollout that a callback has stopped, and of the last rollout's steps to the replay
        self._recorder: Recorder | None = None
        self._writer: Writer | None = None
        self.replay_buffer = NoReplay()
        self._follow_parts()
        self._actor: Actor | None = None
        self._failed_updates = 0
        self._adviser = Adviser()

    def _change_settings(self, changes: dict[str, Any]) -> None:
        """Where they call for another critic, that is a new one, with its own defaults in place of the old one's."""
        old, current = self._recipe, vars(self)
        if "critic" in current and ("critic" in changes or recipes.contradictions(old, current | changes)):
            wanted = "auto" if old.critic == "action_value" else "value"
            changes = recipes.left_open(old, current) | dict(critic=wanted) | changes
            if recipes.choose_critic(current | changes, self.policy)[0] != old.critic:
                self._recipe = recipes.resolve(current | changes, self.policy)
                self._parts.critic = recipes.CRITICS[self._recipe.critic].critic.build(self.policy, self._recipe)
        current.update(changes)
        self._setup_lr_schedule()
        self._fill_defaults()
        if changes.keys() & settings.PARSERS.keys():
            self._check_settings()
        if "seed" in changes:
            self.set_random_seed(self.seed)
        self._setup_training()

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

    def _replay(self) -> Replay | None:
        return self.replay_buffer if isinstance(self.replay_buffer, Replay) else None

    def _apply_noise(self) -> None:
        if (noise := self._current("noise")) != "auto":
            self._parts.action_range.set_noise(uncompiled(self.policy), noise)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_rng"):
            self._rng = np.random.default_rng(np.random.randint(2**31))

    def _current(self, name: str) -> Any:
        """The current value of a setting, which may be a schedule."""
        if name == "learning_rate":
            return float(self.lr_schedule(self._current_progress_remaining))
        value, rule = settings.PARSERS[name](name, getattr(self, name)), settings.SCHEDULES.get(name)
        return rule.at(name, value, self._current_progress_remaining) if rule else value

    def _settings(self) -> Settings:
        """Read afresh for each update, since a callback may have changed them."""
        names = [field.name for field in fields(Settings) if getattr(self, field.name, None) is not None]
        costly, keeps_noise = has_frames(self.observation_space), "log_std_init" in self.policy_kwargs
        current = {name: self._current(name) for name in names}
        return Settings(rng=self._rng, costly_products=costly, keeps_noise=keeps_noise, **current)

    def _quota(self, n_steps: int | None) -> Quota:
        episodes = self._current("n_episodes"), self._current("n_hessian_episodes")
        return Quota(n_steps or self._current("n_steps"), *episodes, self.max_episode_steps, self.max_rollout_bytes)

    def _excluded_save_params(self) -> list[str]:
        own = ["lr_schedule", "_actor", "_adviser", "_collector", "_recorder", "_writer", "_rng"]
        return super()._excluded_save_params() + own

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_parts"], []
