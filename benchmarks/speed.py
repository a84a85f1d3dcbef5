"""CPU time for each step beside stock PPO's, and where ours goes. All of a task's figures are from one process, in turns."""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import tasks
from benchmarks.report import table
from benchmarks.training import make_agent

TASKS = ["Hopper-v4", "Humanoid-v4", "LunarLander-v3", "Taxi-v4"]
AGENTS = ["CRPN", "CRPN, memory", "CRPN, value critic", "CRPN, n_critic_updates=256"]
TURN, TURNS = 2048, 2  # after one to warm up


def clock(owner: Any, name: str, seconds: Counter[str]) -> None:
    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[name] += time.process_time() - start
        return result

    setattr(owner, name, partial(timed, getattr(owner, name)))


def measure(task: str, agents: list[str]) -> list[Counter[str]]:
    """CPU seconds by phase."""
    models = [make_agent(agent, task, make_vec_env(partial(tasks.make, task)), 0).learn(TURN) for agent in agents]
    seconds: list[Counter[str]] = [Counter() for _ in agents]
    for model, counter in zip(models, seconds, strict=True):
        clock(model, "learn", counter)
        clock(model, "collect_rollouts", counter)
        if hasattr(model, "_parts"):
            clock(model._parts.critic, "assess", counter)
    for model in models * TURNS:
        model.learn(TURN, reset_num_timesteps=False)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--agents", nargs="+", default=AGENTS)
    args = parser.parse_args()
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows = [["Task", "PPO, ms a step", *args.agents, "The first's collecting, critic and step"]]
    for task in args.tasks:
        ppo, *ours = measure(task, ["Stock PPO", *args.agents])
        shares = [ours[0][name] / ours[0]["learn"] for name in ("collect_rollouts", "assess")]
        split = ", ".join(f"{share:.0%}" for share in [*shares, 1 - sum(shares)])
        ratios = [f"{each['learn'] / ppo['learn']:.2f}" for each in ours]
        rows.append([task, f"{ppo['learn'] / (TURN * TURNS) * 1e3:.2f}", *ratios, split])
    print(table(rows))


if __name__ == "__main__":
    main()
