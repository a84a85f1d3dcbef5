"""Drawing from the replay, and asking the policy and the critic what they make of those steps now."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.actions.base import ActionModel, Outputs, Visits
from sb3_crpn.critics import targets
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.fitting import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import rescale, scaling_of
from sb3_crpn.policies.shapes import flat_size
from sb3_crpn.replay.buffer import as_masks
from sb3_crpn.replay.store import Rows
from sb3_crpn.rollouts.batch import Batch, map_obs, to_tensor

SEGMENT = 16  # steps that one return may look ahead
BLOCK = 1024  # rows to prepare at once: few enough to stay in the processor's cache
MAX_NUMBERS = 2**22  # in the observations that are held at once
MAX_VISITS = 2**18
N_STATES = 512
RECENT_STEPS = 2048
RECENT_SHARE = 0.25


class _Seen(NamedTuple):
    """The values are in the rewards' units."""

    states: Any
    actions: th.Tensor
    values: th.Tensor
    corrections: th.Tensor


class ReplaySampler:
    """For one update."""

    def __init__(self, data: Data, network: QNetwork, actions: ActionModel, actor: Actor, rng: np.random.Generator):
        assert data.replay is not None
        self.replay, self.network, self.actions, self.actor, self.rng = data.replay, network, actions, actor, rng
        self.normalization, self.recent = data.normalization, max(RECENT_STEPS, 2 * len(data.rollout.rewards))
        self.masked = scaling_of(actor.policy).needs_masks
        self.ending = self.replay.summary().ending
        #: The numbers that a prepared observation takes, and the rows that the policy and the critic may take at once
        self.width = 1 if network.looks_up else flat_size(network.space)
        self.block = min(BLOCK, max(MAX_NUMBERS // max(flat_size(network.space), actions.n_outputs), 2))

    def _tensor(self, arrays: Any) -> Any:
        return map_obs(lambda x: to_tensor(x, self.actor.policy.device), arrays)

    def _both_views(self, obs: Any) -> tuple[PyTorchObs, PyTorchObs]:
        """The policy's, and the critic's."""
        own, seen = self._tensor(obs), self.normalization.to_policy(obs)
        return own if seen is obs else self._tensor(seen), self.network.prepare(own)

    def _masks(self, rows: Rows) -> np.ndarray:
        return np.zeros((len(rows.gaps), self.actions.n_outputs - 2), dtype=bool) if rows.masks is None else rows.masks

    def _distribution(self, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None) -> Any:
        return self.actor.distribution(obs, actions if self.replay.action_space.shape else actions[:, 0], masks)

    @th.no_grad()
    def _look_at(self, ids: np.ndarray) -> _Seen:
        """
        Where a step's mask is not known, its action is the only one that is known to be legal. Where there is no action
        either, the state's own fitted value stands in, so that no illegal action counts.
        """
        rows, masks, moments = self.replay.at(ids), None, self.network.values
        (obs, states), actions = self._both_views(rows.obs), self._tensor(rows.actions).float()
        if self.masked:
            known = np.any(self._masks(rows), axis=1)
            masks = self._tensor(np.where(known[:, None], self._masks(rows), as_masks(self.replay.action_space, rows.actions)))
        outputs, distribution = self.network.at(states), self._distribution(obs, actions, masks)
        values, corrections = self.actions.state_values(outputs, distribution, actions, self.ending, self.rng)
        if self.masked and (unknown := ~known & (rows.gaps == 0)).any():
            values = th.where(self._tensor(unknown), outputs(self.actions.encode(actions))[:, -1], values)
        values = rescale(moments.mean, moments.std * (moments.count > 0), values)  # an untrained network adds nothing
        return _Seen(states, actions, values, corrections)

    def draw_states(self) -> np.ndarray:
        return self.replay.draw(min(N_STATES, self.block), self.rng, self.recent, recent_share=0.5)

    def state_values(self, ids: np.ndarray) -> tuple[PyTorchObs, np.ndarray]:
        """Those states as the policy sees them, and their values in the units of the rewards that it is given."""
        obs = self._tensor(self.normalization.to_policy(self.replay.observations(ids)))
        return obs, self._look_at(ids).values.cpu().numpy() / self.normalization.reward_unit

    def states(self, ids: np.ndarray) -> tuple[Batch, Any, Outputs, Visits | None]:
        """
        Those states with new actions, the policy's distribution and the critic there, and what was done in them before.
        Where a mask is not known, the policy is taught to rank all actions.
        """
        rows, masks = self.replay.at(ids), None
        if self.masked:
            masks = self._tensor(self._masks(rows) | ~self._masks(rows).any(1, keepdims=True))
        obs, states = self._both_views(rows.obs)
        distribution, at_states = self._distribution(obs, self._tensor(rows.actions).float(), masks), self.network.at(states)
        with th.no_grad():
            drawn = self.actions.draw(distribution, self.rng)
        outputs = at_states if self.network.values.std > 0 else lambda actions: 0 * at_states(actions)
        steps = Batch(obs, drawn, np.ones(len(ids), dtype=bool), np.zeros(len(ids)), masks)
        return steps, distribution, outputs, self._visits(rows)

    def _visits(self, rows: Rows) -> Visits | None:
        if not isinstance(self.network.space, spaces.Discrete):
            return None
        past = self.replay.at(self.replay.steps(recent=MAX_VISITS))
        return np.ravel(rows.obs), np.ravel(past.obs), past.actions

    @th.no_grad()
    def examples(self, count: int, gamma: float, gae_lambda: float, reward_limit: float) -> tuple[Examples, np.ndarray]:
        """
        About ``count`` steps, and the places of those among the rows. The returns are in the rewards' units, as is a
        state's value if it is the first of the extras.
        """
        replay, network, rng = self.replay, self.network, self.rng
        ids, is_step = replay.segments(replay.draw(count, rng, self.recent, RECENT_SHARE), SEGMENT, rng)
        blocks = [self._look_at(block) for block in np.array_split(ids, max(round(len(ids) / self.block), 1))]
        seen = _Seen(*(map_obs(lambda *parts: th.cat(parts), *field) for field in zip(*blocks, strict=True)))
        rewards, terminated = replay.outcomes(ids)
        goes_on = is_step & ~terminated
        values, corrections = (each.cpu().numpy().astype(float) for each in (seen.values, seen.corrections))
        rewards = rewards.astype(float).clip(-reward_limit, reward_limit)
        returns = targets.lambda_returns(rewards, values, gamma * goes_on, gae_lambda * corrections * is_step)
        staleness = self._tensor((replay.end - 1 - ids[:, None]) / (replay.end - replay.first))
        extras = seen.values[:, None] if self.actions.n_outputs > 1 else staleness[:, :0]
        weights = th.ones_like(extras)
        if network.change_head is not None:
            linked = self._tensor(1.0 * goes_on[:, None])
            extras = targets.changes(seen.states, linked, network.directions)
            weights = (linked / extras.shape[1]).expand_as(extras)
        inputs = th.cat([staleness, self.actions.encode(seen.actions)], 1)
        columns = self.actions.columns(seen.actions)
        return Examples(seen.states, inputs, columns, self._tensor(returns[:, None]), extras, weights), np.flatnonzero(is_step)
