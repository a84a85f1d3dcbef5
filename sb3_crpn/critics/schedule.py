"""How far the action-value critic is trusted, and how fast it learns, in one update."""

from typing import NamedTuple

from sb3_crpn.actions.crowding import by_count
from sb3_crpn.parts import Settings
from sb3_crpn.policies.shapes import n_amounts
from sb3_crpn.replay.persistence import persistence
from sb3_crpn.replay.store import Store

WARM_UP_STEPS = 2048
MATURE_STEPS = 2**16  # beyond this new data changes the critic little, so steps shrink
CLEAR_SHARE = 0.5  # of new returns' variance, explained
MIN_SIGNAL = 0.1
CROWDED_RATE = 0.2  # of the critic's learning rate, with many continuous actions
WIDE_STEPS = 2048  # beyond these, the wide noise of the start fades


class Schedule(NamedTuple):
    """
    :param kl_share: Of ``target_kl``
    :param learning_rate: The critic's, at the start of its fit
    """

    kl_share: float
    learning_rate: float
    gae_lambda: float

    @classmethod
    def of(cls, n_rows: int, replay: Store, experience: int, skill: float, error: float, settings: Settings) -> "Schedule":
        """
        :param n_rows: Those of the replay that it has been fitted to
        :param experience: The played steps that the critic has been shown
        :param skill: From 0 to 1, how much the policy had to lose at the start
        :param error: The critic's squared error on new steps, as a share of the returns' variance
        """
        # A young critic's errors last for many updates, so the more there is to lose, the slower the start
        progress = n_rows / min(WARM_UP_STEPS * 20**skill, replay.capacity)
        warm_up = min(max(progress, 0.1), 1.0) ** (3 + skill)
        decay = min(MATURE_STEPS / max(experience, 1), 1.0) ** 0.5
        # Where returns are mostly noise, fast steps would fit that noise, and long traces would add to it
        signal = min(max((1 - error) / CLEAR_SHARE, MIN_SIGNAL), 1.0)
        rate = settings.learning_rate * by_count(n_amounts(replay.action_space), 1.0, CROWDED_RATE)
        return cls(warm_up * decay, rate * signal * decay, settings.gae_lambda * signal)


def wide_start(replay: Store, experience: int) -> float:
    """
    From 0 to 1, how wide the noise should be. It starts wide where a step leaves no trace in the state, since it does no
    harm there. Values are averaged over it, so that the higher of two peaks wins.
    """
    return min(WIDE_STEPS / max(experience, 1), 1.0) ** 2 * (1 - persistence(replay))
