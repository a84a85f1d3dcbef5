"""
Shen et al. (2023), first experiment: choose which of 50 features a linear classifier gets, by validation AUC.
25 features depend on the class, and 25 are noise.
"""

import argparse

import numpy as np
import optuna
import torch as th
from scipy.special import softmax
from scipy.stats import rankdata, sem

from sb3_crpn.tuning import CubicSampler

N_CLASSES, N_USEFUL, N_FEATURES = 5, 25, 50


class FeatureMasks:
    def __init__(self, seed, epochs=40):
        rng, self.epochs = np.random.default_rng(seed), epochs
        means = np.pad(0.4 * rng.normal(size=(N_CLASSES, N_USEFUL)), [(0, 0), (0, N_FEATURES - N_USEFUL)])
        labels = [np.arange(size) % N_CLASSES for size in (50, 500, 2000)]
        self.train, self.validation, self.test = [(means[y] + rng.normal(size=(len(y), N_FEATURES)), y) for y in labels]

    def auc(self, mask, data, epochs):
        """Train with full-batch AdamW, and give the mean one-against-the-rest AUC on ``data``."""
        x, y = self.train[0] * mask, np.eye(N_CLASSES)[self.train[1]]
        weights = first = second = np.zeros((N_FEATURES, N_CLASSES))
        for t in range(1, epochs + 1):
            gradient = x.T @ (softmax(x @ weights, axis=1) - y) / len(x)
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            weights = weights - 0.01 * (first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8) + 0.01 * weights)
        ranks, is_class = rankdata(softmax(data[0] @ weights, axis=1), axis=0), np.eye(N_CLASSES)[data[1]]
        size = is_class.sum(0)
        return np.mean(((ranks * is_class).sum(0) - size * (size + 1) / 2) / (size * (len(ranks) - size)))

    @staticmethod
    def mask(trial):
        return np.array([trial.suggest_categorical(f"feature_{index}", [False, True]) for index in range(N_FEATURES)])

    def __call__(self, trial):
        return self.auc(self.mask(trial), self.validation, self.epochs)


# The paper's baselines are other steps on the same model, so each is a solver
class GradientStep:
    def __init__(self, rate):
        self.rate = rate

    def solve(self, model, alpha):
        return model.solution(-self.rate * model.gradient, alpha, converged=False)


class NewtonStep:
    def solve(self, model, alpha):
        return model.solution(
            -th.linalg.pinv(model.matrix, rtol=1e-6, hermitian=True) @ model.gradient, alpha, converged=False
        )


METHODS = {
    "Random": optuna.samplers.RandomSampler,
    "TPE": optuna.samplers.TPESampler,
    "Gradient": lambda seed: CubicSampler(seed=seed, critic=None, norm="euclidean", solver=GradientStep(1.0)),
    "Natural gradient": lambda seed: CubicSampler(seed=seed, critic=None, solver=GradientStep(0.5)),
    "Newton": lambda seed: CubicSampler(seed=seed, critic=None, norm="euclidean", solver=NewtonStep()),
    "Cubic, as published": lambda seed: CubicSampler(seed=seed, **CubicSampler.PAPER_KWARGS),
    "Cubic, no critic": lambda seed: CubicSampler(seed=seed, critic=None),
    "Cubic": CubicSampler,
}


def report(name, make_sampler, args, epochs=40):
    scores = []
    for seed in range(args.seeds):
        problem, study = FeatureMasks(seed, epochs), optuna.create_study(direction="maximize", sampler=make_sampler(seed=seed))
        study.optimize(problem, n_trials=args.trials)
        scores.append([study.best_value, problem.auc(problem.mask(study.best_trial), problem.test, epochs=40)])
    (validation, test), (validation_error, test_error) = np.mean(scores, axis=0), sem(scores)
    print(f"| {name} | {validation:.3f} ± {validation_error:.3f} | {test:.3f} ± {test_error:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    th.set_num_threads(1)

    print("| Method | Best validation AUC | Test AUC after retraining |\n| --- | --- | --- |")
    for name, make_sampler in METHODS.items():
        report(name, make_sampler, args)
    for size in (2, 5, 20, 50):
        report(
            f"Cubic, no critic, batch_size={size}",
            lambda seed, size=size: CubicSampler(seed=seed, critic=None, batch_size=size),
            args,
        )
    for epochs in (5, 10, 80):
        report(f"Cubic, {epochs} inner epochs", CubicSampler, args, epochs)
