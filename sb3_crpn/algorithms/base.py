"""What the three algorithms share: the loop, the rollout, and updates that happen whole or not at all."""

from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map_only

from sb3_crpn import policies
from sb3_crpn.algorithms import settings
from sb3_crpn.algorithms.checkpoints import FORMAT_VERSION, Checkpointed
from sb3_crpn.estimators.derivatives import entropy_gradient
from sb3_crpn.estimators.weights import Unfinished, complete_buffer, discount_from_start, standardize
from sb3_crpn.memory import Memory
from sb3_crpn.policies.acting import make_sampler, to_env_actions
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import scale_to_action_range, scaling_of
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.batch import Batch, in_time_order
from sb3_crpn.rollouts.callback_locals import CallbackLocals
from sb3_crpn.rollouts.recorders import EpisodeRecorder, StepRecorder
from sb3_crpn.solvers.model import NumericalError

SelfPolicyGradient = TypeVar("SelfPolicyGradient", bound="PolicyGradient")

BATCH_STEPS = 1024
MIN_STEPS_PER_ENV = 16
MAX_FAILED_UPDATES = 3
_SB3_ARGUMENTS = ("policy", "env", "policy_kwargs", "tensorboard_log", "verbose", "seed", "device")


class PolicyGradient(Checkpointed):
    """
    :param arguments: The subclass's constructor arguments. Those with a rule in ``settings`` become attributes.
    :param unknown: Keyword arguments that the subclass did not expect
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {name: getattr(policies, name) for name in policies.__all__}
    #: The published recipe
    PAPER_KWARGS: ClassVar[dict[str, Any]]

    n_steps: Any
    n_episodes: Any
    n_hessian_episodes: Any = None
    max_episode_steps: int
    normalize_advantage: bool | str
    discount_from_start: bool
    normalize_observations: bool
    scale_actions: bool
    use_critic: bool = False

    def __init__(self, arguments: dict[str, Any], unknown: dict[str, Any]):
        settings.check_names(type(self).__name__, unknown, settings.argument_names(type(self)))
        parsed = settings.parse(arguments)
        super().__init__(
            **{name: arguments[name] for name in _SB3_ARGUMENTS},
            **{name: parsed[name] for name in ("learning_rate", "n_steps", "gamma", "ent_coef", "use_sde")},
            stats_window_size=parsed.pop("stats_window_size"),
            gae_lambda=1.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            sde_sample_freq=-1,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        vars(self).update(parsed)
        self._default_n_steps: int | None = None
        self._format_version = FORMAT_VERSION
        if arguments["_init_setup_model"]:
            self._setup_model()

    def _setup_model(self) -> None:
        # `load` bypasses the constructor. The learning rate is left out since the Zoo loads it as 0 to run a policy.
        vars(self).update(settings.parse({name: value for name, value in vars(self).items() if name != "learning_rate"}))
        if self.n_steps == self._default_n_steps:
            default = max(BATCH_STEPS // self.n_envs, MIN_STEPS_PER_ENV)
            self.n_steps = self._default_n_steps = default if self.n_episodes is None else None
        self._check_combination()
        guards.check_space(self.observation_space, "observation")
        guards.check_space(self.action_space, "action")

        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        buffer_class: Any = DictRolloutBuffer if isinstance(self.observation_space, spaces.Dict) else RolloutBuffer
        self.rollout_buffer = buffer_class(
            self._now("n_steps") or 1,
            self.observation_space,
            self.action_space,
            self.device,
            self.gae_lambda,
            self.gamma,
            self.n_envs,
        )
        policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, use_sde=False, **self.policy_kwargs
        )
        self.policy = policy.to(self.device)  # type: ignore[assignment]
        self._maybe_recommend_cpu("MlpPolicy")
        scaling_of(self.policy)
        if self.scale_actions:
            scale_to_action_range(self.policy, set_noise="log_std_init" not in self.policy_kwargs)
        self._memory = Memory()
        self._actor: Actor | None = None
        self._episode_ages = np.zeros(self.n_envs, dtype=int)
        self._unfinished: Unfinished = []
        self._failed_updates = 0
        self._finished = False

    def _check_combination(self) -> None:
        if self.n_steps is not None and self.n_episodes is not None:
            raise ValueError("n_steps and n_episodes are two ways to size a batch. Set one of them to None.")

    def _now(self, name: str) -> Any:
        """The current value of a setting that may be a schedule."""
        return settings.SCHEDULES[name].at(name, getattr(self, name), self._current_progress_remaining)

    def learn(
        self: SelfPolicyGradient,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfPolicyGradient:
        """As in SB3, except that logs are written after each update, and always after the last."""
        with guards.protecting(self._vec_normalize_env):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
            )
            self._check_start()
        assert self.env is not None
        iteration, self._finished = 0, False
        self._current_progress_remaining = 1 - self.num_timesteps / max(total_timesteps, 1)
        callback.on_training_start(CallbackLocals(locals()), globals())
        while self.num_timesteps < total_timesteps and not self._finished:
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

    def _check_start(self) -> None:
        obs, self._last_obs = self._last_obs, None
        guards.check_finite(obs, np.zeros(1), self.num_timesteps, self._vec_normalize_env)
        self._last_obs = obs
        # Zero exactly where an episode begins; a model loaded in mid-episode has lost the count
        self._episode_ages = np.where(np.asarray(self._last_episode_starts), 0, self._episode_ages.clip(min=1))

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int | None
    ) -> bool:
        """Fill the buffer with ``n_rollout_steps`` of each environment, or whole episodes. False if a callback stops it."""
        self.policy.set_training_mode(False)
        recorder: StepRecorder | EpisodeRecorder
        if self.n_episodes is None:
            recorder = StepRecorder(rollout_buffer, n_rollout_steps or self._now("n_steps"), env.num_envs)
        else:
            self._sizes = self._now("n_episodes"), self._now("n_hessian_episodes") or 0
            recorder = EpisodeRecorder(rollout_buffer, max(self._sizes), env.num_envs, self.max_episode_steps)
        callback.on_rollout_start()
        sample, n_steps = make_sampler(self.policy), 0
        try:
            with guards.protecting(self._vec_normalize_env):
                while not recorder.full:
                    actions = sample(self._last_obs)
                    clipped_actions = to_env_actions(self.policy, actions)
                    new_obs, rewards, dones, infos = env.step(clipped_actions)
                    self.num_timesteps += env.num_envs
                    guards.check_step((new_obs, rewards, dones, infos), self.num_timesteps, self._vec_normalize_env)

                    callback.update_locals(locals())
                    keep_going = callback.on_step()
                    self._update_info_buffer(infos, dones)
                    recorder.add(self._last_obs, self._episode_ages, actions, rewards, dones, infos)
                    self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
                    self._episode_ages = (self._episode_ages + 1) * ~dones
                    n_steps += 1
                    if not keep_going:
                        return False
        except BaseException:
            self._last_obs = None  # the environments may be ahead of it, so the next `learn` resets them
            raise
        recorder.finish(new_obs, dones)
        self._batch_ages, self._unfinished = in_time_order(recorder.ages), recorder.unfinished
        rollout_buffer.gamma, rollout_buffer.gae_lambda = self.gamma, self.gae_lambda
        complete_buffer(rollout_buffer, self.policy, self._unfinished, self.use_critic)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update on the rollout buffer. After any failure or interruption, the model is as it was before."""
        self.policy.set_training_mode(False)  # the update must differentiate the function that acted
        batch = Batch.from_buffer(self.rollout_buffer)
        before = tree_map_only(th.Tensor, th.clone, self.get_parameters())
        try:
            actor = self._find_actor(batch)
            self._update(actor, self._weighted(self._train_critic(batch)))
            if self.normalize_observations:
                self._update_statistics(batch)
            self._failed_updates = 0
            self._n_updates += 1
        except BaseException as error:
            self.set_parameters(before)  # type: ignore[arg-type]
            if not isinstance(error, NumericalError | ArithmeticError | th.linalg.LinAlgError):
                raise
            self._failed_updates += 1
            if self._failed_updates >= MAX_FAILED_UPDATES:
                raise ValueError(
                    f"{self._failed_updates} updates in a row found no usable step ({error}), and none was applied. Take "
                    "smaller steps (a larger alpha, a target_kl, or for REINFORCE a smaller learning_rate), or rescale "
                    "the rewards and observations."
                ) from error
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/update_skipped", int(self._failed_updates > 0))
        if scaling_of(self.policy).has_gaussian_head:
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    def _update_statistics(self, batch: Batch) -> None:
        scaling = scaling_of(self.policy)
        if any(moments.count == 0 for moments in scaling.observations):
            self._memory.entries.clear()  # it was measured on raw observations, and would mislead for many updates
        for chunk in batch.chunks():
            scaling.update_observations(chunk.obs)

    @abstractmethod
    def _update(self, actor: Actor, batch: Batch) -> None:
        """Move the parameters, or raise ``NumericalError``."""

    def _train_critic(self, batch: Batch) -> Batch:
        """Fit the critic, if there is one, and give the batch with its weights revised."""
        return batch

    def _find_actor(self, batch: Batch) -> Actor:
        if self._actor is None or not self._actor.describes(self.policy):
            sample = next(batch.chunks())
            actor = Actor(self.policy, sample.obs, sample.actions)
            self._adopt(actor, sample)
            self._actor = actor
        return self._actor

    def _adopt(self, actor: Actor, sample: Batch) -> None:
        """Called before the first update, and again if parameters are frozen or thawed."""

    def _weighted(self, batch: Batch) -> Batch:
        if self.normalize_advantage:
            batch = standardize(batch, per_episode=self.normalize_advantage == "episode")
        return discount_from_start(batch, self.gamma, self._batch_ages) if self.discount_from_start else batch

    def _sample_size(self, batch: Batch) -> int:
        """What sums over ``batch`` are divided by: episodes, as in the paper, or steps if the weights have lost their unit."""
        return len(batch) if self.normalize_advantage is True else batch.n_episodes

    def _mean_gradient(self, actor: Actor, batch: Batch, total: th.Tensor) -> th.Tensor:
        if self.ent_coef:
            total = total - self.ent_coef * entropy_gradient(actor, batch)
        return total / self._sample_size(batch)

    def _log_step(self, gradient: th.Tensor, step: th.Tensor, kl: float) -> None:
        self.logger.record("train/gradient_norm", float(gradient.norm()))
        self.logger.record("train/step_norm", float(step.norm()))
        self.logger.record("train/approx_kl", kl)

    def _excluded_save_params(self) -> list[str]:
        of_the_rollout = ["_batch_ages", "_episode_ages", "_sizes", "_unfinished"]
        return [*super()._excluded_save_params(), "lr_schedule", "_actor", *of_the_rollout]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "_memory"], []
