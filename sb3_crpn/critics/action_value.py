"""The action-value critic: ``Q(s, a)``, fitted to lambda-returns from past rollouts."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance

from sb3_crpn.critics.base import CriticFit, Signal
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.replay import CUT_OFF, STEP, TERMINAL, Replay, Rows
from sb3_crpn.critics.soap import Soap
from sb3_crpn.critics.value import SCALE_RATE, ValueCritic, fit_values, rescale_head
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.policies.scaling import ActionUnits, is_untrained, rescale
from sb3_crpn.rollouts.batch import Batch, chunk_size, map_obs, to_tensor
from sb3_crpn.rollouts.rollout import Rollout
from sb3_crpn.solvers.model import NumericalError

LAMBDA = 0.8
ON_POLICY = 1.5  # the mean squared distance from the policy's mean, in deviations, beyond which lambda falls
SEGMENT = 16  # steps that one return may look ahead
ROUND = 8192  # samples between fresh targets
BLOCK = 1024  # rows to prepare at once: few enough to stay in the processor's cache
MAX_NEW_STEPS = 2048  # a larger rollout earns the critic no more work
RECENT_STEPS = 2048
RECENT_SHARE = 0.25
N_STATES = 1024
WARM_UP_STEPS = 8192
INHERITED_PATIENCE = 8  # times as long, for a policy that has something to lose
MATURE_STEPS = 2**16  # beyond this a rollout is ever less news, so the critic and the policy move more gently
FINAL_RATE = 0.5  # of the learning rate, at the end of each update


@dataclass(frozen=True, kw_only=True)
class ActionValues(Signal):
    """
    Its ``steps`` are states, half of them recent, with actions freshly drawn from the policy. Their weights are unused.

    :param values_at: For some of those states, a function from actions in ``units`` to values of order 1
    :param experience: The steps that the critic has been shown
    """

    values_at: Callable[[slice], Callable[[th.Tensor], th.Tensor]]
    units: ActionUnits
    experience: int = 0


@dataclass
class ActionValueCritic(ValueCritic):
    """
    Peng's Q(lambda), with one network and no target network. It also teaches the policy's value network what it
    knows, which fills the buffer's values and advantages. The replay is saved apart from the model.

    :param inherited: Whether the policy was trained before this critic was
    :param experience: The steps that it has been shown, whether or not the replay still has them
    """

    inherited: bool = False
    experience: int = 0
    network: QNetwork = field(init=False)
    optimizer: Soap = field(init=False)
    _: KW_ONLY
    policy: InitVar[ActorCriticPolicy]
    replay: InitVar[Replay]

    def __post_init__(self, policy: ActorCriticPolicy, replay: Replay) -> None:
        self.network = QNetwork(policy.observation_space, policy.action_space).to(policy.device)
        self.optimizer, self._replay = Soap(self.network), replay

    def assess(self, rollout: Rollout, actor: Actor, now: Settings) -> ActionValues:
        new = Rows.of(rollout)
        self.inherited |= not self.network.values.count and not is_untrained(actor.policy, "action_net")
        self.ceiling = self.ceiling.after(new.rewards[new.kinds != CUT_OFF])
        self._replay.extend(new)
        self.experience += len(rollout.rewards)
        for key, standardizer in self.network.observations.by_key().items():
            standardizer.observe(th.as_tensor(new.obs if key is None else new.obs[key]))
            standardizer.move(standardizer.units(), share=1.0)

        sampler = _Sampler(self._replay, self.network, actor, rollout, now)
        n_samples = now.n_critic_updates * min(len(rollout.rewards), MAX_NEW_STEPS)
        n_rounds = math.ceil(n_samples / max(ROUND, now.batch_size))
        size = self._replay.size()
        rate = now.learning_rate * min(MATURE_STEPS / size, 1.0) ** 0.5
        rates = np.linspace(rate, FINAL_RATE * rate, n_rounds + 1)
        for first, last in pairwise(rates):
            inputs, targets = sampler.examples(max(n_samples // n_rounds, now.batch_size), self.ceiling.limit)
            loss = self._fit(inputs, targets, now, first, last)

        steps, features = sampler.states()
        with th.no_grad():
            values = sampler.values(features, steps.actions).cpu().numpy() / rollout.originals.reward_unit
        fit_values(actor, steps, values, now.learning_rate, epochs=1, size=len(steps) // 4)
        return ActionValues(
            steps,
            spread=float(rollout.steps.weights.std()),
            fit=CriticFit(rate, loss, explained_variance(rollout.values.astype(float), rollout.returns.astype(float))),
            readiness=self._readiness(),
            values_at=lambda part: self.network.at(features[part]) if self.network.values.std > 0 else _flat,
            units=sampler.units,
            experience=self.experience,
        )

    def _readiness(self) -> float:
        size, patience = self._replay.size(), INHERITED_PATIENCE if self.inherited else 1
        filled = max(size / min(patience * WARM_UP_STEPS, self._replay.capacity), 0.1 / patience)
        return min(filled**2, 1.0, 2 * MATURE_STEPS / size)

    def _fit(self, inputs: th.Tensor, targets: th.Tensor, now: Settings, first_rate: float, last_rate: float) -> float:
        """One pass. Gives the mean squared error, in standardized units."""
        network, moments = self.network, self.network.values
        if moments.count and moments.std > 0:
            rescale_head(network.head, moments, targets)
        else:
            moments.update(targets, SCALE_RATE)
        if moments.std == 0:
            return 0.0
        targets, errors = (targets - moments.mean) / moments.std, []
        order = th.as_tensor(now.rng.permutation(len(targets)), device=targets.device)
        batches = order.tensor_split(max(round(len(order) / now.batch_size), 1))
        for index, rate in zip(
            batches, np.linspace(first_rate, last_rate, len(batches), endpoint=False).tolist(), strict=True
        ):
            values = network(inputs.index_select(0, index))
            errors.append(values.detach() - targets[index])
            slopes = errors[-1].clamp(-1, 1) / len(index)  # Huber's loss
            self.optimizer.step(th.autograd.grad(values, self.optimizer.parameters, slopes), rate)
        if not math.isfinite(loss := float(th.cat(errors).square().mean())):
            raise NumericalError("the critic's loss is not finite")
        return loss


def _flat(actions: th.Tensor) -> th.Tensor:
    return 0 * actions.square().sum(1)


class _Revisit(NamedTuple):
    """Past steps as the policy and the critic see them now. ``distances`` is how unlike the policy's the taken actions are."""

    obs: PyTorchObs
    features: th.Tensor
    taken: th.Tensor
    drawn: th.Tensor
    distances: th.Tensor


class _Sampler:
    """Draws from the replay for one update, and asks the policy what it would do there now."""

    def __init__(self, replay: Replay, network: QNetwork, actor: Actor, rollout: Rollout, now: Settings):
        assert isinstance(actor.policy.action_space, spaces.Box)
        self.replay, self.network, self.actor, self.now = replay, network, actor, now
        self.units, self.as_seen = ActionUnits.of(actor.policy), rollout.originals.as_seen
        self.recent = max(RECENT_STEPS, len(rollout.rewards))
        self.block = min(BLOCK, chunk_size(rollout.steps.obs))

    def _tensor(self, arrays: PyTorchObs | np.ndarray) -> th.Tensor:
        return map_obs(lambda x: to_tensor(x, self.actor.policy.device), arrays)

    def _ages(self, count: int, recent_share: float) -> np.ndarray:
        rng, size = self.now.rng, self.replay.size()
        return rng.integers(np.where(rng.random(count) < recent_share, min(self.recent, size), size))

    @th.no_grad()
    def _revisit(self, rows: Rows) -> _Revisit:
        obs, taken = self._tensor(self.as_seen(rows.obs)), self._tensor(rows.actions)
        normal, taken = self.actor.distribution(obs, taken), self.units.clipped(taken)
        noise = self._tensor(self.now.rng.standard_normal(rows.actions.shape, np.float32))
        distances = ((taken - self.units.clipped(normal.loc)) * self.units.radius / normal.scale).square().mean(1)
        return _Revisit(
            obs, self.network.features(self._tensor(rows.obs)), taken, normal.loc + normal.scale * noise, distances
        )

    def values(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """In the rewards' units. A network that is not yet trained counts as zero."""
        moments = self.network.values
        return rescale(moments.mean, moments.std, self.network.at(features)(self.units.clipped(actions))) * (moments.count > 0)

    def states(self) -> tuple[Batch, th.Tensor]:
        seen = self._revisit(self.replay.at(self._ages(N_STATES, recent_share=0.5)))
        return Batch(seen.obs, seen.drawn, np.ones(N_STATES, dtype=bool), np.zeros(N_STATES)), seen.features

    @th.no_grad()
    def examples(self, count: int, ceiling: float) -> tuple[th.Tensor, th.Tensor]:
        """About ``count`` of the network's inputs, from segments of episodes, and their returns."""
        ages = self._ages(math.ceil(count / SEGMENT), RECENT_SHARE)[:, None] + np.arange(SEGMENT - 1, -2, -1)
        n_features, weight = self.network.n_features, self.network.first.weight
        inputs = weight.new_empty(len(ages), SEGMENT, weight.shape[1])
        values, distances, rewards, kinds = np.empty((4, *ages.shape))
        step = max(self.block // SEGMENT, 1)
        for part in (slice(start, start + step) for start in range(0, len(ages), step)):
            rows, shape = self.replay.at(ages[part].ravel()), ages[part].shape
            seen = self._revisit(rows)
            inputs[part, :, :n_features] = seen.features.view(*shape, -1)[:, :-1]
            inputs[part, :, n_features + 1 :] = seen.taken.view(*shape, -1)[:, :-1]
            values[part] = self.values(seen.features, seen.drawn).view(shape).cpu().numpy()
            distances[part] = seen.distances.view(shape).cpu().numpy()
            rewards[part], kinds[part] = rows.rewards.reshape(shape), rows.kinds.reshape(shape)
        inputs[:, :, n_features] = self._tensor(ages[:, :-1] % self.replay.size() / self.replay.size())
        # Long traces hold the values to an older policy's. Where episodes can fail, that is what keeps one critic sober.
        traces = LAMBDA * ON_POLICY / np.maximum(distances * (TERMINAL not in kinds), ON_POLICY)
        returns = lambda_returns(rewards.clip(-ceiling, ceiling), values, kinds, self.now.gamma, traces)
        # A row with no action of its own gives way to the one before it, or after it
        rows_at, columns = (kinds[:, :-1] == CUT_OFF).nonzero()
        neighbours = np.where(columns > 0, columns - 1, 1)
        inputs[rows_at, columns], returns[rows_at, columns] = inputs[rows_at, neighbours], returns[rows_at, neighbours]
        return inputs.flatten(0, 1), self._tensor(returns.ravel())


def lambda_returns(rewards: np.ndarray, values: np.ndarray, kinds: np.ndarray, gamma: float, traces: np.ndarray) -> np.ndarray:
    """``G_t = r_t + gamma (V_t+1 + trace_t+1 (G_t+1 - V_t+1))`` along the second axis, for all but its last place."""
    returns = values.copy()
    for t in reversed(range(rewards.shape[1] - 1)):
        following = values[:, t + 1] + traces[:, t + 1] * (returns[:, t + 1] - values[:, t + 1])
        returns[:, t] = np.select(
            [kinds[:, t] == STEP, kinds[:, t] == TERMINAL], [rewards[:, t] + gamma * following, rewards[:, t]], values[:, t]
        )
    return returns[:, :-1]
