"""CPU time for each step beside stock PPO's, and where ours goes. Each figure is from a fresh process, all in one run."""

import multiprocessing
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3 import PPO

from benchmarks.report import table
from sb3_crpn import ACRPN, CRPN

ALGORITHMS = {"PPO": (PPO, {}), "CRPN": (CRPN, {}), "ACRPN": (ACRPN, {}), "CRPN, value critic": (CRPN, dict(critic="value"))}
WARM_UP, STEPS = 2048, 6144


def measure(algorithm: str, task: str) -> Counter[str]:
    """CPU seconds by phase."""
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    kind, settings = ALGORITHMS[algorithm]
    model, seconds = kind("MlpPolicy", task, seed=0, device="cpu", **settings).learn(WARM_UP), Counter()

    def clock(owner: Any, name: str) -> None:
        def timed(*args: Any, function: Callable[..., Any] = getattr(owner, name), **kwargs: Any) -> Any:  # noqa: B008
            start = time.process_time()
            result = function(*args, **kwargs)
            seconds[name] += time.process_time() - start
            return result

        setattr(owner, name, timed)

    clock(model, "learn")
    clock(model, "collect_rollouts")
    if kind is not PPO:
        clock(model._parts.critic, "assess")
    model.learn(STEPS, reset_num_timesteps=False)
    return seconds


def fresh(*args: Any) -> Counter[str]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, args)


def main() -> None:
    rows = [
        [
            "Task",
            "PPO, ms a step",
            *(f"{name}, times PPO's" for name in list(ALGORITHMS)[1:]),
            "CRPN: collecting, critic, step",
        ]
    ]
    for task in ["Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Humanoid-v4"]:
        ppo, *ours = (fresh(algorithm, task) for algorithm in ALGORITHMS)
        shares = [ours[0][name] / ours[0]["learn"] for name in ("collect_rollouts", "assess")]
        split = ", ".join(f"{share:.0%}" for share in [*shares, 1 - sum(shares)])
        rows.append(
            [task, f"{ppo['learn'] / STEPS * 1e3:.2f}", *(f"{each['learn'] / ppo['learn']:.2f}" for each in ours), split]
        )
    print(table(rows))


if __name__ == "__main__":
    main()
