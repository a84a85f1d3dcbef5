"""Schedule a small job shop with action masks, beside sb3-contrib's MaskablePPO (pip install sb3-contrib)."""

import argparse

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_crpn import CRPN

JOBS, MACHINES = 6, 4


class JobShop(gym.Env):
    """
    Each job visits every machine in its own order, for times that change by episode. An action starts a job's next
    operation as early as it can be. The return is minus the time at which the last job ends.
    """

    observation_space = gym.spaces.Box(0, np.inf, (4 * JOBS,))
    action_space = gym.spaces.Discrete(JOBS)
    routes = np.random.default_rng(0).permuted(np.tile(np.arange(MACHINES), (JOBS, 1)), axis=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.times = self.np_random.integers(1, 10, (JOBS, MACHINES))
        self.done, self.job_free, self.machine_free = np.zeros(JOBS, int), np.zeros(JOBS), np.zeros(MACHINES)
        return self.observe(), {}

    def action_masks(self):
        return self.done < MACHINES

    def next_operations(self):
        """Each job's next machine, how long it takes there, and when it can start."""
        places = np.arange(JOBS), self.done.clip(max=MACHINES - 1)
        return self.routes[places], self.times[places], np.maximum(self.job_free, self.machine_free[self.routes[places]])

    def observe(self):
        (_, times, starts), waiting = self.next_operations(), self.action_masks()
        work_left = (self.times * (np.arange(MACHINES) >= self.done[:, None])).sum(1)
        delays = starts - starts[waiting].min(initial=starts.max())
        return np.float32([delays * waiting, times * waiting, work_left, self.done]).ravel() / 10

    def step(self, job):
        (machines, times, starts), before = self.next_operations(), self.job_free.max()
        self.job_free[job] = self.machine_free[machines[job]] = starts[job] + times[job]
        self.done[job] += 1
        return self.observe(), before - self.job_free.max(), not self.action_masks().any(), False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=65_536, help="for MaskablePPO; CRPN gets half")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    th.set_num_threads(1)

    for algorithm, steps, settings in [(CRPN, args.steps // 2, {}), (MaskablePPO, args.steps, dict(n_steps=256))]:
        returns = []
        for seed in range(1000, 1000 + args.seeds):
            model = algorithm("MlpPolicy", make_vec_env(JobShop, 8), seed=seed, **settings).learn(steps)
            returns.append(evaluate_policy(model, make_vec_env(JobShop, 50, seed=0), n_eval_episodes=200)[0])
        print(f"{algorithm.__name__} after {steps:,} steps: {np.mean(returns):.1f}, from {np.round(returns, 1)}")
