"""
CPU minutes to a good return: the steps that each agent needs, times its CPU time a step, from benchmarks.speed.
Our steps are from the recorded runs of benchmarks.compare, and the peers' from published curves (results/returns_quoted.csv).
"""

import csv

import numpy as np

from benchmarks import speed
from benchmarks.compare import SUITES
from benchmarks.jobs import RESULTS, read, select
from benchmarks.report import table
from benchmarks.training import CHECKPOINT

GOOD = {"Hopper-v4": 2300, "Humanoid-v4": 4800}  # just under SAC's published returns at 200,000 steps and at a million
AGENTS = ["CRPN", "PPO, 8 environments", "SAC"]


def curve(agent: str, task: str) -> dict[int, float]:
    """The mean return at some steps."""
    if agent == "CRPN":
        records = read(RESULTS / "training.jsonl")
        runs = [
            run["checkpoints"] for job in select(SUITES["mujoco"], agent=agent, task=task) for run in select(records, **job)
        ]
        return {index * CHECKPOINT: mean for index, mean in enumerate(np.mean(runs, axis=0), 1)}
    rows = select(list(csv.DictReader((RESULTS / "returns_quoted.csv").read_text().splitlines())), method=agent[:3], task=task)
    return {int(row["env_steps"]): float(row["mean_return"]) for row in rows}


def minutes(returns: dict[int, float], good: float, per_step: float) -> str:
    """From the last point under that return to the first that reaches it."""
    before = 0
    for steps, found in returns.items():
        if found >= good:
            return f"{before * per_step / 60:.1f} to {steps * per_step / 60:.1f}"
        before = steps
    return f"over {before * per_step / 60:.1f}"


if __name__ == "__main__":
    rows = [["Task", "Return", *AGENTS]]
    for run in speed.recorded(GOOD, [*speed.AGENTS, *speed.PEERS]):
        task, good, seconds = run["task"], GOOD[run["task"]], run["seconds"]
        rows.append([task, str(good), *(minutes(curve(agent, task), good, seconds[agent]["learn"]) for agent in AGENTS)])
    print(table(rows))
