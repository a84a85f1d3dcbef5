"""Steps per second beside PPO, where the time goes, and how time and memory grow. Each figure is from a fresh process."""

import multiprocessing
import resource
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import ACRPN, CRPN

ALGORITHMS = {"PPO": PPO, "CRPN": CRPN, "ACRPN": ACRPN}
STEPS = 8192


def measure(algorithm: str, task: str, steps: int, n_envs: int = 1, env_kwargs: Any = None, **kwargs: Any) -> dict[str, float]:
    """Seconds by phase, and the process's peak memory before and after training."""
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    env = make_vec_env(lambda: gym.make(task, **env_kwargs or {}), n_envs)
    model = ALGORITHMS[algorithm](kwargs.pop("policy", "MlpPolicy"), env, seed=0, device="cpu", **kwargs)
    seconds: Counter[str] = Counter()

    def clock(owner: Any, name: str) -> None:
        def timed(*args: Any, function: Callable[..., Any] = getattr(owner, name), **kwargs: Any) -> Any:  # noqa: B008
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[name] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    clock(env, "step")
    for name in ["learn", "collect_rollouts", "train"]:
        clock(model, name)
    if algorithm != "PPO":
        clock(model._parts.critic, "assess")
        clock(model._parts.rule, "propose")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    model.learn(steps)
    return dict(
        seconds, steps=model.num_timesteps, before=before, peak=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    )


def fresh(*args: Any, **kwargs: Any) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, args, kwargs)


def main() -> None:
    print("| Task | | Steps/s | Times PPO | Simulator | Acting | Estimation | Solver | Critic |")
    for task in ["CartPole-v1", "Hopper-v4", "HalfCheetah-v4", "Humanoid-v4"]:
        ppo = fresh("PPO", task, STEPS)["learn"]
        for algorithm in ["CRPN", "ACRPN"]:
            t = fresh(algorithm, task, STEPS)
            solver, critic = t["propose"], t["assess"]
            parts = [t["step"], t["collect_rollouts"] - t["step"], t["train"] - solver - critic, solver, critic]
            shares = " | ".join(f"{part / t['learn']:.0%}" for part in parts)
            print(f"| {task} | {algorithm} | {STEPS / t['learn']:.0f} | {ppo / t['learn']:.1f} | {shares} |", flush=True)

    print("\n| ACRPN on HalfCheetah-v4 | Seconds per update | MiB added by training |")
    for name, batch, width in [
        ("Defaults", 1024, 64),
        ("10 times the batch", 10240, 64),
        ("10 times the parameters", 1024, 227),
    ]:
        t = fresh("ACRPN", "HalfCheetah-v4", 3 * batch, 8, n_steps=batch // 8, policy_kwargs=dict(net_arch=[width] * 2))
        print(f"| {name} | {t['train'] / 3:.2f} | {t['peak'] - t['before']:.0f} |", flush=True)

    immortal = dict(terminate_when_unhealthy=False)
    t = fresh("ACRPN", "Humanoid-v4", 1, 10, immortal, policy="SoftmaxMlpPolicy", **ACRPN.PAPER_KWARGS)
    print(f"\nThe paper's largest batch, {t['steps']} steps: {t['train']:.0f} s to update, {t['peak']:.0f} MiB at the peak")


if __name__ == "__main__":
    main()
