"""What is known of a study: its parameters' ranges, and the settings that have been tried or that running trials claim."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from sb3_crpn.tuning.spaces import key_of, n_choices, to_draw, to_value

PLAN_KEY = "sb3_crpn:plan"
Ranges = dict[str, BaseDistribution]


class History:
    """
    A number is known by its position in the range that is in force, so old trials keep their values when that is edited.
    A range that keeps changing depends on other parameters, and there each trial's position in its own range counts.

    :ivar ranges: Those in force
    """

    def __init__(self) -> None:
        self.ranges: Ranges = {}
        self.tried: set[frozenset[tuple[str, float]]] = set()
        self.tried_choices: set[frozenset[tuple[str, float]]] = set()
        self._settings: dict[int, dict[str, float]] = {}
        self._read: set[int] = set()
        self._latest: Ranges = {}
        self._uses: Counter[str] = Counter()
        self._changes: Counter[str] = Counter()

    def is_dependent(self, key: str) -> bool:
        return self._changes[key] > 2 + self._uses[key] / 10

    def update(self, finished: Sequence[FrozenTrial], asked: Mapping[str, BaseDistribution]) -> None:
        """Each trial is read only once. ``asked`` are ranges that the running trial has named."""
        before = {key: each for key, each in self.ranges.items() if not self.is_dependent(key)}
        for trial in finished:
            if trial.number not in self._read:
                self._read.add(trial.number)
                for key, (distribution, _) in _parameters(trial).items():
                    self._uses[key] += 1
                    self._changes[key] += self._latest.get(key, distribution) != distribution
                    self._latest[key] = distribution
        self.ranges = self._latest | dict(asked)
        if any(self.is_dependent(key) or self.ranges.get(key) != each for key, each in before.items()):
            self._settings, self.tried = {}, set()

    def setting_of(self, trial: FrozenTrial) -> dict[str, float]:
        """Of a finished trial, whoever chose it."""
        if trial.number not in self._settings:
            setting = {
                key: to_draw(own if self.is_dependent(key) else self.ranges.get(key, own), value)
                for key, (own, value) in _parameters(trial).items()
            }
            self.tried.add(frozenset(setting.items()))
            self.tried_choices.add(choices_of(setting))
            self._settings[trial.number] = setting
        return self._settings[trial.number]

    def on_grids(self, keys: Sequence[str], row: np.ndarray) -> dict[str, float]:
        """The setting that a row of draws would become."""
        drawn = {key: draw for key, draw in zip(keys, row.tolist(), strict=True) if not np.isnan(draw)}
        return {
            key: draw if n_choices(key) else to_draw(self.ranges[key], to_value(self.ranges[key], draw))
            for key, draw in drawn.items()
        }


def _parameters(trial: FrozenTrial) -> dict[str, tuple[BaseDistribution, object]]:
    return {key_of(name, each): (each, trial.params[name]) for name, each in trial.distributions.items() if not each.single()}


def choices_of(setting: Mapping[str, float]) -> frozenset[tuple[str, float]]:
    return frozenset((key, draw) for key, draw in setting.items() if n_choices(key))


def claims(trials: Sequence[FrozenTrial], besides: int) -> list[dict[str, float]]:
    return [trial.system_attrs[PLAN_KEY] for trial in trials if trial.number != besides and PLAN_KEY in trial.system_attrs]
