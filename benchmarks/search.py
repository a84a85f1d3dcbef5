"""CubicSampler beside random search and TPE: the best value after 200 trials, and the overhead of a trial."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import optuna
from scipy.stats import sem

from benchmarks.jobs import RESULTS, Record, run_missing, select
from examples.search_feature_masks import METHODS, FeatureMasks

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


PROBLEMS: dict[str, Callable[[int], Objective]] = {"masks": FeatureMasks, "categorical": categorical, "mixed": mixed}
SAMPLERS = ["Random", "TPE", "Cubic, as published", "Cubic"]


def search(problem: str, sampler: str, seed: int, trials: int) -> Record:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    objective, study = PROBLEMS[problem](seed), optuna.create_study(direction="maximize", sampler=METHODS[sampler](seed=seed))
    study.optimize(objective, n_trials=trials * 9 // 10)
    start = time.process_time()
    study.optimize(objective, n_trials=trials // 10)
    return dict(best=round(study.best_value, 5), ms_per_trial=round((time.process_time() - start) * 1e4 / trials, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    jobs = [dict(problem=p, sampler=s, seed=seed, trials=200) for p in PROBLEMS for s in SAMPLERS for seed in range(100, 120)]
    jobs += [dict(problem="mixed", sampler=sampler, seed=100, trials=1000) for sampler in SAMPLERS]
    records = run_missing(search, jobs, RESULTS / "search.jsonl", workers)
    print("| Sampler |", " | ".join(PROBLEMS), "| ms per trial, trials 900 to 1,000 |")
    for sampler in SAMPLERS:
        values = [[record["best"] for record in select(records, problem=p, sampler=sampler, trials=200)] for p in PROBLEMS]
        cells = [f"{np.mean(best):.3f} ± {sem(best):.3f}" for best in values]
        print("|", sampler, "|", " | ".join(cells), "|", select(records, sampler=sampler, trials=1000)[0]["ms_per_trial"], "|")


if __name__ == "__main__":
    main()
