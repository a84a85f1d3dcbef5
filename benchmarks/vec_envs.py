"""Steps per second and memory of RayVecEnv beside SB3's vector environments. Runs itself in a loopback-only namespace."""

import argparse
import sys
import time
from typing import Any

import numpy as np
import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from benchmarks.loopback import is_isolated, run_isolated
from sb3_crpn.distributed import RayVecEnv


def measure(kind: type[VecEnv], task: str, n_envs: int, seconds: float, **kwargs: Any) -> tuple[float, float]:
    """Steps per second under random actions, and the proportional memory of all processes in GiB."""
    env = make_vec_env(task, n_envs, seed=0, vec_env_cls=kind, vec_env_kwargs=kwargs)
    actions = np.array([[env.action_space.sample() for _ in range(n_envs)] for _ in range(30)])
    env.reset()
    for action in [*actions] * 3:  # until the episodes are out of step, and Ray has settled
        env.step(action)
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        env.step(actions[steps % len(actions)])
        steps += 1
    rate = steps * n_envs / (time.perf_counter() - start)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memory = sum(process.memory_full_info().pss for process in processes if process.status() != psutil.STATUS_ZOMBIE)
    env.close()
    return rate, memory / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--subproc-envs", type=int, default=100, help="lower it if that many processes do not fit in memory")
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    if not is_isolated():
        run_isolated([sys.executable, "-m", "benchmarks.vec_envs", *sys.argv[1:]])
    print("| Task | Vector environment | Environments | Steps/s | Times DummyVecEnv | GiB |")
    for task in ["CartPole-v1", "Humanoid-v4"]:
        cases = [(DummyVecEnv, 100, {}), (RayVecEnv, 100, dict(n_workers=args.workers))]
        cases += [(SubprocVecEnv, args.subproc_envs, dict(start_method="fork"))] * (task == "Humanoid-v4")
        results = [measure(kind, task, n_envs, args.seconds, **kwargs) for kind, n_envs, kwargs in cases]
        for (kind, n_envs, _), (rate, memory) in zip(cases, results, strict=True):
            print(
                f"| {task} | {kind.__name__} | {n_envs} | {rate:.0f} | {rate / results[0][0]:.2f} | {memory:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
