"""Learning speed beside other algorithms. Trains what benchmarks/results lacks, then prints tables and draws a picture."""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.jobs import RESULTS, Record, learner, read, run_missing, select
from benchmarks.training import OURS, train

SEEDS = list(range(20_000, 20_010))  # for reports: tune on lower ones
PEER_SEEDS = [1000, 2000, 3000]  # nothing of theirs is tuned here
MUJOCO = dict.fromkeys(["Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Humanoid-v4"], 200_000)


def grid(agents: list[str], tasks: dict[str, int], seeds: list[int], n_envs: int = 1, **settings: Any) -> list[Record]:
    return [
        dict(agent=agent, task=task, seed=seed, steps=tasks[task], n_envs=n_envs, **settings)
        | (dict(learner=learner()) if agent in OURS else {})
        for seed, task, agent in product(seeds, tasks, agents)
    ]


SUITES = {
    "mujoco": grid(["CRPN"], MUJOCO, SEEDS[:3]) + grid(["PPO", "TRPO"], MUJOCO, PEER_SEEDS, n_envs=8),
    "long": grid(["CRPN"], {"Humanoid-v4": 1_000_000}, SEEDS[:1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["mujoco"])
    parser.add_argument("--quick", action="store_true", help="two seeds of 16,000 steps on Hopper, written to logs/")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results, images = (Path("logs"), Path("logs")) if args.quick else (RESULTS, RESULTS.parents[1] / "docs/images")
    for suite in ["mujoco"] if args.quick else args.suites:
        done, jobs = read(results / "training.jsonl"), SUITES[suite]
        if args.quick:
            jobs = [
                job | dict(steps=16_000)
                for job in jobs
                if job["task"] == "Hopper-v4" and job["seed"] in SEEDS[:2] + PEER_SEEDS[:2]
            ]
        recorded = [job for job in jobs if select(done, **job)] if args.no_train else jobs
        print(f"\n## {suite}: {len(recorded)} of {len(jobs)} runs\n")
        records = run_missing(train, recorded, results / "training.jsonl", args.workers)
        if suite == "long":
            print(report.fifths_table(records))
            print(f"\n{report.gait_table(records)}")
        elif select(records, agent="CRPN"):
            print(report.final_table(records))
            print(f"\n{report.gait_table(records)}")
            print(f"\n{report.returns_table(records)}")
            print(f"\n{report.speedup_table(records)}")
            report.draw(records, images / "learning_curves.png")


if __name__ == "__main__":
    main()
