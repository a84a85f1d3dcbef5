"""Drawing from the replay, and asking the policy and the critic what they make of those steps now."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.actions.base import ActionModel, Outputs, Visits
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.replay import Replay, Rows
from sb3_crpn.critics.returns import CUT_OFF, STEP, lambda_returns
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import rescale, scaling_of
from sb3_crpn.rollouts.batch import Batch, map_obs, to_tensor
from sb3_crpn.rollouts.rollout import Rollout

SEGMENT = 16  # steps that one return may look ahead
BLOCK = 1024  # rows to prepare at once: few enough to stay in the processor's cache
MAX_NUMBERS = 2**22  # in the observations that are held at once
N_STATES = 512
RECENT_STEPS = 2048
RECENT_SHARE = 0.25


class Examples(NamedTuple):
    """
    Rows for the network to fit.

    :param targets: Two columns, in the rewards' units: the action's lambda-return, and the state's expected value
    :param goes_on: A column: 1 where the next row is the next step
    :param usable: The indices of the rows that have an action and a return
    """

    prepared: PyTorchObs
    ages: th.Tensor
    encoded: th.Tensor
    actions: th.Tensor
    targets: th.Tensor
    goes_on: th.Tensor
    usable: np.ndarray


class _Seen(NamedTuple):
    obs: PyTorchObs
    prepared: PyTorchObs
    actions: th.Tensor
    masks: th.Tensor | None
    distribution: Any
    values: th.Tensor
    traces: th.Tensor


class ReplaySampler:
    """For one update."""

    def __init__(self, replay: Replay, network: QNetwork, actions: ActionModel, actor: Actor, rollout: Rollout, now: Settings):
        self.replay, self.network, self.actions, self.actor, self.now = replay, network, actions, actor, now
        self.as_seen, self.recent = rollout.originals.as_seen, max(RECENT_STEPS, len(rollout.rewards))
        self.masked = bool(scaling_of(actor.policy).needs_masks)
        self.can_end = replay.n_terminals() > 0
        #: The numbers that a prepared observation takes, and the rows that the policy and the critic may take at once
        self.width = 1 if network.looks_up else get_flattened_obs_dim(network.space)
        self.block = min(BLOCK, max(MAX_NUMBERS // max(get_flattened_obs_dim(network.space), actions.n_outputs), 2))

    def _tensor(self, arrays: Any) -> Any:
        return map_obs(lambda x: to_tensor(x, self.actor.policy.device), arrays)

    def _ages(self, count: int, recent_share: float) -> np.ndarray:
        rng, size = self.now.rng, self.replay.size()
        return rng.integers(np.where(rng.random(count) < recent_share, min(self.recent, size), size))

    @th.no_grad()
    def _look_at(self, rows: Rows) -> _Seen:
        obs, actions, masks = self._tensor(self.as_seen(rows.obs)), self._tensor(rows.actions), None
        known = th.ones(len(actions), dtype=th.bool, device=actions.device)
        if self.masked and rows.masks is not None:
            known = self._tensor(rows.masks.any(1))
            masks = self._tensor(rows.masks) | ~known[:, None]
        distribution = self.actor.distribution(obs, actions if self.actor.policy.action_space.shape else actions[:, 0], masks)
        prepared, moments = self.network.prepare(self._tensor(rows.obs)), self.network.values
        values, traces = self.actions.appraise(self.network.at(prepared), distribution, actions, known, self.can_end, self.now)
        values = rescale(moments.mean, moments.std * (moments.count > 0), values)  # an untrained network adds nothing
        return _Seen(obs, prepared, actions, masks, distribution, values, traces)

    def states(self) -> tuple[Batch, Outputs, np.ndarray, Visits | None]:
        """Where the policy is to be improved, the critic there, those states' values, and what was done in them before."""
        rows = self.replay.at(self._ages(min(N_STATES, self.block), recent_share=0.5))
        if self.masked and rows.masks is not None:
            known = np.flatnonzero(rows.masks.any(1))
            rows = rows.take(known) if len(known) > 1 else self.replay.at(np.ones(2, dtype=int))
        seen, count = self._look_at(rows), len(rows.kinds)
        drawn, at_states = self.actions.draw(seen.distribution, self.now.rng), self.network.at(seen.prepared)
        outputs = at_states if self.network.values.std > 0 else lambda actions: 0 * at_states(actions)
        return (
            Batch(seen.obs, drawn, np.ones(count, dtype=bool), np.zeros(count), seen.masks),
            outputs,
            seen.values.cpu().numpy(),
            self._visits(rows),
        )

    def _visits(self, rows: Rows) -> Visits | None:
        if not isinstance(self.network.space, spaces.Discrete):
            return None
        past = np.flatnonzero(self.replay.rows.kinds[: self.replay.size()] != CUT_OFF)
        return np.ravel(rows.obs), np.ravel(self.replay.rows.obs[past]), self.replay.rows.actions[past]

    @th.no_grad()
    def examples(self, count: int, ceiling: float) -> Examples:
        """About ``count``, from segments of episodes. Rewards count for at most ``ceiling``."""
        ages = self._ages(math.ceil(count / SEGMENT), RECENT_SHARE)[:, None] + np.arange(SEGMENT - 1, -2, -1)
        blocks = []
        for block in np.array_split(ages.ravel(), max(round(ages.size / self.block), 1)):
            seen = self._look_at(rows := self.replay.at(block))
            blocks.append(
                (seen.prepared, seen.actions, seen.values, seen.traces, self._tensor(rows.rewards), self._tensor(rows.kinds))
            )
        prepared, actions, *columns = (map_obs(lambda *parts: th.cat(parts), *field) for field in zip(*blocks, strict=True))
        values, traces, rewards, kinds = (column.cpu().numpy().astype(float).reshape(ages.shape) for column in columns)
        returns = lambda_returns(rewards.clip(-ceiling, ceiling), values, kinds, self.now.gamma, self.now.gae_lambda * traces)
        targets = np.stack([np.column_stack([returns, values[:, -1]]), values], axis=2).reshape(-1, 2)
        has_return = np.arange(SEGMENT + 1) < SEGMENT
        goes_on, usable = (
            self._tensor(1.0 * ((kinds == STEP) & has_return).reshape(-1, 1)),
            np.flatnonzero((kinds != CUT_OFF) & has_return),
        )
        ages = ages.reshape(-1, 1) % self.replay.size() / self.replay.size()
        return Examples(
            prepared, self._tensor(ages), self.actions.encode(actions), actions, self._tensor(targets), goes_on, usable
        )
