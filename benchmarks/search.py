"""CubicSampler beside random search and TPE: the best value after 30, 60 and 200 trials, and the cost."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optuna
from scipy.stats import sem
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import train_test_split

from benchmarks.jobs import RESULTS, Record, run_missing, select
from benchmarks.report import table
from examples.search_feature_masks import FeatureMasks
from sb3_crpn.tuning import CubicSampler

Objective = Callable[[optuna.Trial], float]


def categorical(seed: int) -> Objective:
    """Eight parameters of five choices. Half the variance is in single choices, and half in pairs of them."""
    rng = np.random.default_rng(seed)
    singles, pairs = rng.normal(size=(8, 5)) / 8**0.5, rng.normal(size=(8, 8, 5, 5)) / 28**0.5
    first, second = np.triu_indices(8, 1)

    def objective(trial: optuna.Trial) -> float:
        z = np.array([trial.suggest_categorical(f"c{index}", range(5)) for index in range(8)])
        return singles[range(8), z].sum() + pairs[first, second, z[first], z[second]].sum()

    return objective


def mixed(seed: int) -> Objective:
    """A tilted bowl over four floats, two log floats and two integers, plus two categorical offsets. The maximum is 0."""
    rng = np.random.default_rng(seed)
    center, offsets = rng.uniform(0.1, 0.9, 8), rng.uniform(0, 0.3, (2, 4))
    tilt = np.linalg.qr(rng.normal(size=(8, 8)))[0] * np.geomspace(0.7, 2, 8)

    def objective(trial: optuna.Trial) -> float:
        x = [trial.suggest_float(f"x{index}", 0, 1) for index in range(4)]
        x += [np.log10(trial.suggest_float(f"rate{index}", 1e-5, 1, log=True)) / 5 + 1 for index in range(2)]
        x += [trial.suggest_int(f"n{index}", 0, 20) / 20 for index in range(2)]
        penalty = sum(row[trial.suggest_categorical(f"c{index}", range(4))] - row.min() for index, row in enumerate(offsets))
        return -np.linalg.norm((x - center) @ tilt) - penalty

    return objective


def chain(seed: int) -> Objective:
    """Eight five-way choices, of which neighbours interact, and a bowl over three floats."""
    rng = np.random.default_rng(seed)
    pairs, center = rng.normal(size=(7, 5, 5)), rng.uniform(0.1, 0.9, 3)

    def objective(trial: optuna.Trial) -> float:
        z = np.array([trial.suggest_categorical(f"c{index}", range(5)) for index in range(8)])
        x = np.array([trial.suggest_float(f"x{index}", 0, 1) for index in range(3)])
        return pairs[range(7), z[:-1], z[1:]].sum() - 12 * np.sum((x - center) ** 2)

    return objective


def coupled(seed: int) -> Objective:
    """Six four-way choices that interact in pairs, and also move the best of four floats. It is noisy."""
    rng = np.random.default_rng(seed)
    singles, pairs, shifts = (
        rng.normal(size=(6, 4)) / 6**0.5,
        rng.normal(size=(6, 6, 4, 4)) / 15**0.5,
        rng.normal(0, 0.05, (6, 4, 4)),
    )
    center, (first, second) = rng.uniform(0.25, 0.75, 4), np.triu_indices(6, 1)

    def objective(trial: optuna.Trial) -> float:
        z = np.array([trial.suggest_categorical(f"c{index}", range(4)) for index in range(6)])
        x = np.array([trial.suggest_float(f"x{index}", 0, 1) for index in range(4)])
        exact = singles[range(6), z].sum() + pairs[first, second, z[first], z[second]].sum()
        trial.set_user_attr("exact", exact := float(exact - 4 * np.sum((x - center - shifts[range(6), z].sum(0)) ** 2)))
        return exact + rng.normal(0, 0.2)

    return objective


def hartmann(seed: int) -> Objective:
    """Hartmann's function of six variables, negated. The maximum is 3.32."""
    widths = np.array(
        [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    )
    centers = 1e-4 * np.array(
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ]
    )

    def objective(trial: optuna.Trial) -> float:
        x = np.array([trial.suggest_float(f"x{index}", 0, 1) for index in range(6)])
        return np.exp(-(widths * (x - centers) ** 2).sum(1)) @ [1, 1.2, 3, 3.2]

    return objective


def conditional(seed: int) -> Objective:
    """Three branches with two floats each, and two shared floats. The score is the exact value of the best-looking trial."""
    rng = np.random.default_rng(seed)
    centers, offsets = rng.uniform(0.1, 0.9, (3, 4)), rng.permutation([0, 0.1, 0.2])

    def objective(trial: optuna.Trial) -> float:
        branch = trial.suggest_categorical("branch", range(3))
        x = np.array([trial.suggest_float(name, 0, 1) for name in ("a", "b", f"c{branch}", f"d{branch}")])
        trial.set_user_attr("exact", exact := -float(np.linalg.norm(x - centers[branch]) + offsets[branch]))
        return exact + rng.normal(0, 0.05)

    return objective


def boosting(seed: int) -> Objective:
    """The validation R^2 of 20 boosted trees on scikit-learn's diabetes data."""
    x, x_held, y, y_held = train_test_split(*load_diabetes(return_X_y=True), test_size=0.5, random_state=seed)

    def objective(trial: optuna.Trial) -> float:
        model = GradientBoostingRegressor(
            n_estimators=20,
            learning_rate=trial.suggest_float("learning_rate", 0.01, 1, log=True),
            max_depth=trial.suggest_int("max_depth", 1, 6),
            min_samples_leaf=trial.suggest_int("min_samples_leaf", 1, 50, log=True),
            max_features=trial.suggest_float("max_features", 0.1, 1),
            subsample=trial.suggest_float("subsample", 0.3, 1),
            random_state=0,
        )
        return model.fit(x, y).score(x_held, y_held)

    return objective


PROBLEMS: dict[str, Callable[[int], Objective]] = {"masks": FeatureMasks} | {
    problem.__name__: problem for problem in (categorical, mixed, chain, coupled, hartmann, conditional, boosting)
}
SEEDS = range(100, 120)  # the defaults were tuned on the first four problems, and on seeds under 100
#: Each sampler, with its trials and seeds
SAMPLERS: dict[str, tuple[Any, int, range]] = {
    "Random": (optuna.samplers.RandomSampler, 200, SEEDS),
    "TPE": (optuna.samplers.TPESampler, 200, SEEDS),
    "Cubic": (CubicSampler, 200, SEEDS),
    "Grouped TPE": (partial(optuna.samplers.TPESampler, multivariate=True, group=True), 60, SEEDS),
}
BUDGETS = (30, 60, 200)


def summary(trials: list[optuna.trial.FrozenTrial]) -> Record:
    def best(count: int) -> float:
        trial = max(trials[:count], key=lambda trial: trial.value)
        return round(trial.user_attrs.get("exact", trial.value), 5)

    return dict(
        best={str(count): best(count) for count in BUDGETS if count <= len(trials)},
        spread=round(np.std([trial.value for trial in trials]), 5),
    )


def search(problem: str, sampler: str, seed: int, trials: int) -> Record:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    study = optuna.create_study(direction="maximize", sampler=SAMPLERS[sampler][0](seed=seed))
    study.optimize(PROBLEMS[problem](seed), n_trials=trials)
    return summary(study.trials)


def gains(records: list[Record], sampler: str, problem: str, budget: int, seeds: range) -> np.ndarray:
    """Over random search, seed by seed, in units of the spread of the values that random search saw."""
    own, random = (
        [select(records, problem=problem, sampler=name, seed=seed)[0] for seed in seeds] for name in (sampler, "Random")
    )
    spread = np.mean([record["spread"] for record in random])
    return (
        np.array([first["best"][str(budget)] - second["best"][str(budget)] for first, second in zip(own, random, strict=True)])
        / spread
    )


def report(records: list[Record]) -> None:
    rows, rng = [["Share of TPE's gain", *(f"{budget} trials" for budget in BUDGETS)]], np.random.default_rng(0)
    for sampler, (_, trials, seeds) in list(SAMPLERS.items())[2:]:
        rows.append([sampler, "", "", ""])
        for column, budget in enumerate((budget for budget in BUDGETS if budget <= trials), start=1):
            own, tpe = (sum(gains(records, name, each, budget, seeds) for each in PROBLEMS) for name in (sampler, "TPE"))
            picks = rng.integers(len(seeds), size=(2000, len(seeds)))
            low, high = np.percentile(own[picks].sum(1) / tpe[picks].sum(1), [2.5, 97.5])
            rows[-1][column] = f"{own.sum() / tpe.sum():.0%} ({low:.0%} to {high:.0%})"
    print(table(rows), end="\n\n")
    rows = [["Lead over TPE", *(f"{budget} trials" for budget in BUDGETS)]]
    for problem in PROBLEMS:
        leads = [
            gains(records, "Cubic", problem, budget, SEEDS) - gains(records, "TPE", problem, budget, SEEDS)
            for budget in BUDGETS
        ]
        rows.append([problem, *(f"{lead.mean():.2f} ± {sem(lead):.2f}" for lead in leads)])
    print(table(rows))


def cost(sampler: str, problem: str, trials: int) -> float:
    """CPU milliseconds a trial, over the 50 up to ``trials``, after random ones. The objective's own are left out."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective := PROBLEMS[problem](0), n_trials=trials - 101)
    start = time.process_time()
    study.optimize(objective, n_trials=50)
    own, study.sampler = time.process_time() - start, SAMPLERS[sampler][0](seed=0)
    study.optimize(objective, n_trials=1)
    start = time.process_time()
    study.optimize(objective, n_trials=50)
    return (time.process_time() - start - own) * 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cost", action="store_true", help="measure the time of a trial instead")
    args = parser.parse_args()
    if args.cost:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        for sampler, problem in [("Cubic", "mixed"), ("Cubic", "masks"), ("TPE", "mixed"), ("TPE", "masks")]:
            print(sampler, problem, *(f"{cost(sampler, problem, trials):.0f} ms at {trials:,}" for trials in (200, 2000)))
        return
    jobs = [
        dict(problem=problem, sampler=sampler, seed=seed, trials=trials)
        for sampler, (_, trials, seeds) in SAMPLERS.items()
        for problem in PROBLEMS
        for seed in seeds
    ]
    report(run_missing(search, jobs, RESULTS / "search.jsonl", args.workers))


if __name__ == "__main__":
    main()
