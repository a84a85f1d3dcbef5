"""Reading what format 1 stored."""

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
        critic=dict(ceiling=dict(confirmed=0.0)),
        norm=dict(factors=factors),
        smoothing=dict(gradient=memory.get("gradient"), signal=signal, total=total, idle=0),
        rule=dict(alpha=float(memory.get("alpha", 0.0)), pace=pace),
        averaging=dict(lead=None, count=0),
    )


def upgrade_attributes(attributes: dict[str, Any]) -> None:
    """It had only the value critic, and did not record which settings were defaults."""
    attributes["_converged"] = attributes.pop("_finished", False)
    if "alpha" in attributes:
        defaults = dict(critic="value", hessian_trace=0.9, discount_from_start=False, normalize_advantage=True, averaging=0.0)
        attributes.update(critic="value", averaging=0.0, _defaulted={name: [None, value] for name, value in defaults.items()})


def scaling_state(state: dict[str, th.Tensor], value_mark: float) -> dict[str, th.Tensor]:
    """There the statistics were always in force, with 1e-4 added to the deviation, unless their count was 0."""
    state = state | dict(birthmarks=th.tensor([-1.0, value_mark]))
    for name in [key.removesuffix("count") for key in state if key.endswith(".count")]:
        count, mean, std = (state[name + field] for field in ("count", "mean", "std"))
        state |= {name + "count": count.float(), name + "std": std if count else th.ones_like(std)}
        if name != "values.":
            scale, clip = (std + 1e-4, 10.0) if count else (th.ones_like(std), 1e30)
            state |= {name + "shift": mean, name + "scale": scale, name + "clip": th.tensor(clip)}
    return state


def is_scaling_state(state: dict[str, th.Tensor]) -> bool:
    return "values.count" in state and not {"birthmarks", "initial_sizes"} & state.keys()
