"""What the three algorithms share: the loop, the rollout, and updates that happen whole or not at all."""

from abc import abstractmethod
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map_only

from sb3_crpn.actions.ranges import narrow_range, widen_range
from sb3_crpn.algorithms.configured import Configured
from sb3_crpn.algorithms.statistics import Statistics, clipped_share, record
from sb3_crpn.critics.holding import noise_should_last
from sb3_crpn.parts import Settings
from sb3_crpn.policies import prediction
from sb3_crpn.policies.actor import Actor, holding, uncompiled
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.rollouts import guards
from sb3_crpn.rollouts.acting import Weights
from sb3_crpn.rollouts.batch import Batch, map_obs
from sb3_crpn.rollouts.callback_locals import CallbackLocals
from sb3_crpn.rollouts.masks import masking_evaluations, offers_masks
from sb3_crpn.rollouts.originals import Originals, originals_for
from sb3_crpn.rollouts.recorders import make_recorder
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

    def _playing_weights(self) -> Weights:
        """Those that play the next rollout where they are not the policy's own, which callbacks see."""
        return dict

    def _play(self, env: VecEnv, quota: Quota, weights: Weights) -> Iterator[Step]:
        policy, noise = uncompiled(self.policy), self._collector.noise
        noise.rng, masked = self._rng, bool(scaling_of(policy).needs_masks)
        noise.max_hold = self._recipe.max_hold if self.replay_buffer and noise_should_last(self.replay_buffer) else 1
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
