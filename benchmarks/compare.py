"""Learning speed beside other algorithms. Trains what benchmarks/results lacks, then prints tables and draws a picture."""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.jobs import RESULTS, Record, read, run_missing, select
from benchmarks.training import OURS, train
from sb3_crpn.algorithms.recipes import DEFAULTS_VERSION

SEEDS = [1000, 2000, 3000, 4000, 5000]  # the defaults were tuned on seeds under 1,000
MUJOCO = dict.fromkeys(["Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Humanoid-v4"], 200_000)
UNTUNED = {"Swimmer-v5": 40_000, "Reacher-v5": 20_000, "BipedalWalker-v3": 40_000}
ABLATED = dict.fromkeys(["Hopper-v4", "Walker2d-v4", "HalfCheetah-v4"], 60_000)


def grid(agents: list[str], tasks: dict[str, int], seeds: list[int], n_envs: int = 1, **settings: Any) -> list[Record]:
    return [
        dict(agent=agent, task=task, seed=seed, steps=tasks[task], n_envs=n_envs, **settings)
        | (dict(version=DEFAULTS_VERSION) if agent in OURS else {})
        for seed, task, agent in product(seeds, tasks, agents)
    ]


SUITES = {
    "mujoco": grid(["CRPN"], MUJOCO, SEEDS) + grid(["PPO", "TRPO", "TRPO, matched"], MUJOCO, SEEDS, n_envs=8),
    "classic": grid(["CRPN"], {"Pendulum-v1": 20_000, "MountainCarContinuous-v0": 20_000}, SEEDS[:3]),
    "value": grid(["CRPN, value critic"], {"Humanoid-v4": 200_000}, SEEDS[:2], n_envs=8),
    "untuned": grid(["CRPN", "CRPN, value critic"], UNTUNED, SEEDS[:2]),  # needs `pip install box2d`
    "ablation": grid(["CRPN"], {task: MUJOCO[task] for task in ABLATED}, SEEDS) + grid(["CRPN, no Hessian"], ABLATED, SEEDS),
    "target_kl": [
        job
        for target_kl in (0.1, 1.0, 10.0)
        for job in grid(["CRPN", "CRPN, no Hessian"], {"HalfCheetah-v4": 30_000}, SEEDS[:3], target_kl=target_kl, alpha=0.1)
    ],
    "long": grid(["CRPN"], {"Walker2d-v4": 1_000_000, "Humanoid-v4": 1_000_000}, SEEDS[-2:]),
    "sac": grid(["SAC", "SBX's SAC"], MUJOCO, SEEDS[:2], cpu_factor=3),  # the second needs `pip install sbx-rl`
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["mujoco", "classic", "value"])
    parser.add_argument("--quick", action="store_true", help="two seeds of 16,000 steps on Hopper, written to logs/")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results, images = (Path("logs"), Path("logs")) if args.quick else (RESULTS, RESULTS.parents[1] / "docs/images")
    for suite in ["mujoco"] if args.quick else args.suites:
        done, jobs = read(results / "training.jsonl"), SUITES[suite]
        if args.quick:
            jobs = [job | dict(steps=16_000) for job in jobs if job["task"] == "Hopper-v4" and job["seed"] in SEEDS[:2]]
        recorded = [job for job in jobs if select(done, **job)] if args.no_train else jobs
        print(f"\n## {suite}: {len(recorded)} of {len(jobs)} runs\n")
        records = run_missing(train, recorded, results / "training.jsonl", args.workers)
        print(report.paired_table(records) if suite == "ablation" else report.final_table(records))
        if suite == "long":
            print(f"\n{report.fifths_table(records)}")
        if suite == "sac":
            print(f"\n{report.stopped_table(records)}")
        if suite in ("mujoco", "value") and records:
            print(f"\n{report.returns_table(records)}")
        if suite == "mujoco" and select(records, agent="CRPN"):
            print(f"\n{report.speedup_table(records)}")
            report.draw(records, images / "learning_curves.png")


if __name__ == "__main__":
    main()
