"""
Variants of the learner, made from outside it. A variant is "default", "PPO", "off-policy" (SAC or DQN), "cloning"
(for logs), "one-box" (which packs a choice with an amount into one Box, as PPO needs), or changes joined by commas.
A change is

- the name of a mechanism in ``OFF``, which is switched off,
- an argument of CRPN, as in ``gamma=0.98``, or
- a constant under ``sb3_crpn``, as in ``critics.soap.WEIGHT_DECAY=0``.
"""

import ast
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from sb3_crpn.critics.base import Data

#: The variants that are other algorithms, and their names as agents
PEERS = {"PPO": "Stock PPO", "off-policy": "SAC or DQN"}
#: For each mechanism, the arguments or the names under ``sb3_crpn`` that switch it off, and their values
OFF: dict[str, dict[str, Any]] = {
    "curvature": dict(hessian=None),
    "range-trial": {"actions.ranges.WIDE_RADIUS": 1e30},
    "fisher-norm": dict(norm="euclidean"),
    "averaging": dict(averaging=0),
    "warm-up": {"critics.schedule.WARM_UP_STEPS": 1},
    "late-decay": {"critics.schedule.MATURE_STEPS": 2**60},
    "prior-skill": {"critics.action_value.divergence": lambda *_: 0.0},
    "traces": dict(gae_lambda=0),
    "trace-cuts": {"actions.categorical.CUT": 0.0},
    "soap": {"critics.soap.MAX_FACTOR_SIZE": 0},
    "products": {"critics.q_network.FACTOR_BOUND": 1e-6},
    "compression": {"critics.q_network.INPUT_KNEE": 1e4, "critics.q_network.VALUE_KNEE": 1e4},
    "focus": {"critics.scale.FOCUS": 1e30, "policies.moments.FOCUS": 1e30},
    "level": {"critics.scale.LEVEL_RATE": 0.0},
    "offset": {"critics.heads.MAX_OFFSET": 0.0},
    "variance-weights": {"critics.heads.BETA": 1.0},
    "recent-steps": {"critics.sampling.RECENT_SHARE": 0.0},
    "age": {"critics.targets.ages": lambda ids, *_: 0 * ids},
    "clocks": {"replay.clocks.EVEN": 0.0},
    "search-keeps-steps": {
        "algorithms.crpn.Data._replace": lambda data, searching=0, **changes: Data(**data._asdict() | changes)
    },
    "signal-share": {"critics.schedule.MIN_SIGNAL": 1.0},
    "reward-limit": {"critics.outliers.WILD": 1e200},
    "short-horizon": {"actions.gaussian.TURN": 0.0, "critics.heads.SHORT_WEIGHT": 0.0},
    "temperature": {"actions.gaussian.TEMPERATURE": 1.0, "actions.categorical.TEMPERATURE": 1.0},
    "crowding": {"actions.crowding.FEW_AMOUNTS": 10**6, "actions.crowding.MANY_AMOUNTS": 10**7},
    "gentle-start": {"critics.action_value.INITIAL_NOISE": 0.35},
    "noise-for-error": {"actions.noise.ERROR_SHARE": 0.0},
    "wide-start": {"critics.schedule.WIDE_STEPS": 0},
    "regret": {"actions.categorical.FIRST_REGRET": 1e-4, "actions.categorical.LAST_REGRET": 1e-4},
    "anchor": {"actions.categorical.ANCHOR": 0.0},
    "search": {"exploration.search.ENOUGH_EVIDENCE": 0.0},
    "holding": {"exploration.search.HELD_SHARE": 0.0},
    "scout": {"exploration.search.SCOUT_SHARE": 0.0},
    "hindsight": dict(hindsight=False),
    "hindsight-fade": {"replay.views.hindsight.Hindsight.share": 0.75},
    "short-hindsight": {"replay.views.hindsight.SEGMENT": 16},
    "eventful-steps": {"replay.views.hindsight.STILL": 1.0},
    "ignored-parts": {"replay.views.hindsight.PROBED_NUMBERS": 0},
    "imitation": {"actions.gaussian.REACH": 1e9, "actions.categorical.GREED": 0.0},
    "improvement": {"actions.gaussian.REACH": 0.05, "actions.categorical.GREED": 0.0},
}


def changes_of(variant: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for change in [] if variant in ("default", "one-box", *PEERS) else variant.split(","):
        name, _, value = change.partition("=")
        if not value and name not in OFF:
            raise ValueError(f"{name!r} is no mechanism. They are: {', '.join(OFF)}.")
        changes |= {name: ast.literal_eval(value)} if value else OFF[name]
    return changes


@contextmanager
def applied(variant: str) -> Iterator[dict[str, Any]]:
    """Gives the model's arguments."""
    changes = changes_of(variant)
    with ExitStack() as stack:
        for name in [name for name in changes if "." in name]:
            stack.enter_context(mock.patch(f"sb3_crpn.{name}", changes.pop(name)))
        yield changes
