"""
Shen et al. (2023), third experiment: learning from noisy labels. In each epoch only the share R(t) of samples with the
smallest loss is trained on, and the search is over that schedule. The data are scikit-learn's digits (UCI's
optical recognition of handwritten digits, by Alpaydin and Kaynak); validation and test labels are clean.
"""

import argparse

import numpy as np
import optuna
import torch as th
from sklearn.datasets import load_digits

from sb3_crpn.tuning import CubicSampler, suggest_simplex

SAMPLERS = {
    "Random": optuna.samplers.RandomSampler,
    "TPE": optuna.samplers.TPESampler,
    "Cubic, as published": lambda seed: CubicSampler(seed=seed, **CubicSampler.PAPER_KWARGS),
    "Cubic": CubicSampler,
}


def make_data(noise, seed):
    rng, (images, labels) = np.random.default_rng(seed), load_digits(return_X_y=True)
    train, validation, test = np.split(rng.permutation(len(labels)), [1000, 1400])
    rate, shift = (0.5, rng.integers(1, 10, len(train))) if noise == "50% symmetric" else (0.45, 1)
    labels[train] = (labels[train] + shift * (rng.random(len(train)) < rate)) % 10
    return [(th.tensor(images[part] / 8 - 1).float(), th.tensor(labels[part])) for part in (train, validation, test)]


def suggest_schedule(trial, epochs):
    """R(t): a mixture of four curves, each the sum of a decay and a rise."""
    t, schedule = np.arange(1, epochs + 1), 0
    for index, weight in enumerate(suggest_simplex(trial, "a", 4)):
        b1, b2, b3, b4 = (trial.suggest_float(f"b{k}_{index}", 0, 1) for k in (1, 2, 3, 4))
        decay = np.exp(-b2 * t**b1) if index < 2 else (1 + b2 * t) ** -b1
        rise = b3 * (t / epochs) ** b4 if index % 2 == 0 else b3 * np.log1p(t**b4) / np.log1p(epochs**b4)
        schedule += weight * (decay + rise)
    return schedule.clip(0.02, 1)


def accuracy(schedule, train, held_out, seed):
    th.manual_seed(seed)
    network = th.nn.Sequential(th.nn.Linear(64, 128), th.nn.ReLU(), th.nn.Linear(128, 10))
    optimizer = th.optim.Adam(network.parameters(), lr=0.01, fused=True)
    for share in schedule:
        for batch in th.randperm(len(train[0])).split(250):
            losses = th.nn.functional.cross_entropy(network(train[0][batch]), train[1][batch], reduction="none")
            optimizer.zero_grad()
            losses.topk(round(share * len(batch)), largest=False).values.mean().backward()
            optimizer.step()
    return (network(held_out[0]).argmax(1) == held_out[1]).float().mean().item()


def search(make_sampler, noise, seed, args):
    """The test accuracy of a new network trained on the best schedule, or on all samples if there is no sampler."""
    train, validation, test = make_data(noise, seed)
    schedule = np.ones(args.epochs)
    if make_sampler is not None:
        study = optuna.create_study(direction="maximize", sampler=make_sampler(seed=seed))
        study.optimize(lambda trial: accuracy(suggest_schedule(trial, args.epochs), train, validation, seed), args.trials)
        schedule = suggest_schedule(study.best_trial, args.epochs)
    return accuracy(schedule, train, test, seed + 1000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    th.set_num_threads(1)

    for noise in ("50% symmetric", "45% pair"):
        for name, make_sampler in {"No selection": None, **SAMPLERS}.items():
            scores = [search(make_sampler, noise, seed, args) for seed in range(args.seeds)]
            print(f"{noise} noise, {name}: test accuracy {np.mean(scores):.3f}, by seed {np.round(scores, 3)}", flush=True)
