"""What holds for one update."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UpdateSchedule:
    """
    The critic works it out from the settings and from what it has seen. The first three are logged.

    :param gamma: The discount factor
    :param kl_limit: Infinite if alpha is fixed
    :param learning_rate: The critic's, at the start of its fit
    :param warmth: From 0 to 1, how far the critic has warmed up
    :param prior_skill: From 0 to 1, how much the policy knew before the critic. Its units and its noise stay as far as that.
    :param novelty: The bonus for reaching a rare state, in units of what a step typically gains
    """

    gamma: float
    kl_limit: float
    learning_rate: float
    warmth: float = 1.0
    prior_skill: float = 0.0
    novelty: float = 0.0
