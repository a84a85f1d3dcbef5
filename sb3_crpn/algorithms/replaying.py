"""What a model gains from a replay and an action-value critic: hindsight, ``action_values`` and ``pretrain``."""

from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import trange

from sb3_crpn.algorithms import pretraining
from sb3_crpn.algorithms.base import PolicyGradient
from sb3_crpn.algorithms.settings import COUNT
from sb3_crpn.algorithms.statistics import Statistics, record
from sb3_crpn.critics import queries
from sb3_crpn.critics.action_value import ActionValueCritic
from sb3_crpn.policies import prediction
from sb3_crpn.policies.actor import uncompiled
from sb3_crpn.policies.scaling import is_untrained, scaling_of
from sb3_crpn.replay import goals
from sb3_crpn.replay.buffer import NoReplay, Replay

SelfReplayLearner = TypeVar("SelfReplayLearner", bound="ReplayLearner")

REPORT_EVERY = 10  # updates of pretraining


class ReplayLearner(PolicyGradient):
    max_replay_bytes: int

    def _follow_parts(self) -> None:
        replay, spaces = self.replay_buffer, (self.policy.observation_space, self.policy.action_space)
        keeps_one = self._parts.critic.KEEPS_REPLAY
        if replay is None or isinstance(replay, NoReplay):
            self.replay_buffer = Replay(*spaces, self.max_replay_bytes, self.device) if keeps_one else NoReplay()
        elif not keeps_one:
            raise ValueError('This model\'s critic keeps no replay. Set replay_buffer to None, or use critic="action_value".')
        elif not isinstance(replay, Replay) or (replay.observation_space, replay.action_space) != spaces:
            raise ValueError(
                f"This model cannot use that {type(replay).__name__} as its replay_buffer. It takes another CRPN's, of the "
                "same spaces. Set replay_buffer to None, and pass other steps to a new model's replay_buffer.add(...)."
            )
        if own := self._replay():
            own.resize(self._current("max_replay_bytes"), self.n_envs)
        self._follow_goals()

    def _follow_goals(self) -> None:
        replay, wanted = self._replay(), self._current("hindsight")
        possible = bool(wanted and replay and goals.serves(self.env, self.observation_space))
        if wanted is True and not possible and self.env is not None:
            raise ValueError(
                "hindsight=True needs the action-value critic, a Dict observation with an achieved_goal and a desired_goal of "
                "one shape, and an environment with compute_reward. Provide those, or leave hindsight out."
            )
        if replay and not possible:
            replay.goal_env = None
        elif replay and self.env is not None and (replay.goal_env is None or replay.goal_env.env is not self.env):
            replay.goal_env = goals.GoalEnv(self.env)
            if self.verbose >= 1:
                print("Using hindsight: steps are also learned from with goals that they achieved")

    def action_values(
        self, observation: Any, actions: Any = None, *, state: Any = None, episode_start: Any = None, action_masks: Any = None
    ) -> np.ndarray:
        """
        The critic's estimate of the discounted return, in the environment's own rewards. The arguments are as for ``predict``.

        :param actions: One for each observation, or several for a single one. Without them, choices get a value for each
            entry of a mask, with any other choices as the policy would make them, and minus infinity where it is masked.
        """
        critic, policy, normalization = self._parts.critic, uncompiled(self.policy), self._normalization()
        if not isinstance(critic, ActionValueCritic):
            raise ValueError('This model\'s critic values only states: use policy.predict_values, or critic="action_value".')
        if self._normalized and normalization.wrapper is None:
            raise ValueError("This model trained under VecNormalize. Load it with that environment to get its action values.")
        observation = prediction.with_traces(policy, observation, state, episode_start)
        model = critic.actions(policy)
        return queries.action_values(critic.network, model, policy, normalization, observation, actions, action_masks)

    def pretrain(
        self: SelfReplayLearner, n_updates: int | None = None, tb_log_name: str | None = None, progress_bar: bool = False
    ) -> SelfReplayLearner:
        """
        Train the policy and the critic from the replay alone, without resetting or stepping the environment. The policy
        improves on the logged actions as far as their scatter shows the way.

        :param n_updates: By default the root of the number of steps, and at most 200
        """
        replay, policy = self._filled_replay("pretrain"), uncompiled(self.policy)
        total = pretraining.default_updates(replay) if n_updates is None else COUNT("n_updates", n_updates)
        scaling_of(policy).needs_masks |= replay.rows.masks is not None
        self._normalized = self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs
        if not self._custom_logger:
            self._logger = configure_logger(
                self.verbose, self.tensorboard_log, tb_log_name or f"{type(self).__name__}_pretrain"
            )

        def update() -> Statistics:
            data = pretraining.logged_data(replay, policy, self._normalization(), self._hindsight(), self._rng)
            return self._update(self._find_actor(data.steps), data, self._settings())

        for done in trange(1, total + 1, desc="pretrain", disable=not progress_bar):
            statistics = self._whole_or_not_at_all(update)
            if done == total or (done % REPORT_EVERY == 0 and self.logger.output_formats):
                record(self.logger, statistics, "pretrain")
                record(self.logger, self.compare_with_logs(), "pretrain")
                self.logger.dump(done)
        return self

    def compare_with_logs(self) -> pretraining.LogComparison:
        """How far the policy is from the replay's actions, and the critic's estimate of its return beside the replay's own."""
        replay, critic = self._filled_replay("compare_with_logs"), self._parts.critic
        assert isinstance(critic, ActionValueCritic)
        return pretraining.compare(replay, uncompiled(self.policy), critic, self._normalization(), self.gamma)

    def _filled_replay(self, caller: str) -> Replay:
        self._fill_defaults()
        self._check_settings()
        self._follow_parts()
        self._flush_replay()
        if (replay := self._replay()) is None:
            raise ValueError(f'{caller} needs a replay, and this model keeps none. Build it with critic="action_value".')
        if not replay.size():
            raise ValueError(
                f"{caller} needs steps in the replay. Call replay_buffer.add_episodes or load_replay_buffer first."
            )
        return replay

    def _before_learning(self, progress_bar: bool) -> None:
        """A new policy starts from any steps that it has been given."""
        added = (replay := self._replay()) and replay.size() > replay.summary().n_played
        if added and not self._n_updates and is_untrained(uncompiled(self.policy), "action_net"):
            self.pretrain(progress_bar=progress_bar)
