"""
The returns of some of crpn.yml's entries, beside those that RL Baselines3 Zoo publishes (results/zoo_quoted.csv).
Trains what benchmarks/results lacks, through the Zoo's `train`.
"""

import argparse
import contextlib
import csv
import io
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.compare import SEEDS
from benchmarks.jobs import RESULTS, Record, learner, read, run_missing, select
from benchmarks.report import table
from benchmarks.training import EVALUATION_EPISODES
from sb3_crpn import CRPN
from sb3_crpn.zoo import cli

ENTRIES = yaml.safe_load((RESULTS.parents[1] / "zoo_hyperparams/crpn.yml").read_text())
# Those that tell what the other benchmarks do not
TASKS = ["Hopper-v4", "Swimmer-v5"]
QUOTED = list(csv.DictReader((RESULTS / "zoo_quoted.csv").read_text().splitlines()))
PEERS = ["ppo", "sac", "dqn"]


def train(task: str, seed: int, entry: dict[str, Any], learner: str) -> Record:
    """``entry`` and ``learner`` only mark the record, so that a changed entry is run again."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        flags = f"--algo crpn --env {task} --seed {seed} --eval-freq -1 --verbose 0 --num-threads 1 --device cpu"
        sys.argv, start = ["sb3-crpn", "train", *flags.split(), "--log-folder", folder], time.process_time()
        cli.main()
        cpu, model = time.process_time() - start, CRPN.load(Path(folder, "crpn", f"{task}_1", f"{task}.zip"))
    env = make_vec_env(task, EVALUATION_EPISODES, seed=seed + 500)
    return dict(final=round(evaluate_policy(model, env, EVALUATION_EPISODES)[0], 1), cpu=round(cpu, 1))


def quoted(algorithm: str, task: str) -> str:
    name, version = task.split("-")
    for row in QUOTED:
        if row["algo"] == algorithm and row["env_id"].startswith(f"{name}-"):
            other = f", {row['env_id'][-2:]}" * (row["env_id"][-2:] != version)
            return f"{float(row['mean_reward']):.0f} ({int(row['n_timesteps']):,}{other})"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=ENTRIES, default=TASKS)
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)
    args, path = parser.parse_args(), RESULTS / "zoo.jsonl"
    jobs = [dict(task=task, seed=SEEDS[0], entry=ENTRIES[task], learner=learner()) for task in args.tasks]
    records = run_missing(train, [job for job in jobs if not args.no_train or select(read(path), **job)], path, args.workers)
    rows = [["Task", "Steps", "Environments", "Return", "CPU minutes", *(f"{peer.upper()}, quoted" for peer in PEERS)]]
    for task in args.tasks:
        if runs := select(records, task=task):
            entry, minutes = ENTRIES[task], np.mean([run["cpu"] for run in runs]) / 60
            returns = ", ".join(f"{run['final']:.{int(abs(run['final']) < 100)}f}" for run in runs)
            own = [f"{entry['n_timesteps']:,.0f}", str(entry["n_envs"]), returns, f"{minutes:.1f}"]
            rows.append([task, *own, *(quoted(peer, task) for peer in PEERS)])
    print(table(rows))


if __name__ == "__main__":
    main()
