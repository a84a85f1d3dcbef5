"""
Figure 1 of Maniyar et al. (2024), from the settings of its Table 2: mean return against updates, with 80% intervals.

Each finished run is kept in the output folder, so the command can be stopped and started again.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch as th
from scipy import stats
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from tqdm import tqdm

from sb3_crpn import ACRPN, CRPN, REINFORCE

# Policy, hidden sizes, episodes per update, alpha; then the seeds and updates that two cores can afford
TABLE_2 = {
    "CartPole-v1": ("LinearPolicy", [], 50, 1e3, 5, 200),
    "Reacher-v4": ("SoftmaxMlpPolicy", [32, 32], 100, 1e4, 3, 150),
    "Humanoid-v4": ("SoftmaxMlpPolicy", [64, 64], 100, 1e4, 2, 100),
}
# "raw" drops the per-episode standardization of the paper's experiments, and leaves Theorem 1's estimator
THEOREM_1 = dict(normalize_advantage=False, discount_from_start=True)
METHODS = {"CRPN": (CRPN, {}), "ACRPN": (ACRPN, {}), "REINFORCE": (REINFORCE, {}), "REINFORCE-raw": (REINFORCE, THEOREM_1)}


class CartPoles(DummyVecEnv):
    """Gymnasium's array version of CartPole-v1, which steps fifty carts about as fast as three separate ones."""

    def __init__(self, n_envs):
        super().__init__([lambda: gym.make("CartPole-v1")] * n_envs)
        self.carts = gym.make_vec("CartPole-v1", n_envs, vectorization_mode="vector_entry_point").unwrapped

    def reset(self):
        return self.carts.reset(seed=self._seeds[0])[0]

    def step_wait(self):
        carts = self.carts
        _, rewards, terminated, truncated, _ = carts.step(self.actions)
        dones = terminated | truncated  # SB3 restarts these at once, where Gymnasium would spend a step on it
        carts.state[:, dones] = carts.np_random.uniform(carts.low, carts.high, (4, dones.sum()))
        carts.steps[dones], carts.prev_done[:] = 0, False
        return carts.state.T.astype(np.float32), rewards, dones, [{}] * self.num_envs


class Returns(BaseCallback):
    """Notes each batch's mean episode return, and stops after the last update."""

    def __init__(self, updates):
        super().__init__()
        self.updates, self.curve = updates, []

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.curve.append(round(float(buffer.rewards.sum() / buffer.episode_starts.sum()), 2))

    def _on_step(self):
        return len(self.curve) < self.updates


def run(task, method, seed, updates, path):
    th.set_num_threads(1)
    (policy, hidden, episodes, alpha, *_), (algorithm, changes) = TABLE_2[task], METHODS[method]
    step_size = dict(learning_rate=alpha ** (-2 / 3)) if algorithm is REINFORCE else dict(alpha=alpha)
    settings = algorithm.PAPER_KWARGS | step_size | changes | dict(n_episodes=episodes, policy_kwargs=dict(net_arch=hidden))
    env, returns = CartPoles(episodes) if task == "CartPole-v1" else make_vec_env(task, 10), Returns(updates)
    algorithm(policy, env, seed=1000 * seed, device="cpu", **settings).learn(10**12, returns)
    path.with_suffix(".tmp").write_text(json.dumps(returns.curve))
    path.with_suffix(".tmp").replace(path)


def draw(runs, path):
    figure, axes = plt.subplots(1, len(runs), figsize=(4.2 * len(runs), 3.6), layout="constrained", squeeze=False)
    for axis, (task, methods) in zip(axes[0], runs.items(), strict=True):
        for method, files in methods.items():
            curves = np.array([json.loads(file.read_text()) for file in files])
            smooth = np.array([curves[:, max(0, end - 9) : end + 1].mean(1) for end in range(curves.shape[1])])
            mean, color = smooth.mean(1), f"C{list(METHODS).index(method)}"
            margin = stats.t.ppf(0.9, len(files) - 1) * stats.sem(smooth, axis=1) if len(files) > 1 else 0 * mean
            axis.plot(range(1, len(mean) + 1), mean, color=color, label=method)
            axis.fill_between(range(1, len(mean) + 1), mean - margin, mean + margin, color=color, alpha=0.2, linewidth=0)
            marks = sorted({min(update, len(mean)) for update in (1, 50, 100, len(mean))})
            print(task, method, *(f"| update {u}: {mean[u - 1]:.1f} +/- {margin[u - 1]:.1f}" for u in marks))
        axis.set(title=f"{task}, {len(files)} seeds", xlabel="Update", ylabel="Mean episode return")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
    print(f"Figure: {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="the paper's 10 seeds of 1,000 updates")
    parser.add_argument("--tasks", nargs="+", choices=TABLE_2, default=list(TABLE_2))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--updates", type=int)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("logs/paper_figure_1"))
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    runs, jobs = {task: {} for task in args.tasks}, []
    for task in args.tasks:
        seeds, updates = (10, 1000) if args.full else TABLE_2[task][-2:]
        seeds, updates = args.seeds or seeds, args.updates or updates
        for method in METHODS if task == "CartPole-v1" else ["ACRPN", "REINFORCE"]:
            runs[task][method] = [args.output / f"{task}_{method}_{updates}_{seed}.json" for seed in range(seeds)]
            jobs += [(task, method, seed, updates, path) for seed, path in enumerate(runs[task][method]) if not path.exists()]
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        for future in tqdm(as_completed([pool.submit(run, *job) for job in jobs]), total=len(jobs)):
            future.result()
    draw(runs, args.output / "figure_1.png")
