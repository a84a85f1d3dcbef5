"""Policy evaluation: fitting ``Q(s, a)`` to lambda-returns from the replay, whatever the rewards are."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_crpn.critics import fitting, scale
from sb3_crpn.critics.heads import Examples
from sb3_crpn.critics.q_network import QNetwork
from sb3_crpn.critics.sampling import MAX_NUMBERS, ReplaySampler, Seen
from sb3_crpn.critics.soap import Soap
from sb3_crpn.parts import Part
from sb3_crpn.policies.actor import portable_kernels
from sb3_crpn.replay.store import Segments

ROUND = 8192  # samples between fresh targets
PASSES = 2  # over each round's examples
PROBED_ROWS = 1024
ERROR_MOVE = 0.1  # in one update


class Lesson(NamedTuple):
    """
    What one update fits.

    :param rewards: Gives one for each row of some segments
    :param new: The id of the first step that has not been fitted yet
    """

    rewards: Callable[[Segments, Seen], np.ndarray]
    gamma: float
    gae_lambda: float
    learning_rate: float
    n_samples: int
    batch_size: int
    new: int


@dataclass
class QFit(Part):
    """
    Peng's Q(lambda), with one network and no target network.

    :param error: A running median of its squared error on steps that it has not been fitted to, in standardized units
    """

    KIND = "action values"

    network: QNetwork
    optimizer: Soap
    error: float = 0.0

    def fit(self, sampler: ReplaySampler, lesson: Lesson) -> float:
        """In rounds, each with fresh targets. Gives the last one's mean squared error."""
        size = lesson.batch_size
        n_rounds = math.ceil(lesson.n_samples / max(min(ROUND, MAX_NUMBERS // sampler.width), size))
        per_round = max(lesson.n_samples // n_rounds, size)
        n_batches, loss = round(per_round / size), 0.0
        with portable_kernels(self.network):
            for _ in range(n_rounds):
                if found := self._examples(sampler, sampler.segments(max(per_round // PASSES, size)), lesson):
                    examples, steps = found
                    order = np.concatenate([sampler.rng.permutation(steps) for _ in range(min(PASSES, n_batches))])
                    loss = fitting.fit(
                        self.network, self.optimizer, examples, sampler.tensor(order), n_batches, lesson.learning_rate
                    )
                lesson = lesson._replace(new=sampler.replay.end)
        return loss

    @th.no_grad()
    def _examples(self, sampler: ReplaySampler, segments: Segments, lesson: Lesson) -> tuple[Examples, np.ndarray] | None:
        """
        And the places of the steps among their rows, unless all returns have been equal so far. The values' level and unit
        follow the returns first, and the error on new steps is measured.
        """
        network, values = self.network, self.network.values
        seen, steps = sampler.look_at(segments), np.flatnonzero(segments.is_step)
        segments = segments._replace(rewards=lesson.rewards(segments, seen))
        found = sampler.returns(segments, seen, lesson.gamma, lesson.gae_lambda)

        if values.count and values.std:
            examples = sampler.examples(segments, seen, found)
            rows = sampler.rng.permutation(steps)[:PROBED_ROWS]
            errors = fitting.errors_of(network, examples.at(sampler.tensor(rows)))
            shift = scale.level_shift(errors, sampler.tensor(found.reach[rows, None]), float(values.std))
            if len(new := steps[segments.ids[steps] >= lesson.new][:PROBED_ROWS]) > 1:
                error = min(float(fitting.errors_of(network, examples.at(sampler.tensor(new))).each.var()), 1.0)
                self.error += min(max(error - self.error, -ERROR_MOVE), ERROR_MOVE)
        else:  # the same, for a network that gives one value everywhere
            shift = (found.returns - found.state_values)[steps].mean() / max(1 - found.reach[steps].mean(), 1e-3)
        values.mean += shift
        found = found._replace(returns=found.returns + shift * found.reach, state_values=found.state_values + shift)
        scale.follow_returns(network, found.returns[steps], found.returns[steps[segments.ids[steps] >= sampler.recent[0]]])
        return (sampler.examples(segments, seen, found), steps) if values.std else None
