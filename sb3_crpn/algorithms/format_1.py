"""Reading what format 1 stored. Its policies' buffers are brought up to date as they load, in ``policies/scaling.py``."""

from typing import Any

import torch as th


def parts_state(memory: dict[str, th.Tensor]) -> dict[str, Any]:
    """The parts' state from ``_memory.pth``, which held all of it under one set of keys."""
    signal, total = memory.get("trust", th.zeros(2)).tolist()
    pace = dict(
        share=float(memory.get("pace", 1.0)), direction=memory.get("direction"), peak_spread=float(memory.get("spread", 0.0))
    )
    factors = {key.removeprefix("fisher/"): value for key, value in memory.items() if key.startswith("fisher/")}
    return dict(
        norm=dict(factors=factors),
        smoothing=dict(gradient=memory.get("gradient"), signal=signal, total=total),
        rule=dict(alpha=float(memory.get("alpha", 0.0)), pace=pace),
    )


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    """Change a loaded model's ``__dict__`` in place."""
    attributes["_converged"] = attributes.pop("_finished", False)
    if attributes.get("critic") == "auto":  # there was no other
        attributes["critic"] = "value"
