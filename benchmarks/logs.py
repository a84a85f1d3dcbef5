"""
Learning from the logs of MuJoCo tasks: ``pretrain`` beside plain cloning, and beside d3rlpy's TD3+BC for the same CPU time.
The controller is a half-trained model. The logs are its noisy steps, or the replay of its training.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.cloning import Clone
from benchmarks.compare import SEEDS
from benchmarks.drawn.logs import episode
from benchmarks.jobs import RESULTS, Record, learner, run_missing
from benchmarks.report import table
from sb3_crpn import CRPN

TASKS = "Hopper-v4", "Walker2d-v4", "HalfCheetah-v4"
TEACHER_STEPS, LOGGED_STEPS, NOISE = 25_600, 50_000, 0.1
LIVE_STEPS, LIVE_ROUNDS = 2048, 4
N_EPISODES = 10
Episodes = list[dict[str, Any]]
Policy = Callable[[np.ndarray], np.ndarray]


def mean_return(episodes: Episodes) -> float:
    return round(float(np.mean([each["rewards"].sum() for each in episodes])))


def deterministic(model: CRPN) -> Policy:
    return lambda obs: model.predict(obs, deterministic=True)[0]


def noisy_logs(env: gym.Env, policy: Policy, seed: int) -> Episodes:
    rng, found = np.random.default_rng(seed), []
    while sum(len(each["rewards"]) for each in found) < LOGGED_STEPS:
        found.append(episode(env, lambda obs: np.float32(rng.normal(policy(obs), NOISE)).clip(-1, 1), len(found)))
    return found


def td3_bc(episodes: Episodes, seed: int, seconds: float) -> Policy:
    """With d3rlpy's defaults, and standardized observations as in its paper (Fujimoto and Gu, 2021)."""
    import d3rlpy

    d3rlpy.seed(seed)
    own = [
        d3rlpy.dataset.Episode(
            *(np.float32(rows) for rows in (each["observations"][:-1], each["actions"], each["rewards"][:, None])),
            bool(each["terminations"][-1]),
        )
        for each in episodes
    ]
    agent = d3rlpy.algos.TD3PlusBCConfig(observation_scaler=d3rlpy.preprocessing.StandardObservationScaler()).create()
    replay, start = d3rlpy.dataset.create_infinite_replay_buffer(own), time.process_time()
    quiet = dict(logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    for _ in agent.fitter(replay, n_steps=10**7, n_steps_per_epoch=100, **quiet):
        if time.process_time() - start > seconds:
            break
    return lambda obs: agent.predict(np.float32(obs[None]))[0]


def run(task: str, seed: int, learner: str = "") -> Record:
    """``controller`` is the teacher's deterministic return, and ``logged`` that of the episodes in the logs."""
    warnings.simplefilter("ignore")
    env, teacher = gym.make(task), CRPN("MlpPolicy", task, seed=seed, device="cpu").learn(TEACHER_STEPS)

    def judged(policy: Policy) -> float:
        return mean_return([episode(env, policy, 1000 + index) for index in range(N_EPISODES)])

    def from_logs(episodes: Episodes) -> Record:
        model, start = CRPN("MlpPolicy", task, seed=seed + 1, device="cpu"), time.process_time()
        model.replay_buffer.add_episodes(episodes)
        model.pretrain()
        seconds, policy = round(time.process_time() - start, 1), deterministic(model)
        found = dict(logged=mean_return(episodes), pretrain=judged(policy), cpu=seconds)
        live = [judged(policy) for _ in range(LIVE_ROUNDS) if model.learn(LIVE_STEPS, reset_num_timesteps=False)]
        return found | dict(
            live=live, cloning=judged(Clone(env, episodes, seed)), td3_bc=judged(td3_bc(episodes, seed, seconds))
        )

    logs = dict(noisy=noisy_logs(env, deterministic(teacher), seed), replay=teacher.replay_buffer.episodes())
    return dict(controller=judged(deterministic(teacher)), logs={name: from_logs(each) for name, each in logs.items()})


def report(runs: list[Record]) -> str:
    rows = [["Logs", "Controller", "In the logs", "`pretrain`", "CPU seconds", "Lowest when live", "Cloning", "TD3+BC"]]
    ratios = []
    for run in runs:
        for name, own in run["logs"].items():
            cells = [own["logged"], own["pretrain"], own["cpu"], min(own["live"]), own["cloning"], own["td3_bc"]]
            rows.append([f"{run['task']}, {name}", *(f"{each:.0f}" for each in (run["controller"], *cells))])
            ratios.append(np.divide(cells, run["controller"]))
    means = [f"{each:.2f}" for each in np.mean(ratios, 0)]
    return table([*rows, ["Times the controller", "", *means[:2], "", *means[3:]]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS[:1], help="tune on seeds under 20,000")
    parser.add_argument("--results", type=Path, default=RESULTS / "logs.jsonl")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    jobs = [dict(task=task, seed=seed, learner=learner()) for task in args.tasks for seed in args.seeds]
    print(report(run_missing(run, jobs, args.results, args.workers)))


if __name__ == "__main__":
    main()
