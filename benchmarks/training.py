"""The agents under comparison, and one recorded training run."""

import math
import time
import warnings
from importlib import import_module
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from benchmarks.jobs import Record
from sb3_crpn import ACRPN, CRPN

N_BINS = 100
EVALUATION_EPISODES = 10
TIMED_STEPS = 8192
PEER_BATCH = 2048  # SB3's default for PPO and the Zoo's for TRPO, kept whatever the number of environments
ZOO_TRPO = dict(batch_size=128, cg_max_steps=25, cg_damping=0.1, n_critic_updates=20, learning_rate=1e-3)


OURS: dict[str, tuple[type[CRPN], dict[str, Any]]] = {
    "CRPN": (CRPN, {}),
    "ACRPN": (ACRPN, {}),
    "CRPN, value critic": (CRPN, dict(critic="value")),
    "CRPN, no Hessian": (CRPN, dict(hessian=None)),
}


def make_agent(agent: str, task: str, env: VecEnv, seed: int, **settings: Any) -> BaseAlgorithm:
    common: dict[str, Any] = dict(seed=seed, device="cpu") | settings
    if agent in OURS:
        algorithm, own = OURS[agent]
        return algorithm("MlpPolicy", env, **own, **common)
    if agent in ("SAC", "SBX's SAC"):
        return import_module("stable_baselines3" if agent == "SAC" else "sbx").SAC("MlpPolicy", env, **common)
    n_steps = PEER_BATCH // env.num_envs
    if agent == "PPO":
        return PPO("MlpPolicy", VecNormalize(env), n_steps=n_steps, **common)
    trpo = ZOO_TRPO | dict(target_kl=0.04 if task.startswith("HalfCheetah") else 0.01)
    if agent == "TRPO, matched":
        ours = CRPN("MlpPolicy", env, critic="value", device="cpu")
        noise = dict(log_std_init=ours.policy.log_std.mean().item())
        trpo |= dict(gamma=ours.gamma, gae_lambda=ours.gae_lambda, policy_kwargs=noise)
    return TRPO("MlpPolicy", VecNormalize(env), n_steps=n_steps, **trpo, **common)


class Recorder(BaseCallback):
    """For each hundredth of the run: the episodes that ended in it, their total return, and the CPU time at its end."""

    def __init__(self, steps: int, max_cpu: float):
        super().__init__()
        self.width, self.max_cpu = steps / N_BINS, max_cpu
        self.episodes, self.returns, self.cpu = np.zeros((3, N_BINS))
        self.start = time.process_time()

    def _on_step(self) -> bool:
        index = int((self.num_timesteps - 1) / self.width)
        if index == N_BINS:
            return False
        self.cpu[index] = time.process_time() - self.start
        for env in self.locals["dones"].nonzero()[0]:
            self.episodes[index] += 1
            self.returns[index] += self.locals["infos"][env]["episode"]["r"]
        return self.cpu[index] < self.max_cpu


def our_seconds_a_step(task: str) -> float:
    """Timed afresh, since the recorded runs may be another machine's."""
    model, start = CRPN("MlpPolicy", task, seed=0, device="cpu").learn(TIMED_STEPS // 2), time.process_time()
    model.learn(TIMED_STEPS, reset_num_timesteps=False)
    return (time.process_time() - start) / TIMED_STEPS


def train(
    agent: str, task: str, seed: int, steps: int, n_envs: int, version: int = 0, cpu_factor: float = 0, **settings: Any
) -> Record:
    """
    ``final`` is the mean return of deterministic episodes after training, and ``version`` only marks the record.
    With a ``cpu_factor``, the run stops at that many times the CPU seconds that CRPN would take for all ``steps``.
    """
    th.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*out of date")
    max_cpu = cpu_factor * steps * our_seconds_a_step(task) if cpu_factor else math.inf
    model, recorder = (
        make_agent(agent, task, make_vec_env(task, n_envs, seed=seed), seed, **settings),
        Recorder(steps, max_cpu),
    )
    model.learn(steps, callback=recorder)
    env = make_vec_env(task, EVALUATION_EPISODES, seed=seed + 500)
    if model.get_vec_normalize_env():
        sync_envs_normalization(model.env, env := VecNormalize(env, training=False))
    return dict(
        final=round(evaluate_policy(model, env, EVALUATION_EPISODES)[0], 1),
        episodes=recorder.episodes.astype(int).tolist(),
        returns=recorder.returns.round(1).tolist(),
        cpu=recorder.cpu.round(2).tolist(),
    ) | (dict(max_cpu=round(max_cpu, 2), steps_taken=model.num_timesteps) if cpu_factor else {})
