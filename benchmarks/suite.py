"""Suites of fixed tasks, beside other algorithms. Trains what benchmarks/results lacks, and prints a table."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

from benchmarks.compare import PEER_SEEDS, SEEDS, grid
from benchmarks.coordination import TASKS as COORDINATION
from benchmarks.jobs import RESULTS, Record, read, run_missing, select
from benchmarks.report import N_RESAMPLES, table
from benchmarks.tasks import DM_CONTROL
from benchmarks.training import OURS, train, zoo_entry


class Task(NamedTuple):
    """A return of ``poor``, about that of an untrained policy, scores 0, and one of ``good`` scores 1."""

    steps: int
    poor: float
    good: float
    n_eval: int = 10


SUITES = {
    "dm_control": dict.fromkeys(DM_CONTROL, Task(50_000, 0, 1000)),
    "mujoco": {
        "Hopper-v4": Task(50_000, 0, 3650),
        "Walker2d-v4": Task(50_000, 0, 5311),
        "HalfCheetah-v4": Task(50_000, 0, 10_835),
    },
    "mujoco_200k": {
        "Hopper-v4": Task(200_000, 0, 3650),
        "Walker2d-v4": Task(200_000, 0, 5311),
        "HalfCheetah-v4": Task(200_000, 0, 10_835),
        "Humanoid-v4": Task(200_000, 0, 9640),
    },
    "small": {
        "Pendulum-v1": Task(20_000, -1200, -140),
        "MountainCarContinuous-v0": Task(20_000, 0, 95),
        "Spot": Task(24_576, 0, 6.3),
        "Feed": Task(24_576, 0, 27),
        "Zones": Task(24_576, -700, 0),
    },
    "sparse": {"Lift": Task(30_000, 0, 320), "SwingUp": Task(30_000, 0, 430), "Search": Task(30_000, 0, 200)},
    "choices": {
        "LunarLander-v3": Task(50_000, -180, 280, 20),
        "MountainCar-v0": Task(50_000, -200, -100, 50),
        "Acrobot-v1": Task(30_000, -500, -70, 50),
        "CartPole-v1": Task(20_000, 20, 500),
        "Taxi-v4": Task(80_000, -200, 8, 100),
        "FrozenLake8x8-v1": Task(40_000, 0, 0.9, 200),
        "Job shop": Task(32_768, -60, -40, 200),
        "Queues": Task(24_576, -160, -31),
        "Breakout": Task(100_000, 0, 20, 50),
        "Maintain": Task(20_480, 46, 243),
        **dict.fromkeys(COORDINATION, Task(6144, 0, 1, 200)),
    },
    "goals": {"Twelve bits": Task(8192, 0, 1, 100), "Push": Task(50_000, 0, 1, 100), "parking-v0": Task(50_000, 0, 1, 50)},
    "boards": {"Breakout, picture": Task(100_000, 0, 20, 50)},
    "memory": {
        "CartPoleNoVel-v1": Task(30_000, 20, 500),
        "MountainCarContinuousNoVel-v0": Task(30_000, 0, 95),
        "PendulumNoVel-v1": Task(20_000, -1200, -140),
        "T-maze": Task(20_000, 0, 1, 50),
        "HopperNoVel-v5": Task(100_000, 0, 3500),
        "HalfCheetahNoVel-v5": Task(50_000, 0, 10_000),
    },
}
SUITES["coordination"] = {name: SUITES["choices"][name] for name in COORDINATION}
#: The agents of each published table, and their numbers of seeds
PUBLISHED = {
    "dm_control": {"CRPN": 3},
    "small": {"CRPN": 3},
    "sparse": {"CRPN": 3},
    "choices": {"CRPN": 2, "Stock PPO": 1, "DQN": 1},
    "goals": {"CRPN": 3, "SAC with HER": 1},
    "boards": {"CRPN": 1},
    "coordination": {"CRPN": 10, "CRPN, no Hessian": 10},
    "memory": {"CRPN, memory": 1, "RecurrentPPO": 1, "PPO, four frames": 1},
}
#: The peers that run with the Zoo's settings for the task, and so with its number of environments
TUNED = {"DQN": "dqn", "RecurrentPPO": "ppo_lstm", "PPO, four frames": "ppo"}

#: SAC with HER gets fewer steps, which still cost it more CPU time than our whole run
HER_STEPS = {"Push": 10_000, "parking-v0": 20_000}


def jobs_for(agent: str, name: str, task: Task, seeds: list[int]) -> list[Record]:
    if agent == "SAC with HER":
        return grid([agent], {name: HER_STEPS[name]}, seeds, n_eval=task.n_eval) if name in HER_STEPS else []
    try:
        entry = zoo_entry(TUNED[agent], name.replace("NoVel", "") if TUNED[agent] == "ppo" else name) if agent in TUNED else {}
    except KeyError:
        return []
    return grid(
        [agent], {name: task.steps}, seeds, entry.get("n_envs", 1), **(dict(n_eval=task.n_eval) if task.n_eval != 10 else {})
    )


def final_return(records: list[Record], job: Record) -> float | None:
    return runs[0]["final"] if (runs := select(records, **job)) else None


def interquartile_mean(scores: list[np.ndarray]) -> str:
    """Of all runs, with a 95% interval from resampling each task's seeds. Each task weighs the same."""
    rng, common = np.random.default_rng(0), np.lcm.reduce([len(each) for each in scores])
    rows = [np.vstack([each, rng.choice(each, (N_RESAMPLES, len(each)))]).repeat(common // len(each), 1) for each in scores]
    mean, *resampled = trim_mean(np.hstack(rows), 0.25, axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{mean:.2f}" + f" ({low:.2f} to {high:.2f})" * int(low < high)


def report(records: list[Record], jobs: dict[tuple[str, str], list[Record]], suite: dict[str, Task], cpu: bool = False) -> str:
    """Each cell has the mean return, its score, each seed's return and, with ``cpu``, a run's mean CPU seconds."""
    agents = list(dict.fromkeys(agent for agent, _ in jobs))
    rows, scores = [["Task", "Steps", *agents]], {agent: [] for agent in agents}
    for name, task in suite.items():
        rows.append([name, f"{task.steps:,}"])
        for agent in agents:
            returns = np.array([each for job in jobs[agent, name] if (each := final_return(records, job)) is not None])
            digits = 0 if task.good - task.poor > 200 else 1 if task.good - task.poor > 2 else 2
            cell, seconds = "", []
            if len(returns):
                scores[agent].append((returns - task.poor) / (task.good - task.poor))
                each_seed = f" ({', '.join(f'{each:.{digits}f}' for each in returns)})" * (len(returns) > 1)
                seconds = [max(run["cpu"]) for job in jobs[agent, name] for run in select(records, **job) if cpu]
                cell = f"{returns.mean():.{digits}f} = {scores[agent][-1].mean():.2f}{each_seed}"
            rows[-1].append(cell + f", {np.mean(seconds):.0f} s" if seconds else cell)
    means = [interquartile_mean(each) if len(each) == len(suite) else "" for each in scores.values()]
    return table([*rows, ["Interquartile mean", "", *means]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=PUBLISHED, default="small")
    parser.add_argument("--agents", nargs="+", help="names from benchmarks/training.py; by default the published ones")
    parser.add_argument("--tasks", nargs="+", help="by default all of the suite's")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default the published ones; tune on seeds under 20,000")
    parser.add_argument("--results", type=Path, default=RESULTS / "training.jsonl")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    suite = {name: SUITES[args.suite][name] for name in args.tasks or SUITES[args.suite]}
    published = PUBLISHED[args.suite]
    jobs = {
        (agent, name): jobs_for(
            agent, name, task, args.seeds or (SEEDS if agent in OURS else PEER_SEEDS)[: published.get(agent, 3)]
        )
        for agent in args.agents or published
        for name, task in suite.items()
    }
    if not args.no_train:
        done = read(args.results)
        missing = [job for each in jobs.values() for job in each if final_return(done, job) is None]
        run_missing(train, sorted(missing, key=lambda job: job["seed"]), args.results, args.workers)
    print(report(read(args.results), jobs, suite, cpu=args.suite in ("goals", "memory")))


if __name__ == "__main__":
    main()
