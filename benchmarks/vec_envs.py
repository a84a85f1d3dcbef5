"""Collecting and training with RayVecEnv, beside DummyVecEnv. Runs itself in a loopback-only namespace."""

import argparse
import pickle
import sys
import time
import warnings
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.loopback import is_isolated, run_isolated
from benchmarks.report import table
from sb3_crpn import CRPN
from sb3_crpn.distributed import RayVecEnv
from sb3_crpn.rollouts.workers import _pack


def make(task: Any, n_envs: int, n_workers: int) -> Any:
    """No workers means DummyVecEnv."""
    on_ray = dict(vec_env_cls=RayVecEnv, vec_env_kwargs=dict(n_workers=n_workers))
    return make_vec_env(task, n_envs, seed=0, **on_ray if n_workers else {})


def rate(env: Any, seconds: float, train: bool, **settings: Any) -> tuple[float, float, CRPN]:
    """Simulated steps a second, the share of them that reach the buffer, and the model."""
    model = CRPN("MlpPolicy", env, critic="value", seed=0, device="cpu", **settings).learn(1)
    callback, used, first, start = model._init_callback(None), 0, model.num_timesteps, time.perf_counter()
    while time.perf_counter() - start < seconds:
        model.collect_rollouts(env, callback, model.rollout_buffer, model.n_steps)
        used += model.rollout_buffer.rewards.size
        if train:
            model.train()
    steps = model.num_timesteps - first
    return steps / (time.perf_counter() - start), used / steps, model


def sleepy() -> gym.Env:
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.005) or reward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    if not is_isolated():
        run_isolated([sys.executable, "-m", "benchmarks.vec_envs", *sys.argv[1:]])
    th.set_num_threads(1)
    warnings.simplefilter("ignore")

    rows = [["", "DummyVecEnv, steps/s", "RayVecEnv", "With act_in_workers"]]
    for task in ["CartPole-v1", "Humanoid-v4"]:
        dummy, ray = (make(task, 100, n_workers) for n_workers in (0, args.workers))
        cases = [(dummy, {}), (ray, {}), (ray, dict(act_in_workers=True))]
        for train in [False, True][: 1 + (task != "CartPole-v1")]:
            base, *others = (rate(env, args.seconds, train, n_steps=64, **settings)[0] for env, settings in cases)
            rows.append(
                [
                    f"{'Training' if train else 'Collection'} on {task}",
                    f"{base:,.0f}",
                    *(f"{each / base:.2f}" for each in others),
                ]
            )
        if task == "Humanoid-v4":
            sent, play = [], ray._play
            ray._play = lambda order, sent=sent, play=play: sent.append(play(order)) or sent[-1]
            model = rate(ray, 1e-3, False, n_steps=64, act_in_workers=True)[2]
            start = time.perf_counter()
            model.train()
            print(
                f"An update: {time.perf_counter() - start:.2f} s; {len(_pack(model.policy)):,} bytes to each worker",
                end="",
            )
            print(f", and {len(pickle.dumps(sent[-1])) // 6400:,} back for each step")
        ray.close()

    dummy, ray = (make("CartPole-v1", 50, n_workers) for n_workers in (0, args.workers))
    shares = [rate(env, 1, False, n_episodes=50, act_in_workers=env is ray)[1] for env in (dummy, ray)]
    rows.append(["Steps used: 50 CartPoles, 50 episodes", f"{shares[0]:.0%}", f"{shares[0]:.0%}", f"{shares[1]:.0%}"])
    ray.close()
    print(table(rows))

    rates = []
    for n_workers in (1, 16):
        env = make(sleepy, 16, n_workers)
        rates.append(rate(env, 2, False, n_steps=128, act_in_workers=True)[0])
        env.close()
    print(f"With 5 ms of sleep in each step, 16 workers collect {rates[1] / rates[0]:.1f} times as fast as one")


if __name__ == "__main__":
    main()
