"""Learning speed beside PPO and TRPO. Trains what benchmarks/results lacks, then prints the tables and draws the pictures."""

import argparse
from itertools import product
from pathlib import Path

from benchmarks import report
from benchmarks.jobs import RESULTS, Record, read, run_missing, select
from benchmarks.training import OURS, train

SEEDS = [1000, 2000, 3000, 4000, 5000]  # the defaults were tuned on seeds under 1,000
MUJOCO = ["Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Humanoid-v4"]
OTHERS = {
    "CartPole-v1": 30_000,
    "Acrobot-v1": 30_000,
    "Pendulum-v1": 50_000,
    "Reacher-v5": 30_000,
    "InvertedDoublePendulum-v5": 30_000,
}


def grid(agents: list[str], tasks: dict[str, int], seeds: list[int], n_envs: int = 8) -> list[Record]:
    return [dict(agent=a, task=t, seed=s, steps=tasks[t], n_envs=n_envs) for s, t, a in product(seeds, tasks, agents)]


SUITES = {
    "mujoco": grid(["CRPN", "ACRPN", "PPO", "TRPO", "TRPO, matched"], dict.fromkeys(MUJOCO, 200_000), SEEDS),
    "ablation": grid(list(OURS)[1:], {"HalfCheetah-v4": 200_000, "Reacher-v5": 40_000, "CartPole-v1": 24_000}, SEEDS),
    "others": grid(["CRPN", "PPO, no wrapper"], OTHERS, SEEDS[:3], n_envs=1),
    "humanoid": grid(["ACRPN, Zoo settings"], {"Humanoid-v4": 1_000_000}, SEEDS[:3]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--quick", action="store_true", help="two seeds of 16,000 steps on Hopper, written to logs/")
    parser.add_argument("--no-train", action="store_true", help="report on the agents whose runs are all recorded")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results, images = (Path("logs"), Path("logs")) if args.quick else (RESULTS, RESULTS.parents[1] / "docs/images")
    for suite in ["mujoco"] if args.quick else args.suites:
        jobs = SUITES[suite]
        if args.quick:
            jobs = [job | dict(steps=16_000) for job in jobs if job["task"] == MUJOCO[0] and job["seed"] in SEEDS[:2]]
        done = read(results / "training.jsonl")
        unfinished = {job["agent"] for job in jobs if args.no_train and not select(done, **job)}
        if unfinished:
            print(f"\n{suite}: left out for lack of runs, as is any comparison: {'; '.join(sorted(unfinished))}")
            if not (jobs := [job for job in jobs if job["agent"] not in unfinished]):
                continue
        records = run_missing(train, jobs, results / "training.jsonl", args.workers)
        print(f"\n## {suite}\n\n{report.returns_table(records)}")
        if suite == "mujoco" and not unfinished:  # the comparison needs every agent
            print(f"\n{report.speedup_table(records)}")
            report.draw(records, images / "learning_curves.png")


if __name__ == "__main__":
    main()
