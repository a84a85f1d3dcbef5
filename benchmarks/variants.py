"""
Variants of the learner, made from outside it. A variant is "default", "PPO", or changes joined by commas. A change is

- the name of a mechanism in ``OFF``, which is switched off,
- an argument of CRPN, as in ``gamma=0.98``, or
- a constant under ``sb3_crpn``, as in ``critics.soap.WEIGHT_DECAY=0``.
"""

import ast
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

#: For each mechanism, the arguments or the names under ``sb3_crpn`` that switch it off, and their values
OFF: dict[str, dict[str, Any]] = {
    "curvature": dict(hessian=None),
    "averaging": dict(averaging=0),
    "hindsight": dict(hindsight=False),
    "holding": {"exploration.MAX_HOLD": 1},
    "lead": {"exploration.LEAD": 0.0},
    "recent steps": {"critics.sampling.RECENT_SHARE": 0.0},
}


def changes_of(variant: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for change in [] if variant in ("default", "PPO") else variant.split(","):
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
