"""The scout: other weights for the policy, which seek rare states and know nothing of the rewards."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch as th

from sb3_crpn.actions.base import Exploring
from sb3_crpn.actions.noise import NewtonNoise
from sb3_crpn.critics.action_value import ActionValueCritic
from sb3_crpn.critics.base import Data, Signal
from sb3_crpn.critics.q_fit import Lesson
from sb3_crpn.critics.sampling import ReplaySampler, Seen
from sb3_crpn.estimators import pathwise
from sb3_crpn.parts import Settings
from sb3_crpn.policies.actor import Actor
from sb3_crpn.replay.persistence import lasting
from sb3_crpn.replay.store import Segments
from sb3_crpn.steps.divergence import KLMeter
from sb3_crpn.steps.norms import FisherNorm
from sb3_crpn.steps.rules import Bounds, CubicRule
from sb3_crpn.steps.smoothing import Smoothing

GAMMA = 0.98
N_REFERENCES = 256
BANDWIDTH = 0.05  # of the mean squared distance between states
MAX_NOVELTY = 8.0  # deviations
MAX_KL = 0.2  # of its step
WORK = 0.5  # of the task's critic's


class Scout:
    """
    It learns as the policy does, from a critic of its own.

    :ivar theta: Its values of the actor's parameters
    """

    def __init__(self, actor: Actor, critic: ActionValueCritic):
        self.theta, self._values, self._rule = actor.vector(), critic.blank(actor.policy), CubicRule()
        self._actions, self._noise = critic.actions(actor.policy), NewtonNoise(max_noise=critic.noise.max_noise)

    def weights(self, actor: Actor) -> dict[th.nn.Parameter, th.Tensor]:
        return actor.plus(self.theta - actor.vector())

    def update(self, data: Data, actor: Actor, settings: Settings) -> None:
        data = data._replace(hindsight=None, searching=1.0)  # novelty is judged afresh, so no step is old
        settings = replace(settings, hessian=None, solver="auto", epsilon=None)
        sampler = ReplaySampler(data, self._values.network, self._actions, actor, settings.rng)
        sample = sampler.replay.observations(sampler.replay.draw(sampler.n_states, settings.rng))
        if settings.normalize_observations or sampler.network.extractor is None:
            sampler.network.observe(sample, sample)
        n_samples = int(WORK * settings.n_critic_updates * len(data.steps))
        learning = GAMMA, settings.gae_lambda, settings.learning_rate, n_samples, settings.batch_size
        with actor.moved(self.theta - actor.vector()):
            self._values.fit(sampler, Lesson(partial(_rewards, sampler), *learning, sampler.replay.end))
            states = sampler.states()
            exploring = Exploring(sampler.replay.size(), 0.0, 1.0, self._noise)
            local = self._actions.local_model(states.outputs, states.distribution, exploring, settings)
            estimate = pathwise.estimate(actor, Signal(states.steps, 0.0, local=local), data, settings)
            coordinates = FisherNorm().coordinates(actor, estimate, settings)
            model, _ = Smoothing().model(estimate, coordinates, settings)
            bounds = Bounds(settings.alpha, MAX_KL)
            meter = KLMeter(actor, states.steps)
            self.theta = self.theta + self._rule.propose(model, coordinates, bounds, meter, estimate.accuracy, settings).step


def _rewards(sampler: ReplaySampler, segments: Segments, seen: Seen) -> np.ndarray:
    """The novelty of each row's next state. Features count as far as they last, so noise is never new."""
    points, steps = sampler.network.points(seen.states), sampler.tensor(np.flatnonzero(segments.goes_on))
    if len(steps):
        weights = lasting(points[steps], points[steps + 1])
        points = points * (weights / (weights.max() + 1e-30))
    references = points[sampler.tensor(sampler.rng.integers(len(points), size=N_REFERENCES))]
    return np.roll(novelty(points, references).cpu().double().numpy(), -1) * segments.goes_on


def novelty(points: th.Tensor, references: th.Tensor) -> th.Tensor:
    """Minus the logarithm of the references' density at each of the (n, width) points, in deviations over the least: (n,)."""
    points, references = points - references.mean(0), references - references.mean(0)
    squares = th.addmm(references.square().sum(1), points, references.T, alpha=-2).add_(points.square().sum(1, keepdim=True))
    rarity = squares.mul_(-1 / (BANDWIDTH * squares.mean() + 1e-30)).clamp_(min=-60).logsumexp(1).neg_()
    return ((rarity - rarity.min()) / (rarity.std(correction=0) + 1e-3)).clamp_(max=MAX_NOVELTY)
