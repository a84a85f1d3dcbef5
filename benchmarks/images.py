"""CnnPolicy beside PPO's on 84 x 84 frames: CPU time, peak memory and return at equal steps. Each run is a fresh process."""

import argparse
import multiprocessing
import resource
import time

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.compare import PEER_SEEDS, SEEDS
from benchmarks.jobs import RESULTS, Record, learner, run_missing, select
from benchmarks.report import table
from sb3_crpn import CRPN

CELLS, PIXELS = 7, 12
ALGORITHMS = {
    "CRPN": (CRPN, {}),
    "CRPN, action-value critic": (CRPN, dict(critic="action_value")),
    "PPO": (PPO, dict(n_steps=256)),
}


class Catch(gym.Env):
    """A ball falls for six steps, and a paddle moves under it. A catch earns 1 and a miss -1; chance is about -0.7."""

    observation_space = gym.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def frame(self) -> np.ndarray:
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self.row, self.ball, 0] = cells[-1, self.paddle, 1] = 255
        return cells.repeat(PIXELS, 0).repeat(PIXELS, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(CELLS, size=2)
        return self.frame(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), CELLS - 1)
        over = self.row == CELLS - 1
        return self.frame(), over * (1.0 if self.ball == self.paddle else -1.0), over, False, {}


def measure(agent: str, seed: int, steps: int, learner: str = "") -> Record:
    """``learner`` only marks the record."""
    th.set_num_threads(1)
    (algorithm, settings), start = ALGORITHMS[agent], time.process_time()
    model = algorithm("CnnPolicy", make_vec_env(Catch, 8), seed=seed, device="cpu", stats_window_size=300, **settings).learn(
        steps
    )
    return dict(
        final=round(np.mean([episode["r"] for episode in model.ep_info_buffer]), 3),
        cpu=round(time.process_time() - start, 1),
        mib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    )


def fresh(**job) -> Record:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, kwds=job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    jobs = [
        dict(agent="CRPN", seed=SEEDS[0], steps=8192, learner=learner()),
        dict(agent="CRPN, action-value critic", seed=SEEDS[0], steps=3072, learner=learner()),
        dict(agent="PPO", seed=PEER_SEEDS[0], steps=8192),
    ]
    records = run_missing(fresh, jobs, RESULTS / "images.jsonl", parser.parse_args().workers)
    rows = [
        [agent, *(" / ".join(str(each[name]) for each in select(records, agent=agent)) for name in ("final", "cpu", "mib"))]
        for agent in ALGORITHMS
    ]
    print(table([["", "Return", "CPU seconds", "Peak MiB"], *rows]))
