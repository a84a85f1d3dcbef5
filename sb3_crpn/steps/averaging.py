"""
The policy as a moving average of the steps' results, in which much of the jitter from the critic's errors cancels.
Rollouts are played with the last result, so that the critic learns of each step's mistakes at once.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_crpn.parts import Part, Settings, recalled
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.steps.divergence import KLMeter

EARLY_UPDATES = 6  # the newest result's share is at least this over their number, so that the first ones are soon forgotten
MAX_TRIES = 6


class Departure(NamedTuple):
    """The average so far, a meter of the divergence from it, and the next result's share in the average."""

    start: th.Tensor
    meter: KLMeter
    share: float


@dataclass
class Averaging(Part):
    """
    :param lead: From the policy's parameters to the last step's result, where the next step starts
    :param count: The results so far
    """

    lead: th.Tensor | None = None
    count: int = 0

    def _share(self, now: Settings) -> float:
        """The next result's. A test of stationarity must be of the policy that the user gets."""
        return max(1 - now.averaging, EARLY_UPDATES / (self.count + 1)) if now.epsilon is None else 1.0

    def acting(self, policy: ActorCriticPolicy, now: Settings) -> Callable[[], AbstractContextManager[None]]:
        """Makes contexts in which the policy is the last result."""
        if self.lead is None or self._share(now) >= 1:
            return nullcontext
        actor = Actor.of(policy)
        return partial(actor.holding, actor.plus(recalled(self.lead, default=th.zeros_like(actor.vector()))))

    def go_ahead(self, actor: Actor, steps: Batch, now: Settings) -> Departure | None:
        """Put the policy at the last result. None means that this update's result is to stand as it is."""
        share, lead, self.lead = self._share(now), self.lead, None
        self.count += 1
        if share >= 1:
            return None
        departure = Departure(actor.vector(), KLMeter(actor, steps), share)
        actor.move(recalled(lead, default=th.zeros_like(departure.start)))
        return departure

    def fall_back(self, actor: Actor, departure: Departure, limit: float) -> float:
        """From the step's result to the new average. Gives its divergence from the old one."""
        start, meter, share = departure
        whole = actor.vector() - start
        actor.move(-whole)
        # A limit that has fallen, as when the replay is lost, shortens a lead that was gained under the old one
        for _ in range(MAX_TRIES):
            if (kl := meter.after(share * whole)) < limit:
                actor.move(share * whole)
                self.lead = (1 - share) * whole
                return kl
            whole *= max(0.8 * math.sqrt(limit / kl), 0.01)
        return meter.so_far()
