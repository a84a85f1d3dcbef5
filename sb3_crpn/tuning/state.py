"""The search's distribution, as it is kept in the study's storage."""

from collections.abc import Callable
from typing import Any

import numpy as np
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.study import Study
from optuna.trial import FrozenTrial
from scipy.special import betaincinv

from sb3_crpn.tuning.families import bounded
from sb3_crpn.tuning.history import History
from sb3_crpn.tuning.spaces import key_of, n_choices, to_draw, to_value

FORMAT_VERSION = 1
STATE_KEY = "sb3_crpn:state"
QUANTILES = (np.arange(64) + 0.5) / 64

Thetas = dict[str, list[float]]


def read_state(study: Study, trials: list[FrozenTrial], history: History) -> dict[str, Any]:
    """With its distribution carried over to the ranges that are in force."""
    state = study._storage.get_study_system_attrs(study._study_id).get(STATE_KEY)
    state = state or dict(version=FORMAT_VERSION, seen=0, pending=[], thetas={}, ranges={})
    if state["version"] > FORMAT_VERSION:
        raise ValueError(f"This study's sampler state has format {state['version']}, from a newer sb3-crpn. Upgrade sb3-crpn.")
    ranges = {key: distribution_to_json(each) for key, each in history.ranges.items() if not n_choices(key)}
    if (stored := state.get("ranges")) is None:  # a state without them has those of the trials that it has seen
        seen = (pair for trial in trials[: state["seen"]] for pair in trial.distributions.items())
        stored = {key_of(*pair): distribution_to_json(pair[1]) for pair in seen}
    thetas = dict(state["thetas"])
    for key in thetas.keys() & ranges.keys() & stored.keys():
        if stored[key] != ranges[key] and not history.is_dependent(key):
            old, new = json_to_distribution(stored[key]), history.ranges[key]
            thetas[key] = _beta_like(
                np.array([to_draw(new, to_value(old, each)) for each in betaincinv(*thetas[key], QUANTILES)])
            )
    return state | dict(thetas=thetas, ranges=ranges)


def _beta_like(positions: np.ndarray) -> list[float]:
    """The concentrations that match the moments of the positions within the range. Uniform if hardly any are."""
    if len(inside := positions[(positions > 0) & (positions < 1)]) < 4:
        return [1.0, 1.0]
    mean = inside.mean()
    total = mean * (1 - mean) / max(inside.var(), 1e-12) - 1
    return bounded(np.array([mean, 1 - mean]) * total).tolist()


def catch_up(
    study: Study,
    state: dict[str, Any],
    trials: list[FrozenTrial],
    size: int,
    usable: Callable[[FrozenTrial], bool],
    update: Callable[[Thetas, list[FrozenTrial]], Thetas],
) -> Thetas:
    """
    Apply the updates that finished trials allow. The state names the trials it has used: all those under ``seen``,
    except ``pending``. So if two workers write at once, the trials of the lost write are used again, and only once.
    """
    unused = [trials[number] for number in (*state["pending"], *range(state["seen"], len(trials)))]
    thetas, ready = state["thetas"], [trial for trial in unused if trial.state.is_finished() and usable(trial)]
    if len(ready) < size:
        return thetas
    while len(ready) >= size:
        thetas, ready = update(thetas, ready[:size]), ready[size:]
    pending = sorted(trial.number for trial in [*ready, *(trial for trial in unused if not trial.state.is_finished())])
    state = state | dict(seen=len(trials), pending=pending, thetas=thetas)
    study._storage.set_study_system_attr(study._study_id, STATE_KEY, state)
    return thetas
