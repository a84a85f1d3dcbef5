"""Drawing from the replay, and asking the policy and the critic what they make of those steps now."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.actions.base import ActionModel, Outputs
from sb3_crpn.critics import targets
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.fitting import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import rescale, scaling_of
from sb3_crpn.policies.shapes import flat_size
from sb3_crpn.replay.buffer import as_masks
from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.visits import choice_counts
from sb3_crpn.rollouts.batch import Batch, map_obs, to_tensor

SEGMENT = 16  # steps that one return may look ahead
SHORT_GAMMA = 0.95
BLOCK = 1024  # rows to prepare at once: few enough to stay in the processor's cache
MAX_NUMBERS = 2**22  # in the observations that are held at once
N_STATES = 1024
N_REFERENCES = 256
RECENT_STEPS = 2048
RECENT_SHARE = 1 / 3
CANDIDATES = 3  # for each step that is relabelled
HINDSIGHT_SHARE = 0.75
HINDSIGHT_SEGMENT = 4  # the actions that follow were meant for another goal


class _Seen(NamedTuple):
    """The values are (n, horizons), in the rewards' units."""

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
        self.hindsight, self.relabelled_share = data.hindsight, 0.0 if data.hindsight is None else HINDSIGHT_SHARE
        self.ending = self.replay.summary().ending
        #: The numbers that a prepared observation takes, and the rows that the policy and the critic may take at once
        self.width = 1 if network.looks_up else flat_size(network.space)
        self.block = min(BLOCK, max(MAX_NUMBERS // max(flat_size(network.space), actions.n_outputs), 2))
        self.n_states = min(N_STATES, self.block, max(4 * self.replay.summary().size, 64))

    def _tensor(self, arrays: Any) -> Any:
        return map_obs(lambda x: to_tensor(x, self.actor.policy.device), arrays)

    def _rows(self, ids: np.ndarray, goals: np.ndarray) -> Rows:
        """``goals`` are those of ``Hindsight``, or negative for a row's own."""
        rows = self.replay.at(ids)
        return rows if self.hindsight is None else rows._replace(obs=self.hindsight.relabelled(rows.obs, goals))

    def _both_views(self, obs: Any) -> tuple[PyTorchObs, PyTorchObs]:
        """The policy's, and the critic's."""
        own, seen = self._tensor(obs), self.normalization.to_policy(obs)
        return own if seen is obs else self._tensor(seen), self.network.prepare(own)

    def _masks(self, rows: Rows) -> np.ndarray:
        return np.zeros((len(rows.gaps), self.actions.n_outputs - 2), dtype=bool) if rows.masks is None else rows.masks

    def _distribution(self, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None) -> Any:
        return self.actor.distribution(obs, actions if self.replay.action_space.shape else actions[:, 0], masks)

    @th.no_grad()
    def _look_at(self, rows: Rows) -> _Seen:
        """
        Where a step's mask is not known, its action is the only one that is known to be legal. Where there is no action
        either, the state's own fitted value stands in, so that no illegal action counts.
        """
        masks, scales = None, self.network.scales()
        (obs, states), actions = self._both_views(rows.obs), self._tensor(rows.actions).float()
        if self.masked:
            known = np.any(self._masks(rows), axis=1)
            masks = self._tensor(np.where(known[:, None], self._masks(rows), as_masks(self.replay.action_space, rows.actions)))
        outputs, distribution = self.network.at(states), self._distribution(obs, actions, masks)
        values, corrections = self.actions.state_values(outputs, distribution, actions, self.ending, self.rng)
        if self.masked and (unknown := ~known & (rows.gaps == 0)).any():
            values = th.where(self._tensor(unknown[:, None]), outputs(self.actions.encode(actions))[:, -1:], values)
        # An untrained network adds nothing
        columns = [rescale(own.mean, own.std * (own.count > 0), each) for own, each in zip(scales, values.T, strict=True)]
        return _Seen(states, actions, th.stack(columns, 1), corrections)

    def _draw(self, count: int) -> np.ndarray:
        return self.replay.draw(count, self.rng, self.recent, RECENT_SHARE)

    def state_values(self) -> tuple[PyTorchObs, np.ndarray]:
        """Some states as the policy sees them, and their values in the units of the rewards that it is given."""
        rows = self.replay.at(self._draw(self.n_states // 2))
        obs = self._tensor(self.normalization.to_policy(rows.obs))
        return obs, self._look_at(rows).values[:, 0].cpu().numpy() / self.normalization.reward_unit

    def states(self) -> tuple[Batch, Any, Outputs, th.Tensor | None]:
        """
        Some states with new actions, the policy's distribution and the critic there, and what was chosen there before.
        Where a mask is not known, the policy is taught to rank all actions.
        """
        ids = self._draw(self.n_states)
        goals = np.full(len(ids), -1)
        if self.hindsight is not None and (chosen := self.rng.random(len(ids)) < self.relabelled_share).any():
            ids[chosen] = self.hindsight.eventful(self._draw(CANDIDATES * len(ids)), int(chosen.sum()), self.rng)
            goals[chosen] = self.hindsight.later_goals(ids[chosen], self.rng)
        rows, masks = self._rows(ids, goals), None
        if self.masked:
            masks = self._tensor(self._masks(rows) | ~self._masks(rows).any(1, keepdims=True))
        obs, states = self._both_views(rows.obs)
        distribution, at_states = self._distribution(obs, self._tensor(rows.actions).float(), masks), self.network.at(states)
        with th.no_grad():
            drawn = self.actions.draw(distribution, self.rng)
        steps = Batch(obs, drawn, np.ones(len(ids), dtype=bool), np.zeros(len(ids)), masks)
        has_choices = self.actions.n_outputs > 1
        visits = self._tensor(choice_counts(self.replay, ids) * (goals < 0)[:, None]).float() if has_choices else None
        return steps, distribution, at_states, visits

    def _runs(self, count: int) -> list[np.ndarray]:
        """About ``count`` steps in runs. Each row's id and goal, whether it is a step, its reward and termination."""
        n_relabelled = int(self.relabelled_share * count)
        ids, is_step = self.replay.segments(self._draw(count - n_relabelled), SEGMENT, self.rng)
        played = [ids, np.full(len(ids), -1), is_step, *self.replay.outcomes(ids)]
        if self.hindsight is None or not n_relabelled:
            return played
        drawn = self.hindsight.eventful(self._draw(CANDIDATES * count), n_relabelled, self.rng)
        ids, is_step = self.replay.segments(drawn, HINDSIGHT_SEGMENT, self.rng, past_terminations=True)
        starts = np.append(True, ~is_step[:-1])
        goals = self.hindsight.later_goals(ids[starts], self.rng)[starts.cumsum() - 1]
        rewards, terminated = self.replay.outcomes(ids)
        rewards[is_step], terminated[is_step] = self.hindsight.outcomes(ids[is_step], goals[is_step])
        return [np.append(*pair) for pair in zip(played, [ids, goals, is_step, rewards, terminated], strict=True)]

    @th.no_grad()
    def examples(
        self, count: int, gamma: float, gae_lambda: float, reward_limit: float, bonus: float = 0.0
    ) -> tuple[Examples, np.ndarray, th.Tensor]:
        """
        About ``count`` steps, the places of those among the rows, and how far each return moves with a constant in all values.
        The returns are in the rewards' units, as is the last of the extras: a choice's state's value, or else the short
        horizon's return. A step is paid ``bonus`` times the novelty of where it leads.
        """
        replay, network, rng = self.replay, self.network, self.rng
        ids, goals, is_step, rewards, terminated = self._runs(count)
        parts = np.array_split(np.arange(len(ids)), max(round(len(ids) / self.block), 1))
        blocks = [self._look_at(self._rows(ids[part], goals[part])) for part in parts]
        seen = _Seen(*(map_obs(lambda *parts: th.cat(parts), *field) for field in zip(*blocks, strict=True)))
        goes_on = is_step & ~terminated
        values, corrections = (each.cpu().numpy().astype(float) for each in (seen.values, seen.corrections))
        rewards = rewards.astype(float).clip(-reward_limit, reward_limit)
        if bonus:
            narrow = network.extractor is None and not network.looks_up and self.width <= network.layers[0]
            points = seen.states if narrow else network.at(seen.states).sums
            rarity = targets.novelty(points, points[self._tensor(rng.integers(len(ids), size=N_REFERENCES))])
            rewards += bonus * goes_on * np.roll(rarity.cpu().numpy(), -1)
        traces = gamma * goes_on, gae_lambda * corrections * is_step
        returns = self._tensor(targets.lambda_returns(rewards, values[:, 0], *traces)[:, None])
        reach = self._tensor(targets.lambda_returns(0 * rewards, np.ones_like(rewards), *traces)[:, None])
        staleness = (replay.end - 1 - ids) / (replay.end - replay.current)
        if self.hindsight is not None:  # as older steps, they teach the critic but are outvoted where played ones differ
            staleness += self.hindsight.doubt() * (goals >= 0)
        staleness = self._tensor(staleness[:, None])
        extras = seen.values
        if network.short_head is not None:
            short = targets.lambda_returns(rewards, values[:, 1], min(SHORT_GAMMA, gamma) * goes_on, traces[1])
            extras = self._tensor(short[:, None])
        weights = th.full_like(extras, 1 if network.short_head is None else 1 - self.ending)
        if network.change_head is not None:
            linked = self._tensor(1.0 * goes_on[:, None])
            changes = targets.changes(seen.states, linked, network.directions)
            extras, weights = (
                th.cat([changes, extras], 1),
                th.cat([(linked / changes.shape[1]).expand_as(changes), weights], 1),
            )
        inputs = th.cat([staleness, self.actions.encode(seen.actions)], 1)
        columns = self.actions.columns(seen.actions)
        return Examples(seen.states, inputs, columns, returns, extras, weights), np.flatnonzero(is_step), reach
