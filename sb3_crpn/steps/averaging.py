"""The policy as a moving average of the steps' results, in which much of the jitter from the critic's errors cancels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch as th

from sb3_crpn.parts import Part, Settings, recalled
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch
from sb3_crpn.steps.divergence import KLMeter

EARLY_UPDATES = 6  # the newest result's share is at least this over their number, so that the first ones are soon forgotten
MAX_TRIES = 6


@dataclass
class Averaging(Part):
    """
    :param lead: From the policy's parameters to the last step's result, where the next step starts
    :param count: The results so far
    """

    lead: th.Tensor | None = None
    count: int = 0

    def go_ahead(self, actor: Actor, steps: Batch, now: Settings) -> Callable[[float, float], float]:
        """
        Put the policy at the last result. After the step, call what this returns with the step's divergence and its
        limit: that leaves the policy at the new average, and gives the divergence from the old one.
        """
        self.count += 1
        share, lead, self.lead = max(1 - now.averaging, EARLY_UPDATES / self.count), self.lead, None
        if share >= 1 or now.epsilon is not None:  # a test of stationarity must be of the policy that the user gets
            return lambda kl, limit: kl
        start, meter = actor.vector(), KLMeter(actor, steps)
        actor.move(recalled(lead, default=th.zeros_like(start)))

        def fall_back(kl: float, limit: float) -> float:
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

        return fall_back
