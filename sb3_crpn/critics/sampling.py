"""Drawing from the replay, and asking the policy and the critic what they make of those steps now."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_crpn.actions.base import ActionModel, Outputs
from sb3_crpn.actions.crowding import by_count
from sb3_crpn.critics import heads, targets
from sb3_crpn.critics.base import Data
from sb3_crpn.critics.heads import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import scaling_of
from sb3_crpn.policies.shapes import as_masks, choice_sizes, flat_size
from sb3_crpn.replay.clocks import Clocks
from sb3_crpn.replay.ring import Rows
from sb3_crpn.replay.store import Segments
from sb3_crpn.rollouts.batch import Batch, map_obs, to_tensor

SEGMENT = 16  # steps that one return may look ahead
BLOCK = 1024  # rows to prepare at once: few enough to stay in the processor's cache
MAX_NUMBERS = 2**22  # in the observations that are held at once
N_STATES = 1024
RECENT_STEPS, RECENT_SHARE = 1024, 0.5  # the latter of the samples


class Seen(NamedTuple):
    """
    What the policy and the critic make of some rows.

    :param values: Of the states, standardized, by the name of each head that has a discount
    :param corrections: The factors of lambda
    """

    states: Any
    actions: th.Tensor
    values: dict[str, th.Tensor]
    corrections: th.Tensor


class Returns(NamedTuple):
    """
    For each row of some segments, in the rewards' units.

    :param reach: How far each return moves with a constant in all values
    """

    returns: np.ndarray
    reach: np.ndarray
    state_values: np.ndarray
    traces: np.ndarray
    gamma: float


class States(NamedTuple):
    """
    Where the policy is to be improved: states with new actions, and the policy's distribution and the critic there.

    :param played: The actions that the replay has for them
    """

    steps: Batch
    distribution: Any
    outputs: Outputs
    played: th.Tensor


class ReplaySampler:
    """For one update."""

    def __init__(self, data: Data, network: QNetwork, actions: ActionModel, actor: Actor, rng: np.random.Generator):
        assert data.replay is not None
        self.replay, self.network, self.actions, self.actor, self.rng = data.replay, network, actions, actor, rng
        self.normalization = data.normalization
        timeless = data.searching if data.logged is None else 1.0
        n_rows = max(RECENT_STEPS, 2 * len(data.steps), int(timeless * (self.replay.end - self.replay.first)))
        #: The steps that show where the policy now plays. They are drawn more often, and ages count back from the first.
        self.recent = self.replay.latest(n_rows)
        self._clocks = Clocks(self.replay, self.recent)
        self.masked, self.hindsight = scaling_of(actor.policy).needs_masks, data.hindsight
        #: The numbers that a prepared observation takes, and the rows that the policy and the critic may take at once
        self.width = 1 if network.looks_up else flat_size(network.space)
        self.block = min(BLOCK, max(MAX_NUMBERS // max(flat_size(network.space), actions.n_outputs), 2))
        self.n_states = min(N_STATES, self.block, max(4 * self.replay.size(), 64))

    def tensor(self, arrays: Any) -> Any:
        return map_obs(lambda x: to_tensor(x, self.actor.policy.device), arrays)

    def _draw(self, count: int) -> np.ndarray:
        return self.replay.draw(count, self.rng, self.replay.end - int(self.recent[0]), RECENT_SHARE)

    def _rows(self, ids: np.ndarray, goals: np.ndarray) -> Rows:
        rows = self.replay.at(ids)
        rows = rows._replace(obs=self._clocks.rewound(rows))
        if self.masked and rows.masks is None:
            rows = rows._replace(masks=np.zeros((len(ids), sum(choice_sizes(self.replay.action_space))), dtype=bool))
        return rows if self.hindsight is None else rows._replace(obs=self.hindsight.relabelled(rows.obs, goals))

    def _both_views(self, obs: Any) -> tuple[PyTorchObs, PyTorchObs]:
        """The policy's, and the critic's."""
        own, seen = self.tensor(obs), self.normalization.to_policy(obs)
        return own if seen is obs else self.tensor(seen), self.network.prepare(own)

    def _distribution(self, obs: PyTorchObs, actions: th.Tensor, masks: th.Tensor | None) -> Any:
        return self.actor.distribution(obs, actions if self.replay.action_space.shape else actions[:, 0], masks)

    @th.no_grad()
    def _look_at(self, rows: Rows) -> Seen:
        """
        Where a step's mask is not known, its action is the only one that is known to be legal. Where there is no action
        either, the state's own fitted value stands in, so that no illegal action counts.
        """
        (obs, states), actions, masks = self._both_views(rows.obs), self.tensor(rows.actions).float(), None
        if self.masked and rows.masks is not None:
            known = np.asarray(rows.masks.any(1))
            masks = self.tensor(np.where(known[:, None], rows.masks, as_masks(self.replay.action_space, rows.actions)))
        outputs, distribution = self.network.at(states), self._distribution(obs, actions, masks)
        values = self.actions.state_values(outputs, distribution, self.rng)
        if masks is not None and (unknown := ~known & (rows.gaps == 0)).any():
            fitted = outputs.heads(self.actions.encode(actions), "state_value")["state_value"][:, 0]
            values["value"] = th.where(self.tensor(unknown), outputs.expanded(fitted), values["value"])
        return Seen(states, actions, values, self.actions.corrections(distribution, actions))

    def state_values(self) -> tuple[PyTorchObs, np.ndarray]:
        """Some states as the policy sees them, and their values in the units of the rewards that it is given."""
        ids = self._draw(self.n_states // 2)
        rows = self._rows(ids, np.full(len(ids), -1))
        values = self.network.in_reward_units(self._look_at(rows).values["value"]) / self.normalization.reward_unit
        return self.tensor(self.normalization.to_policy(rows.obs)), values

    def states(self) -> States:
        """Where a mask is not known, the policy is taught to rank all actions."""
        ids, goals = self._draw(self.n_states), np.full(self.n_states, -1)
        if self.hindsight is not None and (chosen := self.rng.random(len(ids)) < self.hindsight.share).any():
            ids[chosen] = self.hindsight.eventful(self._draw, int(chosen.sum()), self.rng)
            goals[chosen] = self.hindsight.later_goals(ids[chosen], self.rng)
        rows, masks = self._rows(ids, goals), None
        if self.masked and rows.masks is not None:
            masks = self.tensor(rows.masks | ~rows.masks.any(1, keepdims=True))
        obs, states = self._both_views(rows.obs)
        distribution = self._distribution(obs, self.tensor(rows.actions).float(), masks)
        with th.no_grad():
            drawn = self.actions.draw(distribution, self.rng)
        steps = Batch(obs, drawn, np.ones(len(ids), dtype=bool), np.zeros(len(ids)), masks)
        return States(steps, distribution, self.network.at(states), self.tensor(rows.actions).float())

    def segments(self, count: int) -> Segments:
        """Of about ``count`` steps in all."""
        n_relabelled = 0 if self.hindsight is None else int(self.hindsight.share * count)
        played = self.replay.segments(self._draw(count - n_relabelled), SEGMENT, self.rng)
        if self.hindsight is None or not n_relabelled:
            return played
        relabelled = self.hindsight.segments(self._draw, n_relabelled, self.rng)
        return Segments._make(map(np.append, played, relabelled))

    def look_at(self, segments: Segments) -> Seen:
        parts = np.array_split(np.arange(len(segments.ids)), max(round(len(segments.ids) / self.block), 1))
        blocks = [self._look_at(self._rows(segments.ids[part], segments.goals[part])) for part in parts]
        return Seen._make(map_obs(lambda *parts: th.cat(parts), *field) for field in zip(*blocks, strict=True))

    def returns(self, segments: Segments, seen: Seen, gamma: float, gae_lambda: float) -> Returns:
        values = self.network.in_reward_units(seen.values["value"])
        discounts = gamma * segments.goes_on
        traces = gae_lambda * seen.corrections.cpu().numpy().astype(float) * segments.is_step
        returns = targets.lambda_returns(segments.rewards, values, discounts, traces)
        reach = targets.lambda_returns(np.zeros_like(values), np.ones_like(values), discounts, traces)
        return Returns(returns, reach, values, traces, gamma)

    def examples(self, segments: Segments, seen: Seen, returns: Returns) -> Examples:
        """In the units that the values have now."""
        network, replay = self.network, self.replay

        def column(array: np.ndarray) -> th.Tensor:
            return self.tensor(array.astype(float)[:, None])

        def standardized(values: np.ndarray) -> th.Tensor:
            return column(((values - float(network.values.mean)) / float(network.values.std)).clip(-1e9, 1e9))

        found = {}
        if "state_value" in network.heads:
            found["state_value"] = heads.compressed(standardized(returns.state_values), network.value_knee)
        if "short_value" in network.heads:
            rewards = targets.short_rewards(segments, segments.ids >= self.recent[0], float(network.values.mean))
            rewards *= by_count(self.actions.n_inputs, 1.0, 0.0)
            values, discounts = seen.values["short_value"].cpu().numpy().astype(float), targets.SHORT_GAMMA * segments.goes_on
            short = targets.lambda_returns(rewards, values, np.minimum(discounts, returns.gamma), returns.traces)
            found["short_value"] = heads.compressed(column(short.clip(-1e9, 1e9)), network.value_knee)
        ages = column(targets.ages(segments.ids, self.recent[0], replay.end - replay.first))
        inputs, columns = self.actions.encode(seen.actions), self.actions.columns(seen.actions)
        return Examples(seen.states, inputs, columns, standardized(returns.returns), ages, found)
