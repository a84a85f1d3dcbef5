"""Runs the entries of crpn.yml through the Zoo's `train`, unless benchmarks/results has them, and prints a table."""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.compare import SEEDS
from benchmarks.jobs import RESULTS, Record, read, run_missing, select
from benchmarks.report import table
from benchmarks.training import EVALUATION_EPISODES
from sb3_crpn import CRPN
from sb3_crpn.algorithms.recipes import DEFAULTS_VERSION
from sb3_crpn.zoo import cli

ENTRIES = yaml.safe_load((RESULTS.parents[1] / "zoo_hyperparams/crpn.yml").read_text())
TASKS = [task for task in ENTRIES if task not in ("default", "atari") and not task.endswith("-v4")]


def train(task: str, seed: int, entry: dict[str, Any], version: int) -> Record:
    """``entry`` and ``version`` only mark the record, so that a changed entry is run again."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        flags = f"--algo crpn --env {task} --seed {seed} --eval-freq -1 --verbose 0 --num-threads 1 --device cpu"
        sys.argv, start = ["sb3-crpn", "train", *flags.split(), "--log-folder", folder], time.process_time()
        cli.main()
        cpu, model = time.process_time() - start, CRPN.load(Path(folder, "crpn", f"{task}_1", f"{task}.zip"))
    env = make_vec_env(task, EVALUATION_EPISODES, seed=seed + 500)
    return dict(final=round(evaluate_policy(model, env, EVALUATION_EPISODES)[0], 1), cpu=round(cpu, 1))


def zoo_steps(algorithm: str, task: str) -> str:
    entries = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algorithm}.yml").read_text())
    found = [entry["n_timesteps"] for name, entry in entries.items() if name.split("-")[0] == task.split("-")[0]]
    return f"{found[-1]:,.0f}" if found else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)
    args, path = parser.parse_args(), RESULTS / "zoo.jsonl"
    jobs = [
        dict(task=task, seed=seed, entry=ENTRIES[task], version=DEFAULTS_VERSION) for task in args.tasks for seed in SEEDS[:2]
    ]
    records = run_missing(train, [job for job in jobs if not args.no_train or select(read(path), **job)], path, args.workers)
    rows = [["Task", "Return, each seed", "Solved at", "Steps", "CPU minutes", "The Zoo's steps for PPO", "For SAC"]]
    for task in args.tasks:
        if runs := select(records, task=task):
            returns, solved = ", ".join(f"{run['final']:g}" for run in runs), gym.spec(task).reward_threshold
            cost = [f"{ENTRIES[task]['n_timesteps']:,.0f}", f"{np.mean([run['cpu'] for run in runs]) / 60:.1f}"]
            rows.append(
                [task, returns, f"{solved:g}" if solved else "", *cost, zoo_steps("ppo", task), zoo_steps("sac", task)]
            )
    print(table(rows))


if __name__ == "__main__":
    main()
