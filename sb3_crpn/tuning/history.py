"""What the critic knows of a study: the settings that have been tried, or that running trials have claimed."""

from collections.abc import Sequence

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from sb3_crpn.tuning.spaces import key_of, n_choices, to_draw, to_value

PLAN_KEY = "sb3_crpn:plan"


class History:
    """A finished trial is read only once."""

    def __init__(self) -> None:
        self.distributions: dict[str, BaseDistribution] = {}
        self.tried: set[frozenset[tuple[str, float]]] = set()
        self._settings: dict[int, dict[str, float]] = {}

    def setting_of(self, trial: FrozenTrial) -> dict[str, float]:
        """Of a finished trial, whoever chose it."""
        if trial.number not in self._settings:
            varying = {name: distribution for name, distribution in trial.distributions.items() if not distribution.single()}
            self.distributions.update({key_of(name, each): each for name, each in varying.items()})
            setting = {key_of(name, each): to_draw(each, trial.params[name]) for name, each in varying.items()}
            self.tried.add(frozenset(setting.items()))
            self._settings[trial.number] = setting
        return self._settings[trial.number]

    def on_grids(self, keys: Sequence[str], row: np.ndarray) -> dict[str, float]:
        """The setting that a row of draws would become."""
        drawn = {key: draw for key, draw in zip(keys, row.tolist(), strict=True) if not np.isnan(draw)}
        return {
            key: draw if n_choices(key) else to_draw(self.distributions[key], to_value(self.distributions[key], draw))
            for key, draw in drawn.items()
        }


def claims(trials: Sequence[FrozenTrial], besides: int) -> list[dict[str, float]]:
    return [trial.system_attrs[PLAN_KEY] for trial in trials if trial.number != besides and PLAN_KEY in trial.system_attrs]
