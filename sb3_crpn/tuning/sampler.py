"""The Optuna sampler."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.samplers._base import _process_constraints_after_trial
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from sb3_crpn.solvers import CubicSolver, get_solver
from sb3_crpn.tuning.families import Beta, Family, Softmax
from sb3_crpn.tuning.history import PLAN_KEY, History, Ranges, choices_of, claims
from sb3_crpn.tuning.spaces import key_of, n_choices, to_value
from sb3_crpn.tuning.state import Thetas, catch_up, read_state
from sb3_crpn.tuning.update import Draws, costs_of, cubic_step, estimate, standardized

if TYPE_CHECKING:
    from sb3_crpn.tuning.critic import Critic

DRAW_PREFIX = "sb3_crpn:draw:"
STEP_DRAWS = 256
CANDIDATES = 64
MAX_STEPS_AT_ONCE = 16
MAX_CHOICES = 1000
NEIGHBOURS = 64
NEW_CHOICES_EVERY = 2  # trials


class CubicSampler(BaseSampler):
    """
    Draws each hyperparameter from its own distribution, a softmax or a Beta, and moves them all by cubic-regularized
    Newton steps on the expected objective.

    :param seed: With the trial's number, it decides that trial's draws. Workers may share one.
    :param critic: With "gp", a Gaussian process stands in for the objective: each trial is followed by a step on its
        predictions, and the next trial is the draw that it rates best. With None, a step follows each batch of trials, and
        uses those alone. "auto" means "gp".
    :param n_startup_trials: How many trials are drawn at random; by default 5 with a critic
    :param batch_size: Without a critic, trials per update (the paper's K); by default 10
    :param alpha: The weight of the cubic term (the paper's rho). Larger is more cautious. By default 30 with a critic, else 6.
    :param norm: The norm of the cubic term: "fisher", the default, or "euclidean"
    :param normalize_values: Without a critic, standardize the objective's values in each batch, as by default
    :param solver: A solver's name, or an object with ``solve(model, alpha)``
    :param constraints_func: As for Optuna's samplers: a finished trial is feasible if none of its values is above 0.
        Constraints from ``trial.set_constraint`` count without it.
    """

    #: The published method. Its ``alpha`` depends on the objective's scale, and the paper gives none.
    PAPER_KWARGS: ClassVar[dict[str, Any]] = dict(critic=None, norm="euclidean", normalize_values=False)

    # What a sampler that was pickled with a study by an earlier release lacks
    _has_critic = False
    _n_startup_trials = 0
    _constraints_func: Any = None

    def __init__(
        self,
        *,
        seed: int | None = None,
        critic: Literal["auto", "gp"] | None = "auto",
        n_startup_trials: int | None = None,
        batch_size: int | None = None,
        alpha: float | None = None,
        norm: Literal["fisher", "euclidean"] | None = None,
        normalize_values: bool | None = None,
        solver: str | CubicSolver = "dense",
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ):
        if critic not in ("auto", "gp", None):
            raise ValueError(f"critic must be 'auto', 'gp' or None, not {critic!r}")
        if critic is not None and (batch_size, normalize_values) != (None, None):
            raise ValueError("batch_size and normalize_values are for critic=None. Leave them out, or pass critic=None.")
        self._has_critic = critic is not None
        self._constraints_func = constraints_func
        self._n_startup_trials = 5 * self._has_critic if n_startup_trials is None else n_startup_trials
        self._batch_size = 10 if batch_size is None else batch_size
        self._alpha = (30.0 if self._has_critic else 6.0) if alpha is None else alpha
        self._norm = "fisher" if norm is None else norm
        self._normalize_values = normalize_values is None or normalize_values
        if not isinstance(self._batch_size, int | np.integer) or self._batch_size < 1 + self._normalize_values:
            raise ValueError(
                f"batch_size must be a whole number of at least 2, or 1 without normalize_values, not {batch_size!r}"
            )
        if not isinstance(self._n_startup_trials, int | np.integer) or self._n_startup_trials < 0:
            raise ValueError(f"n_startup_trials must be a whole number of at least 0, not {n_startup_trials!r}")
        if not 0 < self._alpha < math.inf:
            raise ValueError(f"alpha must be positive and finite, not {alpha!r}")
        if self._norm not in ("fisher", "euclidean"):
            raise ValueError(f"norm must be 'fisher' or 'euclidean', not {norm!r}")
        self._entropy, self._solver = np.random.SeedSequence(seed).entropy, get_solver(solver)
        self._forget()

    def _forget(self) -> None:
        self._prepared: dict[Any, tuple[Thetas, dict[str, float], Ranges]] = {}
        self._history: tuple[Any, History] = None, History()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}  # the draws are independent given theta, so a parameter needs no history to be drawn

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        return {name: self.sample_independent(study, trial, name, distribution) for name, distribution in search_space.items()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        if n_choices(key := key_of(param_name, param_distribution)) > MAX_CHOICES:
            raise ValueError(
                f"{param_name!r} has {n_choices(key):,} choices, and CubicSampler takes at most {MAX_CHOICES:,}. Split it "
                "into several parameters, use suggest_int if they have an order, or use Optuna's TPESampler."
            )
        # The distribution is brought up to date once for each trial, whichever thread runs it, and again for an edited range
        owner = _identity(study, trial)
        if owner not in self._prepared or self._prepared[owner][2].get(key, param_distribution) != param_distribution:
            asked = {key_of(name, each): each for name, each in trial.distributions.items() if not each.single()}
            self._prepared[owner] = self._prepare(study, trial, asked | {key: param_distribution})
        thetas, plan, _ = self._prepared[owner]
        if key in plan:
            return to_value(param_distribution, plan[key])
        theta = self._theta(thetas, key)
        draw = self._family(key).draws(theta, self._rng(trial.number, zlib.crc32(key.encode())), 1).item()
        # Without a critic, only what is recorded here enters the score, which keeps enqueued and fixed values out of it
        study._storage.set_trial_system_attr(trial._trial_id, DRAW_PREFIX + key, [theta.tolist(), draw])
        return to_value(param_distribution, draw)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._prepared.pop(_identity(study, trial), None)
        if self._constraints_func is not None:
            _process_constraints_after_trial(self._constraints_func, study, trial, state)

    def _rng(self, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=place))

    def _family(self, key: str) -> Family:
        return Softmax(size) if (size := n_choices(key)) else Beta(logarithmic=self._norm == "fisher")

    def _theta(self, thetas: Thetas, key: str) -> np.ndarray:
        return np.array(thetas[key]) if key in thetas else self._family(key).initial()

    def _prepare(self, study: Study, trial: FrozenTrial, asked: Ranges) -> tuple[Thetas, dict[str, float], Ranges]:
        """The distribution for this trial, the draws that the critic has chosen for it, and the ranges that both assume."""
        trials = study._storage.get_all_trials(study._study_id, deepcopy=False)
        finished = [each for each in trials if each.state.is_finished() and each.params]
        if (remembered := self._history)[0] != _identity(study, trials[0]):
            remembered = self._history = _identity(study, trials[0]), History()
        (history := remembered[1]).update(finished, asked)
        ranges = {key: each for key, each in history.ranges.items() if not history.is_dependent(key)}
        state = read_state(study, trials, history)
        if len(finished) < self._n_startup_trials:
            return {}, {}, {}
        sign = -1.0 if study.direction == StudyDirection.MAXIMIZE else 1.0
        if not self._has_critic:
            update = partial(self._on_trials, sign=sign)
            return catch_up(study, state, trials, self._batch_size, _has_draws, update), {}, ranges

        from sb3_crpn.tuning.critic import Critic

        if not (finished := [each for each in finished if history.setting_of(each)]):
            return state["thetas"], {}, ranges
        whole = np.array([each.state == TrialState.COMPLETE for each in finished])
        critic = Critic([history.setting_of(each) for each in finished], costs_of(finished, sign), whole)
        latest = {each.number for each in finished[-MAX_STEPS_AT_ONCE:]}
        thetas = catch_up(study, state, trials, 1, lambda each: each.number in latest, partial(self._on_critic, critic=critic))
        return thetas, self._plan(study, trial, thetas, critic, history), ranges

    def _on_trials(self, thetas: Thetas, batch: list[FrozenTrial], sign: float) -> Thetas:
        draws: dict[str, list[Draws]] = {}
        for row, trial in enumerate(batch):
            for name in filter(lambda name: name.startswith(DRAW_PREFIX), trial.system_attrs):
                theta, value = trial.system_attrs[name]
                draws.setdefault(name.removeprefix(DRAW_PREFIX), []).append(Draws(*map(np.array, (theta, [row], [value]))))
        costs = costs_of(batch, sign)
        return self._stepped(thetas, draws, standardized(costs) if self._normalize_values else costs)

    def _on_critic(self, thetas: Thetas, batch: list[FrozenTrial], critic: "Critic") -> Thetas:
        table = critic.asked_for(self._table(thetas, critic.keys, self._rng(batch[0].number, 0, 0), STEP_DRAWS))
        draws = {
            key: [Draws(self._theta(thetas, key), rows := np.isfinite(column).nonzero()[0], column[rows])]
            for key, column in zip(critic.keys, table.T, strict=True)
        }
        return self._stepped(thetas, draws, standardized(critic.costs(table)))

    def _table(self, thetas: Thetas, keys: list[str], rng: np.random.Generator, count: int) -> np.ndarray:
        return np.column_stack([self._family(key).draws(self._theta(thetas, key), rng, count) for key in keys]).astype(float)

    def _stepped(self, thetas: Thetas, draws: dict[str, list[Draws]], costs: np.ndarray) -> Thetas:
        families = {key: self._family(key) for key in sorted(draws)}
        current = {key: self._theta(thetas, key) for key in families}
        fishers = [families[key].fisher(theta) for key, theta in current.items()] if self._norm == "fisher" else None
        step = cubic_step(*estimate(families, draws, costs), fishers, self._alpha, self._solver)
        parts = np.split(step, np.cumsum([len(theta) for theta in current.values()])[:-1])
        return thetas | {
            key: families[key].moved(current[key], part).tolist() for key, part in zip(current, parts, strict=True)
        }

    def _neighbours(self, thetas: Thetas, critic: "Critic", rng: np.random.Generator) -> np.ndarray:
        """The best trial, with one of its choices drawn afresh, or two, since the nearest are soon all tried."""
        table, rows = self._table(thetas, critic.keys, rng, NEIGHBOURS), np.arange(NEIGHBOURS)
        sizes = np.array([n_choices(key) for key in critic.keys])
        table = np.where(np.isnan(critic.best), table, np.where(sizes, critic.best, critic.best.clip(0, 1)))
        for changed in (rows, rows[::2]):
            columns = rng.choice(np.flatnonzero(sizes), len(changed))
            table[changed, columns] = rng.integers(sizes[columns])
        return table

    def _plan(self, study: Study, trial: FrozenTrial, thetas: Thetas, critic: "Critic", history: History) -> dict[str, float]:
        """
        The best-rated draw that is new. If the distribution has run out of those, a uniform one. A changed float makes any
        draw new, so every other trial looks first for choices that are new together.
        """
        storage, rng, fallback = study._storage, self._rng(trial.number, 0, 1), None
        tables = [(self._table(source, critic.keys, rng, CANDIDATES), False) for source in (thetas, {})]
        if trial.number % NEW_CHOICES_EVERY == 0 and any(map(n_choices, critic.keys)):
            tables.insert(0, (np.vstack([tables[0][0], self._neighbours(thetas, critic, rng)]), True))
        for table, new_choices in tables:
            table = critic.asked_for(table)
            for row in table[critic.costs(table).argsort(kind="stable")]:
                setting = history.on_grids(critic.keys, row)
                if new_choices and choices_of(setting) in history.tried_choices:
                    continue
                fallback = fallback or setting
                if frozenset(setting.items()) in history.tried:
                    continue
                # Claim first and look afterwards: of two workers with one setting, at least one then sees the other
                storage.set_trial_system_attr(trial._trial_id, PLAN_KEY, setting)
                recent = storage.get_all_trials(study._study_id, deepcopy=False)
                if setting not in claims(recent, besides=trial.number):
                    return setting
        return fallback or {}


def _identity(study: Study, trial: FrozenTrial) -> tuple[Any, ...]:
    return study.study_name, trial.number, trial.datetime_start


def _has_draws(trial: FrozenTrial) -> bool:
    return any(name.startswith(DRAW_PREFIX) for name in trial.system_attrs)
