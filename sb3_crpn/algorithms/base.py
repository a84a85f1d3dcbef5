"""What the three algorithms share: the loop, the rollout, and updates that happen whole or not at all."""

import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map_only

from sb3_crpn.algorithms.configured import Configured
from sb3_crpn.algorithms.files import replacing
from sb3_crpn.algorithms.progress import Progress
from sb3_crpn.algorithms.statistics import Statistics, clipped_share, record
from sb3_crpn.critics.base import Data
from sb3_crpn.parts import Settings
from sb3_crpn.policies import prediction
from sb3_crpn.policies.actor import Actor, portable_kernels, substituting, uncompiled
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.replay import files
from sb3_crpn.replay.views.hindsight import Hindsight
from sb3_crpn.replay.writer import Writer
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.acting import Weights
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.callback_locals import CallbackLocals
from sb3_crpn.rollouts.masks import masking_evaluations, offers_masks
from sb3_crpn.rollouts.noise import Holding
from sb3_crpn.rollouts.normalization import Normalization
from sb3_crpn.rollouts.recorders import Recorder, make_recorder
from sb3_crpn.rollouts.rollout import Buffer, Quota, Rollout, Step
from sb3_crpn.rollouts.workers import play_in_workers
from sb3_crpn.solvers.model import NumericalError

SelfPolicyGradient = TypeVar("SelfPolicyGradient", bound="PolicyGradient")

MAX_FAILED_UPDATES = 3


class PolicyGradient(Configured):
    """Subclasses supply ``_update``."""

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
        self._before_learning(progress_bar)
        if self._recorder and (reset_num_timesteps or self._last_obs is None) and not self._recorder.cut():
            self._recorder = None
        with guards.protecting(self._vec_normalize_env):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
            )
            self._check_start()
        assert self.env is not None
        policy, self._use_masking = uncompiled(self.policy), use_masking
        scaling_of(policy).needs_masks = use_masking and offers_masks(self.env, policy)
        self._normalized = self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs
        iteration, self._converged = 0, False
        self._current_progress_remaining = 1 - self.num_timesteps / max(total_timesteps, 1)
        callback.on_training_start(CallbackLocals(locals()), globals())
        with masking_evaluations(callback):
            while self.num_timesteps < total_timesteps and not self._converged:
                start = self.num_timesteps
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self._current("n_steps")):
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

    def _before_learning(self, progress_bar: bool) -> None:
        """Called by ``learn`` before it touches the environment."""

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._recorder, self._adviser.progress = None, Progress()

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

    def save_replay_buffer(self, path: str | os.PathLike[str] | BufferedIOBase) -> None:
        """Save the action-value critic's past steps, which ``save`` leaves out, as pickles."""
        self._follow_parts()
        if (replay := self._replay()) is None:
            warnings.warn("Nothing was saved: only the action-value critic keeps a replay.", stacklevel=2)
            return
        self._flush_replay()
        with replacing(path, ".pkl") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            files.write(replay, file)

    def load_replay_buffer(self, path: str | Path | BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """
        Load what ``save_replay_buffer`` saved, here or for SB3's SAC, TD3 or DQN. An unfinished episode is always cut off,
        whatever ``truncate_last_traj``.
        """
        self._follow_parts()
        if (replay := self._replay()) is None:
            warnings.warn("The replay was not loaded: only the action-value critic keeps one.", stacklevel=2)
            return
        file = open_path(path, "r", suffix="pkl")
        with nullcontext() if file is path else file:
            files.read(replay, file, path, self._normalization())
        self._writer = None

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """An environment may refill what it reports of an episode."""
        super()._update_info_buffer(
            [{**info, "episode": deepcopy(info["episode"])} if "episode" in info else info for info in infos], dones
        )

    def _check_start(self) -> None:
        obs, self._last_obs = map_obs(np.array, self._last_obs), None
        guards.check_finite(obs, np.zeros(1), self.num_timesteps, self._vec_normalize_env)
        self._last_obs = obs

    def _playing_weights(self) -> Weights:
        """Those that play the next rollout where they are not the policy's own, which callbacks see."""
        return dict

    def _holding(self) -> Holding:
        return Holding()

    def _play(self, env: VecEnv, quota: Quota, weights: Weights, watched: bool) -> Iterator[Step]:
        policy, noise = uncompiled(self.policy), self._collector.noise
        noise.rng, noise.holding, masked = self._rng, self._holding(), scaling_of(policy).needs_masks
        if self.act_in_workers:
            return play_in_workers(env, policy, quota, noise, masked, weights)
        return self._collector.play(env, policy, self._last_obs, self._last_episode_starts, masked, weights, watched)

    def _normalization(self) -> Normalization:
        return Normalization(self._vec_normalize_env, uncompiled(self.policy).observation_space)

    def _hindsight(self) -> Hindsight | None:
        replay = self._replay()
        return Hindsight(replay.goal_env, replay) if replay and replay.goal_env else None

    def _start_recording(self, buffer: Buffer, quota: Quota, n_envs: int, normalization: Normalization) -> Recorder:
        """A rollout that a callback has stopped goes on."""
        recorder, self._recorder, replay = self._recorder, None, self._replay()
        if recorder is None or recorder.buffer is not buffer or buffer.generator_ready:
            self._flush_replay()
            recorder, self._writer = make_recorder(buffer, quota, n_envs), None
        if replay is not None:
            self._writer = self._writer if self._writer and self._writer.replay is replay else Writer(replay, buffer.pos)
            self._writer.start(self._last_obs, normalization)
        return recorder

    def _flush_replay(self) -> None:
        if self._writer is not None:
            self._writer.flush(self.rollout_buffer.rewards[: self.rollout_buffer.pos])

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
        normalization = self._normalization()
        recorder = self._start_recording(rollout_buffer, self._quota(n_rollout_steps), env.num_envs, normalization)
        callback.on_rollout_start()
        weights, n_steps, start = self._playing_weights(), rollout_buffer.pos, self.num_timesteps
        idle = isinstance(callback, ConvertCallback) and callback.callback is None  # SB3's stand-in for no callback
        steps = self._play(env, recorder.quota, weights, watched=not idle)
        try:
            with guards.protecting(self._vec_normalize_env), normalization.watching():
                while not recorder.full:
                    step = next(steps)
                    self.num_timesteps += step.n_stepped
                    guards.check_step(step, self.num_timesteps, self._vec_normalize_env)
                    if self._writer is not None:
                        self._writer.add(step)
                    callback.update_locals(locals() | step._asdict())
                    keep_going = callback.on_step()
                    self._update_info_buffer(step.infos, step.dones)
                    recorder.add(step)
                    self._last_obs, self._last_episode_starts = step.new_obs, step.dones
                    n_steps += 1
                    if not keep_going:
                        self._last_obs = None if self.act_in_workers else self._last_obs  # workers are ahead of it
                        self._recorder = recorder
                        return False
        except BaseException:
            self._last_obs = None  # the environments may be ahead of it, so the next `learn` resets them
            raise
        finally:
            self._flush_replay()
        rollout_buffer.gamma, rollout_buffer.gae_lambda = self.gamma, self.gae_lambda
        with substituting(weights()), th.no_grad():
            rollout_buffer.fill(*self._parts.critic.advantages(rollout_buffer, policy, self._settings()))
        self._adviser.after_rollout(rollout_buffer.rewards.size, self.num_timesteps - start, env.num_envs)
        step = recorder.last
        callback.update_locals(locals() | step._asdict())
        callback.on_rollout_end()
        return True

    def train(self, gradient_steps: int | None = None, batch_size: int | None = None) -> Statistics:  # type: ignore[override]
        """Update on the rollout buffer. SAC's two arguments are refused."""
        unfed = (replay := self._replay()) is not None and not replay.size()
        if gradient_steps or batch_size or not self.rollout_buffer.full or (unfed and self._writer is None):
            raise ValueError(
                "train() needs a rollout that this model has played, and takes no arguments. Call learn(), which plays one "
                "for each update. To train from the replay alone, as SAC's train(gradient_steps) does, call pretrain()."
            )
        if unfed:  # a callback has just reset it
            return Statistics()
        self._flush_replay()
        policy, rollout = uncompiled(self.policy), Rollout.from_buffer(self.rollout_buffer)

        def update() -> Statistics:
            if self._tries_action_range(rollout):
                return Statistics()
            data = Data(rollout.steps, self._normalization(), None if replay else rollout, replay, self._hindsight())
            statistics = self._update(actor := self._find_actor(rollout.steps), data, self._settings())
            self._parts.action_range.widen(actor, rollout.steps)
            return statistics

        statistics = replace(self._whole_or_not_at_all(update), clipped_action_share=clipped_share(rollout.steps, policy))
        self._converged = statistics.stationary
        self._adviser.after_update(rollout, self._replay(), statistics, policy)
        self._adviser.after_episodes(rollout, self._normalization().reward_unit, any(self.ep_success_buffer or ()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        record(self.logger, statistics)
        return statistics

    def _whole_or_not_at_all(self, update: Callable[[], Statistics]) -> Statistics:
        """After any failure or interruption, the model is as it was before."""
        policy = uncompiled(self.policy)
        policy.set_training_mode(False)  # the update must differentiate the function that acted
        before = tree_map_only(th.Tensor, th.clone, self.get_parameters())
        try:
            with portable_kernels(policy):
                statistics = update()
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
        std = policy.log_std.exp().mean().item() if scaling_of(policy).has_gaussian_head else None
        return replace(statistics, gamma=self.gamma, std=std)

    def _tries_action_range(self, rollout: Rollout) -> bool:
        """Whether the rollout went to the trial of a narrower range. Steps from a wider one would only blind the critic."""
        if not self.scale_actions or "log_std_init" in self.policy_kwargs:
            return False
        trying = self._parts.action_range.search(uncompiled(self.policy), rollout, self._recipe.initial_noise)
        if self._parts.action_range.stage == "narrowing" and (replay := self._replay()):
            replay.forget_played()
        return trying

    @abstractmethod
    def _update(self, actor: Actor, data: Data, settings: Settings) -> Statistics:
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
