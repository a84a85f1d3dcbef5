"""The Optuna sampler, and its state in the study's storage."""

import math
import zlib
from typing import Any, ClassVar, Literal

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial

from sb3_crpn.solvers import CubicSolver, get_solver
from sb3_crpn.tuning.families import Beta, Family, Softmax
from sb3_crpn.tuning.spaces import to_value
from sb3_crpn.tuning.update import Draw, costs_of, cubic_step, estimate, standardized

FORMAT_VERSION = 1
STATE_KEY = "sb3_crpn:state"
DRAW_PREFIX = "sb3_crpn:draw:"
_NUMBER = "number"


class CubicSampler(BaseSampler):
    """
    Draws each hyperparameter from its own distribution, a softmax or a Beta, and after every ``batch_size`` trials
    moves them all by one cubic-regularized Newton step on the expected objective.

    :param seed: With the trial's number, it decides that trial's draws. Workers may share one.
    :param batch_size: Trials per update (the paper's K)
    :param alpha: The weight of the cubic term (the paper's rho). Larger is more cautious.
    :param norm: The norm of the cubic term: "fisher" or "euclidean"
    :param normalize_values: Standardize the objective's values in each batch
    :param solver: A solver's name, or an object with ``solve(model, alpha)``
    """

    #: The published method. Its ``alpha`` depends on the objective's scale, and the paper gives none.
    PAPER_KWARGS: ClassVar[dict[str, Any]] = dict(norm="euclidean", normalize_values=False)

    def __init__(
        self,
        *,
        seed: int | None = None,
        batch_size: int = 10,
        alpha: float = 6.0,
        norm: Literal["fisher", "euclidean"] = "fisher",
        normalize_values: bool = True,
        solver: str | CubicSolver = "dense",
    ):
        if not isinstance(batch_size, int | np.integer) or batch_size < 1 + normalize_values:
            raise ValueError(
                f"batch_size must be a whole number of at least 2, or 1 without normalize_values, not {batch_size!r}"
            )
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha must be positive and finite, not {alpha!r}")
        if norm not in ("fisher", "euclidean"):
            raise ValueError(f"norm must be 'fisher' or 'euclidean', not {norm!r}")
        self._entropy = np.random.SeedSequence(seed).entropy
        self._batch_size, self._alpha, self._norm = batch_size, alpha, norm
        self._normalize_values, self._solver = normalize_values, get_solver(solver)
        self._cached: tuple[Any, dict[str, list[float]]] = (None, {})

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}  # the draws are independent given theta, so a parameter needs no history to be drawn

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        return {name: self.sample_independent(study, trial, name, distribution) for name, distribution in search_space.items()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        kind = len(param_distribution.choices) if isinstance(param_distribution, CategoricalDistribution) else _NUMBER
        key = f"{kind}:{param_name}"
        theta = self._theta(self._thetas_for(study, trial), key)
        rng = np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=(trial.number, zlib.crc32(key.encode()))))
        draw = self._family(key).draw(theta, rng)
        # Only what is recorded here enters the score, which keeps enqueued and fixed values out of it
        study._storage.set_trial_system_attr(trial._trial_id, DRAW_PREFIX + key, [theta.tolist(), draw])
        return to_value(param_distribution, draw)

    def _family(self, key: str) -> Family:
        kind = key.partition(":")[0]
        return Beta(logarithmic=self._norm == "fisher") if kind == _NUMBER else Softmax(int(kind))

    def _theta(self, thetas: dict[str, list[float]], key: str) -> np.ndarray:
        return np.array(thetas[key]) if key in thetas else self._family(key).initial()

    def _thetas_for(self, study: Study, trial: FrozenTrial) -> dict[str, list[float]]:
        """The search's distribution, brought up to date once for each trial."""
        cached, owner = self._cached, (study.study_name, trial.number, trial.datetime_start)
        if cached[0] != owner:
            cached = self._cached = owner, self._catch_up(study)
        return cached[1]

    def _catch_up(self, study: Study) -> dict[str, list[float]]:
        """
        Apply the updates that finished trials allow. The state names the trials it has used: all those under ``seen``,
        except ``pending``. So if two workers write at once, the trials of the lost write are used again, and only once.
        """
        storage, study_id = study._storage, study._study_id
        state = storage.get_study_system_attrs(study_id).get(STATE_KEY) or dict(
            version=FORMAT_VERSION, seen=0, pending=[], thetas={}
        )
        if state["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This study's sampler state has format {state['version']}, from a newer sb3-crpn. Upgrade sb3-crpn."
            )
        trials = storage.get_all_trials(study_id, deepcopy=False)
        unused = [trials[number] for number in (*state["pending"], *range(state["seen"], len(trials)))]
        ready = [
            trial
            for trial in unused
            if trial.state.is_finished() and any(k.startswith(DRAW_PREFIX) for k in trial.system_attrs)
        ]
        thetas, size = state["thetas"], self._batch_size
        if len(ready) < size:
            return thetas
        while len(ready) >= size:
            thetas, ready = self._updated(thetas, ready[:size], study.direction), ready[size:]
        pending = sorted(trial.number for trial in [*ready, *(trial for trial in unused if not trial.state.is_finished())])
        storage.set_study_system_attr(
            study_id, STATE_KEY, dict(version=FORMAT_VERSION, seen=len(trials), pending=pending, thetas=thetas)
        )
        return thetas

    def _updated(
        self, thetas: dict[str, list[float]], batch: list[FrozenTrial], direction: StudyDirection
    ) -> dict[str, list[float]]:
        draws = [_draws_of(trial) for trial in batch]
        costs = costs_of(batch, -1.0 if direction == StudyDirection.MAXIMIZE else 1.0)
        families = {key: self._family(key) for key in sorted(set().union(*draws))}
        current = {key: self._theta(thetas, key) for key in families}
        gradient, hessian = estimate(families, draws, standardized(costs) if self._normalize_values else costs)
        fishers = [families[key].fisher(theta) for key, theta in current.items()] if self._norm == "fisher" else None
        step = cubic_step(gradient, hessian, fishers, self._alpha, self._solver)
        parts = np.split(step, np.cumsum([len(theta) for theta in current.values()])[:-1])
        return thetas | {
            key: families[key].moved(current[key], part).tolist() for key, part in zip(current, parts, strict=True)
        }


def _draws_of(trial: FrozenTrial) -> dict[str, Draw]:
    records = {
        key.removeprefix(DRAW_PREFIX): value for key, value in trial.system_attrs.items() if key.startswith(DRAW_PREFIX)
    }
    return {key: Draw(np.array(theta), value) for key, (theta, value) in records.items()}
