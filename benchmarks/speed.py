"""
CPU time for each step beside stock PPO's, and where ours goes. All of a task's figures are from one process, in turns.
Measures what benchmarks/results lacks.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import tasks
from benchmarks.jobs import RESULTS, Record, learner, run_missing
from benchmarks.report import table
from benchmarks.training import make_agent

TASKS = ["Hopper-v4", "Humanoid-v4", "LunarLander-v3", "Taxi-v4"]
AGENTS = ["CRPN", "CRPN, memory", "CRPN, value critic"]
#: With the steps of each one's turn. SBX needs `pip install sbx-rl`.
PEERS = {"PPO, 8 environments": 2048, "SAC": 128, "SBX's SAC": 256}
TURN, TURNS = 2048, 3  # after one to warm up


def clock(owner: Any, name: str, seconds: Counter[str]) -> None:
    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[name] += time.process_time() - start
        return result

    setattr(owner, name, partial(timed, getattr(owner, name)))


def measure(task: str, agents: list[str], learner: str = "") -> Record:
    """CPU seconds for each step, by agent and phase. SAC is left out for discrete actions. ``learner`` marks the record."""
    warnings.simplefilter("ignore")
    turns, models = {}, {}
    for agent in agents:
        env = make_vec_env(partial(tasks.make, task), 8 if agent == "PPO, 8 environments" else 1)
        if "SAC" not in agent or isinstance(env.action_space, spaces.Box):
            turns[agent] = PEERS.get(agent, TURN)
            models[agent] = make_agent(agent, task, env, 0).learn(turns[agent])
    seconds: dict[str, Counter[str]] = {agent: Counter() for agent in models}
    for agent, model in models.items():
        clock(model, "learn", seconds[agent])
        clock(model, "collect_rollouts", seconds[agent])
        if hasattr(model, "_parts"):
            clock(model._parts.critic, "fit", seconds[agent])
    for agent in [*models] * TURNS:
        models[agent].learn(turns[agent], reset_num_timesteps=False)
    for agent, phases in seconds.items():
        seconds[agent] = Counter({name: round(each / (TURNS * turns[agent]), 7) for name, each in phases.items()})
    return dict(seconds=seconds)


def recorded(names: Iterable[str], agents: list[str], path: Path = RESULTS / "speed.jsonl") -> list[Record]:
    """One task at a time, so that none slows another."""
    jobs = [dict(task=task, agents=["Stock PPO", *agents], learner=learner()) for task in names]
    return run_missing(measure, jobs, path, workers=1)


def with_threads(task: str, threads: int) -> float:
    """The defaults' time on the wall clock with that many of torch's threads, over that with one."""
    model, seconds = make_agent("CRPN", task, make_vec_env(partial(tasks.make, task)), 0).learn(TURN), [0.0, 0.0]
    for index in [0, 1] * 2 * TURNS:
        th.set_num_threads(threads if index else 1)
        start = time.perf_counter()
        model.learn(TURN // 4, reset_num_timesteps=False)
        seconds[index] += time.perf_counter() - start
    th.set_num_threads(1)
    return seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--agents", nargs="+", default=[*AGENTS, *PEERS])
    parser.add_argument("--results", type=Path, default=RESULTS / "speed.jsonl")
    parser.add_argument("--threads", action="store_true", help="instead, compare torch's default threads with one")
    args, threads = parser.parse_args(), th.get_num_threads()
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.threads:
        rows = [[task, f"{with_threads(task, threads):.2f}"] for task in args.tasks]
        return print(table([["Task", f"{threads} threads over one"], *rows]))
    rows = [["Task", "PPO, ms a step", *args.agents, "The first's collecting, critic and step"]]
    for run in recorded(args.tasks, args.agents, args.results):
        task, seconds = run["task"], run["seconds"]
        ppo, first = seconds["Stock PPO"]["learn"], seconds[args.agents[0]]
        shares = [first[name] / first["learn"] for name in ("collect_rollouts", "fit")]
        split = ", ".join(f"{share:.0%}" for share in [*shares, 1 - sum(shares)])
        ratios = [f"{seconds[agent]['learn'] / ppo:.2f}" if agent in seconds else "" for agent in args.agents]
        rows.append([task, f"{ppo * 1e3:.2f}", *ratios, split])
    print(table(rows))


if __name__ == "__main__":
    main()
