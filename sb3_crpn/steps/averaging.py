"""
The policy as a moving average of the steps' results, in which much of the jitter from the critic's errors cancels.
Rollouts are played with the last result, so that the critic learns of each step's mistakes at once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_crpn.parts import Part, Settings, stored_or
from sb3_crpn.policies.actor import Actor

# The newest result's share is at least a power of this over their number, since early results are soon out of date
EARLY_UPDATES, EARLY_POWER = 6, 0.8


class Average(NamedTuple):
    """The average so far, and the next result's share in it."""

    parameters: th.Tensor
    share: float


@dataclass
class Averaging(Part):
    """
    :param lead: From the policy's parameters to the last step's result, where the next step starts
    :param anchor: The parameters that it leads from. A tensor that has since been loaded or edited plays as it is.
    :param count: The results so far
    """

    KIND = "averaging"

    lead: th.Tensor | None = None
    anchor: th.Tensor | None = None
    count: int = 0

    def _share(self, settings: Settings) -> float:
        """The next result's. A test of stationarity must be of the policy that the user gets."""
        return (
            max(1 - settings.averaging, (EARLY_UPDATES / (self.count + 1)) ** EARLY_POWER) if settings.epsilon is None else 1.0
        )

    def _lead(self, actor: Actor) -> th.Tensor:
        theta = actor.vector()
        pieces = (each.split(actor.sizes) for each in (stored_or(self.lead, 0 * theta), stored_or(self.anchor, theta), theta))
        return th.cat([lead * th.equal(anchor, own) for lead, anchor, own in zip(*pieces, strict=True)])

    def has_lead(self, settings: Settings) -> bool:
        return self.lead is not None and self._share(settings) < 1

    def latest_weights(self, actor: Actor) -> dict[nn.Parameter, th.Tensor]:
        """Those of the last result."""
        return actor.plus(self._lead(actor))

    def move_to_latest(self, actor: Actor, settings: Settings) -> Average | None:
        """Put the policy at the last result. None means that this update's result is to stand as it is."""
        share, lead = self._share(settings), self._lead(actor)
        self.lead, self.anchor, self.count = None, None, self.count + 1
        if share >= 1:
            return None
        average = Average(actor.vector(), share)
        actor.move(lead)
        return average

    def move_to_average(self, actor: Actor, average: Average) -> None:
        """From the step's result to the new average."""
        self.lead = (1 - average.share) * (actor.vector() - average.parameters)
        actor.move(-self.lead)
        self.anchor = actor.vector()
